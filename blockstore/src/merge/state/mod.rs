//! Every decision about one application's merges. No I/O, threads or clock.
//!
//! The caller passes requests to [`MergeState`], performs the [`Write`]s that it returns in any order, and reports
//! the result of each. Whole blocks are queued, so two pushes to one partition never collide.

mod partition;
mod shuffles;
#[cfg(test)]
mod tests;
mod write;

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use self::partition::Partition;
use self::shuffles::ShuffleTable;
pub(super) use self::shuffles::{MAX_SHUFFLES, MergeStatus, Partitions, Phase, Snapshot};
pub(super) use self::write::{Block, BlockTotals, Write};
use super::config::MergeConfig;
use super::error::{MergeError, check_limit};
use super::name::{MergeId, PartitionId};

/// The maximum number of blocks in one partition. It bounds the time of an insertion, and the meta file.
const MAX_BLOCKS_PER_PARTITION: usize = 1 << 18;
const SHUFFLE_MEMORY_LEN: usize = 128;
/// Blocks are written once the average append would be this long, or when memory is short.
const TARGET_APPEND_LEN: usize = 256 << 10;
/// A batch of writes ends when it has this many bytes. It amortizes the switch to a disk's thread.
const BATCH_LEN: usize = 1 << 20;
const MAX_WRITES_PER_BATCH: usize = 256;
const MAX_WRITES_IN_PROGRESS: usize = 8 * MAX_WRITES_PER_BATCH;

/// The decision about a pushed block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PushOutcome {
    Queued,
    /// The partition already has a block of that map.
    Duplicate,
    /// The merge is finalized or removed.
    Late,
    /// The shuffle has a higher merge id.
    Stale,
    /// A limit has been reached, or the disk has stalled.
    Skipped,
    /// The partition has had too many failed writes.
    Failed,
}

#[derive(Debug)]
pub(super) struct MergeState {
    min_chunk_len: u64,
    max_write_errors: u32,
    /// A quarter is for blocks, and the rest for `partition_memory_len` and the shuffles.
    memory_limit: usize,
    is_stalled: bool,
    shuffles: ShuffleTable,
    /// Partitions that wait for more blocks, longest first.
    waiting: VecDeque<PartitionId>,
    /// Partitions that are to be written now.
    due: VecDeque<PartitionId>,
    /// The blocks in the partitions' queues.
    queued: BlockTotals,
    /// The blocks in the writes that are in progress.
    writing: BlockTotals,
    write_count: usize,
    partition_count: usize,
    partition_memory_len: usize,
    has_garbage: bool,
}

impl MergeState {
    /// Creates a state that has the merges of `snapshot`, and no memory until [`Self::set_memory_limit`].
    pub(super) fn new(config: &MergeConfig, snapshot: &Snapshot) -> Self {
        Self {
            min_chunk_len: config.min_chunk_len,
            max_write_errors: config.max_write_errors,
            memory_limit: 0,
            is_stalled: false,
            shuffles: ShuffleTable::from_snapshot(snapshot),
            waiting: VecDeque::new(),
            due: VecDeque::new(),
            queued: BlockTotals::default(),
            writing: BlockTotals::default(),
            write_count: 0,
            partition_count: 0,
            partition_memory_len: 0,
            has_garbage: false,
        }
    }

    /// Queues the non-empty `block` for the partition `id`, or drops it.
    ///
    /// A full queue does not reject a block, whose memory is already in use. The caller should stop receiving
    /// while [`must_wait`](Self::must_wait) is true.
    pub(super) fn push_block(&mut self, id: PartitionId, block: Block) -> PushOutcome {
        match self.shuffles.get_status(id.merge_id) {
            MergeStatus::Current(Phase::Open) => {}
            MergeStatus::Current(_) => return PushOutcome::Late,
            MergeStatus::Superseded => return PushOutcome::Stale,
            MergeStatus::New if self.advance_merge(id.merge_id, Phase::Open).is_ok() => {}
            MergeStatus::New => return PushOutcome::Skipped,
        }
        let is_blocked = self.is_stalled && self.is_queue_full();
        let has_capacity = !is_blocked && self.get_table_memory_len() <= self.get_table_limit();
        let Some(shuffle) = self.shuffles.get_mut(id.merge_id) else { return PushOutcome::Skipped };
        let (partition, old_memory_len) = match shuffle.partitions.entry(id.reduce) {
            Entry::Occupied(entry) => {
                let memory_len = entry.get().get_memory_len();
                (entry.into_mut(), memory_len)
            }
            Entry::Vacant(entry) if has_capacity => {
                self.partition_count += 1;
                (entry.insert(Partition::new()), 0)
            }
            Entry::Vacant(_) => return PushOutcome::Skipped,
        };
        if partition.error_count() > self.max_write_errors {
            return PushOutcome::Failed;
        } else if partition.contains_map(block.map_index) {
            return PushOutcome::Duplicate;
        } else if !has_capacity || partition.map_count() >= MAX_BLOCKS_PER_PARTITION {
            return PushOutcome::Skipped;
        }
        self.queued.add_blocks(std::slice::from_ref(&block));
        partition.enqueue_block(block);
        self.partition_memory_len += partition.get_memory_len() - old_memory_len;
        if partition.try_schedule(false) {
            self.waiting.push_back(id);
        }
        PushOutcome::Queued
    }

