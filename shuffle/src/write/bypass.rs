//! The buffer of the bypass writer. Each partition is buffered separately, so no sort is needed.

use std::fmt;

use prefetch_index::prefetch_index;

use super::blocks::BlockBuffer;
use crate::error::Result;
use crate::records::Record;
use crate::spill::{BlockEncoder, BlockSink, RecordBuffer, Spillable};

const MIN_PENDING_CAPACITY: usize = 64;

/// Compresses each block as soon as it is full, so buffered records use their compressed size.
pub(crate) struct BypassBuffer {
    /// The uncompressed bytes of each partition's incomplete block.
    pending: Vec<Vec<u8>>,
    /// The total capacity of `pending`.
    pending_capacity: usize,
    blocks: BlockBuffer,
}

impl BypassBuffer {
    /// The memory use of an empty partition.
    pub(crate) const BYTES_PER_PARTITION: usize = size_of::<Vec<u8>>() + BlockBuffer::BYTES_PER_PARTITION;

    pub(crate) fn new(partition_count: u32) -> Self {
        let pending = vec![Vec::new(); partition_count as usize];
        Self { pending, pending_capacity: 0, blocks: BlockBuffer::new(partition_count) }
    }

    /// Appends `bytes` to `partition` without framing.
    pub(crate) fn append_bytes(
        &mut self,
        partition: u32,
        bytes: &[u8],
        encoder: &mut BlockEncoder,
    ) -> Result<()> {
        let pending = &mut self.pending[partition as usize];
        let mut remaining = bytes;
        while let Some(chunk) = remaining.split_off(..encoder.block_size - pending.len()) {
            let full_block = if pending.is_empty() {
                chunk
            } else {
                self.pending_capacity += extend_pending(pending, chunk);
                &pending[..]
            };
            self.blocks.write_block(partition, encoder.compress_block(full_block)?)?;
            pending.clear();
        }
        self.pending_capacity += extend_pending(pending, remaining);
        Ok(())
    }
}

/// Appends `bytes` to `pending`, and returns the increase in its capacity. The capacity is a power of two, as
/// the block size is, so it never exceeds the block size.
fn extend_pending(pending: &mut Vec<u8>, bytes: &[u8]) -> usize {
    let previous_capacity = pending.capacity();
    let new_len = pending.len() + bytes.len();
    if new_len > previous_capacity {
        pending.reserve_exact(new_len.next_power_of_two().max(MIN_PENDING_CAPACITY) - pending.len());
    }
    pending.extend_from_slice(bytes);
    pending.capacity() - previous_capacity
}

impl RecordBuffer for BypassBuffer {
    #[inline]
    fn insert(&mut self, partition: u32, record: Record<'_>, encoder: &mut BlockEncoder) -> Result<()> {
        let pending = &mut self.pending[partition as usize];
        let framed_len = encoder.framing.framed_len(record);
        if pending.len() + framed_len <= pending.capacity() {
            encoder.framing.write_record(pending, record);
            // The buffers of all partitions exceed the CPU cache, but their next cache lines fit.
            for offset in [framed_len.min(64), framed_len.min(128)] {
                prefetch_index(&*pending, pending.len() + offset);
            }
            return Ok(());
        }
        let mut header = Vec::new();
        encoder.framing.write_header(&mut header, record);
        [&header, record.key, record.value]
            .iter()
            .try_for_each(|bytes| self.append_bytes(partition, bytes, encoder))
    }

    #[inline]
    fn is_full(&self) -> bool {
        false
    }
}

impl Spillable for BypassBuffer {
    #[inline]
    fn memory_size(&self) -> usize {
        self.pending_capacity + self.blocks.memory_size()
    }

    fn drain(&mut self, encoder: &mut BlockEncoder, sink: &mut dyn BlockSink) -> Result<()> {
        self.pending_capacity = 0;
        self.blocks.drain(sink, |partition, sink| {
            let pending = std::mem::take(&mut self.pending[partition as usize]);
            if pending.is_empty() {
                return Ok(());
            }
            sink.write_block(partition, encoder.compress_block(&pending)?)
        })
    }
}

impl fmt::Debug for BypassBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BypassBuffer").field("memory_size", &self.memory_size()).finish_non_exhaustive()
    }
}
