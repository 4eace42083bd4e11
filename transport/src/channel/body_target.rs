//! The consumers of received bodies.

use bytes::Bytes;

use super::calls::Call;
use super::pending_response::PendingResponse;
use crate::buffer::ManagedBuffer;
use crate::call::Request;
use crate::error::Cause;
use crate::handler::Failure;
use crate::status::Status;

/// The message that a body completes.
pub(super) enum BodyTarget {
    Response(PendingResponse),
    /// A one-way message has no `request_id`.
    Request {
        request_id: Option<i64>,
        head: RequestHead,
    },
}

/// A request without its body.
pub(super) enum RequestHead {
    Rpc,
    OneWay,
    Upload { meta: Bytes },
    Method(Box<Request>),
}

impl BodyTarget {
    pub(super) fn is_request(&self) -> bool {
        matches!(self, Self::Request { .. })
    }

    pub(super) fn is_upload(&self) -> bool {
        matches!(self, Self::Request { head: RequestHead::Upload { .. }, .. })
    }

    /// Whether this is a chunk or a stream.
    pub(super) fn is_fetched(&self) -> bool {
        matches!(self, Self::Response(PendingResponse::Fetch { .. }))
    }

    /// Whether this is a response whose caller no longer waits for it.
    pub(super) fn is_cancelled(&self) -> bool {
        matches!(self, Self::Response(pending) if !pending.is_awaited())
    }

    /// The memory of a request, excluding its body.
    pub(super) fn get_request_len(&self) -> usize {
        match self {
            Self::Request { head: RequestHead::Upload { meta }, .. } => meta.len(),
            Self::Request { head: RequestHead::Method(request), .. } => request.get_memory_len(),
            _ => 0,
        }
    }

    /// Restarts the request timeout of the responses that are queued behind this one.
    pub(super) fn record_progress(&self) {
        if let Self::Response(pending) = self {
            pending.record_progress();
        }
    }
}

impl RequestHead {
    /// Combines the head with its `body`, or with the failure to receive that.
    #[inline]
    pub(super) fn into_call(self, body: Result<ManagedBuffer, Cause>) -> Call {
        match (self, body) {
            (Self::Rpc, Ok(ManagedBuffer::Memory(body))) => Call::Rpc(body),
            (Self::OneWay, Ok(ManagedBuffer::Memory(body))) => Call::OneWay(body),
            (Self::Rpc | Self::OneWay, Ok(ManagedBuffer::File(_))) => {
                unreachable!("an RPC is placed in memory")
            }
            (Self::Upload { meta }, Ok(body)) => Call::Upload { meta, body },
            (Self::Method(mut request), Ok(body)) => {
                request.body = body.into();
                Call::Method(request)
            }
            // Only a sender that has cancelled ends a sized transfer with a status.
            (_, Err(Cause::Status(_))) => Call::Cancelled,
            (Self::Method(_), Err(cause)) => Call::Failed(Status::new(cause.code(), &cause).into()),
            (_, Err(cause)) => Call::Failed(Failure::Refuse(cause.to_string())),
        }
    }
}
