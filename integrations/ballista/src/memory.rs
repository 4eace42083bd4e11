//! The shuffle's share of a task's DataFusion memory pool.
//!
//! The shuffle can always fall back to disk, and a hash join or a sort's final merge cannot. So the shuffle's
//! reservations are revocable: an operator is denied memory only if it would be denied without the shuffle.
//! After a revocation, a writer or a reader keeps the bytes that it has, and gets no more until the pool has
//! capacity for all of them. It therefore spills, and releases them.

use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use datafusion::error::Result;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation};
use parking_lot::Mutex;

/// A task's readers together, and each of its passthrough writers, use at most its pool divided by this.
const POOL_DIVISOR: usize = 4;
/// A denied request is halved until it is smaller than this.
const MIN_PARTIAL_GRANT: usize = 256 << 10;

/// Wraps the pool of one task. Operators use it in place of that pool.
#[derive(Debug)]
pub(crate) struct TaskPool {
    inner: Arc<dyn MemoryPool>,
    reservations: Mutex<Vec<Weak<ShuffleReservation>>>,
    reader_quota: Arc<Quota>,
}

/// A limit that one or several reservations share.
#[derive(Debug)]
struct Quota {
    limit: usize,
    used_bytes: AtomicUsize,
}

/// The memory of one writer, or of the readers of one partition.
#[derive(Debug)]
pub(crate) struct ShuffleReservation {
    quota: Arc<Quota>,
    state: Mutex<ReservationState>,
}

#[derive(Debug)]
struct ReservationState {
    /// The bytes that croupier has been granted.
    used_bytes: usize,
    /// Has `used_bytes`, or fewer after a revocation.
    reservation: MemoryReservation,
}

impl TaskPool {
    pub(crate) fn new(inner: Arc<dyn MemoryPool>) -> Self {
        let reader_limit = match inner.memory_limit() {
            MemoryLimit::Finite(limit) => limit / POOL_DIVISOR,
            MemoryLimit::Infinite | MemoryLimit::Unknown => usize::MAX,
        };
        Self { inner, reservations: Mutex::default(), reader_quota: Quota::new(reader_limit) }
    }

    /// Registers a writer that spills at `limit` bytes. Like Ballista's own, it is a spilling consumer.
    pub(crate) fn register_hash_writer(&self, name: String, limit: usize) -> Arc<ShuffleReservation> {
        self.register_consumer(MemoryConsumer::new(name).with_can_spill(true), Quota::new(limit))
    }

    /// Registers a writer that spills at `limit` bytes. Ballista's own is not a consumer, and one more spilling
    /// consumer would reduce each operator's share of a `FairSpillPool`, so this one is not marked as spilling.
    pub(crate) fn register_passthrough_writer(&self, name: String, limit: usize) -> Arc<ShuffleReservation> {
        self.register_consumer(MemoryConsumer::new(name), Quota::new(limit.min(self.reader_quota.limit)))
    }

    /// Registers the readers of one partition. They are not marked as spilling either.
    pub(crate) fn register_reader(&self, name: String) -> Arc<ShuffleReservation> {
        self.register_consumer(MemoryConsumer::new(name), self.reader_quota.clone())
    }

    fn register_consumer(&self, consumer: MemoryConsumer, quota: Arc<Quota>) -> Arc<ShuffleReservation> {
        let state = ReservationState { used_bytes: 0, reservation: consumer.register(&self.inner) };
        let reservation = Arc::new(ShuffleReservation { quota, state: Mutex::new(state) });
        self.reservations.lock().push(Arc::downgrade(&reservation));
        reservation
    }

    /// Repeats an operator's denied request without the shuffle's reservations, and restores them if it is
    /// denied again.
    fn try_grow_after_revocation(&self, reservation: &MemoryReservation, additional: usize) -> Result<()> {
        let shuffle_reservations: Vec<_> =
            self.reservations.lock().iter().filter_map(Weak::upgrade).collect();
        // Every caller locks them in the order of registration.
        let states: Vec<_> =
            shuffle_reservations.iter().map(|reservation| reservation.state.lock()).collect();
        let revoked_sizes: Vec<_> = states.iter().map(|state| state.reservation.free()).collect();
        self.inner.try_grow(reservation, additional).inspect_err(|_| {
            for (state, size) in states.iter().zip(revoked_sizes) {
                state.reservation.grow(size);
            }
        })
    }
}

impl MemoryPool for TaskPool {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.inner.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.inner.unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, additional: usize) {
        self.inner.grow(reservation, additional);
    }

    fn shrink(&self, reservation: &MemoryReservation, shrink: usize) {
        self.inner.shrink(reservation, shrink);
    }

    fn try_grow(&self, reservation: &MemoryReservation, additional: usize) -> Result<()> {
        let result = self.inner.try_grow(reservation, additional);
        result.or_else(|_| self.try_grow_after_revocation(reservation, additional))
    }

    fn reserved(&self) -> usize {
        self.inner.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        self.inner.memory_limit()
    }
}

impl fmt::Display for TaskPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.inner, f)
    }
}

impl Quota {
    fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used_bytes: AtomicUsize::new(0) })
    }
}

impl croupier_shuffle::MemoryPool for ShuffleReservation {
    /// croupier accepts part of a request, whereas DataFusion grants all of it or nothing.
    fn try_grow(&self, _reserved_bytes: usize, requested_bytes: usize) -> usize {
        let mut state = self.state.lock();
        let available_bytes = self.quota.limit.saturating_sub(self.quota.used_bytes.load(Relaxed));
        let mut bytes = requested_bytes.min(available_bytes);
        while bytes > 0 && state.reservation.try_resize(state.used_bytes + bytes).is_err() {
            bytes = if bytes < MIN_PARTIAL_GRANT { 0 } else { bytes / 2 };
        }
        state.used_bytes += bytes;
        self.quota.used_bytes.fetch_add(bytes, Relaxed);
        bytes
    }

    fn grow(&self, bytes: usize) {
        let mut state = self.state.lock();
        state.used_bytes += bytes;
        state.reservation.grow(bytes);
        self.quota.used_bytes.fetch_add(bytes, Relaxed);
    }

    fn shrink(&self, bytes: usize) {
        let mut state = self.state.lock();
        state.used_bytes -= bytes;
        state.reservation.resize(state.reservation.size().min(state.used_bytes));
        self.quota.used_bytes.fetch_sub(bytes, Relaxed);
    }
}
