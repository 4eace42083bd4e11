//! Holds the state machine to a model of the protocol and of the disk, under seeded interleavings.
//!
//! A connection that is cut has no step here, because only complete blocks reach the state machine.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use roaring::RoaringBitmap;

use super::shuffles::MAX_REMOVED_SHUFFLES;
use super::{Block, MergeState, MergeStatus, Phase, PushOutcome, Snapshot, Write};
use crate::files::Index;
use crate::merge::config::MergeConfig;
use crate::merge::name::{FileKind, MergeId, MergedFile, PartitionId};

const MIN_CHUNK_LEN: u64 = 40;
const AMPLE_MEMORY: usize = 1 << 20;
/// A block is its length, its map index and a serial number, and then its length repeated.
const BLOCK_HEADER_LEN: usize = 4;

/// For each shuffle, its highest merge id and that merge's phase.
type Phases = BTreeMap<u32, (u32, Phase)>;

struct Simulation {
    rng: Rng,
    /// Without faults, every queued block must be merged.
    has_faults: bool,
    state: MergeState,
    phases: Phases,
    saved: (Snapshot, Phases),
    disk: BTreeMap<MergedFile, Vec<u8>>,
    started_writes: Vec<Write>,
    performed_writes: Vec<(Write, bool)>,
    /// The block of each map that was last queued.
    queued_blocks: BTreeMap<(PartitionId, u32), Vec<u8>>,
    /// The files that a finalization has reported. Reducers may read them until their merge is replaced or removed.
    reported_files: BTreeMap<MergedFile, Vec<u8>>,
    reported_block_count: u64,
}

fn create_state(snapshot: &Snapshot) -> MergeState {
    let config = MergeConfig { min_chunk_len: MIN_CHUNK_LEN, max_write_errors: 1, ..MergeConfig::default() };
    let mut state = MergeState::new(&config, snapshot);
    state.set_memory_limit(AMPLE_MEMORY);
    state
}

