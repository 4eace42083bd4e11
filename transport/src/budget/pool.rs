//! One pool of a budget: its usage, its admission rule and its waiters.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

#[derive(Clone, Copy, Debug)]
pub(crate) enum PoolKind {
    Requests,
    Buffers,
}

/// One application's usage of each pool, indexed by [`PoolKind`].
#[derive(Debug, Default)]
pub(super) struct Share([AtomicUsize; 2]);

/// Orders waiters by the length that they need, so that small requests pass large ones, and then by age.
pub(super) type WaiterKey = (usize, u64);

#[derive(Debug)]
pub(super) struct Pool {
    kind: PoolKind,
    limit: usize,
    /// Changed only while `waiters` is locked, like each [`Share`]. Read without the lock.
    used: AtomicUsize,
    waiters: Mutex<Waiters>,
}

#[derive(Debug, Default)]
struct Waiters {
    queue: BTreeMap<WaiterKey, Waiter>,
    last_sequence_number: u64,
}

#[derive(Debug)]
struct Waiter {
    share: Arc<Share>,
    waker: Waker,
}

impl Pool {
    pub(super) fn new(kind: PoolKind, limit: usize) -> Self {
        Self { kind, limit, used: AtomicUsize::new(0), waiters: Mutex::default() }
    }

    pub(super) fn limit(&self) -> usize {
        self.limit
    }

    pub(super) fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// The amount by which the pool's free memory exceeds the usage of `share`.
    pub(super) fn get_headroom(&self, share: &Share) -> usize {
        self.limit.saturating_sub(self.used()).saturating_sub(self.get_usage(share))
    }

    /// Whether `share` may take `len` more bytes.
    pub(super) fn can_admit(&self, share: &Share, len: usize) -> bool {
        let Some(free) = self.limit.checked_sub(self.used()) else { return false };
        match self.kind {
            // Taking `len` reduces the headroom by twice that. Another `len` must remain for smaller requests.
            // A request of any size is admitted once enough of the pool is free.
            PoolKind::Requests => self.get_headroom(share) >= 3 * len.min(self.limit / 4),
            // The size of a response is unknown until it exists. Buffers shrink before they exhaust the
            // headroom, so only large responses reach this bound.
            PoolKind::Buffers => self.get_usage(share) / 2 <= free,
        }
    }

    /// Changes one connection's part of `share` from `old_len` to `new_len`, whether or not that fits.
    pub(super) fn update_usage(&self, share: &Share, old_len: usize, new_len: usize) {
        if old_len == new_len {
            return;
        }
        let waiters = self.waiters.lock();
        if new_len > old_len {
            self.add_usage(share, new_len - old_len);
        } else {
            self.used.fetch_sub(old_len - new_len, Relaxed);
            share.0[self.kind as usize].fetch_sub(old_len - new_len, Relaxed);
            self.wake_next(&waiters);
        }
    }

    /// Adds `len` to `share` once it fits. While this is pending, `key` identifies the waiter.
    pub(super) fn poll_acquire(
        &self,
        cx: &mut Context<'_>,
        share: &Arc<Share>,
        len: usize,
        key: &mut Option<WaiterKey>,
    ) -> Poll<()> {
        let mut waiters = self.waiters.lock();
        if self.can_admit(share, len) {
            self.add_usage(share, len);
            if let Some(key) = key.take() {
                waiters.queue.remove(&key);
                self.wake_next(&waiters);
            }
            return Poll::Ready(());
        }
        let key = *key.get_or_insert_with(|| {
            waiters.last_sequence_number += 1;
            (len, waiters.last_sequence_number)
        });
        waiters.queue.insert(key, Waiter { share: share.clone(), waker: cx.waker().clone() });
        Poll::Pending
    }

    pub(super) fn cancel_wait(&self, key: WaiterKey) {
        let mut waiters = self.waiters.lock();
        waiters.queue.remove(&key);
        self.wake_next(&waiters);
    }

    /// Whether `share` itself is waiting, or an application that uses no more than it.
    pub(super) fn is_blocking_waiters(&self, share: &Share) -> bool {
        let waiters = self.waiters.lock();
        waiters.queue.values().any(|waiter| self.get_usage(&waiter.share) <= self.get_usage(share))
    }

    /// Wakes the first waiter that fits. It wakes the next one when it leaves the queue.
    fn wake_next(&self, waiters: &Waiters) {
        let next = waiters.queue.iter().find(|((len, _), waiter)| self.can_admit(&waiter.share, *len));
        if let Some((_, waiter)) = next {
            waiter.waker.wake_by_ref();
        }
    }

    fn get_usage(&self, share: &Share) -> usize {
        share.0[self.kind as usize].load(Relaxed)
    }

    fn add_usage(&self, share: &Share, len: usize) {
        self.used.fetch_add(len, Relaxed);
        share.0[self.kind as usize].fetch_add(len, Relaxed);
    }
}
