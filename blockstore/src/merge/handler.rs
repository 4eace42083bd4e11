//! Converts the merge requests of one connection into calls to their application.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use croupier_transport::{Failure, MemoryCharge, MergedBlock, MergedBlockMeta, Reply, TransportClient};
use futures::FutureExt;
use futures::future::BoxFuture;

use super::application::Application;
use super::error::{MergeError, check_limit, to_unsigned};
use super::layout::MergeLayout;
use super::name::{MergeId, PartitionId};
use super::reader::{MergedChunks, read_meta};
use super::state::{Block, PushOutcome};
use super::table::AppTable;
use crate::files::LocalDirs;
use crate::message::{BlockMessage, MergeTarget, PushHeader};
use crate::server::Blocks;
use crate::server::merging::{MergeHandler, MergeService};

/// `BlockPushReturnCode` with the code 0 and an empty block id.
const SUCCESS_RESPONSE: &[u8] = &[18, 0, 0, 0, 0, 0];
/// The `shuffleMergeId` with which `RemoveShuffleMerge` names the current merge.
const CURRENT_MERGE: i32 = -1;

/// The codes of `BlockPushReturnCode` other than success.
#[derive(Clone, Copy)]
enum ReturnCode {
    /// The client stops pushing that map's blocks.
    TooLate = 1,
    /// The client skips the block and continues.
    Collision = 2,
    /// The client stops pushing that map's blocks.
    Stale = 3,
    /// The client stops pushing that map's blocks.
    OldAttempt = 4,
}

struct ConnectionHandler {
    table: Arc<AppTable>,
    /// Always empty. It identifies the server's budget.
    charge: MemoryCharge,
    /// The application of the last push, which saves a lookup in the shared table.
    pushing_app: Option<Arc<Application>>,
    capacity_wait: Option<BoxFuture<'static, ()>>,
}

impl MergeService for AppTable {
    fn create_handler(self: Arc<Self>, client: &TransportClient) -> Box<dyn MergeHandler> {
        Box::new(ConnectionHandler {
            table: self,
            charge: client.memory_charge(),
            pushing_app: None,
            capacity_wait: None,
        })
    }
}

impl ConnectionHandler {
    fn get_pushing_app(&mut self, id: &str) -> Result<&Application, MergeError> {
        let app = match self.pushing_app.take().filter(|app| app.id == id && !app.is_closed()) {
            Some(app) => app,
            None => self.table.get_app(id).inspect(|app| app.attach_server(&self.charge))?,
        };
        Ok(self.pushing_app.insert(app))
    }

    fn get_attempt(&self, target: &MergeTarget<'_>) -> Result<Arc<Application>, MergeError> {
        let app = self.table.get_app(target.app)?;
        app.check_attempt(target.attempt_id)?;
        Ok(app)
    }
}

