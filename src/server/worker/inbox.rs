//! How a worker learns of new connections, and of which of its own have been woken.

use std::future::poll_fn;
use std::mem;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};

use parking_lot::Mutex;

use crate::net::{Client, Stream};

#[derive(Default)]
pub struct Inbox(Mutex<Contents>);

#[derive(Default)]
struct Contents {
    woken: Vec<usize>,
    arrivals: Vec<(Stream, Client)>,
    /// Set while the worker sleeps.
    worker: Option<Waker>,
}

impl Inbox {
    pub fn admit(&self, stream: Stream, client: Client) {
        self.post(|contents| contents.arrivals.push((stream, client)));
    }

    /// A waker that has the worker visit connection `id`.
    pub(super) fn waker(self: &Arc<Self>, id: usize) -> Waker {
        Arc::new(ConnectionWaker { inbox: self.clone(), id }).into()
    }

    #[inline]
    fn post(&self, add: impl FnOnce(&mut Contents)) {
        let mut contents = self.0.lock();
        add(&mut contents);
        let worker = contents.worker.take();
        drop(contents);
        if let Some(worker) = worker {
            worker.wake();
        }
    }

    /// Sleeps until there is something to take. If there is already, it still yields to the runtime, so
    /// that loads which keep landing cannot keep the sockets from being looked at.
    pub(super) async fn wait(&self) {
        let mut has_slept = false;
        poll_fn(|context| {
            let mut contents = self.0.lock();
            if contents.woken.is_empty() && contents.arrivals.is_empty() {
                (contents.worker, has_slept) = (Some(context.waker().clone()), true);
                return Poll::Pending;
            }
            Poll::Ready(())
        })
        .await;
        if !has_slept {
            tokio::task::yield_now().await;
        }
    }

    /// Moves the woken connections to `ready`, and returns the new ones.
    pub(super) fn take(&self, ready: &mut Vec<usize>) -> Vec<(Stream, Client)> {
        let mut contents = self.0.lock();
        ready.append(&mut contents.woken);
        mem::take(&mut contents.arrivals)
    }
}

struct ConnectionWaker {
    inbox: Arc<Inbox>,
    id: usize,
}

impl Wake for ConnectionWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.inbox.post(|contents| contents.woken.push(self.id));
    }
}
