//! The thread that compresses items, and gives back the memory of those that nobody reads again.

use std::sync::Weak;
use std::thread;
use std::time::{Duration, Instant};

use super::Cache;
use crate::clock::Time;

/// With nothing to do, the pause grows to this. Work that comes in a stream so never waits long.
const IDLE_PAUSE: Duration = Duration::from_millis(200);
/// Between steps, so that a long sweep takes turns with the workers for locks and cores.
const BUSY_PAUSE: Duration = Duration::from_micros(20);
/// Beyond a first burst, sweeping that frees no memory takes only one part in this many of the time. So a
/// stream of small purges, each of which visits every segment, cannot crowd out the reads.
const TIDY_PARTS: u32 = 20;
const TIDY_BURST: Duration = Duration::from_millis(50);
/// Each period, half of the free memory beyond this goes back to the system.
const KEEP_RESIDENT: usize = 4 << 20;
const RELEASE_EVERY: Duration = Duration::from_secs(1);

/// The thread ends with the cache.
pub fn spawn(cache: Weak<Cache>) {
    let (mut released, mut pause) = (Instant::now(), IDLE_PAUSE);
    // How long it would take to pay off the time spent on tidying.
    let mut tidy_debt = Duration::ZERO;
    let maintain = move || {
        while let Some(cache) = cache.upgrade() {
            let (started, may_tidy) = (Instant::now(), tidy_debt <= TIDY_BURST * TIDY_PARTS);
            let used = cache.memory().used();
            let mut busy = may_tidy && cache.store.tidy(Time::now());
            if cache.memory().used() >= used {
                tidy_debt += started.elapsed() * TIDY_PARTS;
            }
            busy |= cache.store.maintain(Time::now());
            cache.memory().tidy();
            if released.elapsed() >= RELEASE_EVERY {
                released = Instant::now();
                cache.memory().release_idle(KEEP_RESIDENT.max(cache.memory().idle() / 2));
            }
            drop(cache);
            pause = if busy { BUSY_PAUSE } else { (pause * 4).min(IDLE_PAUSE) };
            thread::sleep(pause);
            tidy_debt = tidy_debt.saturating_sub(started.elapsed());
        }
    };
    thread::Builder::new().name("maintain".into()).spawn(maintain).expect("cannot start a thread");
}
