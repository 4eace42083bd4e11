//! Validates the block messages of one connection, and dispatches them to the block source.

use std::fmt::Display;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use croupier_transport::{
    Failure, FailureReporter, ManagedBuffer, MergedBlock, MergedBlockMeta, PeerText, Placement, Reply,
    RpcHandler, StreamManager, TransportClient,
};

use super::fields::{
    list_merged_chunk_ids, list_shuffle_block_ids, parse_block_ids, parse_file_names, parse_merged_chunk_ids,
    to_rejection, to_unsigned,
};
use super::id_list::BlockIdList;
use super::merging::{MERGER_EXECUTOR_ID, MergeHandler};
use super::metrics::RejectionReason;
use super::request::CallTracker;
use super::source::Blocks;
use super::state::ServerState;
use super::streams::StreamTable;
use crate::block_id::{BlockId, MergedChunkId};
use crate::corruption::CorruptionCause;
use crate::executor_id::ExecutorId;
use crate::files::LocalDirs;
use crate::message::{BlockMessage, MergeTarget, PushHeader};

/// The message of Spark's service when merging is off.
const MERGE_UNSUPPORTED: &str = "Cannot handle shuffle block merge";
/// `MergeStatuses` is rejected by its type byte, so that no bitmap from a peer is decoded.
const MERGE_STATUSES_TYPE: u8 = 14;
/// Recording an access takes a lock that all of an application's connections share.
const PUSHES_PER_RECORDED_ACCESS: u64 = 32;
const MAX_EXECUTORS_PER_REQUEST: usize = 1 << 12;

pub(super) struct BlockHandler {
    server: Arc<ServerState>,
    /// The only application that the connection may access, if it is authenticated.
    authenticated_app: Option<String>,
    streams: StreamTable,
    merge: Option<Box<dyn MergeHandler>>,
    push_count: u64,
    calls: CallTracker,
}

impl BlockHandler {
    pub(super) fn new(server: Arc<ServerState>, client: &TransportClient) -> Self {
        let calls = CallTracker::new(server.clone(), client.identity());
        Self {
            streams: StreamTable::new(calls.context().clone(), client.memory_charge()),
            calls,
            merge: server.merge.clone().map(|service| service.create_handler(client)),
            push_count: 0,
            server,
            authenticated_app: client.identity().map(str::to_owned),
        }
    }

