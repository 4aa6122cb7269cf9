//! The server's log. Lines go through a bounded queue to a thread of their own, so that a standard error
//! which nobody reads holds up neither a client nor a stop.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::time::Duration;
use std::{mem, thread};

use parking_lot::{Condvar, Mutex};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Lines that would pass this many waiting bytes are dropped, and counted.
const QUEUE_BYTES: usize = 256 << 10;
/// How long a stop waits for the last lines to be written.
const LAST_WAIT: Duration = Duration::from_secs(1);

/// Dropping it writes the lines that are left.
pub struct Log {
    queue: Arc<Queue>,
    has_thread: bool,
}

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    lines: Vec<u8>,
    dropped: u64,
    is_writing: bool,
}

impl Log {
    /// Only Larder's own events are logged: its dependencies' may hold credentials or values.
    /// Lines wait until [`Log::flush`] or [`Log::start_thread`].
    pub fn install(verbosity: u8) -> Log {
        let queue = Arc::<Queue>::default();
        let level = [Level::INFO, Level::DEBUG].get(usize::from(verbosity)).copied().unwrap_or(Level::TRACE);
        let format = tracing_subscriber::fmt::layer()
            .with_writer(queue.clone())
            .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
            .with_target(false);
        tracing_subscriber::registry().with(format).with(Targets::new().with_target("larder", level)).init();
        Log { queue, has_thread: false }
    }

    /// Call this after any fork, and with the signals blocked that the server handles.
    pub fn start_thread(&mut self) -> io::Result<()> {
        let queue = self.queue.clone();
        thread::Builder::new().name("log".into()).spawn(move || {
            loop {
                queue.changed.wait_while(&mut queue.state.lock(), |state| state.lines.is_empty());
                queue.write_out();
            }
        })?;
        self.has_thread = true;
        Ok(())
    }

    pub fn flush(&self) {
        if self.has_thread {
            let is_busy = |state: &mut State| state.is_writing || !state.lines.is_empty();
            self.queue.changed.wait_while_for(&mut self.queue.state.lock(), is_busy, LAST_WAIT);
        } else {
            self.queue.write_out();
        }
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.flush();
    }
}

impl Queue {
    fn write_out(&self) {
        let State { mut lines, dropped, .. } =
            mem::replace(&mut *self.state.lock(), State { is_writing: true, ..State::default() });
        if dropped > 0 {
            lines.extend(
                format!("{dropped} lines were dropped, because standard error was not read\n").bytes(),
            );
        }
        // There is nowhere to report a failure.
        let _ = io::stderr().write_all(&lines);
        self.state.lock().is_writing = false;
        self.changed.notify_all();
    }
}

/// tracing writes each line with one call.
impl Write for &Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut state = self.state.lock();
        if state.lines.len() < QUEUE_BYTES {
            state.lines.extend_from_slice(line);
            self.changed.notify_all();
        } else {
            state.dropped += 1;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
