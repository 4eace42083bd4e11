use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::Instant;

use super::mailbox::{Control, ControlQueue};
use super::replies::Replies;
use super::request::{CallKind, CallResult, FetchKind, RequestKind};
use super::shared::ConnectionShared;
use crate::address::PeerAddr;
use crate::budget::{MemoryCharge, PoolKind};
use crate::buffer::{ManagedBuffer, Placement, Placer};
use crate::call::{Request, Response};
use crate::disk::{Disk, DiskError, Spool};
use crate::error::{Cause, TransportError};
use crate::handler::{MergedBlock, MergedBlockMeta};
use crate::protocol::{ChunkId, DecodeError, MAX_FIELDS_LEN, MAX_FRAME_BODY_LEN};

/// Senders of one-way messages wait while this many are queued for the connection's task.
const MAX_QUEUED_MESSAGES: usize = 64;
const WRONG_RESPONSE: Cause =
    Cause::Protocol(DecodeError::Invalid("the response's type does not match the request"));

/// Sends requests over one connection. Clones share the connection, which closes when the last is dropped and no
/// body is in transit.
///
/// Dropping a future or a [`Replies`] cancels it, and other requests are unaffected. The request may or may not have
/// reached the peer. A croupier server drops the handler's future and stops sending. Spark's completes the
/// request, and its response is discarded.
#[derive(Clone, Debug)]
pub struct TransportClient {
    handle: Arc<ConnectionHandle>,
    timeout: Option<Duration>,
}

#[derive(Debug)]
struct ConnectionHandle {
    shared: Arc<ConnectionShared>,
    message_permits: Arc<Semaphore>,
}

impl Drop for ConnectionHandle {
    fn drop(&mut self) {
        self.shared.mailbox.abandon();
    }
}

/// Cancels a request when it is dropped.
struct CancelGuard<'a> {
    controls: &'a ControlQueue,
    request_id: Option<i64>,
    /// Closed before the cancellation is queued, so that the connection's task finds it closed.
    result: oneshot::Receiver<Result<CallResult, Cause>>,
}

impl Drop for CancelGuard<'_> {
    fn drop(&mut self) {
        if let Some(request_id) = self.request_id {
            self.result.close();
            self.controls.push(Control::Cancel(request_id));
        }
    }
}

impl TransportClient {
    pub(crate) fn new(shared: Arc<ConnectionShared>) -> Self {
        let message_permits = Arc::new(Semaphore::new(MAX_QUEUED_MESSAGES));
        Self { handle: Arc::new(ConnectionHandle { shared, message_permits }), timeout: None }
    }

