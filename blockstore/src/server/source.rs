//! The traits through which a block server reads its blocks.

use std::sync::{Arc, Weak};
use std::time::Instant;

use croupier_transport::{ManagedBuffer, Reply};

use crate::block_id::BlockId;
use crate::block_list::BlockList;
use crate::corruption::CorruptionCause;
use crate::executor_id::ExecutorId;
use crate::files::{ChecksumAlgorithm, FileName, LocalDirs};

/// The executors that a [`BlockServer`](crate::BlockServer) serves.
///
/// Methods run on network threads and must not block. Any [`Blocks`] that is `Clone` is a source
/// that serves its own blocks for every executor id.
pub trait BlockSource: Send + Sync + 'static {
    /// Returns the blocks of `executor`, or `None` if it is unknown. Called once for each request.
    fn executor(&self, executor: &ExecutorId) -> Option<Arc<dyn Blocks>>;

    /// Records that `executor` stores its files in `dirs`. The default rejects the request.
    fn register(&self, executor: ExecutorId, dirs: LocalDirs) -> Reply<()> {
        let _ = (executor, dirs);
        Reply::refuse("this server does not support RegisterExecutor")
    }
}

/// The blocks of one executor. Methods run on network threads and must not block.
pub trait Blocks: Send + Sync + 'static {
    /// Returns block `id`, or a failure that gives the reason.
    fn block(&self, id: BlockId) -> Reply<ManagedBuffer>;

    /// Returns block `id`. May reuse a file validation performed after `request_time`.
    fn block_as_of(&self, id: BlockId, request_time: Instant) -> Reply<ManagedBuffer> {
        let _ = request_time;
        self.block(id)
    }

    /// Announces that the ids in `blocks` are going to be requested, unless that list is dropped first. A source
    /// can use this to read neighbouring blocks together. The default does nothing.
    fn announce(&self, blocks: Weak<dyn BlockList>) {
        let _ = blocks;
    }

    /// Determines why block `id` was corrupt, given the `checksum` that its reader computed with
    /// `algorithm`. The default returns [`CorruptionCause::Unknown`].
    fn diagnose(&self, id: BlockId, algorithm: ChecksumAlgorithm, checksum: u32) -> Reply<CorruptionCause> {
        let _ = (id, algorithm, checksum);
        Reply::ok(CorruptionCause::Unknown)
    }

    /// Deletes `files` at a peer's request, and returns how many existed. The default rejects the request.
    fn remove(&self, files: Vec<FileName>) -> Reply<u32> {
        let _ = files;
        Reply::refuse("this server does not support RemoveBlocks")
    }

    /// Returns the directories that a reader on this host may read directly. The default is `None`.
    fn shared_dirs(&self) -> Option<&LocalDirs> {
        None
    }
}

impl<B: Blocks + Clone> BlockSource for B {
    fn executor(&self, _: &ExecutorId) -> Option<Arc<dyn Blocks>> {
        Some(Arc::new(self.clone()))
    }
}
