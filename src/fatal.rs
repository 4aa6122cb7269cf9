//! What a panic does to the server: it ends the process.
//!
//! A thread or task that has unwound leaves its work half done. A shard would go on serving from a
//! broken index, and a feed would look alive. A restart with an empty cache is the safer outcome.

use std::cell::Cell;
use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;
use std::{process, thread};

/// Standard error may be a full pipe, which must not keep a broken process alive.
const TIME_TO_LOG: Duration = Duration::from_secs(1);

thread_local! {
    static IS_CONTAINED: Cell<bool> = const { Cell::new(false) };
}

/// From now on, a panic on any thread logs one line and aborts.
pub fn abort_on_panic() {
    panic::set_hook(Box::new(|panic| {
        if IS_CONTAINED.get() {
            return;
        }
        let _ = thread::Builder::new().spawn(|| {
            thread::sleep(TIME_TO_LOG);
            process::abort();
        });
        let (thread, cause) = (thread::current(), panic.to_string().replace('\n', " "));
        let name = thread.name().unwrap_or("unnamed");
        let _ = writeln!(io::stderr(), "FATAL larder is stopping because of a bug: thread {name} {cause}");
        process::abort();
    }));
}

/// Runs a library's parser that panics on input which it does not expect. `None` means that it did.
///
/// `parse` must change no state that is used after it has panicked.
pub fn contain<T>(parse: impl FnOnce() -> T) -> Option<T> {
    let was_contained = IS_CONTAINED.replace(true);
    let parsed = panic::catch_unwind(AssertUnwindSafe(parse));
    IS_CONTAINED.set(was_contained);
    parsed.ok()
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    /// The test runs itself again as the process that panics.
    #[test]
    fn a_panic_in_a_task_ends_the_process_with_a_log_line() {
        const IS_CHILD: &str = "LARDER_TEST_PANIC";
        if std::env::var_os(IS_CHILD).is_some() {
            abort_on_panic();
            assert_eq!(contain(|| panic!("in a parser")), None::<()>);
            let runtime = tokio::runtime::Runtime::new().unwrap();
            let _ = runtime.block_on(runtime.spawn(async { panic!("in a task") }));
            return;
        }
        let folder = tempfile::tempdir().unwrap();
        let mut child = process::Command::new(std::env::current_exe().unwrap());
        child.arg("a_panic_in_a_task_ends_the_process").env(IS_CHILD, "1").current_dir(&folder);
        let ended = child.output().unwrap();
        let log = String::from_utf8_lossy(&ended.stderr);
        assert_eq!(ended.status.signal(), Some(nix::libc::SIGABRT), "{log}");
        assert_eq!(log.lines().count(), 1, "{log}");
        assert!(log.contains("panicked at src/fatal.rs") && log.contains("in a task"), "{log}");
    }
}
