//! Criterion's settings for the benchmarks that use it.

use std::time::Duration;

use criterion::Criterion;

/// About a second a case. `--measurement-time` asks for more.
pub fn criterion() -> Criterion {
    Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(800))
        .nresamples(10_000)
}