    /// Closes the merge `id` to pushes, and schedules the rest of its writes. Follow it with
    /// [`end_finalization`](Self::end_finalization).
    pub(super) fn begin_finalization(&mut self, id: MergeId) -> Result<(), MergeError> {
        if !matches!(self.shuffles.get_status(id), MergeStatus::New | MergeStatus::Current(Phase::Open)) {
            return Err(MergeError::StaleFinalize(id));
        }
        self.advance_merge(id, Phase::Finalizing)?;
        self.flush_queues();
        for (&reduce, partition) in
            self.shuffles.get_mut(id).into_iter().flat_map(|shuffle| &mut shuffle.partitions)
        {
            if partition.try_schedule(true) {
                self.due.push_back(PartitionId { merge_id: id, reduce });
            }
        }
        Ok(())
    }

    /// Whether the merge `id` is being finalized, and has writes left.
    pub(super) fn has_finalization_work(&mut self, id: MergeId) -> bool {
        self.shuffles.get_mut(id).is_some_and(|shuffle| {
            shuffle.phase() == Phase::Finalizing && shuffle.finished_count < shuffle.partitions.len()
        })
    }

    /// Makes the merge `id` readable, and returns its partitions. Those with writes left have no status.
    pub(super) fn end_finalization(&mut self, id: MergeId) -> Result<Partitions, MergeError> {
        if self.shuffles.get_status(id) != MergeStatus::Current(Phase::Finalizing) {
            return Err(MergeError::StaleFinalize(id));
        }
        self.advance_merge(id, Phase::Finalized)
    }

    /// Records that an index file of the merge `id` exists, which an earlier process must have finalized.
    pub(super) fn restore_finalized(&mut self, id: MergeId) {
        // At the limit on shuffles, the files count as garbage.
        drop(self.advance_merge(id, Phase::Finalized));
    }

    /// Removes the merge `merge` of `shuffle`, or its current merge if that is `None`.
    pub(super) fn remove_merge(&mut self, shuffle: u32, merge: Option<u32>) -> Result<(), MergeError> {
        let id = merge.map(|merge| MergeId { shuffle, merge });
        let Some(id) = id.or_else(|| self.shuffles.find_merge(shuffle)) else { return Ok(()) };
        if self.shuffles.get_status(id) == MergeStatus::Superseded {
            return Err(MergeError::StaleRemove(id));
        }
        self.advance_merge(id, Phase::Removed).map(drop)
    }

    fn advance_merge(&mut self, id: MergeId, phase: Phase) -> Result<Partitions, MergeError> {
        let previous_id = self.shuffles.find_merge(id.shuffle);
        // Recovery does not depend on the share of memory that the application happens to have.
        if previous_id.is_none() && phase != Phase::Finalized {
            let quantity = "the memory of an application's merges, in bytes,";
            check_limit(quantity, self.get_table_memory_len() as u64, self.get_table_limit() as u64)?;
        }
        let released = self.shuffles.advance_merge(id, phase)?;
        self.has_garbage |= previous_id.is_some_and(|previous_id| self.is_garbage(previous_id));
        for partition in released.values() {
            self.queued.subtract_blocks(partition.queue());
            self.partition_memory_len -= partition.get_memory_len();
            self.partition_count -= 1;
        }
        if !released.is_empty() {
            for queue in [&mut self.waiting, &mut self.due] {
                queue.retain(|scheduled| scheduled.merge_id.shuffle != id.shuffle);
                queue.shrink_to(2 * queue.len());
            }
        }
        Ok(released)
    }

    /// Makes every queued block due, however short its append would be.
    pub(super) fn flush_queues(&mut self) {
        self.due.append(&mut self.waiting);
    }

    /// Whether [`start_writes`](Self::start_writes) has anything to do.
    pub(super) fn has_writes(&self) -> bool {
        let target_len = (self.waiting.len() * TARGET_APPEND_LEN).max(BATCH_LEN);
        let has_enough_blocks = self.queued.memory_len >= target_len.min(self.get_queue_limit() / 2);
        self.write_count < MAX_WRITES_IN_PROGRESS
            && (!self.due.is_empty() || (has_enough_blocks && !self.waiting.is_empty()))
    }

