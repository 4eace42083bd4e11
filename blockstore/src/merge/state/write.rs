//! The writes that the state machine requests.

use std::io::IoSlice;

use bytes::Bytes;

use crate::merge::name::MergedFile;

/// The memory of a queued block beyond its bytes: its entry in the queue, and the allocator's header.
const BLOCK_OVERHEAD: usize = 96;

/// A block that has been received completely.
#[derive(Debug)]
pub(crate) struct Block {
    pub(crate) map_index: u32,
    pub(crate) bytes: Bytes,
}

/// A request to make `file` consist of its first `offset` bytes and then `payload`.
///
/// If `offset` is zero, the file must not exist yet. A write that fails may leave any bytes after `offset`.
#[derive(Debug)]
pub(crate) struct Write {
    pub(crate) file: MergedFile,
    pub(crate) offset: u64,
    pub(crate) payload: Payload,
}

#[derive(Debug)]
pub(crate) enum Payload {
    /// For a data file. With no blocks, the write only truncates.
    Blocks(Vec<Block>),
    /// The entire contents of a meta or index file.
    Contents(Vec<u8>),
}

impl Write {
    pub(crate) fn blocks(&self) -> &[Block] {
        match &self.payload {
            Payload::Blocks(blocks) => blocks,
            Payload::Contents(_) => &[],
        }
    }

    /// Returns the bytes of the payload, in order.
    pub(crate) fn to_slices(&self) -> Vec<IoSlice<'_>> {
        match &self.payload {
            Payload::Blocks(blocks) => blocks.iter().map(|block| IoSlice::new(&block.bytes)).collect(),
            Payload::Contents(bytes) => vec![IoSlice::new(bytes)],
        }
    }

    pub(crate) fn get_payload_len(&self) -> usize {
        match &self.payload {
            Payload::Blocks(blocks) => blocks.iter().map(|block| block.bytes.len()).sum(),
            Payload::Contents(bytes) => bytes.len(),
        }
    }
}

/// The number and the memory of some blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct BlockTotals {
    pub(crate) count: usize,
    pub(crate) memory_len: usize,
}

impl BlockTotals {
    pub(super) fn add_blocks(&mut self, blocks: &[Block]) {
        self.count += blocks.len();
        self.memory_len += sum_memory(blocks);
    }

    pub(super) fn subtract_blocks(&mut self, blocks: &[Block]) {
        self.count -= blocks.len();
        self.memory_len -= sum_memory(blocks);
    }
}

fn sum_memory(blocks: &[Block]) -> usize {
    blocks.iter().map(|block| block.bytes.len() + BLOCK_OVERHEAD).sum()
}
