//! A list of block ids, in whatever representation its owner uses.

use crate::block_id::BlockId;

/// The blocks that a reader is going to request. See [`Blocks::announce`](crate::Blocks::announce).
pub trait BlockList: Send + Sync + 'static {
    /// Calls `visit` with each id.
    fn for_each_block(&self, visit: &mut dyn FnMut(BlockId));
}

impl BlockList for Vec<BlockId> {
    fn for_each_block(&self, visit: &mut dyn FnMut(BlockId)) {
        self.iter().copied().for_each(visit);
    }
}
