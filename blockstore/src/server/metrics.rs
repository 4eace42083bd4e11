//! The counters of a block server.

use std::time::Duration;

use croupier_transport::LatencyHistogram;

use crate::corruption::CorruptionCause;

/// Totals of a [`BlockServer`](crate::BlockServer). Byte counts are in its transport's metrics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockServerMetrics {
    /// Requests that opened a stream.
    pub opens: Timing,
    /// Executor registrations.
    pub registrations: Timing,
    /// Chunks requested, counted when their stream ends.
    pub chunks: u64,
    /// Blocks in those chunks. A range counts once for each of its partitions.
    pub blocks: u64,
    /// Streams that are currently open.
    pub open_streams: u64,
    /// Block ids held by the open streams.
    pub open_ids: u64,
    /// The durations of `opens`.
    pub open_latency: LatencyHistogram,
    /// The durations of `registrations`.
    pub registration_latency: LatencyHistogram,
    /// The time that the source took to return a block, for one random chunk of each stream.
    pub read_latency: LatencyHistogram,
    /// Indexed by `RejectionReason`.
    rejections: [u64; RejectionReason::ALL.len()],
    /// Indexed by [`CorruptionCause`].
    diagnoses: [u64; CorruptionCause::ALL.len()],
}

/// The category of a failed request.
#[derive(Clone, Copy)]
pub(super) enum RejectionReason {
    BlockUnavailable,
    UnknownExecutor,
    Unauthorized,
    Registration,
    InvalidRequest,
    Unsupported,
    /// The connection was closed, so that the client retries.
    ResourceLimit,
}

impl BlockServerMetrics {
    /// Yields the name of each reason for which requests fail, such as `unknown_executor`, and their number.
    pub fn iter_rejections(&self) -> impl Iterator<Item = (&'static str, u64)> {
        RejectionReason::ALL.into_iter().map(RejectionReason::label).zip(self.rejections)
    }

    /// Yields the name of each [`CorruptionCause`], such as `disk`, and the number of diagnoses with that result.
    pub fn iter_diagnoses(&self) -> impl Iterator<Item = (&'static str, u64)> {
        CorruptionCause::ALL.into_iter().map(CorruptionCause::label).zip(self.diagnoses)
    }

    pub(super) fn record_open(&mut self, duration: Duration) {
        self.opens.record_operation(duration);
        self.open_latency.record(duration);
    }

    pub(super) fn record_registration(&mut self, duration: Duration) {
        self.registrations.record_operation(duration);
        self.registration_latency.record(duration);
    }

    pub(super) fn count_rejection(&mut self, reason: RejectionReason) {
        self.rejections[reason as usize] += 1;
    }

    pub(super) fn count_diagnosis(&mut self, cause: CorruptionCause) {
        self.diagnoses[cause as usize] += 1;
    }
}

impl RejectionReason {
    /// In order of declaration.
    const ALL: [Self; 7] = [
        Self::BlockUnavailable,
        Self::UnknownExecutor,
        Self::Unauthorized,
        Self::Registration,
        Self::InvalidRequest,
        Self::Unsupported,
        Self::ResourceLimit,
    ];

    /// The name in metrics and logs.
    pub(super) fn label(self) -> &'static str {
        match self {
            Self::BlockUnavailable => "block_unavailable",
            Self::UnknownExecutor => "unknown_executor",
            Self::Unauthorized => "unauthorized",
            Self::Registration => "registration",
            Self::InvalidRequest => "invalid_request",
            Self::Unsupported => "unsupported",
            Self::ResourceLimit => "resource_limit",
        }
    }
}

/// The count and total duration of one kind of operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timing {
    /// The number of completed operations.
    pub count: u64,
    /// The sum of their durations.
    pub total: Duration,
}

impl Timing {
    fn record_operation(&mut self, duration: Duration) {
        self.count += 1;
        self.total += duration;
    }
}
