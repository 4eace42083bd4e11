//! The peer's requests: queues them, and passes them to the handler while there is capacity.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;

use super::calls::{Call, Calls};
use super::fetch_queue::{FetchItems, FetchState};
use super::fetches::{Fetches, send_cancellation};
use super::limits::ServingLimits;
use super::output::Output;
use super::panics::catch_panic;
use super::request_log::RequestLog;
use super::serving::Serving;
use crate::budget::MemoryAccount;
use crate::buffer::Placement;
use crate::context::TransportContext;
use crate::error::Cause;
use crate::handler::{Failure, RpcHandler};
use crate::protocol::ChunkId;
use crate::task_signal::TaskSignal;

/// Reading pauses while this many requests are queued. Consecutive chunks count as one.
const MAX_BACKLOG: usize = 1024;
/// An estimate of the memory of one queued request. Under pressure, it reduces the backlog below `MAX_BACKLOG`.
const QUEUED_REQUEST_LEN: usize = 128;

pub(super) struct Responder {
    serving: Serving,
    /// Calls start before fetches, so that an RPC does not wait behind gigabytes of chunks.
    calls: Calls,
    fetches: Fetches,
    /// When the requests of the latest read were received. It is read for the first of them.
    received_at: Option<Instant>,
}

impl Responder {
    pub(super) fn new(
        context: &TransportContext,
        account: MemoryAccount,
        handler: Box<dyn RpcHandler>,
        signal: &Arc<TaskSignal>,
    ) -> Self {
        Self {
            serving: Serving {
                context: context.clone(),
                account,
                handler,
                log: RequestLog::new(context.clone()),
                limits: ServingLimits::default(),
                request_bytes: 0,
            },
            calls: Calls::new(context.clone(), signal.clone()),
            fetches: Fetches::new(context.clone(), signal.clone()),
            received_at: None,
        }
    }

    /// While this is false, the connection reads no further request, which applies backpressure.
    /// `incomplete_bytes` is the memory of the requests that wait for their bodies.
    #[inline]
    pub(super) fn has_capacity(&self, incomplete_bytes: usize) -> bool {
        let Serving { limits, request_bytes, .. } = &self.serving;
        self.queued_count() < MAX_BACKLOG.min(limits.buffer_len / QUEUED_REQUEST_LEN)
            && request_bytes + incomplete_bytes < limits.request_bytes
    }

    pub(super) fn limits(&self) -> &ServingLimits {
        &self.serving.limits
    }

    pub(super) fn set_limits(&mut self, limits: ServingLimits) {
        self.serving.limits = limits;
    }

    pub(super) fn request_bytes(&self) -> usize {
        self.serving.request_bytes
    }

    /// The memory of the queues and the pending futures, excluding `request_bytes`.
    pub(super) fn get_queue_memory_len(&self) -> usize {
        self.calls.get_memory_len() + self.fetches.get_memory_len()
    }

    pub(super) fn release_buffers(&mut self) {
        self.calls.release_buffers();
        self.fetches.release_buffers();
    }

    /// Whether any request has yet to be passed to the handler.
    pub(super) fn has_backlog(&self) -> bool {
        self.queued_count() > 0
    }

    pub(super) fn is_idle(&self) -> bool {
        !self.has_backlog() && !self.has_pending()
    }

    /// Whether any request is waiting for the handler or a disk.
    pub(super) fn has_pending(&self) -> bool {
        self.calls.pending_count() + self.fetches.pending_count() > 0
    }

    pub(super) fn has_open_streams(&mut self) -> bool {
        self.serving.handler.stream_manager().is_some_and(|streams| streams.has_open_streams())
    }

    /// Call when every response has been written.
    pub(super) fn notify_if_idle(&mut self) {
        if self.is_idle()
            && let Some(streams) = self.serving.handler.stream_manager()
        {
            streams.handle_idle();
        }
    }

    pub(super) fn accept_upload(&mut self, meta: &Bytes, len: u64) -> Result<Placement, Failure> {
        catch_panic(&self.serving.context, || self.serving.handler.accept_upload(meta, len))?
    }

    pub(super) fn poll_upload_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        catch_panic(&self.serving.context, || self.serving.handler.poll_upload_ready(cx))
            .unwrap_or(Poll::Ready(()))
    }

    /// Queues `call`. A one-way message has no `request_id`.
    #[inline]
    pub(super) fn push_call(&mut self, request_id: Option<i64>, call: Call) {
        let received_at = self.get_received_at();
        self.calls.push(&mut self.serving, request_id, call, received_at);
    }

    #[inline]
    pub(super) fn push_chunk_request(&mut self, chunk: ChunkId) {
        let received_at = self.get_received_at();
        self.fetches.push_chunk(chunk, received_at);
    }

    /// Queues `items`. Spark's requests have no `request_id`.
    pub(super) fn push_fetch(&mut self, request_id: Option<i64>, items: FetchItems) {
        let received_at = self.get_received_at();
        self.fetches.push(&mut self.serving, request_id, items, received_at);
    }

    pub(super) fn set_fetch_state(&mut self, request_id: i64, state: FetchState) {
        self.fetches.set_state(state, |id| id == request_id);
    }

    /// Cancels the request `request_id`, if it has no response yet.
    pub(super) fn cancel(&mut self, request_id: i64, output: &mut Output) {
        self.calls.cancel(&mut self.serving, output, |id| id == request_id);
        self.fetches.cancel(&mut self.serving, output, |id| id == request_id);
        for success in output.senders.cancel_waiting_chunks(request_id) {
            send_cancellation(output, success);
        }
    }

    /// Cancels every request that has an id, and so has a caller that could receive its response.
    pub(super) fn cancel_all(&mut self, output: &mut Output) {
        self.calls.cancel(&mut self.serving, output, |_| true);
        self.fetches.cancel(&mut self.serving, output, |_| true);
    }

    /// Sends the responses that have completed. Returns whether there were any.
    pub(super) fn send_completions(&mut self, output: &mut Output) -> Result<bool, Cause> {
        let has_progressed = self.calls.send_completions(&mut self.serving, output)?;
        Ok(self.fetches.send_completions(&mut self.serving, output)? || has_progressed)
    }

    /// Passes queued requests to the handler while there is capacity. Returns whether it passed any.
    pub(super) fn start_requests(&mut self, output: &mut Output) -> Result<bool, Cause> {
        let has_progressed = self.calls.start_calls(&mut self.serving, output)?;
        Ok((self.fetches.queued_count() > 0 && self.fetches.start_fetches(&mut self.serving, output))
            || has_progressed)
    }

    /// Call after each round of reading and handling, before its responses are written.
    pub(super) fn end_round(&mut self) {
        self.received_at = None;
        self.serving.log.flush();
    }

    fn queued_count(&self) -> usize {
        self.calls.queued_count() + self.fetches.queued_count()
    }

    #[inline]
    fn get_received_at(&mut self) -> Instant {
        *self.received_at.get_or_insert_with(Instant::now)
    }
}
