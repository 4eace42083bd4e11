//! Attributes each request to an application and an executor, and logs and counts those that fail.

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use croupier_transport::{Failure, FailureReporter, PeerText};

use super::activity::{AppConnection, truncate_id};
use super::merging::MERGER_EXECUTOR_ID;
use super::metrics::RejectionReason;
use super::state::ServerState;
use crate::block_id::BlockId;
use crate::corruption::CorruptionCause;
use crate::executor_id::ExecutorId;
use crate::files::FileName;
use crate::message::BlockMessage;

/// The origin and the target of a request, as far as they are known.
#[derive(Clone)]
pub(super) struct RequestContext {
    pub(super) server: Arc<ServerState>,
    pub(super) connection: Option<Arc<AppConnection>>,
    executor: Option<Arc<str>>,
}

/// The context of one connection's current call.
pub(super) struct CallTracker {
    context: RequestContext,
    is_authenticated: bool,
    reason: Cell<RejectionReason>,
}

impl CallTracker {
    /// Every request of an authenticated connection is attributed to `authenticated_app`, whichever it names.
    pub(super) fn new(server: Arc<ServerState>, authenticated_app: Option<&str>) -> Self {
        let connection = authenticated_app.map(|app| Arc::new(server.activity.open_connection(app)));
        Self {
            is_authenticated: connection.is_some(),
            context: RequestContext { server, connection, executor: None },
            reason: Cell::new(RejectionReason::InvalidRequest),
        }
    }

    pub(super) fn context(&self) -> &RequestContext {
        &self.context
    }

    /// Starts the call `message`, which arrived at `start_time`.
    pub(super) fn begin_call(&mut self, message: &BlockMessage, start_time: Instant) {
        match message {
            BlockMessage::RegisterExecutor { executor, .. } => {
                self.set_reason(RejectionReason::Registration);
                self.set_executor(executor, start_time);
            }
            BlockMessage::FetchShuffleBlocks { executor, .. }
            | BlockMessage::FetchShuffleBlockChunks { executor, .. }
            | BlockMessage::OpenBlocks { executor, .. }
            | BlockMessage::RemoveBlocks { executor, .. }
            | BlockMessage::DiagnoseCorruption { executor, .. } => self.set_executor(executor, start_time),
            BlockMessage::GetLocalDirsForExecutors { app_id, .. }
            | BlockMessage::PushBlockStream { app_id, .. }
            | BlockMessage::FinalizeShuffleMerge { app_id, .. }
            | BlockMessage::RemoveShuffleMerge { app_id, .. } => self.set_app(app_id, start_time),
            _ => {}
        }
    }

    /// Sets the reason under which a failure of the current call is counted.
    pub(super) fn set_reason(&self, reason: RejectionReason) {
        self.reason.set(reason);
    }

    /// Ends a call that has succeeded.
    pub(super) fn end_call(&mut self) {
        self.context.executor = None;
        self.set_reason(RejectionReason::InvalidRequest);
    }

    /// Ends a call that has failed or is not complete, and returns the reporter of its failure.
    pub(super) fn take_failure_reporter(&mut self) -> FailureReporter {
        let reporter = self.context.create_failure_reporter(self.reason.get(), None);
        self.end_call();
        reporter
    }

    fn set_executor(&mut self, executor: &ExecutorId, access_time: Instant) {
        self.set_app(&executor.app, access_time);
        self.context.executor = Some(truncate_id(&executor.executor).into());
    }

    pub(super) fn set_app(&mut self, app: &str, access_time: Instant) {
        let RequestContext { server, connection, .. } = &mut self.context;
        connection.take_if(|connection| !self.is_authenticated && connection.app() != truncate_id(app));
        let connection = connection.get_or_insert_with(|| Arc::new(server.activity.open_connection(app)));
        connection.record_access(access_time);
    }
}

impl RequestContext {
    /// The bytes of the ids that this keeps allocated.
    pub(super) fn get_memory_len(&self) -> usize {
        self.get_app().map_or(0, str::len) + self.executor.as_deref().map_or(0, str::len)
    }

    /// Returns the reporter for a request that would fail for `reason`. A chunk request has a `block`.
    pub(super) fn create_failure_reporter(
        &self,
        reason: RejectionReason,
        block: Option<BlockId>,
    ) -> FailureReporter {
        let context = self.clone();
        Box::new(move |failure| context.report_failure(reason, block, failure))
    }

    /// Logs and counts the diagnosis of `block`, which a reader found corrupt.
    pub(super) fn report_corruption(&self, block: BlockId, cause: CorruptionCause) {
        self.server.metrics.lock().count_diagnosis(cause);
        let path = self.find_path(block);
        let path = path.as_deref().map(|path| path.to_string_lossy());
        tracing::error!(
            app = self.get_app().map(|app| display(PeerText(app))),
            executor = self.executor.as_deref().map(|executor| display(PeerText(executor))),
            %block,
            path = path.as_deref().map(|path| display(PeerText(path))),
            cause = %cause.label(),
            diagnosis = %cause,
            "a reader reported a corrupt block"
        );
    }

    fn report_failure(&self, reason: RejectionReason, block: Option<BlockId>, failure: &Failure) {
        let reason =
            if let Failure::Disconnect(_) = failure { RejectionReason::ResourceLimit } else { reason };
        self.server.metrics.lock().count_rejection(reason);
        if let Some(connection) = &self.connection {
            connection.record_failure(block.map_or(0, count_blocks));
        }
        // The id of a merged chunk is internal, and the failure's text names its file.
        let block = block.filter(|_| self.executor.as_deref() != Some(MERGER_EXECUTOR_ID));
        let path = block.and_then(|block| self.find_path(block));
        let path = path.as_deref().map(|path| path.to_string_lossy());
        tracing::warn!(
            app = self.get_app().map(|app| display(PeerText(app))),
            executor = self.executor.as_deref().map(|executor| display(PeerText(executor))),
            block = block.map(display),
            path = path.as_deref().map(|path| display(PeerText(path))),
            cause = %reason.label(),
            reason = %PeerText(&failure.to_string()),
            "rejected a request"
        );
    }

    fn get_app(&self) -> Option<&str> {
        self.connection.as_deref().map(AppConnection::app)
    }

    /// Returns the path of the file that has the bytes of `block`, if the source discloses its directories.
    fn find_path(&self, block: BlockId) -> Option<PathBuf> {
        let name = match block {
            BlockId::Shuffle { shuffle, map, .. } | BlockId::ShuffleBatch { shuffle, map, .. } => {
                FileName::Data { shuffle, map }
            }
            BlockId::Rdd { rdd, partition } => FileName::Rdd { rdd, partition },
        };
        let executor = ExecutorId::new(self.get_app()?, self.executor.as_deref()?);
        Some(self.server.source.executor(&executor)?.shared_dirs()?.path(name))
    }
}

/// Returns the number of blocks in `id`. A range counts once for each of its partitions.
#[inline]
pub(super) fn count_blocks(id: BlockId) -> u64 {
    match id {
        BlockId::ShuffleBatch { start, end, .. } => u64::from(end - start),
        _ => 1,
    }
}
