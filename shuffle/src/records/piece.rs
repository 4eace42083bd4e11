//! The unit in which a reader passes decompressed bytes to a format's decoder.

use std::fmt;

use croupier_blockstore::BlockId;

use super::framing::{Framing, Record};

/// A chunk of the decompressed bytes of one shuffle block. The pieces of a block are consecutive and in order.
#[derive(Clone)]
pub struct Piece {
    /// Contains only complete records.
    pub(crate) bytes: Vec<u8>,
    pub(crate) record_count: usize,
    pub(crate) block: BlockId,
    pub(crate) ends_block: bool,
}

impl Piece {
    /// Returns the bytes. Only the last piece of a block can be empty.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Returns the bytes without copying them.
    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    /// Returns the id of the block, which names its map and partition.
    pub fn block(&self) -> BlockId {
        self.block
    }

    /// Returns whether this is the last piece of its block.
    pub fn ends_block(&self) -> bool {
        self.ends_block
    }

    #[inline]
    pub(crate) fn iter_records(&self, framing: Framing) -> impl Iterator<Item = Record<'_>> {
        let mut remaining = &self.bytes[..];
        std::iter::from_fn(move || framing.read_record(&mut remaining))
    }
}

impl fmt::Debug for Piece {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Piece").field("block", &self.block).field("len", &self.bytes.len()).finish()
    }
}
