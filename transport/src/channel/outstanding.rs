//! The requests that this side has sent. Matches responses to them, and times them out.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use tokio::time::Instant;

use super::output::Output;
use super::pending_chunks::{Insertion, PendingChunks};
use super::pending_response::{PendingFetch, PendingResponse};
use crate::client::{CallResult, ResultSender};
use crate::error::Cause;
use crate::peer_text::PeerText;
use crate::protocol::extension::ExtensionMessage;
use crate::protocol::{ChunkId, DecodeError, Message};
use crate::status::{Code, Status};

/// A call that awaits its response. It remains until that arrives, even if its caller has cancelled.
pub(super) struct PendingCall {
    /// `None` once the call has been cancelled or has expired.
    pub(super) sender: Option<ResultSender>,
    /// The memory that the request takes on the peer.
    pub(super) request_len: u64,
    /// The transfer of the request's body.
    pub(super) transfer_id: Option<u64>,
    pub(super) timeout: CallTimeout,
    /// Set by the first timeout check, which avoids a clock read per call.
    pub(super) waiting_since: Option<Instant>,
}

/// Which timeouts apply to a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CallTimeout {
    /// `idle_timeout` and `request_timeout`, as in Spark.
    IdleAndRequest,
    /// `request_timeout`, while the peer responds to pings.
    Request,
    /// The caller's own, while the peer responds to pings.
    Deadline,
}

#[derive(Default)]
pub(super) struct Outstanding {
    calls: HashMap<i64, PendingCall>,
    /// The sum of the calls' `request_len`.
    request_bytes: u64,
    chunks: PendingChunks<PendingFetch>,
    /// Spark's stream requests, whose responses arrive in request order.
    streams: VecDeque<(String, PendingFetch)>,
}

impl Outstanding {
    pub(super) fn get_response_count(&self) -> usize {
        self.calls.len() + self.chunks.len() + self.streams.len()
    }

    /// At least the number of requests, where the chunks of one fetch count as one.
    pub(super) fn get_request_count(&self) -> usize {
        self.calls.len() + self.chunks.range_count() + self.streams.len()
    }

    pub(super) fn request_bytes(&self) -> u64 {
        self.request_bytes
    }

    pub(super) fn is_any_awaited(&mut self) -> bool {
        self.calls.values().any(|call| call.sender.as_ref().is_some_and(|sender| !sender.is_closed()))
            || self.streams.iter().any(|(_, fetch)| fetch.is_awaited())
            || self.chunks.iter_mut().any(|range| range.request.is_awaited())
    }

    /// Whether a response may be delayed for any time although the peer is healthy.
    pub(super) fn needs_keepalive(&mut self) -> bool {
        self.calls.values().any(|call| call.timeout != CallTimeout::IdleAndRequest)
            || self.chunks.iter_mut().any(|range| range.request.caller.replies.is_paused())
    }

    pub(super) fn release_memory(&mut self) {
        self.calls.shrink_to_fit();
        self.streams.shrink_to_fit();
    }

    #[inline]
    pub(super) fn insert_call(&mut self, request_id: i64, call: PendingCall) {
        self.request_bytes += call.request_len;
        self.calls.insert(request_id, call);
    }

    pub(super) fn insert_stream(&mut self, name: String, fetch: PendingFetch) {
        self.streams.push_back((name, fetch));
    }

    /// Records the chunks `indexes` of `stream`, and fails those that are pending already. Returns the others.
    pub(super) fn insert_chunks(
        &mut self,
        stream: i64,
        indexes: Range<i32>,
        fetch: &PendingFetch,
    ) -> Vec<Range<i32>> {
        let base_index = indexes.start;
        let mut new_ranges = Vec::new();
        for insertion in self.chunks.insert(stream, indexes, fetch) {
            match insertion {
                Insertion::New(indexes) => new_ranges.push(indexes),
                Insertion::Duplicate(indexes) => {
                    indexes
                        .for_each(|index| fetch.fail(index.abs_diff(base_index) as usize, Cause::Duplicate));
                }
            }
        }
        new_ranges
    }

    /// Tells the peer that the caller of `request_id` has cancelled, and stops sending its body.
    pub(super) fn cancel(&mut self, request_id: i64, output: &mut Output) {
        match self.calls.get_mut(&request_id) {
            Some(call) => call.cancel(request_id, output),
            None if self.chunks.len() > 0 => output.send_control(&ExtensionMessage::Cancel { request_id }),
            None => {}
        }
    }

    /// Sends the cancellations that preceded the negotiation.
    pub(super) fn resend_cancellations(&mut self, output: &mut Output) {
        for (&request_id, call) in self.calls.iter_mut().filter(|(_, call)| call.sender.is_none()) {
            call.cancel(request_id, output);
        }
    }

