//! An application's share of the merger's memory.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use croupier_transport::MemoryCharge;

/// Usage is published in multiples of this, so that most pushes touch nothing that applications share.
const GRANULE_LEN: usize = 64 << 10;

/// The memory of all applications.
#[derive(Debug)]
pub(super) struct MergeBudget {
    limit: usize,
    used: AtomicUsize,
}

/// The memory of one application. Dropping it releases that memory.
#[derive(Debug)]
pub(super) struct MemoryShare {
    budget: Arc<MergeBudget>,
    used: usize,
    /// The same memory, in the budget of the server through which the application first pushed.
    server_charge: Option<MemoryCharge>,
}

impl MergeBudget {
    pub(super) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0) })
    }

    pub(super) fn create_share(self: &Arc<Self>) -> MemoryShare {
        MemoryShare { budget: self.clone(), used: 0, server_charge: None }
    }
}

impl MemoryShare {
    /// Charges the memory to the share of `app` in the server that `connection` belongs to.
    pub(super) fn attach_server(&mut self, app: &str, connection: &MemoryCharge) {
        self.server_charge.get_or_insert_with(|| connection.create_detached(app)).resize(self.used);
    }

    pub(super) fn set_usage(&mut self, len: usize) {
        let len = len - len % GRANULE_LEN;
        if len == self.used {
            return;
        }
        // The wrapping difference is right in both directions.
        self.budget.used.fetch_add(len.wrapping_sub(self.used), Relaxed);
        self.used = len;
        if let Some(charge) = &mut self.server_charge {
            charge.resize(len);
        }
    }

    /// Returns the usage at which the application would hold as much as it leaves free.
    pub(super) fn get_limit(&self) -> usize {
        let used_by_others = self.budget.used.load(Relaxed).saturating_sub(self.used);
        self.budget.limit.saturating_sub(used_by_others) / 2
    }
}

impl Drop for MemoryShare {
    fn drop(&mut self) {
        self.set_usage(0);
    }
}