    /// Returns a client of the same connection, each of whose requests is cancelled after `timeout` and fails with
    /// [`Cause::DeadlineExceeded`]. The time includes the transfer of the bodies. One-way messages have no deadline.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { handle: self.handle.clone(), timeout: Some(timeout) }
    }

    /// The peer's address.
    pub fn peer(&self) -> &PeerAddr {
        &self.handle.shared.peer
    }

    /// The identity that a [`Bootstrap`](crate::Bootstrap) established. In Spark it is an application id.
    pub fn identity(&self) -> Option<&str> {
        self.handle.shared.identity.as_deref()
    }

    /// Whether the connection is still open.
    pub fn is_active(&self) -> bool {
        self.handle.shared.close_cause.get().is_none()
    }

    /// Creates an empty charge, with which this connection's handler counts the memory that it retains against
    /// the server's budget. It has no effect on a connection that a client opened.
    pub fn memory_charge(&self) -> MemoryCharge {
        self.handle.shared.account.create_charge(PoolKind::Requests)
    }

    /// Sends `request` as an RPC and returns the response.
    ///
    /// # Errors
    /// [`Cause::Refused`] or [`Cause::Status`] if the peer rejects the request, [`Cause::TooLarge`] if the request or the response
    /// exceeds `max_message_len`, or a timeout or the failure of the connection.
    pub async fn send_rpc(&self, request: impl Into<Bytes>) -> Result<Bytes, TransportError> {
        let request = self.check_message_len(request.into())?;
        let (response, _) = self.request_bytes(CallKind::Rpc(request)).await?;
        Ok(response)
    }

    /// Calls a method of a croupier server, which handles it in [`receive_call`](crate::RpcHandler::receive_call).
    ///
    /// The response may arrive while the request's body is still being sent. Dropping the response's body stops
    /// the server from sending it.
    ///
    /// # Errors
    /// [`Cause::Status`] or [`Cause::Refused`] if the handler fails, [`Cause::DeadlineExceeded`],
    /// [`Cause::Unsupported`] if the peer lacks croupier's protocol extensions, [`Cause::MetadataTooLarge`], or a
    /// timeout or the failure of the connection.
    pub async fn send_call(&self, request: Request) -> Result<Response, TransportError> {
        let request = self.timeout.into_iter().fold(request, Request::with_timeout);
        request.metadata.check_limits(&request.method).map_err(|cause| cause.with_peer(self.peer()))?;
        let deadline = request.deadline;
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        match self.request_result(CallKind::Method(Box::new(request)), timeout).await? {
            CallResult::Method(mut response) => {
                response.body.set_deadline(deadline);
                Ok(*response)
            }
            CallResult::Bytes { .. } => Err(WRONG_RESPONSE.with_peer(self.peer())),
        }
    }

    /// Queues `message`, to which the peer does not respond.
    ///
    /// # Errors
    /// [`Cause::TooLarge`] if `message` exceeds `max_message_len`, or the cause that closed the connection.
    pub async fn send_one_way(&self, message: impl Into<Bytes>) -> Result<(), TransportError> {
        let message = self.check_message_len(message.into())?;
        // The semaphore is never closed.
        if let Ok(permit) = self.handle.message_permits.clone().acquire_owned().await {
            self.handle.shared.mailbox.push(|_| RequestKind::OneWay(message, permit));
        }
        self.handle.shared.close_cause.get().map_or(Ok(()), |cause| Err(cause.clone().with_peer(self.peer())))
    }

    /// Uploads `body`, of any size, with its description `meta`, and returns the response.
    ///
    /// # Errors
    /// [`Cause::TooLarge`] if `meta` exceeds 512 KiB, [`Cause::Disk`] if `body` cannot be read, and otherwise
    /// as [`send_rpc`](Self::send_rpc).
    pub async fn upload(&self, meta: impl Into<Bytes>, body: ManagedBuffer) -> Result<Bytes, TransportError> {
        let meta = self.check_len(meta.into(), MAX_FIELDS_LEN / 2)?;
        let (response, _) = self.request_bytes(CallKind::Upload { meta, body }).await?;
        Ok(response)
    }

    /// Fetches the map ids of each chunk of the push-merged `block`.
    ///
    /// # Errors
    /// As [`send_rpc`](Self::send_rpc).
    pub async fn merged_block_meta(&self, block: MergedBlock) -> Result<MergedBlockMeta, TransportError> {
        let (bitmaps, chunks) = self.request_bytes(CallKind::MergedMeta(block)).await?;
        Ok(MergedBlockMeta { chunks, bitmaps })
    }

    /// Fetches `chunk` into memory or a file, as [`Placement::by_size`] selects.
    ///
    /// # Errors
    /// [`Cause::Duplicate`] if `chunk` is already being fetched, and otherwise as
    /// [`fetch_stream`](Self::fetch_stream).
    pub async fn fetch_chunk(&self, chunk: ChunkId) -> Result<ManagedBuffer, TransportError> {
        let indexes = chunk.index..chunk.index.saturating_add(1);
        self.fetch_chunks(chunk.stream, indexes, self.handle.shared.context.clone()).await.into_first().await
    }

    /// Fetches the stream `name`, of any size, into memory or a file, as [`Placement::by_size`] selects.
    ///
    /// # Errors
    /// [`Cause::Refused`] or [`Cause::Status`] if the peer rejects the request, [`Cause::Disk`] if the file cannot be written, or a
    /// timeout or the failure of the connection.
    pub async fn fetch_stream(&self, name: &str) -> Result<ManagedBuffer, TransportError> {
        self.fetch_streams(vec![name.to_owned()], self.handle.shared.context.clone()).await.into_first().await
    }

    /// Fetches the stream `name` into the file `path`, in constant memory, and returns its length. The file
    /// appears complete or not at all, and replaces any file there. It is not synced.
    ///
    /// # Errors
    /// As [`fetch_stream`](Self::fetch_stream).
    pub async fn download_stream(&self, name: &str, path: impl AsRef<Path>) -> Result<u64, TransportError> {
        let path = path.as_ref();
        let to_error = |error| Cause::from(DiskError::new("write", path, error)).with_peer(self.peer());
        let target = std::path::absolute(path).map_err(to_error)?;
        let spool = Spool::new(target.parent().unwrap_or(&target));
        let placer = move |_, _| Placement::Disk(spool.clone());
        let body = self.fetch_streams(vec![name.to_owned()], placer).await.into_first().await?;
        Disk::default().run(move || body.save_as(target).map(|()| body.len())).await.map_err(to_error)
    }

    /// Requests the chunks `indexes` of `stream` in one write. `placer` selects the destination of each.
    ///
    /// A caller that does not poll the result blocks no other. Its bodies take at most
    /// [`max_unread_len`](crate::TransportConfig::max_unread_len) of memory, plus two bodies.
    pub async fn fetch_chunks(&self, stream: i64, indexes: Range<i32>, placer: impl Placer) -> Replies {
        Replies::start(
            self.handle.shared.clone(),
            FetchKind::Chunks { stream, indexes },
            Box::new(placer),
            self.timeout,
        )
    }

    /// Like [`fetch_chunks`](Self::fetch_chunks), for the streams `names`, which may be of any size.
    pub async fn fetch_streams(&self, names: Vec<String>, placer: impl Placer) -> Replies {
        Replies::start(self.handle.shared.clone(), FetchKind::Streams(names), Box::new(placer), self.timeout)
    }

    /// Whether the peer might close the connection as idle before a new request arrives.
    pub(crate) fn is_stale(&self) -> bool {
        self.handle.shared.is_stale.load(Ordering::Relaxed)
    }

    pub(crate) fn is_same_connection(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.handle, &other.handle)
    }

    /// Sends `call`, whose response is in memory. Returns its body and its `merged_chunk_count`.
    async fn request_bytes(&self, call: CallKind) -> Result<(Bytes, i32), TransportError> {
        match self.request_result(call, self.timeout).await? {
            CallResult::Bytes { body, merged_chunk_count } => Ok((body, merged_chunk_count)),
            CallResult::Method(_) => Err(WRONG_RESPONSE.with_peer(self.peer())),
        }
    }

    async fn request_result(
        &self,
        call: CallKind,
        timeout: Option<Duration>,
    ) -> Result<CallResult, TransportError> {
        let mailbox = &self.handle.shared.mailbox;
        let (sender, result) = oneshot::channel();
        let request_id = mailbox.push(|_| RequestKind::Call(call, sender));
        let mut guard = CancelGuard { controls: mailbox.controls(), request_id, result };
        let result = match timeout {
            None => (&mut guard.result).await,
            // Boxed, so that a call without a timeout has a small future.
            Some(timeout) => Box::pin(tokio::time::timeout(timeout, &mut guard.result))
                .await
                .map_err(|_| Cause::DeadlineExceeded(timeout).with_peer(self.peer()))?,
        };
        guard.request_id = None;
        result
            .unwrap_or_else(|_| Err(self.handle.shared.get_close_cause()))
            .map_err(|cause| cause.with_peer(self.peer()))
    }

    fn check_message_len(&self, body: Bytes) -> Result<Bytes, TransportError> {
        self.check_len(
            body,
            self.handle.shared.context.config().max_message_len.min(MAX_FRAME_BODY_LEN as usize),
        )
    }

    fn check_len(&self, bytes: Bytes, limit: usize) -> Result<Bytes, TransportError> {
        if bytes.len() > limit {
            return Err(Cause::TooLarge(bytes.len() as u64).with_peer(self.peer()));
        }
        Ok(bytes)
    }
}