    /// Removes the request that `response` belongs to. A failure, with its `code` if it has one, completes the request
    /// at once. For a success, returns the request, which the body completes.
    #[inline]
    pub(super) fn match_response(
        &mut self,
        response: Message,
        code: Option<Code>,
    ) -> Result<Option<PendingResponse>, DecodeError> {
        let to_result = |merged_chunk_count| CallResult::Bytes { body: Bytes::new(), merged_chunk_count };
        let (pending, failure) = match response {
            Message::ChunkFetchSuccess { chunk } => (self.remove_chunk(chunk)?, None),
            Message::ChunkFetchFailure { chunk, error } => (self.remove_chunk(chunk)?, Some(error)),
            Message::RpcResponse { request_id } => (self.remove_call(request_id, to_result(0))?, None),
            Message::RpcFailure { request_id, error } => {
                (self.remove_call(request_id, to_result(0))?, Some(error))
            }
            Message::MergedBlockMetaSuccess { request_id, num_chunks } => {
                (self.remove_call(request_id, to_result(num_chunks))?, None)
            }
            Message::StreamResponse { stream_id } => (self.remove_stream(&stream_id)?, None),
            Message::StreamFailure { stream_id, error } => (self.remove_stream(&stream_id)?, Some(error)),
            _ => return Err(DecodeError::Invalid("expected a response, received a request")),
        };
        pending.record_progress();
        let Some(reason) = failure else { return Ok(Some(pending)) };
        pending.complete(Err(match code {
            Some(code) => Cause::Status(Status::new(code, reason)),
            None => Cause::Refused(reason),
        }));
        Ok(None)
    }

    /// Removes the call `request_id`, whose `result` lacks only its body.
    #[inline]
    pub(super) fn remove_call(
        &mut self,
        request_id: i64,
        result: CallResult,
    ) -> Result<PendingResponse, DecodeError> {
        let call = self.calls.remove(&request_id);
        let call = call.ok_or_else(|| DecodeError::UnexpectedResponse(format!("request id {request_id}")))?;
        self.request_bytes -= call.request_len;
        Ok(PendingResponse::Call { sender: call.sender, result })
    }

    #[inline]
    fn remove_chunk(&mut self, chunk: ChunkId) -> Result<PendingResponse, DecodeError> {
        let (fetch, position) = self.chunks.remove(chunk).ok_or_else(|| {
            DecodeError::UnexpectedResponse(format!("chunk {} of stream {}", chunk.index, chunk.stream))
        })?;
        Ok(PendingResponse::Fetch { fetch: fetch.with_position(position), is_spilled: false })
    }

    fn remove_stream(&mut self, name: &str) -> Result<PendingResponse, DecodeError> {
        let entry = self.streams.pop_front_if(|(requested, _)| requested == name);
        let (_, fetch) =
            entry.ok_or_else(|| DecodeError::UnexpectedResponse(format!("stream \"{}\"", PeerText(name))))?;
        Ok(PendingResponse::Fetch { fetch, is_spilled: false })
    }

    /// Fails and cancels the requests that have had no response for `timeout`. While `is_uploading` to a peer without
    /// the extensions, none expires, because any of them may be queued behind the upload.
    pub(super) fn expire_requests(
        &mut self,
        now: Instant,
        timeout: Duration,
        is_uploading: bool,
        output: &mut Output,
    ) {
        let is_extended = output.negotiation.is_extended();
        let is_blocked = is_uploading && !is_extended;
        for (&request_id, call) in &mut self.calls {
            let is_sending =
                call.transfer_id.is_some_and(|id| is_uploading || output.senders.is_open_stream(id));
            if is_blocked || is_sending || call.timeout == CallTimeout::Deadline {
                call.waiting_since = None;
            }
            if now - *call.waiting_since.get_or_insert(now) >= timeout
                && let Some(sender) = call.sender.take()
            {
                drop(sender.send(Err(Cause::TimedOut(timeout))));
                call.cancel(request_id, output);
            }
        }
        let has_timed_out = |fetch: &PendingFetch| {
            let caller = &fetch.caller;
            let mut last_progress_at = caller.last_progress_at.lock();
            if caller.has_progressed.swap(false, Relaxed)
                || is_blocked
                || (is_extended && caller.replies.is_paused())
            {
                *last_progress_at = now;
            }
            !fetch.is_expired && now - *last_progress_at >= timeout
        };
        for (_, fetch) in self.streams.iter_mut().filter(|(_, fetch)| has_timed_out(fetch)) {
            fetch.fail(fetch.position, Cause::TimedOut(timeout));
            fetch.is_expired = true;
        }
        for range in self.chunks.iter_mut().filter(|range| has_timed_out(&range.request)) {
            range.positions().for_each(|position| range.request.fail(position, Cause::TimedOut(timeout)));
            range.request.is_expired = true;
            output.send_control(&ExtensionMessage::Cancel { request_id: range.request.caller.request_id });
        }
    }
}

impl PendingCall {
    fn cancel(&mut self, request_id: i64, output: &mut Output) {
        self.sender = None;
        if let Some(transfer_id) = self.transfer_id.take() {
            output.senders.cancel(transfer_id, &mut output.outbound);
        }
        output.send_control(&ExtensionMessage::Cancel { request_id });
    }
}
