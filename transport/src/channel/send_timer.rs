//! Samples the time from queueing bytes on a connection until the socket has accepted them.

use std::time::Instant;

use crate::metrics::Counters;

/// One in this many batches of queued bytes is timed, so that the others read no clock and take no lock. It is prime,
/// so that it does not synchronize with alternating kinds of responses.
const SAMPLE_INTERVAL: u32 = 17;

#[derive(Default)]
pub(super) struct SendTimer {
    /// The total of queued bytes at the end of the latest batch.
    end_offset: u64,
    batches_until_sample: u32,
    /// The end offset of the batch that is being timed, and when it was queued.
    sample: Option<(u64, Instant)>,
}

impl SendTimer {
    /// Call before each write, with the total of the bytes that the connection has ever queued.
    #[inline]
    pub(super) fn record_queued(&mut self, end_offset: u64) {
        if end_offset == std::mem::replace(&mut self.end_offset, end_offset) {
            return;
        }
        self.batches_until_sample = self.batches_until_sample.saturating_sub(1);
        if self.batches_until_sample == 0 && self.sample.is_none() {
            self.batches_until_sample = SAMPLE_INTERVAL;
            self.sample = Some((end_offset, Instant::now()));
        }
    }

    /// Call after each write, with the total of the bytes that the connection has written.
    #[inline]
    pub(super) fn record_written(&mut self, written_bytes: u64, counters: &Counters) {
        if let Some((_, start_time)) = self.sample.take_if(|(end_offset, _)| *end_offset <= written_bytes) {
            let duration = start_time.elapsed();
            counters.send_latency.lock().record(duration);
        }
    }
}
