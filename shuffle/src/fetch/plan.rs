//! The list of blocks that one fetcher delivers.

use std::ops::Range;
use std::sync::Arc;

use croupier_blockstore::{BlockId, PartitionRange};

use crate::location::Location;

/// A block to fetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockRequest {
    /// The id of the block.
    pub id: BlockId,
    /// The approximate size in bytes. Zero means that the block is empty, and it is skipped. Any other
    /// wrong hint affects only performance.
    pub size_hint: u64,
}

/// The non-empty blocks of a fetcher. Other modules refer to blocks and locations by their indexes here.
#[derive(Default)]
pub(super) struct FetchPlan {
    pub(super) locations: Vec<Arc<Location>>,
    pub(super) blocks: Vec<PlannedBlock>,
}

#[derive(Clone, Copy)]
pub(super) struct PlannedBlock {
    pub(super) location_index: usize,
    pub(super) request: BlockRequest,
}

impl FetchPlan {
    /// Adds `location` and its non-empty `requests`, and returns the indexes of the added blocks.
    pub(super) fn add_location(&mut self, location: Location, requests: Vec<BlockRequest>) -> Range<usize> {
        let location_index = self.locations.len();
        let first_block_index = self.blocks.len();
        self.locations.push(Arc::new(location));
        let non_empty = requests.into_iter().filter(|request| request.size_hint > 0);
        self.blocks.extend(non_empty.map(|request| PlannedBlock { location_index, request }));
        first_block_index..self.blocks.len()
    }

    pub(super) fn get_location(&self, block_index: usize) -> &Arc<Location> {
        &self.locations[self.blocks[block_index].location_index]
    }
}

/// Replaces each run of adjacent partitions of one map with a range of at most `max_bytes`.
pub(super) fn merge_adjacent_requests(requests: &mut Vec<BlockRequest>, max_bytes: u64) {
    requests.dedup_by(|next, run| {
        let Some(merged) = merge_requests(*run, *next).filter(|merged| merged.size_hint <= max_bytes) else {
            return false;
        };
        *run = merged;
        true
    });
}

/// Returns the range that covers both requests, if `run` is not empty and `next` directly follows it.
fn merge_requests(run: BlockRequest, next: BlockRequest) -> Option<BlockRequest> {
    let PartitionRange { shuffle, map, partitions } = run.id.partition_range()?;
    let next_range = next.id.partition_range()?;
    let is_adjacent = shuffle == next_range.shuffle
        && map == next_range.map
        && partitions.end == next_range.partitions.start;
    (is_adjacent && run.size_hint > 0).then_some(BlockRequest {
        id: BlockId::ShuffleBatch { shuffle, map, start: partitions.start, end: next_range.partitions.end },
        size_hint: run.size_hint.saturating_add(next.size_hint),
    })
}
