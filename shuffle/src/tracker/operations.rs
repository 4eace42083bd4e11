//! The tracker's operations. Each is one type that defines its request, its response and its effect, for
//! local and remote callers alike.

use std::ops::Range;

use parking_lot::RwLock;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::state::{MapKey, Rejection, TrackerState};
use super::status::MapStatus;

/// The maximum number of maps in a shuffle.
pub(crate) const MAX_MAPS: u32 = 1 << 22;
/// The maximum length of an executor id in bytes.
pub(crate) const MAX_EXECUTOR_ID_LEN: usize = 1024;
/// A page of statuses ends when it reaches this size.
const PAGE_SIZE: usize = 1 << 20;
/// The first byte of every request.
pub(super) const REQUEST_TAG: u8 = 0xc7;

pub(super) trait Operation: Serialize + DeserializeOwned {
    /// Identifies the operation in a request.
    const OPCODE: u8;
    type Output: Serialize + DeserializeOwned;

    fn apply(self, state: &RwLock<TrackerState>) -> Result<Self::Output, Rejection>;
}

#[derive(Serialize, Deserialize)]
pub(super) struct GetEpoch;

impl Operation for GetEpoch {
    const OPCODE: u8 = 0;
    type Output = u64;

    fn apply(self, state: &RwLock<TrackerState>) -> Result<u64, Rejection> {
        Ok(state.read().epoch)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct RegisterStatus {
    pub(super) status: MapStatus,
    pub(super) start_epoch: u64,
}

impl Operation for RegisterStatus {
    const OPCODE: u8 = 1;
    type Output = bool;

    fn apply(self, state: &RwLock<TrackerState>) -> Result<bool, Rejection> {
        let Self { status, start_epoch } = self;
        let mut state = state.write();
        if state.is_executor_removed_after(&status.location().executor, start_epoch) {
            return Ok(false);
        }
        match state.get_status((status.shuffle(), status.map())) {
            None => state.insert_status(status)?,
            Some(current) if *current == status => {}
            // A rerun has replaced the files, so the current status no longer describes them.
            Some(current) if current.has_same_files(&status) => {
                state.insert_status(status)?;
                state.epoch += 1;
            }
            Some(_) => return Ok(false),
        }
        Ok(true)
    }
}

/// Returns the statuses of a prefix of `maps`, with only the blocks of `partitions`.
#[derive(Serialize, Deserialize)]
pub(super) struct GetStatusPage {
    pub(super) shuffle_id: u32,
    pub(super) maps: Range<u32>,
    pub(super) partitions: Range<u32>,
}

impl Operation for GetStatusPage {
    const OPCODE: u8 = 2;
    type Output = Vec<MapStatus>;

    fn apply(self, state: &RwLock<TrackerState>) -> Result<Vec<MapStatus>, Rejection> {
        let mut page = Vec::new();
        let mut page_size = 0;
        for status in state.read().iter_statuses(self.shuffle_id, self.maps) {
            page_size += page.push_mut(status?.slice_partitions(self.partitions.clone())).memory_size();
            if page_size >= PAGE_SIZE {
                break;
            }
        }
        Ok(page)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct ListMissingMaps {
    pub(super) shuffle_id: u32,
    pub(super) map_count: u32,
}

impl Operation for ListMissingMaps {
    const OPCODE: u8 = 3;
    type Output = Vec<u32>;

    fn apply(self, state: &RwLock<TrackerState>) -> Result<Vec<u32>, Rejection> {
        let Self { shuffle_id, map_count } = self;
        if map_count > MAX_MAPS {
            return Err(Rejection::InvalidRequest(format!(
                "the map count is {map_count}, maximum {MAX_MAPS}"
            )));
        }
        let state = state.read();
        let statuses = (0..).zip(state.iter_statuses(shuffle_id, 0..map_count));
        Ok(statuses.filter_map(|(map_index, status)| status.is_err().then_some(map_index)).collect())
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct RemoveOutput {
    pub(super) shuffle_id: u32,
    pub(super) map_id: u64,
}

impl Operation for RemoveOutput {
    const OPCODE: u8 = 4;
    type Output = Option<u32>;

    fn apply(self, state: &RwLock<TrackerState>) -> Result<Option<u32>, Rejection> {
        let Self { shuffle_id, map_id } = self;
        let mut state = state.write();
        let Some(map_index) = state.find_map_index(shuffle_id, map_id) else { return Ok(None) };
        let key = (shuffle_id, map_index);
        state.remove_statuses(key..=key, |_| true);
        state.epoch += 1;
        Ok(Some(map_index))
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct RemoveExecutor {
    pub(super) executor_id: String,
}

impl Operation for RemoveExecutor {
    const OPCODE: u8 = 5;
    type Output = Vec<MapKey>;

    fn apply(self, state: &RwLock<TrackerState>) -> Result<Vec<MapKey>, Rejection> {
        let Self { executor_id } = self;
        if executor_id.len() > MAX_EXECUTOR_ID_LEN {
            return Err(Rejection::InvalidRequest(format!(
                "the executor id has {} bytes, maximum {MAX_EXECUTOR_ID_LEN}",
                executor_id.len()
            )));
        }
        let mut state = state.write();
        let removed_keys = state.remove_statuses(.., |status| *status.location().executor == *executor_id);
        state.mark_executor_removed(executor_id);
        Ok(removed_keys)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct RemoveShuffle {
    pub(super) shuffle_id: u32,
}

impl Operation for RemoveShuffle {
    const OPCODE: u8 = 6;
    type Output = ();

    fn apply(self, state: &RwLock<TrackerState>) -> Result<(), Rejection> {
        state.write().remove_statuses((self.shuffle_id, 0)..=(self.shuffle_id, u32::MAX), |_| true);
        Ok(())
    }
}

/// Uploads the next range of partitions of a large status.
#[derive(Serialize, Deserialize)]
pub(super) struct UploadStatusPart {
    pub(super) upload_id: u64,
    pub(super) part: MapStatus,
}

impl Operation for UploadStatusPart {
    const OPCODE: u8 = 7;
    type Output = ();

    fn apply(self, state: &RwLock<TrackerState>) -> Result<(), Rejection> {
        state.write().uploads.append_part(self.upload_id, self.part);
        Ok(())
    }
}

/// Concatenates the parts of an upload, and applies [`RegisterStatus`] to the result.
#[derive(Serialize, Deserialize)]
pub(super) struct RegisterUpload {
    pub(super) upload_id: u64,
    pub(super) part_count: usize,
    pub(super) start_epoch: u64,
}

impl Operation for RegisterUpload {
    const OPCODE: u8 = 8;
    type Output = bool;

    fn apply(self, state: &RwLock<TrackerState>) -> Result<bool, Rejection> {
        let Self { upload_id, part_count, start_epoch } = self;
        let parts = state.write().uploads.take_parts(upload_id);
        let status =
            MapStatus::concat_parts(&parts).filter(|_| parts.len() == part_count).ok_or_else(|| {
                Rejection::InvalidRequest(format!(
                    "the upload of a map status is incomplete or invalid: received {} of {part_count} parts",
                    parts.len()
                ))
            })?;
        RegisterStatus { status, start_epoch }.apply(state)
    }
}
