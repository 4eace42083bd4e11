//! The list of blocks that a reader reads.

use std::ops::Range;

use croupier_blockstore::files::ChecksumAlgorithm;
use croupier_blockstore::{BlockId, PartitionRange};
use foldhash::HashMap;

use super::context::ReadContext;
use crate::error::{Result, ShuffleError};
use crate::fetch::BlockRequest;
use crate::location::Location;
use crate::tracker::{Encoding, MapStatus};

/// The blocks that one reader reads: the id, location, exact size and optional checksum of each.
///
/// [`Shuffle::reader`](crate::Shuffle::reader) builds a plan from the tracker. An engine that tracks map
/// outputs in its own scheduler builds one itself, and passes it to
/// [`Shuffle::reader_of_plan`](crate::Shuffle::reader_of_plan).
///
/// ```
/// use croupier_blockstore::BlockId;
/// use croupier_shuffle::ReadPlan;
/// use croupier_shuffle::fetch::Location;
/// use croupier_transport::PeerAddr;
///
/// let location = Location::new("executor-1", PeerAddr::new("127.0.0.1", 7337));
/// let mut plan = ReadPlan::new();
/// plan.add_block(BlockId::Shuffle { shuffle: 0, map: 7, reduce: 3 }, &location, 4096, None)?;
/// # Ok::<(), croupier_shuffle::ShuffleError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReadPlan {
    /// In insertion order, which is the order in which local outputs are read.
    outputs: Vec<PlannedOutput>,
    /// Maps a shuffle id and a map id to an index into `outputs`.
    output_indexes: HashMap<(u32, u64), usize>,
}

