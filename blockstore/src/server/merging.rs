//! The traits through which a block server passes on the requests of push-based merge.

use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use croupier_transport::{Failure, MergedBlock, MergedBlockMeta, Reply, TransportClient};
use futures::future::BoxFuture;

use super::source::Blocks;
use crate::files::LocalDirs;
use crate::message::{MergeTarget, PushHeader};

/// The id under which Spark's clients request merged chunks and the merge directories.
pub(super) const MERGER_EXECUTOR_ID: &str = "shuffle-push-merger";

pub(crate) trait MergeService: Send + Sync {
    fn create_handler(self: Arc<Self>, client: &TransportClient) -> Box<dyn MergeHandler>;
}

/// Handles the merge requests of one connection. The server has checked that the connection may access the
/// application of each. Methods run on a network thread and must not block.
pub(crate) trait MergeHandler: Send {
    /// Validates the `shuffle_manager` of an executor with `local_dirs`. If it asks for merging, returns the work
    /// that must follow the executor's registration.
    fn prepare_registration(
        &self,
        app: &str,
        local_dirs: &LocalDirs,
        shuffle_manager: &str,
    ) -> Result<Option<BoxFuture<'static, ()>>, Failure>;

    /// Decides whether to receive a block of `len` bytes.
    fn accept_push(&mut self, header: &PushHeader<'_>, len: u64) -> Result<(), Failure>;

    /// Waits until there is memory for the block that was last accepted.
    fn poll_push_ready(&mut self, cx: &mut Context<'_>) -> Poll<()>;

    /// Returns the `BlockPushReturnCode` for the complete block `bytes`.
    fn receive_push(&mut self, header: &PushHeader<'_>, bytes: Bytes) -> Result<Bytes, Failure>;

    /// Returns the `MergeStatuses`.
    fn finalize_merge(&self, target: &MergeTarget<'_>) -> Result<Reply<Bytes>, Failure>;

    fn remove_merge(&self, target: &MergeTarget<'_>) -> Result<(), Failure>;

    fn read_meta(&self, block: &MergedBlock) -> Result<Reply<MergedBlockMeta>, Failure>;

    /// Returns the merged chunks of `app`. See [`MergedChunkId`](crate::block_id::MergedChunkId) for their ids.
    fn get_chunks(&self, app: &str) -> Result<Arc<dyn Blocks>, Failure>;
}
