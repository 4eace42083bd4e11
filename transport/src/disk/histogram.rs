//! A histogram of durations with fixed buckets.

use std::time::Duration;

/// The inclusive upper bound of each bucket but the last, in microseconds: from a cached read to a hung disk.
const BOUNDS_MICROS: [u64; 20] = [
    10, 25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000, 5_000_000, 10_000_000, 30_000_000,
];

/// Counts durations in buckets from 10 µs to 30 s, three for each power of ten.
///
/// ```
/// use std::time::Duration;
/// use croupier_transport::LatencyHistogram;
///
/// let mut histogram = LatencyHistogram::default();
/// histogram.record(Duration::from_millis(3));
/// let bucket = histogram.iter_buckets().find(|&(_, count)| count > 0);
/// assert_eq!(bucket, Some((Some(Duration::from_millis(5)), 1)));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LatencyHistogram {
    counts: [u64; BOUNDS_MICROS.len() + 1],
    sum: Duration,
}

impl LatencyHistogram {
    /// Counts `duration`.
    pub fn record(&mut self, duration: Duration) {
        self.record_many(duration, 1);
    }

    /// Counts `duration`, `count` times.
    pub(crate) fn record_many(&mut self, duration: Duration, count: u32) {
        let index = BOUNDS_MICROS.partition_point(|&bound| Duration::from_micros(bound) < duration);
        self.counts[index] += u64::from(count);
        self.sum = self.sum.saturating_add(duration.saturating_mul(count));
    }

    /// The number of recorded durations.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// The sum of the recorded durations.
    pub fn sum(&self) -> Duration {
        self.sum
    }

    /// Yields each bucket's inclusive upper bound and its count, which is not cumulative. The last has no bound.
    pub fn iter_buckets(&self) -> impl Iterator<Item = (Option<Duration>, u64)> {
        let bounds = BOUNDS_MICROS.into_iter().map(|bound| Some(Duration::from_micros(bound)));
        bounds.chain([None]).zip(self.counts)
    }
}