    fn handle_request(&mut self, request: &[u8]) -> Result<Reply<Bytes>, Failure> {
        let start_time = Instant::now();
        if request.first() == Some(&MERGE_STATUSES_TYPE) {
            return Err(self.reject(RejectionReason::Unsupported, MERGE_UNSUPPORTED));
        }
        let message = BlockMessage::decode(request).map_err(to_rejection)?;
        self.calls.begin_call(&message, start_time);
        match message {
            BlockMessage::FetchShuffleBlocks { executor, shuffle_id, map_ids, reduce_ids, batch } => {
                let ids = list_shuffle_block_ids(shuffle_id, &map_ids, &reduce_ids, batch)?;
                self.open_blocks(&executor, ids, start_time)
            }
            BlockMessage::FetchShuffleBlockChunks {
                executor,
                shuffle_id,
                merge_id,
                reduce_ids,
                chunk_ids,
            } => {
                let ids = list_merged_chunk_ids(shuffle_id, merge_id, &reduce_ids, &chunk_ids)?;
                self.open_merged_chunks(executor.app, ids, start_time)
            }
            BlockMessage::OpenBlocks { executor, block_ids }
                if block_ids.first().is_some_and(|name| name.starts_with(MergedChunkId::PREFIX)) =>
            {
                self.open_merged_chunks(executor.app, parse_merged_chunk_ids(&block_ids)?, start_time)
            }
            BlockMessage::FinalizeShuffleMerge { app_id, attempt_id, shuffle_id, merge_id } => {
                let target = MergeTarget { app: &app_id, attempt_id, shuffle_id, merge_id };
                self.get_merge_handler(&app_id)?.finalize_merge(&target)
            }
            BlockMessage::RemoveShuffleMerge { app_id, attempt_id, shuffle_id, merge_id } => {
                let target = MergeTarget { app: &app_id, attempt_id, shuffle_id, merge_id };
                self.get_merge_handler(&app_id)?.remove_merge(&target)?;
                Ok(Reply::ok(Bytes::new()))
            }
            BlockMessage::OpenBlocks { executor, block_ids } => {
                self.open_blocks(&executor, parse_block_ids(&block_ids)?, start_time)
            }
            // The message of `BlockMessage::cancel_stream`.
            BlockMessage::StreamHandle { stream_id, num_chunks: 0 } => {
                self.streams.cancel_stream(stream_id);
                Ok(Reply::ok(Bytes::new()))
            }
            BlockMessage::RegisterExecutor { executor, local_dirs, sub_dirs, shuffle_manager } => {
                self.authorize_app(&executor.app)?;
                let sub_dirs = to_unsigned("subDirsPerLocalDir", sub_dirs)?;
                let dirs = LocalDirs::new(local_dirs, sub_dirs).map_err(to_rejection)?;
                let reply = self.register_executor(executor, dirs, &shuffle_manager)?;
                let server = self.server.clone();
                Ok(reply.map(move |()| {
                    server.metrics.lock().record_registration(start_time.elapsed());
                    Bytes::new()
                }))
            }
            BlockMessage::RemoveBlocks { executor, block_ids } => {
                let reply = self.get_blocks(&executor)?.remove(parse_file_names(&executor, &block_ids));
                Ok(reply.map(|count| BlockMessage::BlocksRemoved { count: count.cast_signed() }.encode()))
            }
            BlockMessage::GetLocalDirsForExecutors { app_id, exec_ids } => {
                Ok(Reply::ok(self.get_local_dirs(&app_id, exec_ids)?.encode()))
            }
            BlockMessage::DiagnoseCorruption {
                executor,
                shuffle_id,
                map_id,
                reduce_id,
                checksum,
                algorithm,
            } => {
                let blocks = self.get_blocks(&executor)?;
                let id = BlockId::Shuffle {
                    shuffle: to_unsigned("shuffleId", shuffle_id)?,
                    map: to_unsigned("mapId", map_id)?,
                    reduce: to_unsigned("reduceId", reduce_id)?,
                };
                let reply = match algorithm.parse() {
                    Ok(algorithm) => blocks.diagnose(id, algorithm, checksum as u32),
                    Err(_) => Reply::ok(CorruptionCause::UnknownAlgorithm),
                };
                let context = self.calls.context().clone();
                Ok(reply.map(move |cause| {
                    context.report_corruption(id, cause);
                    BlockMessage::CorruptionCause { cause }.encode()
                }))
            }
            other => Err(self
                .reject(RejectionReason::Unsupported, format_args!("Unexpected message: {}", other.name()))),
        }
    }

    fn register_executor(
        &self,
        executor: ExecutorId,
        dirs: LocalDirs,
        shuffle_manager: &str,
    ) -> Result<Reply<()>, Failure> {
        let merge_registration = match &self.merge {
            Some(merge) => merge.prepare_registration(&executor.app, &dirs, shuffle_manager)?,
            None => None,
        };
        let reply = self.server.source.register(executor, dirs);
        let Some(merge_registration) = merge_registration else { return Ok(reply) };
        Ok(Reply::later(async move {
            reply.await?;
            merge_registration.await;
            Ok(())
        }))
    }

    fn open_merged_chunks(
        &mut self,
        app: String,
        ids: BlockIdList,
        start_time: Instant,
    ) -> Result<Reply<Bytes>, Failure> {
        self.get_merge_handler(&app)?;
        self.open_blocks(&ExecutorId::new(app, MERGER_EXECUTOR_ID), ids, start_time)
    }

    fn open_blocks(
        &mut self,
        executor: &ExecutorId,
        ids: BlockIdList,
        start_time: Instant,
    ) -> Result<Reply<Bytes>, Failure> {
        self.authorize_app(&executor.app)?;
        let num_chunks = ids.len() as i32;
        let stream_id = self.streams.register_stream(self.calls.context(), self.get_blocks(executor), ids)?;
        self.server.metrics.lock().record_open(start_time.elapsed());
        Ok(Reply::ok(BlockMessage::StreamHandle { stream_id, num_chunks }.encode()))
    }

