//! The traits that an embedder implements to handle requests.

use std::task::{Context, Poll};
use std::{fmt, io};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{self, BoxFuture, Either};

use crate::buffer::{ManagedBuffer, Placement};
use crate::call::{Request, Response};
use crate::error::TransportError;
use crate::protocol::ChunkId;
use crate::status::{Code, Status};

/// Handles the requests of one connection, and is dropped when that connection ends.
///
/// Methods run on a network thread, RPCs in order of arrival, and must not block: return
/// [`Reply::later`] for anything that waits. Every method rejects its request by default.
///
/// A panic in a method or in its future fails only that request, with [`Code::Internal`]. The handler then
/// receives the connection's other requests, so it should not be left inconsistent.
pub trait RpcHandler: Send + 'static {
    /// Returns the response to the RPC `request`.
    fn receive(&mut self, request: Bytes) -> Reply<Bytes> {
        let _ = request;
        reject_unsupported("RPCs").into()
    }

    /// Returns the response to `request`, which [`send_call`](crate::TransportClient::send_call) sent. Both
    /// bodies may be streams, and may continue after this reply.
    fn receive_call(&mut self, request: Request) -> Reply<Response> {
        Reply::fail(Code::Unimplemented, format_args!("there is no method {:?}", request.method))
    }

    /// Handles `message`, which has no response. By default it is handled as an RPC.
    fn receive_one_way(&mut self, message: Bytes) -> Reply<()> {
        self.receive(message).map(drop)
    }

    /// Returns the destination of an upload of `len` bytes that `meta` describes, before any of it is stored.
    ///
    /// # Errors
    /// A [`Failure`] rejects the upload.
    fn accept_upload(&mut self, meta: &Bytes, len: u64) -> Result<Placement, Failure> {
        let _ = (meta, len);
        Err(reject_unsupported("uploads"))
    }

    /// Returns `Ready` when the body of an accepted upload may be received. Until then the upload waits, and so may
    /// the requests behind it.
    fn poll_upload_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let _ = cx;
        Poll::Ready(())
    }

    /// Returns the response to the accepted upload that `meta` describes, once all of `body` has arrived.
    fn receive_upload(&mut self, meta: Bytes, body: ManagedBuffer) -> Reply<Bytes> {
        let _ = (meta, body);
        reject_unsupported("uploads").into()
    }

    /// Returns the metadata of the push-merged `block`.
    fn merged_block_meta(&mut self, block: MergedBlock) -> Reply<MergedBlockMeta> {
        let _ = block;
        Reply::refuse("Cannot handle shuffle block merge")
    }

    /// Returns the reporter for the call that was last passed to this handler. It is requested only if that call
    /// has failed or is not complete, and for a call that failed before it could be passed.
    fn create_failure_reporter(&mut self) -> Option<FailureReporter> {
        None
    }

    /// The provider of this connection's chunks and streams.
    fn stream_manager(&mut self) -> Option<&mut dyn StreamManager> {
        None
    }
}

/// Serves the bodies of one connection. Methods must not block.
///
/// The requests of one fetch arrive in the order sent. So do those for the chunks of one stream, unless an earlier
/// fetch is paused because its caller does not poll it.
pub trait StreamManager {
    /// Returns the body of `chunk`, from a stream that an earlier RPC opened.
    fn chunk(&mut self, chunk: ChunkId) -> Reply<ManagedBuffer> {
        let _ = chunk;
        reject_unsupported("chunks").into()
    }

    /// Returns the body of the stream `name`, which may be of any size.
    fn open_stream(&mut self, name: &str) -> Reply<ManagedBuffer> {
        let _ = name;
        reject_unsupported("streams").into()
    }

    /// Called in place of [`chunk`](Self::chunk) if the caller has cancelled its fetch. The default calls that and
    /// drops the reply, so that state which the last request frees is still freed.
    fn discard_chunk(&mut self, chunk: ChunkId) {
        drop(self.chunk(chunk));
    }

    /// Like [`discard_chunk`](Self::discard_chunk), in place of [`open_stream`](Self::open_stream).
    fn discard_stream(&mut self, name: &str) {
        drop(self.open_stream(name));
    }

    /// Whether the peer has opened streams and not yet requested all their chunks. A shutdown waits for them.
    fn has_open_streams(&self) -> bool {
        false
    }

