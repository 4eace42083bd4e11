//! The memory limit that fetchers share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use crate::memory::MemoryPool;

/// A memory limit for fetched blocks. Clones share it.
///
/// No fetcher waits for it. When it is exhausted, a fetcher keeps one request in flight, whose blocks go
/// to disk unless memory has been released by then. So a paused reader or a dead peer cannot stall others.
#[derive(Clone, Debug)]
pub struct FetchBudget {
    counters: Arc<Counters>,
    /// The memory that is also reserved from one task's pool.
    pool_reservation: Option<Arc<PoolReservation>>,
}

#[derive(Debug)]
struct Counters {
    limit: u64,
    used: AtomicU64,
    peak: AtomicU64,
}

impl FetchBudget {
    /// Creates a budget of `limit` bytes.
    pub fn new(limit: u64) -> Self {
        Self {
            counters: Arc::new(Counters { limit, used: 0.into(), peak: 0.into() }),
            pool_reservation: None,
        }
    }

    /// Returns a clone that also reserves its bytes from `pool`.
    pub(super) fn with_memory_pool(&self, pool: Arc<dyn MemoryPool>) -> Self {
        Self { counters: self.counters.clone(), pool_reservation: Some(Arc::new(PoolReservation::new(pool))) }
    }

    /// Returns the bytes that are reserved for requests or held by blocks.
    pub fn used(&self) -> u64 {
        self.counters.used.load(Relaxed)
    }

    /// Returns the highest value that [`used`](Self::used) has had.
    pub fn peak(&self) -> u64 {
        self.counters.peak.load(Relaxed)
    }

    /// Reserves `bytes` if they fit within the limit, and returns whether they did.
    pub(super) fn try_reserve(&self, bytes: u64) -> bool {
        let add_bytes = |used: u64| used.checked_add(bytes).filter(|&total| total <= self.counters.limit);
        let Ok(previous_used) = self.counters.used.try_update(Relaxed, Relaxed, add_bytes) else {
            return false;
        };
        if self.pool_reservation.as_ref().is_some_and(|reservation| !reservation.try_grow(bytes as usize)) {
            self.counters.used.fetch_sub(bytes, Relaxed);
            return false;
        }
        self.counters.peak.fetch_max(previous_used + bytes, Relaxed);
        true
    }

    pub(super) fn release_bytes(&self, bytes: u64) {
        self.counters.used.fetch_sub(bytes, Relaxed);
        if let Some(reservation) = &self.pool_reservation {
            reservation.shrink(bytes as usize);
        }
    }
}

/// The bytes that one reader's blocks have reserved from a pool.
#[derive(Debug)]
struct PoolReservation {
    pool: Arc<dyn MemoryPool>,
    reserved_bytes: AtomicUsize,
}

impl PoolReservation {
    fn new(pool: Arc<dyn MemoryPool>) -> Self {
        pool.task_started();
        Self { pool, reserved_bytes: AtomicUsize::new(0) }
    }

    /// Reserves all of `bytes` or none, and returns whether it did.
    fn try_grow(&self, bytes: usize) -> bool {
        let granted_bytes = self.pool.try_grow(self.reserved_bytes.load(Relaxed), bytes);
        if granted_bytes < bytes {
            self.pool.shrink(granted_bytes);
            return false;
        }
        self.reserved_bytes.fetch_add(bytes, Relaxed);
        true
    }

    fn shrink(&self, bytes: usize) {
        self.reserved_bytes.fetch_sub(bytes, Relaxed);
        self.pool.shrink(bytes);
    }
}

impl Drop for PoolReservation {
    fn drop(&mut self) {
        self.pool.task_finished();
    }
}