    fn get_local_dirs(&self, app: &str, mut exec_ids: Vec<String>) -> Result<BlockMessage, Failure> {
        exec_ids.sort_unstable();
        exec_ids.dedup();
        if exec_ids.len() > MAX_EXECUTORS_PER_REQUEST {
            return Err(to_rejection(format_args!(
                "the request names {} executors, maximum {MAX_EXECUTORS_PER_REQUEST}",
                exec_ids.len()
            )));
        }
        let mut dirs_per_executor = Vec::new();
        let mut all_dirs = Vec::new();
        for exec_id in &exec_ids {
            let blocks = self.get_blocks(&ExecutorId::new(app, exec_id))?;
            let dirs = blocks
                .shared_dirs()
                .ok_or_else(|| to_rejection("this server does not support GetLocalDirsForExecutors"))?
                .dirs();
            dirs_per_executor.push(dirs.len() as i32);
            all_dirs.extend(dirs.iter().map(|dir| dir.to_string_lossy().into_owned()));
        }
        Ok(BlockMessage::LocalDirsForExecutors { exec_ids, dirs_per_executor, all_dirs })
    }

    fn get_blocks(&self, executor: &ExecutorId) -> Result<Arc<dyn Blocks>, Failure> {
        if executor.executor == MERGER_EXECUTOR_ID {
            return self.get_merge_handler(&executor.app)?.get_chunks(&executor.app);
        }
        self.authorize_app(&executor.app)?;
        let blocks = self.server.source.executor(executor);
        blocks.ok_or_else(|| {
            self.reject(
                RejectionReason::UnknownExecutor,
                format_args!("Executor is not registered ({executor})"),
            )
        })
    }

    /// Fails unless the server merges and the connection may access `app`.
    fn get_merge_handler(&self, app: &str) -> Result<&dyn MergeHandler, Failure> {
        self.authorize_app(app)?;
        self.merge.as_deref().ok_or_else(|| self.reject(RejectionReason::Unsupported, MERGE_UNSUPPORTED))
    }

    /// Checks that the connection may access `app`. The first `app` that it names is charged for its memory.
    fn authorize_app(&self, app: &str) -> Result<(), Failure> {
        match &self.authenticated_app {
            Some(authenticated_app) if authenticated_app != app => Err(self.reject(
                RejectionReason::Unauthorized,
                format_args!(
                    "Client for {} not authorized for application {}.",
                    PeerText(authenticated_app),
                    PeerText(app)
                ),
            )),
            _ => {
                self.streams.set_application(app);
                Ok(())
            }
        }
    }

    /// Like [`to_rejection`], for a failure that is counted under `reason` and not as an invalid request.
    fn reject(&self, reason: RejectionReason, text: impl Display) -> Failure {
        self.calls.set_reason(reason);
        to_rejection(text)
    }
}

impl RpcHandler for BlockHandler {
    fn receive(&mut self, request: Bytes) -> Reply<Bytes> {
        let reply = self.handle_request(&request).unwrap_or_else(Reply::from);
        if matches!(reply, Reply::Now(Ok(_))) {
            self.calls.end_call();
        }
        reply
    }

    fn accept_upload(&mut self, meta: &Bytes, len: u64) -> Result<Placement, Failure> {
        let header = PushHeader::decode(meta).map_err(to_rejection)?;
        if self.push_count.is_multiple_of(PUSHES_PER_RECORDED_ACCESS) {
            self.calls.set_app(header.target.app, Instant::now());
        }
        self.push_count += 1;
        self.authorize_app(header.target.app)?;
        let Some(merge) = &mut self.merge else {
            return Err(self.reject(RejectionReason::Unsupported, MERGE_UNSUPPORTED));
        };
        merge.accept_push(&header, len).map(|()| Placement::Memory)
    }

    fn poll_upload_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.merge.as_mut().map_or(Poll::Ready(()), |merge| merge.poll_push_ready(cx))
    }

    fn receive_upload(&mut self, meta: Bytes, body: ManagedBuffer) -> Reply<Bytes> {
        match (&mut self.merge, PushHeader::decode(&meta), body) {
            (Some(merge), Ok(header), ManagedBuffer::Memory(block)) => {
                Reply::Now(merge.receive_push(&header, block))
            }
            _ => Reply::refuse("the upload was not accepted"),
        }
    }

    fn merged_block_meta(&mut self, block: MergedBlock) -> Reply<MergedBlockMeta> {
        self.calls.set_app(&block.app_id, Instant::now());
        self.get_merge_handler(&block.app_id)
            .and_then(|merge| merge.read_meta(&block))
            .unwrap_or_else(Reply::from)
    }

    fn create_failure_reporter(&mut self) -> Option<FailureReporter> {
        Some(self.calls.take_failure_reporter())
    }

    fn stream_manager(&mut self) -> Option<&mut dyn StreamManager> {
        Some(&mut self.streams)
    }
}
