//! A pool of receive buffers, because newly allocated memory costs a page fault every 4 KiB.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;

use super::skew::{MAX_SKEW_LEN, get_skew_len};

/// The allocator recycles smaller buffers well enough.
const MIN_POOLED_LEN: usize = 4 << 10;
const IDLE_LIFETIME: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct BufferPool(Arc<Mutex<FreeLists>>);

#[derive(Debug)]
struct FreeLists {
    /// Idle buffers by capacity. The last of each list is the most likely to be in the CPU's cache.
    idle: BTreeMap<usize, Vec<Vec<u8>>>,
    idle_bytes: usize,
    in_use_bytes: usize,
    limit: usize,
    /// When `trim` first found the pool unused.
    unused_since: Option<Instant>,
}

impl BufferPool {
    pub(crate) fn new(limit: usize) -> Self {
        let free_lists =
            FreeLists { idle: BTreeMap::new(), idle_bytes: 0, in_use_bytes: 0, limit, unused_since: None };
        Self(Arc::new(Mutex::new(free_lists)))
    }

    /// Returns a buffer to which `len` bytes can be appended, or `None` if the allocation fails.
    pub(crate) fn allocate(&self, len: usize) -> Option<PooledBuffer> {
        if len < MIN_POOLED_LEN {
            return Some(PooledBuffer { bytes: Vec::with_capacity(len), skew_len: 0, pool: Weak::new() });
        }
        // With eight size classes per power of two, rounding wastes at most an eighth.
        let capacity = len.checked_next_multiple_of(1 << (len.ilog2() - 3))?.checked_add(MAX_SKEW_LEN)?;
        let mut free_lists = self.0.lock();
        free_lists.unused_since = None;
        let mut bytes = free_lists.pop_buffer(capacity).unwrap_or_default();
        bytes.try_reserve_exact(capacity).ok()?;
        free_lists.in_use_bytes += bytes.capacity();
        free_lists.evict_buffers();
        drop(free_lists);
        bytes.resize(get_skew_len(bytes.as_ptr()), 0);
        Some(PooledBuffer { skew_len: bytes.len(), bytes, pool: Arc::downgrade(&self.0) })
    }

    /// Like [`allocate`](Self::allocate), for a buffer that several bodies will share. One of them can keep all of it
    /// alive, so there is none while a sixteenth of the limit is in use.
    pub(crate) fn allocate_shared(&self, len: usize) -> Option<PooledBuffer> {
        let free_lists = self.0.lock();
        let has_capacity = free_lists.in_use_bytes + len <= free_lists.limit / 16;
        drop(free_lists);
        has_capacity.then(|| self.allocate(len))?
    }

    /// Frees the idle buffers if none has been allocated for `IDLE_LIFETIME`.
    pub(crate) fn trim(&self) {
        let mut free_lists = self.0.lock();
        if free_lists.idle_bytes > 0
            && free_lists.unused_since.get_or_insert_with(Instant::now).elapsed() > IDLE_LIFETIME
        {
            free_lists.idle.clear();
            free_lists.idle_bytes = 0;
        }
    }
}

impl FreeLists {
    fn pop_buffer(&mut self, capacity: usize) -> Option<Vec<u8>> {
        // While the pool is under its limit, a buffer of up to four times `capacity` is accepted. Fewer distinct
        // buffers are then in use, and they stay in the CPU's cache.
        let max_capacity = capacity.saturating_mul(4).min(self.limit.saturating_sub(self.in_use_bytes));
        let capacities = capacity..=max_capacity.max(capacity.saturating_add(capacity / 8));
        let bytes = self.idle.range_mut(capacities).rev().find_map(|(_, list)| list.pop())?;
        self.idle_bytes -= bytes.capacity();
        Some(bytes)
    }

    /// Frees the largest idle buffers until the rest fit beside those in use.
    fn evict_buffers(&mut self) {
        let max_idle_bytes = self.limit.saturating_sub(self.in_use_bytes).max(self.limit / 8);
        while self.idle_bytes > max_idle_bytes
            && let Some(mut list) = self.idle.last_entry()
        {
            match list.get_mut().pop() {
                Some(bytes) => self.idle_bytes -= bytes.capacity(),
                None => drop(list.remove()),
            }
        }
    }
}

/// Returns to its pool when dropped. It must not grow beyond the requested length.
#[derive(Debug)]
pub(crate) struct PooledBuffer {
    /// The content follows `skew_len` unused bytes.
    pub(crate) bytes: Vec<u8>,
    skew_len: usize,
    pool: Weak<Mutex<FreeLists>>,
}

impl PooledBuffer {
    pub(crate) fn freeze(mut self) -> Bytes {
        if self.skew_len == 0 && self.pool.strong_count() == 0 {
            std::mem::take(&mut self.bytes).into()
        } else {
            Bytes::from_owner(self)
        }
    }
}

impl AsRef<[u8]> for PooledBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes[self.skew_len..]
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        let Some(pool) = self.pool.upgrade() else { return };
        let mut bytes = std::mem::take(&mut self.bytes);
        bytes.clear();
        let mut free_lists = pool.lock();
        free_lists.in_use_bytes -= bytes.capacity();
        free_lists.idle_bytes += bytes.capacity();
        free_lists.idle.entry(bytes.capacity()).or_default().push(bytes);
        free_lists.evict_buffers();
    }
}
