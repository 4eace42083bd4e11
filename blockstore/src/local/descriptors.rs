//! A limit on the data files that are open at once, with a share for each application.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;

/// An application may hold this many times the descriptors that are free. One can use 80% of the budget, and any
/// number of them leave some for the next.
const SHARE_FACTOR: usize = 4;

#[derive(Debug)]
pub(super) struct DescriptorBudget {
    free_count: Arc<AtomicUsize>,
    shares: Mutex<HashMap<String, Weak<DescriptorShare>>>,
}

#[derive(Debug)]
pub(super) struct DescriptorShare {
    free_count: Arc<AtomicUsize>,
    held_count: AtomicUsize,
}

/// One descriptor of a share, released on drop.
pub(super) struct DescriptorPermit(Arc<DescriptorShare>);

impl DescriptorBudget {
    pub(super) fn new(limit: usize) -> Self {
        Self { free_count: Arc::new(limit.into()), shares: Mutex::default() }
    }

    pub(super) fn get_share(&self, application: &str) -> Arc<DescriptorShare> {
        let mut shares = self.shares.lock();
        if let Some(share) = shares.get(application).and_then(Weak::upgrade) {
            return share;
        }
        if shares.len() == shares.capacity() {
            shares.retain(|_, share| share.strong_count() > 0);
            let live_count = shares.len();
            shares.reserve(live_count);
        }
        let share = Arc::new(DescriptorShare { free_count: self.free_count.clone(), held_count: 0.into() });
        shares.insert(application.to_owned(), Arc::downgrade(&share));
        share
    }
}

impl DescriptorShare {
    /// There is no queue of waiters, so a future that is not polled can never hold up others.
    pub(super) fn try_acquire(self: &Arc<Self>) -> Option<DescriptorPermit> {
        let held_count = self.held_count.load(Relaxed);
        let take_one = |free_count: usize| (held_count / SHARE_FACTOR < free_count).then(|| free_count - 1);
        self.free_count.try_update(Relaxed, Relaxed, take_one).ok()?;
        self.held_count.fetch_add(1, Relaxed);
        Some(DescriptorPermit(self.clone()))
    }
}

impl Drop for DescriptorPermit {
    fn drop(&mut self) {
        self.0.held_count.fetch_sub(1, Relaxed);
        self.0.free_count.fetch_add(1, Relaxed);
    }
}
