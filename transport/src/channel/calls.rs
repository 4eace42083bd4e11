//! The peer's requests that have at most one response: passes them to the handler, and sends the responses.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use bytes::Bytes;
use futures::FutureExt;
use tracing::Instrument;

use super::limits::{PENDING_REQUEST_LEN, RETAINED_QUEUE_LEN};
use super::output::Output;
use super::panics::catch_panic;
use super::pending_set::PendingSet;
use super::request_log::{CANCELLED_TEXT, RequestRecord};
use super::senders::Role;
use super::serving::Serving;
use crate::buffer::ManagedBuffer;
use crate::call::{Request, Response};
use crate::context::TransportContext;
use crate::error::Cause;
use crate::handler::{Failure, MergedBlock, MergedBlockMeta, Reply, RpcHandler};
use crate::protocol::extension::ExtensionMessage;
use crate::protocol::{MAX_FRAME_BODY_LEN, Message};
use crate::status::{Code, Status};
use crate::task_signal::TaskSignal;

/// A request that is not for a chunk or a stream.
pub(super) enum Call {
    Rpc(Bytes),
    OneWay(Bytes),
    Upload {
        meta: Bytes,
        body: ManagedBuffer,
    },
    MergedMeta(MergedBlock),
    Method(Box<Request>),
    /// A request that failed before it reached the handler.
    Failed(Failure),
    Cancelled,
}

impl Call {
    pub(super) fn get_memory_len(&self) -> usize {
        match self {
            Self::Rpc(body) | Self::OneWay(body) => body.len(),
            Self::Upload { meta, body } => meta.len() + body.as_bytes().map_or(0, Bytes::len),
            Self::MergedMeta(block) => block.app_id.len(),
            Self::Method(request) => request.get_memory_len(),
            Self::Failed(Failure::Refuse(text) | Failure::Disconnect(text)) => text.len(),
            Self::Failed(Failure::Status(status)) => status.message().len(),
            Self::Cancelled => 0,
        }
    }

    #[inline]
    fn start_record(&self, received_at: Instant) -> RequestRecord {
        let (kind, name) = match self {
            Self::Rpc(_) => ("rpc", None),
            Self::OneWay(_) => ("one-way", None),
            Self::Upload { .. } => ("upload", None),
            Self::MergedMeta(_) => ("merged-meta", None),
            Self::Method(request) => ("call", Some(&*request.method)),
            Self::Failed(_) | Self::Cancelled => ("unhandled", None),
        };
        RequestRecord::start(received_at, kind, name)
    }

    #[inline]
    fn pass_to(self, handler: &mut dyn RpcHandler) -> Reply<CallOutput> {
        match self {
            Self::Rpc(body) => handler.receive(body).map(CallOutput::Bytes),
            Self::OneWay(body) => handler.receive_one_way(body).map(|()| CallOutput::None),
            Self::Upload { meta, body } => handler.receive_upload(meta, body).map(CallOutput::Bytes),
            Self::MergedMeta(block) => handler.merged_block_meta(block).map(CallOutput::MergedMeta),
            Self::Method(request) => pass_method(*request, handler),
            Self::Failed(failure) => failure.into(),
            Self::Cancelled => Reply::ok(CallOutput::None),
        }
    }
}

/// The successful result of a [`Call`].
enum CallOutput {
    None,
    Bytes(Bytes),
    MergedMeta(MergedBlockMeta),
    Method(Box<Response>),
}

struct QueuedCall {
    /// A one-way message has none.
    request_id: Option<i64>,
    call: Call,
    received_at: Instant,
}

struct StartedCall {
    request_id: Option<i64>,
    /// The call's part of `Serving::request_bytes`.
    request_len: usize,
    record: RequestRecord,
}

pub(super) struct Calls {
    queue: VecDeque<QueuedCall>,
    pending: PendingSet<StartedCall, CallOutput>,
}

impl Calls {
    pub(super) fn new(context: TransportContext, signal: Arc<TaskSignal>) -> Self {
        Self { queue: VecDeque::new(), pending: PendingSet::new(context, signal) }
    }

