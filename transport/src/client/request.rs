//! The requests that pass from a connection's clients to its task, and their results.

use std::ops::Range;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::fetch_flow::ReplySender;
use crate::buffer::ManagedBuffer;
use crate::call::{Request, Response};
use crate::error::Cause;
use crate::handler::MergedBlock;

pub(crate) type ResultSender = oneshot::Sender<Result<CallResult, Cause>>;

pub(crate) enum RequestKind {
    /// The permit bounds the queue. Every other request is removed when its caller drops it.
    OneWay(Bytes, OwnedSemaphorePermit),
    Call(CallKind, ResultSender),
    Fetch(FetchKind, ReplySender),
}

/// A request that has one response.
pub(crate) enum CallKind {
    Rpc(Bytes),
    Upload { meta: Bytes, body: ManagedBuffer },
    MergedMeta(MergedBlock),
    Method(Box<Request>),
}

/// A request that has one response for each of its chunks or streams.
pub(crate) enum FetchKind {
    Chunks { stream: i64, indexes: Range<i32> },
    Streams(Vec<String>),
}

/// The response to a [`CallKind`].
pub(crate) enum CallResult {
    /// `merged_chunk_count` is the `num_chunks` of a `MergedBlockMetaSuccess`, or 0.
    Bytes {
        body: Bytes,
        merged_chunk_count: i32,
    },
    Method(Box<Response>),
}
