//! A cached map output: its parsed index, paired with the one data file that it describes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use croupier_transport::disk::DiskFile;
use parking_lot::Mutex;

use super::version::FileVersion;
use crate::files::{Index, get_commit_count};

/// An index is compared with its file again after this period.
const INDEX_VALIDITY: Duration = Duration::from_secs(1);
/// A data file is validated for every request. Concurrent requests share a validation that is this recent.
const DATA_VALIDITY: Duration = Duration::from_millis(10);
/// After this many validations with no commit between them, later requests share one too. A system call for each
/// small block would take a quarter of the server's time.
const BUSY_VALIDATION_COUNT: u8 = 32;

/// Identifies a map output among those of all executors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct OutputKey {
    pub(super) executor: u64,
    pub(super) shuffle: u32,
    pub(super) map: u64,
}

#[derive(Debug)]
pub(super) struct CachedOutput {
    pub(super) index: Index,
    pub(super) index_version: FileVersion,
    pub(super) data_version: FileVersion,
    state: Mutex<OutputState>,
}

#[derive(Debug)]
struct OutputState {
    /// The data file, while it is kept open.
    data: Option<Arc<DiskFile>>,
    was_used: bool,
    index_validated_at: Instant,
    /// The start of the last validation that found the data file unchanged.
    data_validated_at: Option<Instant>,
    /// The validations since the process's count of commits became `commit_count`.
    validation_count: u8,
    commit_count: u64,
}

impl CachedOutput {
    pub(super) fn new(index: Index, index_version: FileVersion, data_version: FileVersion) -> Self {
        let state = OutputState {
            data: None,
            was_used: true,
            index_validated_at: Instant::now(),
            data_validated_at: None,
            validation_count: 0,
            commit_count: 0,
        };
        Self { index, index_version, data_version, state: Mutex::new(state) }
    }

    /// Returns the data file, if it is kept open and was seen unchanged after `request_time`, or just before if it is busy.
    pub(super) fn get_validated_data(&self, request_time: Instant) -> Option<Arc<DiskFile>> {
        let now = Instant::now();
        let mut state = self.state.lock();
        state.was_used = true;
        let data = state.data.clone().filter(|_| now < state.index_validated_at + INDEX_VALIDITY)?;
        let commit_count = get_commit_count();
        if std::mem::replace(&mut state.commit_count, commit_count) != commit_count {
            state.validation_count = 0;
        }
        let is_busy = state.validation_count >= BUSY_VALIDATION_COUNT;
        if state
            .data_validated_at
            .is_some_and(|time| (is_busy || time > request_time) && now < time + DATA_VALIDITY)
        {
            return Some(data);
        }
        drop(state);
        if !self.data_version.matches_file(data.file()) {
            return None;
        }
        let mut state = self.state.lock();
        state.data_validated_at = Some(now);
        state.validation_count = state.validation_count.saturating_add(1);
        Some(data)
    }

    pub(super) fn is_index_validated(&self) -> bool {
        self.state.lock().index_validated_at.elapsed() < INDEX_VALIDITY
    }

    pub(super) fn mark_index_validated(&self) {
        self.state.lock().index_validated_at = Instant::now();
    }

    /// Keeps `data` open, unless a file is kept already. Returns whether it was stored.
    pub(super) fn store_data(&self, data: &Arc<DiskFile>) -> bool {
        let mut state = self.state.lock();
        let is_vacant = state.data.is_none();
        if is_vacant {
            state.data = Some(data.clone());
            state.was_used = true;
        }
        is_vacant
    }

    pub(super) fn take_data(&self) -> Option<Arc<DiskFile>> {
        self.state.lock().data.take()
    }

    /// Takes the data file if it has not been used since the last call.
    pub(super) fn take_idle_data(&self) -> Option<Arc<DiskFile>> {
        let mut state = self.state.lock();
        let was_used = std::mem::take(&mut state.was_used);
        state.data.take_if(|_| !was_used)
    }
}
