//! The caller's side of one expected response.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::body::Body;
use crate::buffer::{ManagedBuffer, Placement};
use crate::call::Response;
use crate::client::{CallResult, FetchResult, ReplySender, ResultSender};
use crate::error::Cause;

/// The state that all the responses of one fetch share.
pub(super) struct FetchCaller {
    pub(super) request_id: i64,
    pub(super) replies: ReplySender,
    /// Set by each response, which avoids a clock read per response.
    pub(super) has_progressed: AtomicBool,
    /// When `has_progressed` was last found set.
    pub(super) last_progress_at: Mutex<Instant>,
}

/// One expected chunk or stream. It remains until its response arrives, even if its caller has cancelled.
#[derive(Clone)]
pub(super) struct PendingFetch {
    pub(super) caller: Arc<FetchCaller>,
    /// The position in the fetch. Chunks that share an entry hold that of the request's first chunk.
    pub(super) position: usize,
    pub(super) is_expired: bool,
}

impl PendingFetch {
    pub(super) fn new(request_id: i64, replies: ReplySender) -> Self {
        let last_progress_at = Instant::now().into();
        let caller = FetchCaller { request_id, replies, has_progressed: false.into(), last_progress_at };
        Self { caller: Arc::new(caller), position: 0, is_expired: false }
    }

    pub(super) fn with_position(self, position: usize) -> Self {
        Self { position, ..self }
    }

    /// Whether the caller still waits for the response.
    pub(super) fn is_awaited(&self) -> bool {
        !self.is_expired && !self.caller.replies.is_closed()
    }

    /// Restarts the request timeout.
    pub(super) fn record_progress(&self) {
        self.caller.has_progressed.store(true, Relaxed);
    }

    pub(super) fn fail(&self, position: usize, cause: Cause) {
        self.complete(FetchResult { position, body: Err(cause), is_spilled: false });
    }

    #[inline]
    fn complete(&self, result: FetchResult) {
        if !self.is_expired {
            self.caller.replies.send(result);
        }
    }
}

/// A response whose header has arrived.
pub(super) enum PendingResponse {
    /// `result` lacks only its body. There is no `sender` if the call has expired.
    Call {
        sender: Option<ResultSender>,
        result: CallResult,
    },
    Fetch {
        fetch: PendingFetch,
        is_spilled: bool,
    },
}

impl PendingResponse {
    #[inline]
    pub(super) fn is_awaited(&self) -> bool {
        match self {
            Self::Call { sender, .. } => sender.as_ref().is_some_and(|sender| !sender.is_closed()),
            Self::Fetch { fetch, .. } => fetch.is_awaited(),
        }
    }

    /// Restarts the request timeout of the responses that are queued behind this one.
    pub(super) fn record_progress(&self) {
        if let Self::Fetch { fetch, .. } = self {
            fetch.record_progress();
        }
    }

    /// Returns the destination of a body of `len` bytes. That of a call must not exceed `max_message_len`.
    #[inline]
    pub(super) fn select_placement(&mut self, len: u64, max_message_len: usize) -> Placement {
        if !self.is_awaited() {
            return Placement::Discard;
        }
        match self {
            Self::Call { .. } if len <= max_message_len as u64 => Placement::Memory,
            Self::Call { .. } => Placement::Discard,
            Self::Fetch { fetch, is_spilled } => {
                let placement;
                (placement, *is_spilled) = fetch.caller.replies.select_placement(fetch.position, len);
                placement
            }
        }
    }

    /// Passes `body` to the caller, unless it has cancelled.
    #[inline]
    pub(super) fn complete(self, body: Result<ManagedBuffer, Cause>) {
        match self {
            Self::Call { sender: None, .. } => {}
            Self::Call { sender: Some(sender), mut result } => {
                let result = body.map(|buffer| {
                    match (&mut result, buffer) {
                        (CallResult::Bytes { body, .. }, ManagedBuffer::Memory(bytes)) => *body = bytes,
                        (CallResult::Method(response), buffer) => response.body = buffer.into(),
                        (CallResult::Bytes { .. }, ManagedBuffer::File(_)) => {}
                    }
                    result
                });
                drop(sender.send(result));
            }
            Self::Fetch { fetch, is_spilled } => {
                fetch.complete(FetchResult { position: fetch.position, body, is_spilled });
            }
        }
    }

    /// Passes the response of a method, with the stream `body`, to the caller.
    pub(super) fn complete_stream(self, body: Body) {
        if let Self::Call { sender: Some(sender), result: CallResult::Method(response) } = self {
            drop(sender.send(Ok(CallResult::Method(Box::new(Response { body, ..*response })))));
        }
    }
}
