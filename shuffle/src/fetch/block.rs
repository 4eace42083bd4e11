//! A block that a fetcher has delivered.

use std::sync::Arc;

use croupier_blockstore::BlockId;
use croupier_transport::ManagedBuffer;

use super::remote::MemoryPermit;
use crate::location::Location;

/// A block in its stored form. Dropping it releases its memory, or removes its temporary file.
#[derive(Debug)]
pub struct FetchedBlock {
    pub(super) id: BlockId,
    pub(super) location: Arc<Location>,
    pub(super) buffer: ManagedBuffer,
    /// The index in the fetcher's plan.
    pub(super) block_index: usize,
    /// `None` for a local block. Declared after `buffer`, so that the memory is freed before it is released.
    pub(super) permit: Option<MemoryPermit>,
}

impl FetchedBlock {
    /// Returns the requested id, or a range if adjacent partitions were merged.
    pub fn id(&self) -> BlockId {
        self.id
    }

    /// Returns the location that the block was read from.
    pub fn location(&self) -> &Location {
        &self.location
    }

    /// Returns the bytes. A clone that outlives the block is no longer counted against the limits.
    pub fn buffer(&self) -> &ManagedBuffer {
        &self.buffer
    }

    /// Returns whether the block was read from the executor's own files, and not over the network.
    pub fn is_local(&self) -> bool {
        self.permit.is_none()
    }
}