    pub(super) fn queued_count(&self) -> usize {
        self.queue.len()
    }

    pub(super) fn pending_count(&self) -> usize {
        self.pending.len()
    }

    /// The memory of the queue and the pending futures, excluding `request_bytes`.
    pub(super) fn get_memory_len(&self) -> usize {
        self.queue.capacity() * size_of::<QueuedCall>() + self.pending.len() * PENDING_REQUEST_LEN
    }

    pub(super) fn release_buffers(&mut self) {
        if self.queue.is_empty() {
            self.queue.shrink_to(RETAINED_QUEUE_LEN);
        }
        self.pending.release_memory();
    }

    #[inline]
    pub(super) fn push(
        &mut self,
        serving: &mut Serving,
        request_id: Option<i64>,
        call: Call,
        received_at: Instant,
    ) {
        serving.request_bytes += call.get_memory_len();
        self.queue.push_back(QueuedCall { request_id, call, received_at });
    }

    /// Cancels the calls whose ids satisfy `is_selected`.
    pub(super) fn cancel(
        &mut self,
        serving: &mut Serving,
        output: &mut Output,
        is_selected: impl Fn(i64) -> bool,
    ) {
        for started in self.pending.remove_if(|started| started.request_id.is_some_and(&is_selected)) {
            finish_cancelled(serving, output, &started);
        }
        // A queued call keeps its entry, so that the backlog bounds the responses to a peer that does not read.
        for index in 0..self.queue.len() {
            if self.queue[index].request_id.is_some_and(&is_selected)
                && let Some(queued) = self.queue.remove(index)
            {
                serving.request_bytes -= queued.call.get_memory_len();
                self.queue.push_front(QueuedCall { call: Call::Cancelled, ..queued });
            }
        }
    }

    /// Sends the responses of the futures that have completed. Returns whether there were any.
    #[inline]
    pub(super) fn send_completions(
        &mut self,
        serving: &mut Serving,
        output: &mut Output,
    ) -> Result<bool, Cause> {
        if self.pending.len() == 0 {
            return Ok(false);
        }
        self.pending.collect_woken();
        let mut has_progressed = false;
        // Also while the queue is full, because a future that is not polled may hold a lock that others need.
        while output.is_response_memory_below(serving.limits.response_bytes)
            && let Some((started, result)) = self.pending.poll_next()
        {
            finish_call(serving, output, started, result)?;
            has_progressed = true;
        }
        Ok(has_progressed)
    }

    /// Passes queued calls to the handler while there is capacity. Returns whether it passed any.
    #[inline]
    pub(super) fn start_calls(&mut self, serving: &mut Serving, output: &mut Output) -> Result<bool, Cause> {
        let mut has_progressed = false;
        while output.outbound.has_capacity() {
            let has_capacity = self.pending.len() + output.senders.response_stream_count()
                < serving.limits.call_count
                && output.is_response_memory_below(serving.limits.response_bytes);
            let can_start = |queued: &mut QueuedCall| has_capacity || matches!(queued.call, Call::Cancelled);
            let Some(queued) = self.queue.pop_front_if(can_start) else { break };
            self.start_call(serving, output, queued)?;
            has_progressed = true;
        }
        Ok(has_progressed)
    }

    #[inline]
    fn start_call(
        &mut self,
        serving: &mut Serving,
        output: &mut Output,
        queued: QueuedCall,
    ) -> Result<(), Cause> {
        let QueuedCall { request_id, call, received_at } = queued;
        let record = call.start_record(received_at);
        let mut started = StartedCall { request_id, request_len: call.get_memory_len(), record };
        if matches!(call, Call::Cancelled) {
            finish_cancelled(serving, output, &started);
            return Ok(());
        }
        let handle = || started.record.span.in_scope(|| call.pass_to(&mut *serving.handler));
        let reply =
            catch_panic(&serving.context, handle).unwrap_or_else(|status| Failure::from(status).into());
        if !matches!(reply, Reply::Now(Ok(_))) {
            started.record.reporter = serving.handler.create_failure_reporter();
        }
        match reply {
            Reply::Now(result) => return finish_call(serving, output, started, result),
            Reply::Later(future) if started.record.span.is_disabled() => self.pending.push(started, future),
            Reply::Later(future) => {
                let future = future.instrument(started.record.span.clone()).boxed();
                self.pending.push(started, future);
            }
        }
        Ok(())
    }
}

