//! The blocks that open streams are going to request, by map output.
//!
//! A list is indexed only when a read misses the page cache, so cached blocks cost nothing here.

use std::ops::Range;
use std::sync::Weak;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::output::OutputKey;
use crate::block_list::BlockList;

/// About 8 to 24 MiB. Blocks over the limit are read without their neighbours.
const MAX_INDEXED_BLOCKS: usize = 1 << 18;
const MIN_PRUNE_INTERVAL: usize = 1 << 10;

#[derive(Debug, Default)]
pub(super) struct Announcements {
    /// Each list with its executor. Network threads take only this lock.
    unindexed: Mutex<Vec<(u64, Weak<dyn BlockList>)>>,
    index: Mutex<BlockIndex>,
}

#[derive(Debug, Default)]
struct BlockIndex {
    outputs: HashMap<OutputKey, Vec<AnnouncedBlock>>,
    block_count: usize,
    /// Blocks offered since the last pruning, which is spread over them.
    offered_count: usize,
}

#[derive(Debug)]
struct AnnouncedBlock {
    partitions: Range<u32>,
    list: Weak<dyn BlockList>,
}

impl Announcements {
    pub(super) fn add(&self, executor: u64, list: Weak<dyn BlockList>) {
        let mut unindexed = self.unindexed.lock();
        if unindexed.len() == unindexed.capacity() {
            unindexed.retain(|(_, list)| list.strong_count() > 0);
            let live_count = unindexed.len();
            unindexed.reserve(live_count);
        }
        unindexed.push((executor, list));
    }

    /// Returns the announced blocks of the output `key`. It may take milliseconds, so call it from a disk job.
    pub(super) fn get_blocks(&self, key: OutputKey) -> Vec<Range<u32>> {
        let mut index = self.index.lock();
        let unindexed = std::mem::take(&mut *self.unindexed.lock());
        for (executor, list) in unindexed {
            index.insert_list(executor, &list);
        }
        let blocks = index.outputs.get(&key).into_iter().flatten();
        blocks.filter(|block| block.is_live()).map(|block| block.partitions.clone()).collect()
    }

    /// Removes the blocks of the output `key` for which `was_read` is true, so that they are not read again.
    pub(super) fn remove_blocks(&self, key: OutputKey, was_read: impl Fn(&Range<u32>) -> bool) {
        let index = &mut *self.index.lock();
        let Some(blocks) = index.outputs.get_mut(&key) else { return };
        index.block_count -=
            blocks.extract_if(.., |block| !block.is_live() || was_read(&block.partitions)).count();
        if blocks.is_empty() {
            index.outputs.remove(&key);
        }
        if index.outputs.is_empty() {
            *index = BlockIndex::default();
        }
    }
}

impl BlockIndex {
    fn insert_list(&mut self, executor: u64, list: &Weak<dyn BlockList>) {
        let Some(blocks) = list.upgrade() else { return };
        if self.offered_count > MIN_PRUNE_INTERVAL.max(self.block_count / 2) {
            self.prune();
        }
        blocks.for_each_block(&mut |id| {
            self.offered_count += 1;
            if let Some(range) = id.partition_range().filter(|_| self.block_count < MAX_INDEXED_BLOCKS) {
                let key = OutputKey { executor, shuffle: range.shuffle, map: range.map };
                let blocks = self.outputs.entry(key).or_insert_with(|| Vec::with_capacity(1));
                blocks.push(AnnouncedBlock { partitions: range.partitions, list: list.clone() });
                self.block_count += 1;
            }
        });
    }

    /// Removes the blocks of lists that have been dropped.
    fn prune(&mut self) {
        self.outputs.retain(|_, blocks| {
            blocks.retain(AnnouncedBlock::is_live);
            blocks.shrink_to(2 * blocks.len());
            !blocks.is_empty()
        });
        self.block_count = self.outputs.values().map(Vec::len).sum();
        self.offered_count = 0;
    }
}

impl AnnouncedBlock {
    fn is_live(&self) -> bool {
        self.list.strong_count() > 0
    }
}
