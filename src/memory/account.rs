//! Counts of bytes held for one purpose, and the waiting that keeps each within its share.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};

use tokio::sync::{Mutex, Notify};

#[derive(Default)]
pub struct Account {
    held: AtomicUsize,
    peak: AtomicUsize,
    share: AtomicUsize,
    largest_value: AtomicUsize,
    waiting: AtomicUsize,
    freed: Notify,
    line: Mutex<()>,
}

impl Account {
    #[inline]
    pub fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    /// The most that it has held since the last call, however briefly.
    pub(super) fn take_peak(&self) -> usize {
        self.peak.swap(self.held(), Relaxed)
    }

    #[inline]
    pub fn share(&self) -> usize {
        self.share.load(Relaxed)
    }

    pub(super) fn set_share(&self, bytes: usize) {
        self.share.store(bytes, Relaxed);
        self.freed.notify_waiters();
    }

    /// How far ordinary use may pass the share: by one value, and some slack.
    #[inline]
    pub fn overdraft(&self) -> usize {
        self.largest_value.load(Relaxed) + self.share() / 4
    }

    pub fn expect_values_of(&self, bytes: usize) {
        self.largest_value.fetch_max(bytes, Relaxed);
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.held() > self.share()
    }

    /// How many tasks are waiting for room.
    pub fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    /// Takes `bytes` at once, even beyond the share.
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        let mut charge = Charge { account: self.clone(), bytes: 0 };
        charge.set(bytes);
        charge
    }

    /// Takes `bytes` as soon as they fit, in order of arrival. An empty account admits anything.
    ///
    /// `evict` pays for them, which can make `orphans` of values that are being sent. So whoever is
    /// first in line waits for the last eviction's readers, or a burst would have them all closed.
    pub async fn reserve(self: &Arc<Self>, bytes: usize, orphans: &Account, evict: impl FnOnce()) -> Charge {
        let _first = self.line.lock().await;
        self.until(|held| held == 0 || held + bytes <= self.share()).await;
        orphans.relief().await;
        orphans.expect_values_of(bytes);
        let charge = self.charge(bytes);
        evict();
        charge
    }

    /// Waits until the account is within its share.
    pub async fn relief(&self) {
        self.until(|held| held <= self.share()).await;
    }

    async fn until(&self, fits: impl Fn(usize) -> bool) {
        if fits(self.held()) {
            return;
        }
        let _waiting = Waiting::on(self);
        loop {
            let mut freed = pin!(self.freed.notified());
            freed.as_mut().enable();
            if fits(self.held.load(SeqCst)) {
                return;
            }
            freed.await;
        }
    }
}

struct Waiting<'a>(&'a Account);

impl<'a> Waiting<'a> {
    fn on(account: &'a Account) -> Self {
        account.waiting.fetch_add(1, SeqCst);
        Waiting(account)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, SeqCst);
    }
}

/// Bytes taken from an [`Account`], returned on drop.
#[must_use]
pub struct Charge {
    account: Arc<Account>,
    bytes: usize,
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn set(&mut self, bytes: usize) {
        let account = &*self.account;
        if bytes > self.bytes {
            let more = bytes - self.bytes;
            let held = account.held.fetch_add(more, SeqCst) + more;
            if held > account.peak.load(Relaxed) {
                account.peak.fetch_max(held, Relaxed);
            }
        } else if bytes < self.bytes {
            let freed = self.bytes - bytes;
            let held = account.held.fetch_sub(freed, SeqCst) - freed;
            if held <= account.share() && account.waiting.load(SeqCst) > 0 {
                account.freed.notify_waiters();
            }
        }
        self.bytes = bytes;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
