//! The limits within which a connection serves its peer.

/// An estimate of the memory of one pending future or open transfer.
pub(super) const PENDING_REQUEST_LEN: usize = 1024;
/// The capacity that an empty queue keeps.
pub(super) const RETAINED_QUEUE_LEN: usize = 4;

/// A connection's limits, which decrease under memory pressure.
#[derive(Clone, Copy, Default)]
pub(super) struct ServingLimits {
    /// The length to which each buffer and queue may grow.
    pub(super) buffer_len: usize,
    /// The `request_bytes` at which reading pauses.
    pub(super) request_bytes: usize,
    /// The memory of unwritten responses at which no call is started or polled.
    pub(super) response_bytes: usize,
    pub(super) call_count: usize,
    /// Whether the requests of one poll certainly fit in the budget, so that small ones need no reservation.
    pub(super) has_ample_memory: bool,
}