impl Simulation {
    fn new(seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            has_faults: !seed.is_multiple_of(4),
            state: create_state(&Snapshot::default()),
            phases: Phases::new(),
            saved: Default::default(),
            disk: BTreeMap::new(),
            started_writes: Vec::new(),
            performed_writes: Vec::new(),
            queued_blocks: BTreeMap::new(),
            reported_files: BTreeMap::new(),
            reported_block_count: 0,
        }
    }

    fn run_step(&mut self) {
        let id = self.choose_merge();
        match self.rng.u32(..200) {
            0..70 => self.push_block(id),
            70..90 => self.started_writes.extend(self.state.start_writes()),
            90..125 => self.perform_write(),
            125..160 => self.complete_write(),
            160..170 => self.state.flush_queues(),
            170..174 => self.begin_finalization(id),
            174..186 => self.end_finalization(id),
            186 => self.remove_merge(id),
            187..191 => self.delete_garbage(),
            191..194 => self.saved = (self.state.to_snapshot(), self.phases.clone()),
            _ if !self.has_faults => {}
            194..198 => self
                .state
                .set_memory_limit(self.rng.choice([2000, 6000, AMPLE_MEMORY, AMPLE_MEMORY]).unwrap()),
            198 => _ = self.state.handle_stall(),
            _ => self.kill_and_restart(),
        }
        for (file, bytes) in &self.reported_files {
            assert_eq!(self.disk.get(file), Some(bytes), "{file:?} changed after it was reported");
        }
    }

    /// Mostly the current merge of a shuffle, and sometimes the one before or after it.
    fn choose_merge(&mut self) -> MergeId {
        let shuffle = self.rng.u32(..2);
        let (current, phase) = self.phases.get(&shuffle).copied().unwrap_or((1, Phase::Open));
        let merge = match self.rng.u32(..if phase >= Phase::Finalized { 12 } else { 100 }) {
            0 => current.saturating_sub(1),
            1 => current + 1,
            _ => current,
        };
        MergeId { shuffle, merge }
    }

    fn get_expected_status(&self, id: MergeId) -> MergeStatus {
        match self.phases.get(&id.shuffle) {
            Some(&(merge, phase)) if merge == id.merge => MergeStatus::Current(phase),
            Some(&(merge, _)) if merge > id.merge => MergeStatus::Superseded,
            _ => MergeStatus::New,
        }
    }

    /// Applies a change to the model, unless the state machine rejected it for lack of memory.
    fn advance_phase(&mut self, id: MergeId, phase: Phase) {
        if self.has_faults
            && !self.phases.contains_key(&id.shuffle)
            && self.state.get_status(id) == MergeStatus::New
        {
            return;
        }
        let current = self.phases.entry(id.shuffle).or_insert((id.merge, phase));
        *current = (*current).max((id.merge, phase));
        let (merge, phase) = *current;
        self.reported_files.retain(|file, _| {
            let file_id = file.partition.merge_id;
            file_id.shuffle != id.shuffle || (file_id.merge == merge && phase != Phase::Removed)
        });
        assert_eq!(self.state.get_status(id), self.get_expected_status(id));
    }

    fn push_block(&mut self, merge_id: MergeId) {
        let partition = PartitionId { merge_id, reduce: self.rng.u32(..3) };
        let map_index = self.rng.u8(..16);
        let len = self.rng.u8(BLOCK_HEADER_LEN as u8..60);
        let mut bytes = vec![len, map_index, self.rng.u8(..), self.rng.u8(..)];
        bytes.resize(len.into(), len);
        let key = (partition, map_index.into());
        let outcome =
            self.state.push_block(partition, Block { map_index: key.1, bytes: bytes.clone().into() });
        match self.get_expected_status(merge_id) {
            MergeStatus::Superseded => assert_eq!(outcome, PushOutcome::Stale),
            MergeStatus::Current(phase) if phase != Phase::Open => assert_eq!(outcome, PushOutcome::Late),
            _ if self.has_faults => assert!(!matches!(outcome, PushOutcome::Stale | PushOutcome::Late)),
            _ if self.queued_blocks.contains_key(&key) => assert_eq!(outcome, PushOutcome::Duplicate),
            _ => assert_eq!(outcome, PushOutcome::Queued),
        }
        self.advance_phase(merge_id, Phase::Open);
        if outcome == PushOutcome::Queued {
            self.queued_blocks.insert(key, bytes);
        }
    }

    fn perform_write(&mut self) {
        if let Some(index) = self.rng.choice(0..self.started_writes.len()) {
            let write = self.started_writes.swap_remove(index);
            let is_cut_short = self.has_faults && self.rng.u32(..8) == 0;
            let is_success = self.apply_write(&write, is_cut_short);
            self.performed_writes.push((write, is_success));
        }
    }

    /// Changes the disk as the contract of [`Write`] allows. Returns whether the write succeeded.
    fn apply_write(&mut self, write: &Write, is_cut_short: bool) -> bool {
        if self.disk.contains_key(&write.file) == (write.offset == 0) {
            return false;
        }
        let mut payload: Vec<u8> = write.to_slices().iter().flat_map(|slice| slice.to_vec()).collect();
        let file = self.disk.entry(write.file).or_default();
        assert!(file.len() as u64 >= write.offset, "{write:?} would leave a hole");
        if !is_cut_short || self.rng.bool() {
            file.truncate(write.offset as usize);
        }
        if is_cut_short {
            payload.truncate(self.rng.usize(..=payload.len()));
        }
        file.extend(payload);
        if is_cut_short && write.offset == 0 && self.rng.bool() {
            self.disk.remove(&write.file);
        }
        !is_cut_short
    }

    fn complete_write(&mut self) {
        if let Some(index) = self.rng.choice(0..self.performed_writes.len()) {
            let (write, is_success) = self.performed_writes.swap_remove(index);
            self.state.complete_write(&write, is_success);
        }
    }

    fn begin_finalization(&mut self, id: MergeId) {
        let is_allowed =
            matches!(self.get_expected_status(id), MergeStatus::New | MergeStatus::Current(Phase::Open));
        let is_accepted = self.state.begin_finalization(id).is_ok();
        assert!(is_accepted == is_allowed || (is_allowed && self.has_faults));
        if is_accepted {
            self.advance_phase(id, Phase::Finalizing);
        }
    }

    fn end_finalization(&mut self, id: MergeId) {
        let times_out = self.has_faults && self.rng.u32(..16) == 0;
        if self.state.has_finalization_work(id) && !times_out {
            return;
        }
        let result = self.state.end_finalization(id);
        assert_eq!(result.is_ok(), self.get_expected_status(id) == MergeStatus::Current(Phase::Finalizing));
        let Ok(partitions) = result else { return };
        self.advance_phase(id, Phase::Finalized);
        let mut block_count = 0;
        for (reduce, partition) in partitions {
            if let Some((maps, len)) = partition.get_status() {
                self.check_partition(PartitionId { merge_id: id, reduce }, &maps, len);
                block_count += maps.len();
            }
        }
        let queued_count =
            self.queued_blocks.keys().filter(|(partition, _)| partition.merge_id == id).count();
        assert!(self.has_faults || block_count == queued_count as u64, "blocks of {id} were lost");
        self.reported_block_count += block_count;
    }

    /// Reads the three files as a reducer does, and compares them with the reported `maps` and `len`.
    fn check_partition(&mut self, partition: PartitionId, maps: &RoaringBitmap, len: u64) {
        let files =
            [FileKind::Data, FileKind::Meta, FileKind::Index].map(|kind| MergedFile { partition, kind });
        let [data, meta, index] = files.map(|file| &self.disk[&file][..]);
        let index = Index::parse(index).unwrap();
        assert_eq!((data.len() as u64, index.data_len()), (len, len));
        let mut remaining_meta = meta;
        let mut remaining_data = data;
        let mut seen_maps = RoaringBitmap::new();
        for chunk_len in index.lengths() {
            let mut chunk = remaining_data.split_off(..chunk_len as usize).unwrap();
            assert!(chunk_len >= MIN_CHUNK_LEN || (chunk_len > 0 && remaining_data.is_empty()));
            let mut chunk_maps = RoaringBitmap::new();
            while let [block_len, map_index, ..] = *chunk {
                assert!(chunk_len - (chunk.len() as u64) < MIN_CHUNK_LEN, "a chunk ends too late");
                let block = chunk.split_off(..block_len.into()).unwrap();
                assert_eq!(block, self.queued_blocks[&(partition, map_index.into())]);
                assert!(seen_maps.insert(map_index.into()), "map {map_index} is merged twice");
                chunk_maps.insert(map_index.into());
            }
            assert!(chunk.is_empty());
            assert_eq!(RoaringBitmap::deserialize_from(&mut remaining_meta).unwrap(), chunk_maps);
        }
        assert!(remaining_meta.is_empty() && !maps.is_empty());
        assert_eq!(seen_maps, *maps);
        self.reported_files.extend(files.map(|file| (file, self.disk[&file].clone())));
    }

    fn remove_merge(&mut self, id: MergeId) {
        let current_id = self.phases.get(&id.shuffle).map(|&(merge, _)| MergeId { merge, ..id });
        if self.rng.bool() {
            self.state.remove_merge(id.shuffle, None).unwrap();
            current_id.into_iter().for_each(|id| self.advance_phase(id, Phase::Removed));
        } else if self.state.remove_merge(id.shuffle, Some(id.merge)).is_ok() {
            assert_ne!(self.get_expected_status(id), MergeStatus::Superseded);
            self.advance_phase(id, Phase::Removed);
        } else {
            assert!(self.get_expected_status(id) == MergeStatus::Superseded || current_id.is_none());
        }
    }

    fn delete_garbage(&mut self) {
        if self.state.take_garbage_flag() {
            self.disk.retain(|file, _| !self.state.is_garbage(file.partition.merge_id));
        }
    }

    /// The stored state is an old one, or is lost. Pushes arrive before recovery has seen the files.
    fn kill_and_restart(&mut self) {
        for write in std::mem::take(&mut self.started_writes) {
            self.apply_write(&write, true);
        }
        self.performed_writes.clear();
        if self.rng.u32(..3) == 0 {
            self.saved = Default::default();
        }
        self.state = create_state(&self.saved.0);
        self.phases = self.saved.1.clone();
        self.phases.retain(|_, (_, phase)| *phase >= Phase::Finalized);
        let reported_files = std::mem::take(&mut self.reported_files);
        let reported_ids: BTreeSet<_> = reported_files.keys().map(|file| file.partition.merge_id).collect();
        reported_ids.into_iter().for_each(|id| self.push_block(id));
        let index_files: Vec<_> =
            self.disk.keys().filter(|file| file.kind == FileKind::Index).copied().collect();
        for file in index_files {
            self.state.restore_finalized(file.partition.merge_id);
            self.advance_phase(file.partition.merge_id, Phase::Finalized);
        }
        self.disk.retain(|file, _| self.state.is_finalized(file.partition.merge_id));
        self.reported_files = reported_files;
    }

    /// Removes every shuffle, and checks that no file and no block remains.
    fn check_removal(&mut self) {
        for (shuffle, (merge, _)) in self.phases.clone() {
            self.state.remove_merge(shuffle, Some(merge)).unwrap();
        }
        self.delete_garbage();
        while !self.started_writes.is_empty() || !self.performed_writes.is_empty() {
            self.perform_write();
            self.complete_write();
        }
        self.delete_garbage();
        assert_eq!(self.disk, BTreeMap::new());
        assert!(!self.state.has_writes());
        assert_eq!((self.state.partition_count(), self.state.get_unwritten_blocks()), Default::default());
        assert_eq!(self.state.get_memory_len(), self.phases.len() * super::SHUFFLE_MEMORY_LEN);
    }
}

#[test]
fn bitmaps_match_the_data_under_any_interleaving() {
    let mut reported_block_count = 0;
    for seed in 0..2000 {
        let mut simulation = Simulation::new(seed);
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            (0..1000).for_each(|_| simulation.run_step());
            simulation.check_removal();
        }));
        assert!(outcome.is_ok(), "seed {seed} failed");
        reported_block_count += simulation.reported_block_count;
    }
    assert!(reported_block_count > 20_000, "only {reported_block_count} blocks were checked");
}

#[test]
fn a_forgotten_removal_still_rejects_pushes_after_a_restart() {
    let mut state = create_state(&Snapshot::default());
    state.set_memory_limit(64 << 20);
    for shuffle in 0..2 * MAX_REMOVED_SHUFFLES as u32 {
        state.remove_merge(shuffle, Some(0)).unwrap();
    }
    let snapshot = state.to_snapshot();
    assert_eq!(snapshot.merges.len(), MAX_REMOVED_SHUFFLES);
    let partition = PartitionId { merge_id: MergeId { shuffle: 0, merge: 0 }, reduce: 0 };
    let block = Block { map_index: 0, bytes: "block".into() };
    assert_eq!(create_state(&snapshot).push_block(partition, block), PushOutcome::Late);
}
