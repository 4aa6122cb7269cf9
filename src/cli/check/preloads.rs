//! Whether the preloads fit in memory, each by itself and all together.

use indicatif::HumanCount;
use tokio::time::timeout;

use crate::cache::RouteOptions;
use crate::document::values::show_size;
use crate::origin::{Finding, Footprint};
use crate::store::StoreOptions;

/// Returns what there is to say of a route's preload, and the bytes that it is sure to take if it fits.
pub async fn measure(route: &RouteOptions, store: &StoreOptions) -> (Option<Finding>, usize) {
    let (memory, is_compressed) = (store.memory, route.compress.unwrap_or(store.compress));
    let mut footprint = Footprint::new(memory, route.max_size);
    let ending = timeout(route.origin.timeout, route.backend.measure(&mut footprint)).await;
    let counted = format!("{} keys take {}", HumanCount(footprint.keys as u64), show_size(footprint.bytes));
    if footprint.exceeds_memory() {
        let unless = if is_compressed { " unless compression shrinks it enough" } else { "" };
        let warning = format!(
            "the preload cannot fit{unless}: its first {counted}, and the memory is {}; \
             raise `memory`, or remove `preload`",
            show_size(memory)
        );
        return (Some(Finding::Warning(warning)), 0);
    }
    let bytes = if is_compressed { 0 } else { footprint.bytes };
    let cause = match ending {
        Ok(Ok(())) => return (None, bytes),
        Ok(Err(error)) => error.message,
        Err(_) => "the backend's timeout ran out".into(),
    };
    let note = format!("the preload's first {counted}, and the rest could not be measured: {cause}");
    (Some(Finding::Note(note)), bytes)
}

/// The warning for preloads that each fit, and that take `bytes` between them.
pub fn warn_of_total(bytes: usize, memory: usize) -> Option<String> {
    (bytes > memory).then(|| {
        format!(
            "the preloads cannot fit together: they take {}, and the memory is {}; \
             raise `memory`, or remove a `preload`",
            show_size(bytes),
            show_size(memory)
        )
    })
}
