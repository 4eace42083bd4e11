//! Compressed blocks that are buffered in memory until they can be written in partition order.

use super::slabs::{SlabRange, Slabs};
use crate::error::Result;
use crate::spill::BlockSink;

/// The memory charged for listing one block. A `Vec` allocates four elements on its first push.
const BYTES_PER_BLOCK: usize = 4 * size_of::<SlabRange>();

pub(crate) struct BlockBuffer {
    slabs: Slabs,
    /// The blocks of each partition, in insertion order.
    partition_blocks: Vec<Vec<SlabRange>>,
    memory_size: usize,
}

impl BlockBuffer {
    /// The memory use of an empty partition.
    pub(crate) const BYTES_PER_PARTITION: usize = size_of::<Vec<SlabRange>>();

    pub(crate) fn new(partition_count: u32) -> Self {
        let partition_blocks = vec![Vec::new(); partition_count as usize];
        Self { slabs: Slabs::default(), partition_blocks, memory_size: 0 }
    }

    #[inline]
    pub(crate) fn memory_size(&self) -> usize {
        self.memory_size
    }

    /// Writes each partition's blocks to `sink`, and frees them. Calls `finish_partition` after each
    /// partition, so that the caller can append data that it has not compressed yet.
    pub(crate) fn drain(
        &mut self,
        sink: &mut dyn BlockSink,
        mut finish_partition: impl FnMut(u32, &mut dyn BlockSink) -> Result<()>,
    ) -> Result<()> {
        let slabs = std::mem::take(&mut self.slabs);
        self.memory_size = 0;
        for (partition, blocks) in (0..).zip(&mut self.partition_blocks) {
            for range in std::mem::take(blocks) {
                sink.write_block(partition, slabs.get(range))?;
            }
            finish_partition(partition, sink)?;
        }
        Ok(())
    }
}

impl BlockSink for BlockBuffer {
    /// Accepts partitions in any order.
    fn write_block(&mut self, partition: u32, block: &[u8]) -> Result<()> {
        let previous_slabs_size = self.slabs.memory_size();
        let (range, bytes) = self.slabs.allocate(block.len())?;
        bytes.copy_from_slice(block);
        self.partition_blocks[partition as usize].push(range);
        self.memory_size =
            self.memory_size + BYTES_PER_BLOCK + self.slabs.memory_size() - previous_slabs_size;
        Ok(())
    }
}