/// The planned blocks of one map output.
#[derive(Clone, Debug, PartialEq, Eq)]
struct PlannedOutput {
    shuffle_id: u32,
    map_id: u64,
    location: Location,
    /// Set if the output was planned from its status. Unlisted partitions between `blocks` are then empty.
    status: Option<StatusSummary>,
    /// Sorted by partition.
    blocks: Vec<PlannedBlock>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct StatusSummary {
    map_index: u32,
    encoding: Encoding,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PlannedBlock {
    pub(super) partition: u32,
    pub(super) size: u64,
    pub(super) checksum: Option<(ChecksumAlgorithm, u32)>,
}

impl ReadPlan {
    /// Creates an empty plan.
    pub fn new() -> Self {
        Self::default()
    }

    /// Creates a plan for the blocks of `partitions` in each of `statuses`.
    ///
    /// The reader also checks that each map used its codec, encryption key, format and partition count.
    ///
    /// # Errors
    ///
    /// [`ShuffleError::Invalid`] if two statuses of one shuffle have the same map id.
    pub fn from_statuses<'a>(
        statuses: impl IntoIterator<Item = &'a MapStatus>,
        partitions: Range<u32>,
    ) -> Result<Self, ShuffleError> {
        let mut plan = Self::new();
        for status in statuses {
            let header = status.header();
            let key = (header.shuffle_id, header.map_id);
            if let Some(other_index) = plan.output_indexes.insert(key, plan.outputs.len())
                && let Some(other) = plan.outputs[other_index].status
            {
                return Err(ShuffleError::Invalid(format!(
                    "map {} of shuffle {} has the same map id as map {}",
                    header.map_index, header.shuffle_id, other.map_index
                )));
            }
            let blocks = status.blocks(partitions.clone()).map(|block| PlannedBlock {
                partition: block.partition,
                size: block.size,
                checksum: header.checksum_algorithm.zip(block.checksum),
            });
            plan.outputs.push(PlannedOutput {
                shuffle_id: header.shuffle_id,
                map_id: header.map_id,
                location: header.location.clone(),
                status: Some(StatusSummary { map_index: header.map_index, encoding: header.encoding }),
                blocks: blocks.collect(),
            });
        }
        Ok(plan)
    }

    /// Adds the block `id` at `location`. The reader verifies that it has exactly `size` stored bytes, and
    /// that they match `checksum` if one is given.
    ///
    /// Consecutive partitions of one map are fetched as one range. A block with `size` 0 is not fetched, but
    /// listing it keeps such a range contiguous.
    ///
    /// # Errors
    ///
    /// [`ShuffleError::Invalid`] if `id` is not a [`BlockId::Shuffle`] or is already in the plan, or if its
    /// map output is already planned from a status or at another location.
    pub fn add_block(
        &mut self,
        id: BlockId,
        location: &Location,
        size: u64,
        checksum: Option<(ChecksumAlgorithm, u32)>,
    ) -> Result<(), ShuffleError> {
        let reject = |reason| Err(ShuffleError::Invalid(format!("cannot add {id} to a read plan: {reason}")));
        let BlockId::Shuffle { shuffle: shuffle_id, map: map_id, reduce: partition } = id else {
            return reject("it is not the block of a single partition");
        };
        let output_index = *self.output_indexes.entry((shuffle_id, map_id)).or_insert_with(|| {
            let location = location.clone();
            self.outputs.push(PlannedOutput {
                shuffle_id,
                map_id,
                location,
                status: None,
                blocks: Vec::new(),
            });
            self.outputs.len() - 1
        });
        let output = &mut self.outputs[output_index];
        if output.status.is_some() || output.location != *location {
            return reject("its map output is already planned from a status or at another location");
        }
        let Err(index) = output.blocks.binary_search_by_key(&partition, |block| block.partition) else {
            return reject("it is already in the plan");
        };
        output.blocks.insert(index, PlannedBlock { partition, size, checksum });
        Ok(())
    }

    /// Checks that every block belongs to the shuffle of `context`, and can be decoded with its settings.
    pub(super) fn validate(&self, context: &ReadContext) -> Result<()> {
        let dependency = &context.dependency;
        for PlannedOutput { shuffle_id, map_id, status, blocks, .. } in &self.outputs {
            let message = if *shuffle_id != dependency.shuffle_id {
                format!(
                    "a read plan for shuffle {} has blocks of shuffle {shuffle_id}",
                    dependency.shuffle_id
                )
            } else if let Some(status) = status.filter(|status| status.encoding != context.encoding) {
                format!(
                    "map {} of shuffle {shuffle_id} was written with {:?}, but is read with {:?}",
                    status.map_index, status.encoding, context.encoding
                )
            } else if let Some(last) =
                blocks.last().filter(|last| last.partition >= dependency.partition_count)
            {
                format!(
                    "a read plan has partition {} of map id {map_id}, but shuffle {shuffle_id} has {} partitions",
                    last.partition, dependency.partition_count
                )
            } else {
                continue;
            };
            return Err(ShuffleError::Invalid(message));
        }
        Ok(())
    }

    /// Returns the fetcher's requests, grouped by location.
    pub(super) fn to_requests(&self) -> Vec<(Location, Vec<BlockRequest>)> {
        let mut requests = HashMap::<&Location, Vec<_>>::default();
        for output in &self.outputs {
            output.append_requests(requests.entry(&output.location).or_default());
        }
        requests.into_iter().map(|(location, requests)| (location.clone(), requests)).collect()
    }

    /// Returns the planned blocks within `id`, which may be a range of partitions.
    pub(super) fn find_blocks(&self, id: BlockId) -> &[PlannedBlock] {
        let Some(PartitionRange { shuffle, map, partitions }) = id.partition_range() else { return &[] };
        let Some(&output_index) = self.output_indexes.get(&(shuffle, map)) else { return &[] };
        let blocks = &self.outputs[output_index].blocks;
        let find_index = |partition| blocks.partition_point(|block| block.partition < partition);
        &blocks[find_index(partitions.start)..find_index(partitions.end)]
    }
}

impl PlannedOutput {
    /// Appends a request for each block. A gap that is known to be empty gets one request of size 0, so that
    /// the fetcher can merge the blocks on both sides of it.
    fn append_requests(&self, requests: &mut Vec<BlockRequest>) {
        let Self { shuffle_id: shuffle, map_id: map, .. } = *self;
        let mut previous_end = None;
        for &PlannedBlock { partition, size, .. } in &self.blocks {
            if let Some(start) = previous_end
                && start < partition
                && self.status.is_some()
            {
                let id = BlockId::ShuffleBatch { shuffle, map, start, end: partition };
                requests.push(BlockRequest { id, size_hint: 0 });
            }
            let id = BlockId::Shuffle { shuffle, map, reduce: partition };
            requests.push(BlockRequest { id, size_hint: size });
            previous_end = Some(partition + 1);
        }
    }
}
