//! The counters of a merger.

use std::time::Instant;

use crate::server::Timing;

/// Totals and current values of a [`Merger`](super::Merger).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MergeMetrics {
    /// Blocks written to merged files.
    pub merged_blocks: u64,
    /// The total length of those blocks.
    pub merged_bytes: u64,
    /// The writes that appended them.
    pub appends: u64,
    /// Blocks whose map was already merged in their partition.
    pub duplicate_blocks: u64,
    /// Blocks that arrived after their merge was finalized or removed.
    pub late_blocks: u64,
    /// Blocks of an earlier attempt of their stage or their application.
    pub stale_blocks: u64,
    /// Blocks that were dropped because of a limit, a stalled disk or a failed write.
    pub skipped_blocks: u64,
    /// The total length of the duplicate, late, stale and skipped blocks.
    pub ignored_bytes: u64,
    /// Failed writes.
    pub write_errors: u64,
    /// `FinalizeShuffleMerge` requests that succeeded.
    pub finalizations: Timing,
    /// `MergedBlockMetaRequest`s that succeeded.
    pub meta_requests: Timing,
    /// Applications that can currently push.
    pub apps: u64,
    /// Partitions that have received a block and are not yet finalized.
    pub open_partitions: u64,
    /// Blocks that are currently waiting to be written.
    pub queued_blocks: u64,
    /// The memory of those blocks.
    pub queued_bytes: u64,
}

/// Adds to `timing` an operation that began at `start_time` and has just completed.
pub(super) fn record_operation(timing: &mut Timing, start_time: Instant) {
    *timing = Timing { count: timing.count + 1, total: timing.total + start_time.elapsed() };
}
