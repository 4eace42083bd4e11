//! The tracker's in-memory tables.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::{Range, RangeBounds};

use serde::{Deserialize, Serialize};

use super::status::MapStatus;
use super::uploads::StatusUploads;
use crate::error::tracker::TrackerError;

/// The number of executor removals that are remembered in order to reject late registrations.
const MAX_REMOVED_EXECUTORS: usize = 4096;

/// A shuffle id and a map index.
pub(super) type MapKey = (u32, u32);

/// The serializable subset of [`TrackerError`].
#[derive(Serialize, Deserialize)]
pub(super) enum Rejection {
    MissingOutput { shuffle_id: u32, map_index: u32 },
    InvalidRequest(String),
}

pub(super) struct TrackerState {
    outputs: BTreeMap<MapKey, MapStatus>,
    /// Maps the shuffle id and map id of each of `outputs` to its map index.
    map_indexes: HashMap<(u32, u64), u32>,
    /// The total memory size of `outputs`.
    used_bytes: usize,
    capacity_bytes: usize,
    pub(super) epoch: u64,
    /// The id of each removed executor and the epoch that its removal started, oldest first.
    removed_executors: VecDeque<(String, u64)>,
    pub(super) uploads: StatusUploads,
}

impl TrackerState {
    pub(super) fn new(capacity_bytes: usize) -> Self {
        Self {
            outputs: BTreeMap::new(),
            map_indexes: HashMap::new(),
            used_bytes: 0,
            capacity_bytes,
            epoch: 0,
            removed_executors: VecDeque::new(),
            uploads: StatusUploads::default(),
        }
    }

    pub(super) fn get_status(&self, key: MapKey) -> Option<&MapStatus> {
        self.outputs.get(&key)
    }

    /// Returns the status of each of `maps` in order, or an error for a map that has none.
    pub(super) fn iter_statuses(
        &self,
        shuffle_id: u32,
        maps: Range<u32>,
    ) -> impl Iterator<Item = Result<&MapStatus, Rejection>> {
        let mut outputs = self.outputs.range((shuffle_id, maps.start)..).peekable();
        maps.map(move |map_index| {
            let entry = outputs.next_if(|&(&key, _)| key == (shuffle_id, map_index));
            entry.map(|(_, status)| status).ok_or(Rejection::MissingOutput { shuffle_id, map_index })
        })
    }

    pub(super) fn find_map_index(&self, shuffle_id: u32, map_id: u64) -> Option<u32> {
        self.map_indexes.get(&(shuffle_id, map_id)).copied()
    }

    /// Inserts `status`. Its map must have no status, or one with the same map id, which is replaced.
    pub(super) fn insert_status(&mut self, status: MapStatus) -> Result<(), Rejection> {
        let key = (status.shuffle(), status.map());
        // Two maps with one id name the same files, so readers would get one map's records twice.
        if let Some(other_index) = self.find_map_index(status.shuffle(), status.map_id())
            && other_index != status.map()
        {
            return Err(Rejection::InvalidRequest(format!(
                "map {} of shuffle {} has the same map id as map {other_index}",
                status.map(),
                status.shuffle()
            )));
        }
        let replaced_bytes = self.get_status(key).map_or(0, MapStatus::memory_size);
        let used_bytes = self.used_bytes - replaced_bytes + status.memory_size();
        if used_bytes > self.capacity_bytes {
            return Err(Rejection::InvalidRequest(format!(
                "map statuses would use {used_bytes} bytes, maximum {}: remove finished shuffles, or \
                 increase the capacity",
                self.capacity_bytes
            )));
        }
        self.used_bytes = used_bytes;
        self.map_indexes.insert((status.shuffle(), status.map_id()), status.map());
        self.outputs.insert(key, status);
        Ok(())
    }

    /// Removes the statuses in `keys` for which `should_remove` is true, and returns their keys.
    pub(super) fn remove_statuses(
        &mut self,
        keys: impl RangeBounds<MapKey>,
        should_remove: impl Fn(&MapStatus) -> bool,
    ) -> Vec<MapKey> {
        let mut removed_keys = Vec::new();
        for (key, status) in self.outputs.extract_if(keys, |_, status| should_remove(status)) {
            self.used_bytes -= status.memory_size();
            self.map_indexes.remove(&(status.shuffle(), status.map_id()));
            removed_keys.push(key);
        }
        removed_keys
    }

    /// Starts a new epoch, and records that `executor_id` was removed in it.
    pub(super) fn mark_executor_removed(&mut self, executor_id: String) {
        self.epoch += 1;
        if self.removed_executors.len() == MAX_REMOVED_EXECUTORS {
            self.removed_executors.pop_front();
        }
        self.removed_executors.push_back((executor_id, self.epoch));
    }

    pub(super) fn is_executor_removed_after(&self, executor_id: &str, epoch: u64) -> bool {
        let mut later_removals = self.removed_executors.iter().rev().take_while(|removal| removal.1 > epoch);
        later_removals.any(|(removed_id, _)| removed_id == executor_id)
    }
}

impl From<Rejection> for TrackerError {
    fn from(rejection: Rejection) -> Self {
        match rejection {
            Rejection::MissingOutput { shuffle_id, map_index } => {
                Self::MissingOutput { shuffle: shuffle_id, map: map_index }
            }
            Rejection::InvalidRequest(reason) => Self::Refused(reason),
        }
    }
}
