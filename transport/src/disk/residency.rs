//! What recent observations say about the pages of one open file.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::read_plan::contains_range;

/// How long a range that was seen resident is assumed to stay so. An eviction ends that early.
const LIFETIME: Duration = Duration::from_millis(100);
/// Mapping and unmapping a file costs about as much as this many small reads.
const SEND_COUNT_TO_MAP: u8 = 8;
/// Residency is tested for aligned windows of this length, so that neighbouring small blocks share one system call.
pub(super) const WINDOW_LEN: u64 = 256 << 10;
/// After this many tests of one file, the window grows by the same factor, so a wide test costs at most as much as
/// those before it. It grows twice, to 64 MiB.
const WINDOW_GROWTH_FACTOR: u8 = 16;

/// How a resident range can be sent without waiting for the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    /// By a read, or from the file's mapping.
    Mapped,
}

#[derive(Debug, Default)]
pub(super) struct Residency {
    observation: Option<Observation>,
    mapping_state: MappingState,
    /// A range of the mapping that has been populated, so that repeating it would gain nothing.
    populated_range: Range<u64>,
    /// The consecutive tests of ranges outside a current observation.
    test_count: u8,
}

#[derive(Debug)]
struct Observation {
    range: Range<u64>,
    access: Access,
    expiry_time: Instant,
    /// The file system's count at the time.
    eviction_count: u64,
}

#[derive(Debug, Default, PartialEq, Eq)]
enum MappingState {
    Unmapped {
        send_count: u8,
    },
    Enabled,
    #[default]
    Disabled,
}

impl Residency {
    /// Returns the access to `range`, if a current observation contains it.
    #[inline]
    pub(super) fn get_access(&self, range: &Range<u64>, eviction_count: u64) -> Option<Access> {
        let seen = self.observation.as_ref()?;
        (contains_range(&seen.range, range) && seen.is_current(eviction_count)).then_some(seen.access)
    }

    /// Records that `range` is resident. It extends an adjacent observation, because concurrent reducers are on both
    /// sides of a window's boundary.
    pub(super) fn record_range(&mut self, range: Range<u64>, access: Access, eviction_count: u64) {
        match &mut self.observation {
            Some(seen)
                if seen.access == access
                    && seen.is_current(eviction_count)
                    && let Some(union) = join_ranges(&seen.range, &range) =>
            {
                seen.range = union;
            }
            observation => {
                let expiry_time = Instant::now() + LIFETIME;
                *observation = Some(Observation { range, access, expiry_time, eviction_count });
            }
        }
    }

    /// Counts a test. Returns the length of a wider window to try first, if the file is read at many offsets.
    pub(super) fn count_test(&mut self, eviction_count: u64) -> Option<u64> {
        let is_current = self.observation.as_ref().is_some_and(|seen| seen.is_current(eviction_count));
        self.test_count = if is_current { self.test_count.saturating_add(1) } else { 0 };
        let exponent = (self.test_count / WINDOW_GROWTH_FACTOR).min(2);
        (exponent > 0).then(|| WINDOW_LEN * u64::from(WINDOW_GROWTH_FACTOR).pow(exponent.into()))
    }

    /// Records that a wider window was not resident.
    pub(super) fn reset_window(&mut self) {
        self.test_count = 0;
    }

    pub(super) fn allow_mapping(&mut self) {
        self.mapping_state = MappingState::Unmapped { send_count: 0 };
    }

    /// Counts a small body that is sent from the file. Returns true once, when the file should be mapped.
    #[inline]
    pub(super) fn count_send(&mut self) -> bool {
        let MappingState::Unmapped { send_count } = &mut self.mapping_state else { return false };
        *send_count = send_count.saturating_add(1);
        *send_count == SEND_COUNT_TO_MAP
    }

    pub(super) fn is_mapping_enabled(&self) -> bool {
        self.mapping_state == MappingState::Enabled
    }

    /// Makes the next test populate the mapping, unless the mapping has been disabled.
    pub(super) fn enable_mapping(&mut self) {
        if self.mapping_state != MappingState::Disabled {
            self.observation = None;
            self.mapping_state = MappingState::Enabled;
        }
    }

    pub(super) fn is_populated(&self, range: &Range<u64>) -> bool {
        contains_range(&self.populated_range, range)
    }

    pub(super) fn record_populated(&mut self, range: Range<u64>) {
        self.populated_range = join_ranges(&self.populated_range, &range).unwrap_or(range);
    }

    pub(super) fn disable_mapping(&mut self) {
        self.observation.take_if(|seen| seen.access == Access::Mapped);
        self.mapping_state = MappingState::Disabled;
    }
}

/// Returns the union of two ranges, unless there is a gap between them.
fn join_ranges(left: &Range<u64>, right: &Range<u64>) -> Option<Range<u64>> {
    (left.start <= right.end && right.start <= left.end)
        .then(|| left.start.min(right.start)..left.end.max(right.end))
}

impl Observation {
    #[inline]
    fn is_current(&self, eviction_count: u64) -> bool {
        self.eviction_count == eviction_count && Instant::now() < self.expiry_time
    }
}