    /// Returns the next batch of writes, which may be empty. Report each to [`Self::complete_write`].
    pub(super) fn start_writes(&mut self) -> Vec<Write> {
        let mut writes = Vec::new();
        let mut batch_len = 0;
        let queue = if self.due.is_empty() { &mut self.waiting } else { &mut self.due };
        while batch_len < BATCH_LEN.min(self.memory_limit / 16).max(1)
            && writes.len() < MAX_WRITES_PER_BATCH
            && let Some(id) = queue.pop_front()
        {
            let Some(shuffle) = self.shuffles.get_mut(id.merge_id) else { continue };
            let Some(partition) = shuffle.partitions.get_mut(&id.reduce) else { continue };
            let Some(write) = partition.start_write(id) else {
                shuffle.finished_count += 1;
                continue;
            };
            self.queued.subtract_blocks(write.blocks());
            self.writing.add_blocks(write.blocks());
            batch_len += write.get_payload_len();
            writes.push(write);
        }
        self.write_count += writes.len();
        writes
    }

    pub(super) fn complete_write(&mut self, write: &Write, is_success: bool) {
        self.write_count -= 1;
        self.writing.subtract_blocks(write.blocks());
        self.is_stalled = false;
        let id = write.file.partition;
        // The file may have been created after its merge's files were deleted.
        self.has_garbage |= self.is_garbage(id.merge_id);
        let Some(shuffle) = self.shuffles.get_mut(id.merge_id) else { return };
        let is_finalizing = shuffle.phase() == Phase::Finalizing;
        let Some(partition) = shuffle.partitions.get_mut(&id.reduce) else { return };
        self.partition_memory_len -= partition.get_memory_len();
        if is_success {
            partition.handle_success(write, self.min_chunk_len);
        } else {
            partition.handle_failure(write);
        }
        self.partition_memory_len += partition.get_memory_len();
        shuffle.finished_count += usize::from(partition.is_finished());
        if partition.try_schedule(is_finalizing) {
            if is_finalizing {
                // At the front, so that a finalization that times out has complete partitions to report.
                self.due.push_front(id);
            } else {
                self.waiting.push_back(id);
            }
        }
    }

    pub(super) fn get_status(&self, id: MergeId) -> MergeStatus {
        self.shuffles.get_status(id)
    }

    pub(super) fn is_finalized(&self, id: MergeId) -> bool {
        self.get_status(id) == MergeStatus::Current(Phase::Finalized)
    }

    /// Whether the files of the merge `id` must be deleted.
    pub(super) fn is_garbage(&self, id: MergeId) -> bool {
        !matches!(self.get_status(id), MergeStatus::Current(phase) if phase != Phase::Removed)
    }

    /// Returns whether a file may have become [garbage](Self::is_garbage) since the last call.
    pub(super) fn take_garbage_flag(&mut self) -> bool {
        std::mem::take(&mut self.has_garbage)
    }

    pub(super) fn to_snapshot(&self) -> Snapshot {
        self.shuffles.to_snapshot()
    }

    pub(super) fn set_memory_limit(&mut self, memory_limit: usize) {
        self.memory_limit = memory_limit;
    }

    /// Whether pushes should wait for a write to complete.
    pub(super) fn must_wait(&self) -> bool {
        !self.is_stalled && self.is_queue_full()
    }

    /// If pushes are waiting, skips them instead, until a write completes. Returns whether they were.
    pub(super) fn handle_stall(&mut self) -> bool {
        let was_waiting = self.must_wait();
        self.is_stalled |= was_waiting;
        was_waiting
    }

    pub(super) fn partition_count(&self) -> usize {
        self.partition_count
    }

    pub(super) fn get_unwritten_blocks(&self) -> BlockTotals {
        BlockTotals {
            count: self.queued.count + self.writing.count,
            memory_len: self.queued.memory_len + self.writing.memory_len,
        }
    }

    pub(super) fn get_memory_len(&self) -> usize {
        self.get_unwritten_blocks().memory_len + self.get_table_memory_len()
    }

    fn get_table_memory_len(&self) -> usize {
        self.partition_memory_len + self.shuffles.len() * SHUFFLE_MEMORY_LEN
    }

    /// Waiting blocks make appends longer, but a backlog of started writes only takes memory.
    fn is_queue_full(&self) -> bool {
        let limit = self.get_queue_limit();
        self.get_unwritten_blocks().memory_len > limit || self.writing.memory_len > limit / 4
    }

    fn get_table_limit(&self) -> usize {
        self.memory_limit - self.get_queue_limit()
    }

    fn get_queue_limit(&self) -> usize {
        self.memory_limit / 4
    }
}