impl MergeHandler for ConnectionHandler {
    fn prepare_registration(
        &self,
        app: &str,
        local_dirs: &LocalDirs,
        shuffle_manager: &str,
    ) -> Result<Option<BoxFuture<'static, ()>>, Failure> {
        let layout = MergeLayout::parse(shuffle_manager, local_dirs)?;
        Ok(layout.map(|layout| self.table.clone().register_app(app.to_owned(), layout).boxed()))
    }

    fn accept_push(&mut self, header: &PushHeader<'_>, len: u64) -> Result<(), Failure> {
        let app = self.get_pushing_app(header.target.app)?;
        Ok(check_limit("the length of a pushed block", len, app.context.config.get_max_block_len())?)
    }

    fn poll_push_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(app) = self.pushing_app.as_ref().filter(|app| app.must_wait()) {
            let wait = self.capacity_wait.get_or_insert_with(|| app.clone().wait_for_capacity().boxed());
            ready!(wait.poll_unpin(cx));
        }
        self.capacity_wait = None;
        Poll::Ready(())
    }

    fn receive_push(&mut self, header: &PushHeader<'_>, bytes: Bytes) -> Result<Bytes, Failure> {
        let PushHeader { target, map_index, reduce_id } = *header;
        let partition = to_partition_id(target.shuffle_id, target.merge_id, reduce_id)?;
        let len = bytes.len() as u64;
        let block = Block { map_index: to_unsigned("mapIndex", map_index)?, bytes };
        let app = self.get_pushing_app(target.app)?;
        let is_current_attempt = app.layout.attempt == target.attempt_id;
        let outcome = if !is_current_attempt {
            PushOutcome::Stale
        } else if len == 0 {
            // Spark pushes no empty block, and has no need to fetch one.
            PushOutcome::Queued
        } else {
            app.push_block(partition, block)
        };
        if outcome != PushOutcome::Queued {
            count_ignored_block(app, outcome, len);
        }
        let get_block_id =
            || format!("shufflePush_{}_{}_{map_index}_{reduce_id}", target.shuffle_id, target.merge_id);
        let code = match outcome {
            PushOutcome::Queued | PushOutcome::Duplicate => return Ok(Bytes::from_static(SUCCESS_RESPONSE)),
            PushOutcome::Failed => {
                return Err(MergeError::TooManyWriteErrors { block_id: get_block_id() }.into());
            }
            PushOutcome::Late => ReturnCode::TooLate,
            PushOutcome::Skipped => ReturnCode::Collision,
            PushOutcome::Stale if is_current_attempt => ReturnCode::Stale,
            PushOutcome::Stale => ReturnCode::OldAttempt,
        };
        Ok(BlockMessage::BlockPushReturnCode { code: code as u8, block_id: get_block_id() }.encode())
    }

    fn finalize_merge(&self, target: &MergeTarget<'_>) -> Result<Reply<Bytes>, Failure> {
        let id = to_merge_id(target.shuffle_id, target.merge_id)?;
        let finalization = self.get_attempt(target)?.finalize_merge(id)?;
        // A task of its own completes the merge even if the connection ends.
        let task = self.table.context.runtime.spawn(async move { Ok(finalization.await?.encode()) });
        Ok(Reply::later(async move { task.await.map_err(|error| Failure::Disconnect(error.to_string()))? }))
    }

    fn remove_merge(&self, target: &MergeTarget<'_>) -> Result<(), Failure> {
        let shuffle = to_unsigned("shuffleId", target.shuffle_id)?;
        let merge =
            (target.merge_id != CURRENT_MERGE).then(|| to_unsigned("shuffleMergeId", target.merge_id));
        Ok(self.get_attempt(target)?.remove_merge(shuffle, merge.transpose()?)?)
    }

    fn read_meta(&self, block: &MergedBlock) -> Result<Reply<MergedBlockMeta>, Failure> {
        let partition = to_partition_id(block.shuffle_id, block.merge_id, block.reduce_id)?;
        Ok(read_meta(&*self.table.get_app(&block.app_id)?, partition))
    }

    fn get_chunks(&self, app: &str) -> Result<Arc<dyn Blocks>, Failure> {
        Ok(Arc::new(MergedChunks(self.table.get_app(app)?)))
    }
}

fn count_ignored_block(app: &Application, outcome: PushOutcome, len: u64) {
    let mut metrics = app.context.metrics.lock();
    metrics.ignored_bytes += len;
    match outcome {
        PushOutcome::Queued => {}
        PushOutcome::Duplicate => metrics.duplicate_blocks += 1,
        PushOutcome::Late => metrics.late_blocks += 1,
        PushOutcome::Stale => metrics.stale_blocks += 1,
        PushOutcome::Skipped | PushOutcome::Failed => metrics.skipped_blocks += 1,
    }
}

fn to_merge_id(shuffle_id: i32, merge_id: i32) -> Result<MergeId, MergeError> {
    Ok(MergeId {
        shuffle: to_unsigned("shuffleId", shuffle_id)?,
        merge: to_unsigned("shuffleMergeId", merge_id)?,
    })
}

fn to_partition_id(shuffle_id: i32, merge_id: i32, reduce_id: i32) -> Result<PartitionId, MergeError> {
    Ok(PartitionId {
        merge_id: to_merge_id(shuffle_id, merge_id)?,
        reduce: to_unsigned("reduceId", reduce_id)?,
    })
}
