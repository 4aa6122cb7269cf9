//! The thread that gives back the memory of items that nobody reads again.

use std::sync::Weak;
use std::thread;
use std::time::{Duration, Instant};

use super::Cache;
use crate::clock::Time;

const IDLE_PAUSE: Duration = Duration::from_millis(200);
/// Between steps, so that a long sweep takes turns with the workers for locks and cores.
const BUSY_PAUSE: Duration = Duration::from_micros(20);
/// Each period, half of the free memory beyond this goes back to the system.
const KEEP_RESIDENT: usize = 4 << 20;
const RELEASE_EVERY: Duration = Duration::from_secs(1);

/// The thread ends with the cache.
pub fn spawn(cache: Weak<Cache>) {
    let mut released = Instant::now();
    let maintain = move || {
        while let Some(cache) = cache.upgrade() {
            let busy = cache.store.maintain(Time::now());
            cache.memory().tidy();
            if released.elapsed() >= RELEASE_EVERY {
                released = Instant::now();
                cache.memory().release_idle(KEEP_RESIDENT.max(cache.memory().idle() / 2));
            }
            drop(cache);
            thread::sleep(if busy { BUSY_PAUSE } else { IDLE_PAUSE });
        }
    };
    thread::Builder::new().name("maintain".into()).spawn(maintain).expect("cannot start a thread");
}