/// Passes `request` to `handler`, and applies its deadline to the reply and to both bodies.
fn pass_method(mut request: Request, handler: &mut dyn RpcHandler) -> Reply<CallOutput> {
    let create_expiry = || Status::new(Code::DeadlineExceeded, "the deadline expired before the response");
    let deadline = request.deadline;
    if deadline.is_some_and(|deadline| deadline <= tokio::time::Instant::now()) {
        return Failure::from(create_expiry()).into();
    }
    request.body.set_deadline(deadline);
    let to_output = move |mut response: Response| {
        response.metadata.check_limits("").map_err(|cause| Status::new(Code::Internal, cause))?;
        response.body.set_deadline(deadline);
        Ok(CallOutput::Method(Box::new(response)))
    };
    let mut future = match handler.receive_call(request) {
        Reply::Now(result) => return Reply::Now(result.and_then(to_output)),
        Reply::Later(future) => future,
    };
    // An async handler often completes without waiting, and then needs no entry and no waker.
    match (future.poll_unpin(&mut Context::from_waker(Waker::noop())), deadline) {
        (Poll::Ready(result), _) => Reply::Now(result.and_then(to_output)),
        (Poll::Pending, None) => Reply::later(async move { to_output(future.await?) }),
        (Poll::Pending, Some(deadline)) => Reply::later(async move {
            to_output(tokio::time::timeout_at(deadline, future).await.map_err(|_| create_expiry())??)
        }),
    }
}

#[inline]
fn finish_call(
    serving: &mut Serving,
    output: &mut Output,
    started: StartedCall,
    result: Result<CallOutput, Failure>,
) -> Result<(), Cause> {
    let StartedCall { request_id, request_len, record } = started;
    serving.request_bytes -= request_len;
    let failure = match (result, request_id) {
        (Ok(call_output), Some(request_id)) => send_response(output, request_id, call_output).err(),
        (result, _) => result.err(),
    };
    let Some(failure) = failure else {
        serving.log.record_completion(&record);
        return Ok(());
    };
    let (code, error) = serving.log.record_failure(record, &failure)?;
    if let Some(request_id) = request_id {
        output.send_failure(Message::RpcFailure { request_id, error }, code);
    }
    Ok(())
}

#[inline]
fn send_response(output: &mut Output, request_id: i64, call_output: CallOutput) -> Result<(), Failure> {
    let (message, body) = match call_output {
        CallOutput::None => return Ok(()),
        CallOutput::Bytes(body) => (Message::RpcResponse { request_id }, body),
        CallOutput::MergedMeta(meta) => {
            (Message::MergedBlockMetaSuccess { request_id, num_chunks: meta.chunks }, meta.bitmaps)
        }
        CallOutput::Method(response) => {
            let Response { metadata, body } = *response;
            let create_message =
                |body| ExtensionMessage::CallResponse { request_id, metadata: metadata.0, body };
            output.send_call_message(Role::Response, body, create_message);
            return Ok(());
        }
    };
    if body.len() as u64 > MAX_FRAME_BODY_LEN {
        let len = body.len();
        return Err(Failure::Refuse(format!(
            "response length {len} exceeds the frame limit of {MAX_FRAME_BODY_LEN}"
        )));
    }
    output.send_response(Some(request_id), message, body.into());
    Ok(())
}

fn finish_cancelled(serving: &mut Serving, output: &mut Output, started: &StartedCall) {
    serving.request_bytes -= started.request_len;
    serving.log.record_cancellation(&started.record);
    if let Some(request_id) = started.request_id {
        let message = Message::RpcFailure { request_id, error: CANCELLED_TEXT.to_owned() };
        output.send_failure(message, Some(Code::Cancelled));
    }
}
