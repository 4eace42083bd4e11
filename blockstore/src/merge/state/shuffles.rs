//! The current merge of each shuffle of an application, and the rules for changing it.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::partition::Partition;
use crate::merge::error::{MergeError, check_limit};
use crate::merge::name::MergeId;

/// The maximum number of shuffles that one application has on record.
pub(crate) const MAX_SHUFFLES: usize = 1 << 16;
/// Beyond this many removed shuffles, those with the lowest ids are forgotten.
pub(super) const MAX_REMOVED_SHUFFLES: usize = 1 << 12;

/// A merge only moves to the right, and can skip phases. A higher merge id replaces it in any phase.
///
/// ```text
/// Open ──▶ Finalizing ──▶ Finalized ──▶ Removed
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Open,
    /// It accepts no blocks, and is completing its files.
    Finalizing,
    /// Its reported files are readable, and never change.
    Finalized,
    Removed,
}

/// The partitions of one merge, by reduce id.
pub(crate) type Partitions = HashMap<u32, Partition>;

#[derive(Debug)]
pub(super) struct Shuffle {
    merge: u32,
    phase: Phase,
    /// Empty once the merge is finalized or removed.
    pub(super) partitions: Partitions,
    /// The number of `partitions` that are [finished](Partition::is_finished).
    pub(super) finished_count: usize,
}

/// The part of the table that survives a restart.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Snapshot {
    /// A shuffle that has a lower id and is not in `merges` counts as removed.
    pub(crate) min_shuffle: u32,
    /// The finalized and the removed merges.
    pub(crate) merges: Vec<(MergeId, Phase)>,
}

/// How the id in a request relates to the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MergeStatus {
    /// Its shuffle is unknown, or has a lower merge id.
    New,
    Current(Phase),
    Superseded,
}

#[derive(Debug, Default)]
pub(super) struct ShuffleTable {
    shuffles: HashMap<u32, Shuffle>,
    removed: BTreeSet<u32>,
    min_shuffle: u32,
}

impl Shuffle {
    pub(super) fn phase(&self) -> Phase {
        self.phase
    }
}

impl ShuffleTable {
    pub(super) fn from_snapshot(snapshot: &Snapshot) -> Self {
        let mut table = Self::default();
        for &(id, phase) in &snapshot.merges {
            // Only a snapshot that was edited exceeds the limit.
            drop(table.advance_merge(id, phase));
        }
        table.min_shuffle = table.min_shuffle.max(snapshot.min_shuffle);
        table
    }

    pub(super) fn to_snapshot(&self) -> Snapshot {
        let ended = self.shuffles.iter().filter(|(_, shuffle)| shuffle.phase >= Phase::Finalized);
        let merges =
            ended.map(|(&id, shuffle)| (MergeId { shuffle: id, merge: shuffle.merge }, shuffle.phase));
        Snapshot { min_shuffle: self.min_shuffle, merges: merges.collect() }
    }

    pub(super) fn len(&self) -> usize {
        self.shuffles.len()
    }

    pub(super) fn get_status(&self, id: MergeId) -> MergeStatus {
        match self.shuffles.get(&id.shuffle) {
            Some(shuffle) if shuffle.merge == id.merge => MergeStatus::Current(shuffle.phase),
            Some(shuffle) if shuffle.merge > id.merge => MergeStatus::Superseded,
            None if id.shuffle < self.min_shuffle => MergeStatus::Current(Phase::Removed),
            _ => MergeStatus::New,
        }
    }

    /// Returns the id of the current merge of `shuffle`.
    pub(super) fn find_merge(&self, shuffle: u32) -> Option<MergeId> {
        self.shuffles.get(&shuffle).map(|current| MergeId { shuffle, merge: current.merge })
    }

    /// Returns the shuffle of `id`, if that is its current merge.
    pub(super) fn get_mut(&mut self, id: MergeId) -> Option<&mut Shuffle> {
        self.shuffles.get_mut(&id.shuffle).filter(|shuffle| shuffle.merge == id.merge)
    }

    /// Makes `id` the current merge of its shuffle, in `phase`, unless that would be a step back. Returns the
    /// partitions that are no longer needed.
    pub(super) fn advance_merge(&mut self, id: MergeId, phase: Phase) -> Result<Partitions, MergeError> {
        match self.get_status(id) {
            MergeStatus::New => {}
            MergeStatus::Current(current_phase) if current_phase < phase => {}
            MergeStatus::Current(_) | MergeStatus::Superseded => return Ok(Partitions::default()),
        }
        if !self.shuffles.contains_key(&id.shuffle) {
            check_limit(
                "the number of an application's shuffles",
                self.len() as u64 + 1,
                MAX_SHUFFLES as u64,
            )?;
        }
        let new_shuffle =
            Shuffle { merge: id.merge, phase, partitions: Partitions::default(), finished_count: 0 };
        let mut released = Partitions::default();
        match self.get_mut(id) {
            Some(shuffle) if phase == Phase::Finalizing => shuffle.phase = phase,
            _ => {
                released =
                    self.shuffles.insert(id.shuffle, new_shuffle).map_or(released, |old| old.partitions)
            }
        }
        if phase == Phase::Removed {
            self.record_removal(id.shuffle);
        } else {
            self.removed.remove(&id.shuffle);
        }
        Ok(released)
    }

    fn record_removal(&mut self, shuffle: u32) {
        self.removed.insert(shuffle);
        if self.removed.len() > MAX_REMOVED_SHUFFLES
            && let Some(oldest) = self.removed.pop_first()
        {
            self.shuffles.remove(&oldest);
            self.min_shuffle = self.min_shuffle.max(oldest + 1);
        }
    }
}