    /// Returns the reporter for the chunk or stream that was last requested. It is requested only if the body
    /// cannot be queued for sending immediately.
    fn create_failure_reporter(&mut self) -> Option<FailureReporter> {
        None
    }

    /// Called, possibly more than once, when the responses to all requests so far have been written to the socket.
    fn handle_idle(&mut self) {}
}

/// Called if one request fails, in the handler or later, such as when its file cannot be read. It replaces the
/// transport's log line, so that a handler can log and count the failure with its own details of the request.
pub type FailureReporter = Box<dyn FnOnce(&Failure) + Send>;

/// The handler of a connection that only sends requests.
pub(crate) struct RejectAll;

impl RpcHandler for RejectAll {}

impl StreamManager for RejectAll {}

fn reject_unsupported(request_type: &str) -> Failure {
    Failure::Refuse(format!("this peer does not support {request_type}"))
}

/// Identifies a block that Spark's push-based shuffle has merged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MergedBlock {
    /// The application.
    pub app_id: String,
    /// The shuffle.
    pub shuffle_id: i32,
    /// The attempt of the shuffle's map stage.
    pub merge_id: i32,
    /// The partition.
    pub reduce_id: i32,
}

/// The map ids of each chunk of a [`MergedBlock`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MergedBlockMeta {
    /// The number of chunks in the block.
    pub chunks: i32,
    /// A Roaring bitmap of map ids for each chunk.
    pub bitmaps: Bytes,
}

/// The reason that a handler fails a request.
///
/// `?` converts an [`io::Error`], a [`Status`] or a [`TransportError`] to a failure with the matching [`Code`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// Sends this text as a failure reply. Clients do not retry.
    #[error("{0}")]
    Refuse(String),
    /// Closes the connection and logs this text. Clients retry, so use it for transient failures.
    #[error("{0}")]
    Disconnect(String),
    /// Sends this status as a failure reply. A client without croupier's protocol extensions receives only its message.
    #[error(transparent)]
    Status(#[from] Status),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Status(error.into())
    }
}

impl From<TransportError> for Failure {
    fn from(error: TransportError) -> Self {
        Self::Status(error.into())
    }
}

/// A result that is ready, with no allocation, or that completes later. It can be awaited.
#[must_use]
pub enum Reply<T> {
    /// The result.
    Now(Result<T, Failure>),
    /// Runs on the connection's task, concurrently with other replies, and is dropped if the caller cancels,
    /// its deadline expires or the connection ends.
    Later(BoxFuture<'static, Result<T, Failure>>),
}

impl<T: Send + 'static> Reply<T> {
    /// A successful result, `value`, that is ready.
    pub fn ok(value: impl Into<T>) -> Self {
        Self::Now(Ok(value.into()))
    }

    /// A rejection with the text `reason`, which clients do not retry.
    pub fn refuse(reason: impl fmt::Display) -> Self {
        Failure::Refuse(reason.to_string()).into()
    }

    /// A failure with the status `code` and the text `message`.
    pub fn fail(code: Code, message: impl fmt::Display) -> Self {
        Failure::Status(Status::new(code, message)).into()
    }

    /// The result of `future`.
    pub fn later(future: impl Future<Output = Result<T, Failure>> + Send + 'static) -> Self {
        Self::Later(future.boxed())
    }

    /// Applies `transform` to a successful result.
    pub fn map<U: Send + 'static>(self, transform: impl FnOnce(T) -> U + Send + 'static) -> Reply<U> {
        match self {
            Self::Now(result) => Reply::Now(result.map(transform)),
            Self::Later(future) => Reply::later(future.map(|result| result.map(transform))),
        }
    }
}

impl<T> From<Failure> for Reply<T> {
    fn from(failure: Failure) -> Self {
        Self::Now(Err(failure))
    }
}

impl<T> IntoFuture for Reply<T> {
    type Output = Result<T, Failure>;
    type IntoFuture = Either<future::Ready<Self::Output>, BoxFuture<'static, Self::Output>>;

    fn into_future(self) -> Self::IntoFuture {
        match self {
            Self::Now(result) => Either::Left(future::ready(result)),
            Self::Later(future) => Either::Right(future),
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for Reply<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Now(result) => f.debug_tuple("Now").field(result).finish(),
            Self::Later(_) => f.write_str("Later(..)"),
        }
    }
}
