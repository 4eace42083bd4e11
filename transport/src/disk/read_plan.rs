//! Decides which byte ranges of one file to read together. No I/O.

use std::ops::Range;

/// The most bytes that one job reads: about 50 ms of a hard disk, which bounds the delay for other jobs.
pub(super) const MAX_JOB_LEN: u64 = 8 << 20;
/// Reading a gap of this size is faster than seeking over it.
const MAX_GAP_LEN: u64 = 512 << 10;
/// Later reducers request the following partitions, so a short read is extended to this multiple of its
/// length, within `READAHEAD_LEN`.
const READAHEAD_FACTOR: u64 = 16;
const READAHEAD_LEN: std::ops::RangeInclusive<u64> = 256 << 10..=512 << 10;

/// Returns the disjoint ranges to read, in order of offset.
///
/// `required` has the ranges that requests wait for, oldest first, and none is longer than [`MAX_JOB_LEN`]. The
/// result covers the first of them, and others as far as the limit allows. It covers a range of `expected`, which
/// will be requested later, only if that needs no further seek.
pub(super) fn plan_reads(required: &[Range<u64>], expected: &[Range<u64>], file_len: u64) -> Vec<Range<u64>> {
    let mut candidates: Vec<_> =
        required.iter().chain(expected).filter(|range| !range.is_empty()).cloned().collect();
    candidates.sort_unstable_by_key(|range| range.start);

    let mut reads: Vec<Range<u64>> = Vec::new();
    let mut remaining_len = MAX_JOB_LEN;
    for range in required.iter().filter(|range| !range.is_empty()) {
        if reads.iter().any(|read| contains_range(read, range)) {
            continue;
        }
        if range.end - range.start > remaining_len {
            break;
        }
        let mut read = extend_read(range.clone(), &candidates, remaining_len);
        let pending_len = read.end - read.start;
        let readahead_len =
            (READAHEAD_FACTOR * pending_len).clamp(*READAHEAD_LEN.start(), *READAHEAD_LEN.end());
        read.end = read.end.max(file_len.min(read.start.saturating_add(readahead_len.min(remaining_len))));
        // The gap length stands for the seek, so that a job is also bounded in its number of reads.
        remaining_len = remaining_len.saturating_sub(read.end - read.start + MAX_GAP_LEN);
        reads.push(read);
    }

    merge_overlapping(reads)
}

/// Returns the start of `range` that one job can read.
pub(super) fn limit_to_job(range: &Range<u64>) -> Range<u64> {
    range.start..range.end.min(range.start.saturating_add(MAX_JOB_LEN))
}

/// The ranges that [`DiskFile::prefetch`](super::DiskFile::prefetch) has read, or has found in the page cache.
#[derive(Clone, Debug)]
pub struct ResidentRanges(Vec<Range<u64>>);

impl ResidentRanges {
    pub(super) fn new(ranges: Vec<Range<u64>>) -> Self {
        Self(merge_overlapping(ranges))
    }

    /// Whether they include `range`, or its first 8 MiB if it is longer.
    pub fn contains(&self, range: &Range<u64>) -> bool {
        let candidate = self.0.get(self.0.partition_point(|resident| resident.end <= range.start));
        range.is_empty() || candidate.is_some_and(|resident| contains_range(resident, &limit_to_job(range)))
    }
}

fn merge_overlapping(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, previous| {
        let overlaps = next.start <= previous.end;
        if overlaps {
            previous.end = previous.end.max(next.end);
        }
        overlaps
    });
    ranges
}

/// Extends `read` over the neighbouring `candidates`, which are sorted by start, up to a length of `max_len`.
fn extend_read(mut read: Range<u64>, candidates: &[Range<u64>], max_len: u64) -> Range<u64> {
    let (before, after) = candidates.split_at(candidates.partition_point(|range| range.start < read.start));
    for range in after {
        if range.start > read.end.saturating_add(MAX_GAP_LEN) || range.end - read.start > max_len {
            break;
        }
        read.end = read.end.max(range.end);
    }
    for range in before.iter().rev() {
        if range.end.saturating_add(MAX_GAP_LEN) < read.start || read.end - range.start > max_len {
            break;
        }
        read.start = range.start;
    }
    read
}

pub(super) fn contains_range(outer: &Range<u64>, inner: &Range<u64>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

#[cfg(test)]
#[expect(clippy::single_range_in_vec_init, reason = "the values are lists of ranges")]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn neighbours_are_merged_and_distant_expected_ranges_are_not_read() {
        let expected = [0..MIB, 2 * MIB + 100..3 * MIB, 20 * MIB..21 * MIB];
        assert_eq!(plan_reads(&[MIB..2 * MIB], &expected, 30 * MIB), [0..3 * MIB]);
    }

    #[test]
    fn readahead_grows_with_the_pending_bytes_and_stops_at_the_end_of_the_file() {
        assert_eq!(plan_reads(&[0..10], &[], MIB), [0..MIB / 4]);
        assert_eq!(plan_reads(&[0..MIB / 8], &[], MIB), [0..MIB / 2]);
        assert_eq!(plan_reads(&[0..10], &[], 500), [0..500]);
    }

    #[test]
    fn every_plan_is_sorted_bounded_and_covers_the_oldest_request() {
        const FILE_LEN: u64 = 64 * MIB;
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let max_len = MAX_JOB_LEN >> random.u8(..16);
            let mut generate_range = |_| {
                let start = random.u64(..FILE_LEN);
                start..FILE_LEN.min(start + random.u64(1..=max_len))
            };
            let required: Vec<_> = (0..=seed % 50).map(&mut generate_range).collect();
            let expected: Vec<_> = (0..seed % 300).map(&mut generate_range).collect();
            let reads = plan_reads(&required, &expected, FILE_LEN);
            assert!(reads.iter().any(|read| contains_range(read, &required[0])), "seed {seed}");
            assert!(reads.array_windows().all(|[first, second]| first.end < second.start), "seed {seed}");
            assert!(
                reads.iter().map(|read| read.end - read.start).sum::<u64>() <= MAX_JOB_LEN,
                "seed {seed}"
            );
            assert!(reads.iter().all(|read| read.end <= FILE_LEN), "seed {seed}");
        }
    }
}
