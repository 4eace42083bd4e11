//! Joins unordered runs by partition, without decompressing them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::encoder::BlockSink;
use super::file::RunReader;
use crate::error::Result;

/// Writes the blocks of spilled runs to a sink, ordered by partition and then by run. Blocks that are written to it
/// form the last run.
pub(super) struct Concatenation<'a> {
    runs: Vec<RunReader>,
    /// The partition of each run's current block, with the run's index.
    heads: BinaryHeap<Reverse<(u32, usize)>>,
    sink: &'a mut dyn BlockSink,
}

impl<'a> Concatenation<'a> {
    pub(super) fn new(mut runs: Vec<RunReader>, sink: &'a mut dyn BlockSink) -> Result<Self> {
        let mut heads = BinaryHeap::new();
        for (run_index, run) in runs.iter_mut().enumerate() {
            heads.extend(run.advance()?.map(|partition| Reverse((partition, run_index))));
        }
        Ok(Self { runs, heads, sink })
    }

    pub(super) fn finish(mut self) -> Result<()> {
        self.copy_blocks(u32::MAX)
    }

    /// Copies the spilled blocks of all partitions up to `last_partition`, inclusive.
    fn copy_blocks(&mut self, last_partition: u32) -> Result<()> {
        while let Some(&Reverse((partition, run_index))) = self.heads.peek()
            && partition <= last_partition
        {
            self.heads.pop();
            let run = &mut self.runs[run_index];
            self.sink.write_block(partition, run.block())?;
            self.heads.extend(run.advance()?.map(|partition| Reverse((partition, run_index))));
        }
        Ok(())
    }
}

impl BlockSink for Concatenation<'_> {
    fn write_block(&mut self, partition: u32, block: &[u8]) -> Result<()> {
        self.copy_blocks(partition)?;
        self.sink.write_block(partition, block)
    }
}
