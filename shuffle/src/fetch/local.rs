//! Opens the blocks that are not fetched over the network, one at a time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};

use croupier_blockstore::{BlockList, Blocks, LocalBlocks};
use croupier_transport::{ManagedBuffer, Reply};
use futures::FutureExt;

use super::plan::FetchPlan;
use super::resources::FetchResources;
use crate::error::fetch::FetchErrorKind;

/// The local executor's blocks, and those that fail as [`FetchErrorKind::Unreachable`].
#[derive(Default)]
pub(super) struct LocalQueue {
    block_indexes: VecDeque<usize>,
    /// The block that is waiting for its disk.
    pending_open: Option<(usize, Reply<ManagedBuffer>)>,
    /// The blocks that remained when the first one missed the page cache.
    announced: Option<Arc<dyn BlockList>>,
}

impl LocalQueue {
    pub(super) fn add_blocks(&mut self, block_indexes: impl IntoIterator<Item = usize>) {
        self.block_indexes.extend(block_indexes);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.block_indexes.is_empty() && self.pending_open.is_none()
    }

    /// Opens the next block, and returns its index in `plan` with the result.
    pub(super) fn poll_block(
        &mut self,
        cx: &mut Context<'_>,
        resources: &FetchResources,
        plan: &FetchPlan,
    ) -> Poll<Option<(usize, Result<ManagedBuffer, FetchErrorKind>)>> {
        // Opening a file may need the runtime, and the consumer may be on any thread.
        let _runtime_guard = resources.runtime.enter();
        let (block_index, reply) = match self.pending_open.take() {
            Some(pending_open) => pending_open,
            None => {
                let Some(block_index) = self.block_indexes.pop_front() else { return Poll::Ready(None) };
                let Some(blocks) = resources.get_local_blocks(plan.get_location(block_index)) else {
                    return Poll::Ready(Some((block_index, Err(FetchErrorKind::Unreachable))));
                };
                let reply = blocks.block(plan.blocks[block_index].request.id);
                if matches!(reply, Reply::Later(_)) && self.announced.is_none() {
                    self.announce_blocks(blocks, plan);
                }
                (block_index, reply)
            }
        };
        let result = match reply {
            Reply::Now(result) => result,
            Reply::Later(mut future) => match future.poll_unpin(cx) {
                Poll::Ready(result) => result,
                Poll::Pending => {
                    self.pending_open = Some((block_index, Reply::Later(future)));
                    return Poll::Pending;
                }
            },
        };
        Poll::Ready(Some((block_index, result.map_err(FetchErrorKind::Local))))
    }

    /// Lets the disk read the remaining blocks together with their neighbours, which other readers request.
    fn announce_blocks(&mut self, blocks: &LocalBlocks, plan: &FetchPlan) {
        let ids: Vec<_> = self.block_indexes.iter().map(|&index| plan.blocks[index].request.id).collect();
        blocks.announce(Arc::downgrade(self.announced.insert(Arc::new(ids))));
    }
}
