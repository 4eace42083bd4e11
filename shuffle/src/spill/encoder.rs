//! Encoding records as compressed blocks.

use crate::codec::{CompressionHistory, Compressor};
use crate::error::{Result, ShuffleError};
use crate::records::{Framing, Record};
use crate::resources::TaskResources;

/// A destination for compressed blocks. A spill file and a map output require partition order.
pub(crate) trait BlockSink {
    fn write_block(&mut self, partition: u32, block: &[u8]) -> Result<()>;
}

/// Frames records, and compresses them one block at a time.
pub(crate) struct BlockEncoder {
    compressor: Compressor,
    pub(crate) framing: Framing,
    /// The maximum uncompressed size of a block.
    pub(crate) block_size: usize,
    /// The uncompressed bytes of the incomplete block, which belong to `partition`.
    pending: Vec<u8>,
    partition: u32,
    /// Makes [`Self::flush`] write blocks as they are. Change it only while no block is incomplete.
    pub(super) skips_compression: bool,
}

impl BlockEncoder {
    pub(crate) fn new(resources: &TaskResources, framing: Framing) -> Result<Self> {
        let codec = resources.codec;
        let compressor = Compressor::new(codec, resources.zstd_level).map_err(ShuffleError::Compress)?;
        Ok(Self {
            compressor,
            framing,
            block_size: codec.block_size(),
            pending: Vec::new(),
            partition: 0,
            skips_compression: false,
        })
    }

    /// Appends `record` to `partition`, and writes each completed block to `sink`.
    #[inline]
    pub(crate) fn write_record(
        &mut self,
        sink: &mut dyn BlockSink,
        partition: u32,
        record: Record<'_>,
    ) -> Result<()> {
        if partition == self.partition
            && self.pending.len() + self.framing.framed_len(record) <= self.block_size
        {
            self.framing.write_record(&mut self.pending, record);
            return Ok(());
        }
        // A combiner can exceed the limit although each of its inputs was within it.
        record.check_len()?;
        self.flush(sink)?;
        self.partition = partition;
        self.framing.write_header(&mut self.pending, record);
        self.write_bytes(sink, partition, record.key)?;
        self.write_bytes(sink, partition, record.value)
    }

    /// Appends `bytes` to `partition` without framing.
    #[inline]
    pub(crate) fn write_bytes(
        &mut self,
        sink: &mut dyn BlockSink,
        partition: u32,
        mut bytes: &[u8],
    ) -> Result<()> {
        if partition != self.partition {
            self.flush(sink)?;
            self.partition = partition;
        }
        while let Some(chunk) = bytes.split_off(..self.block_size - self.pending.len()) {
            self.pending.extend_from_slice(chunk);
            self.flush(sink)?;
        }
        self.pending.extend_from_slice(bytes);
        Ok(())
    }

    /// Appends `bytes`, which must not be empty, to `partition` in blocks that contain no other data. They are
    /// stored uncompressed if `history` predicts no gain.
    #[cfg_attr(not(feature = "arrow"), expect(dead_code, reason = "only Arrow has columns"))]
    pub(crate) fn write_column(
        &mut self,
        sink: &mut dyn BlockSink,
        partition: u32,
        bytes: &[u8],
        history: &mut CompressionHistory,
    ) -> Result<()> {
        self.flush(sink)?;
        // The blocks get equal sizes, so that each is a fair sample for `history`.
        let block_len = bytes.len().div_ceil(bytes.len().div_ceil(self.block_size));
        for chunk in bytes.chunks(block_len) {
            let block = self.compressor.compress_or_store(chunk, history).map_err(ShuffleError::Compress)?;
            sink.write_block(partition, block)?;
        }
        Ok(())
    }

    /// Compresses the incomplete block, if any, and writes it to `sink`.
    pub(crate) fn flush(&mut self, sink: &mut dyn BlockSink) -> Result<()> {
        if !self.pending.is_empty() {
            let block = if self.skips_compression {
                &self.pending
            } else {
                self.compressor.compress(&self.pending).map_err(ShuffleError::Compress)?
            };
            sink.write_block(self.partition, block)?;
            self.pending.clear();
        }
        Ok(())
    }

    /// Compresses `bytes`, at most `block_size` of them, as one block.
    pub(crate) fn compress_block<'a>(&'a mut self, bytes: &'a [u8]) -> Result<&'a [u8]> {
        self.compressor.compress(bytes).map_err(ShuffleError::Compress)
    }
}
