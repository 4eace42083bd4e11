//! Memory accounting. A task reserves memory from a pool, and spills when a reservation cannot grow.

use std::fmt::{self, Debug};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The bytes that a task may reserve for records from an exhausted pool, which prevents very small spills.
const MIN_RESERVATION: usize = 1 << 20;

/// Limits the memory of writers and readers. Implement it to use an engine's own memory budget.
///
/// No method may block.
pub trait MemoryPool: Debug + Send + Sync {
    /// Grants up to `requested_bytes` to a task that already has `reserved_bytes`. Returns the bytes granted.
    fn try_grow(&self, reserved_bytes: usize, requested_bytes: usize) -> usize;

    /// Reserves `bytes` even if the pool is exhausted. A task does this for its fixed buffers, for the
    /// minimum spill size, and for a single record larger than its share.
    fn grow(&self, bytes: usize);

    /// Releases `bytes`.
    fn shrink(&self, bytes: usize);

    /// Called before a task's first reservation.
    fn task_started(&self) {}

    /// Called after a task has released all its memory for the last time.
    fn task_finished(&self) {}
}

/// The writer or reader that uses a task's memory pool. `Display` formats it as a name for logs and errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryConsumer {
    /// A writer. It spills when it is denied memory.
    Writer {
        /// The id of the shuffle.
        shuffle_id: u32,
        /// The zero-based index of the map.
        map_index: u32,
    },
    /// A reader. It fetches blocks to disk, and spills its sort, when it is denied memory.
    Reader {
        /// The id of the shuffle.
        shuffle_id: u32,
    },
}

impl fmt::Display for MemoryConsumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Writer { shuffle_id, map_index } => {
                write!(f, "ShuffleWriter[shuffle {shuffle_id}, map {map_index}]")
            }
            Self::Reader { shuffle_id } => write!(f, "ShuffleReader[shuffle {shuffle_id}]"),
        }
    }
}

/// A pool that limits each of `n` running tasks to `1 / n` of its capacity.
///
/// ```
/// use croupier_shuffle::{FairPool, MemoryPool};
///
/// let pool = FairPool::new(100);
/// pool.task_started();
/// pool.task_started();
/// assert_eq!(pool.try_grow(0, 80), 50);
/// assert_eq!(pool.reserved(), 50);
/// ```
#[derive(Debug)]
pub struct FairPool {
    capacity: usize,
    reserved: AtomicUsize,
    task_count: AtomicUsize,
}

impl FairPool {
    /// Creates a pool of `capacity` bytes.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, reserved: AtomicUsize::new(0), task_count: AtomicUsize::new(0) }
    }

    /// Returns the bytes that are currently reserved.
    pub fn reserved(&self) -> usize {
        self.reserved.load(Relaxed)
    }
}

impl Default for FairPool {
    /// Creates a pool of 512 MiB.
    fn default() -> Self {
        Self::new(512 << 20)
    }
}

impl MemoryPool for FairPool {
    fn try_grow(&self, reserved_bytes: usize, requested_bytes: usize) -> usize {
        let task_limit = self.capacity / self.task_count.load(Relaxed).max(1);
        let allowed_bytes = requested_bytes.min(task_limit.saturating_sub(reserved_bytes));
        let mut granted_bytes = 0;
        self.reserved.update(Relaxed, Relaxed, |total_bytes| {
            granted_bytes = allowed_bytes.min(self.capacity.saturating_sub(total_bytes));
            total_bytes + granted_bytes
        });
        granted_bytes
    }

    fn grow(&self, bytes: usize) {
        self.reserved.fetch_add(bytes, Relaxed);
    }

    fn shrink(&self, bytes: usize) {
        self.reserved.fetch_sub(bytes, Relaxed);
    }

    fn task_started(&self) {
        self.task_count.fetch_add(1, Relaxed);
    }

    fn task_finished(&self) {
        self.task_count.fetch_sub(1, Relaxed);
    }
}

/// The memory that one task has reserved from a pool. Released on drop.
#[derive(Debug)]
pub(crate) struct Reservation {
    pool: Arc<dyn MemoryPool>,
    /// Reserved for the task's lifetime, for codec state, I/O buffers and indexes.
    overhead_bytes: usize,
    /// The minimum size of a request to `pool`.
    initial_bytes: usize,
    /// Reserved for records.
    record_bytes: usize,
}

impl Reservation {
    pub(crate) fn new(pool: Arc<dyn MemoryPool>, overhead_bytes: usize, initial_bytes: usize) -> Self {
        pool.task_started();
        pool.grow(overhead_bytes);
        Self { pool, overhead_bytes, initial_bytes, record_bytes: 0 }
    }

    /// Returns whether `total_bytes` are reserved for records. If the reservation is smaller, first tries to
    /// at least double it.
    #[inline]
    pub(crate) fn try_reserve(&mut self, total_bytes: usize) -> bool {
        total_bytes <= self.record_bytes
            || self.reserve_up_to(total_bytes.max(self.record_bytes.saturating_mul(2))) >= total_bytes
    }

    /// Grows the reservation for records towards `total_bytes`, and returns its new size.
    #[cold]
    pub(crate) fn reserve_up_to(&mut self, total_bytes: usize) -> usize {
        let requested_bytes = total_bytes.max(self.initial_bytes).saturating_sub(self.record_bytes);
        self.record_bytes += self.pool.try_grow(self.overhead_bytes + self.record_bytes, requested_bytes);
        self.force_reserve(MIN_RESERVATION.min(self.initial_bytes));
        self.record_bytes
    }

    /// Grows the reservation for records to at least `total_bytes`, even if the pool is exhausted.
    pub(crate) fn force_reserve(&mut self, total_bytes: usize) {
        if total_bytes > self.record_bytes {
            self.pool.grow(total_bytes - self.record_bytes);
            self.record_bytes = total_bytes;
        }
    }

    /// Releases the memory reserved for records.
    pub(crate) fn release_record_bytes(&mut self) {
        self.pool.shrink(std::mem::take(&mut self.record_bytes));
    }

    pub(crate) fn overhead_bytes(&self) -> usize {
        self.overhead_bytes
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.pool.shrink(self.overhead_bytes + self.record_bytes);
        self.pool.task_finished();
    }
}
