//! The peer's requests for chunks and streams: passes them to the handler, and sends the responses.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use futures::FutureExt;
use futures::future::BoxFuture;
use tracing::Instrument;

use super::fetch_queue::{FetchInfo, FetchItem, FetchItems, FetchQueue, FetchState, get_name_memory_len};
use super::limits::PENDING_REQUEST_LEN;
use super::outbound::{NotResident, Outbound};
use super::output::Output;
use super::panics::catch_panic;
use super::pending_set::PendingSet;
use super::request_log::{CANCELLED_TEXT, RequestRecord};
use super::serving::Serving;
use crate::budget::MemoryAccount;
use crate::buffer::ManagedBuffer;
use crate::context::TransportContext;
use crate::error::{CHUNK_TOO_LARGE, Cause};
use crate::handler::{Failure, RejectAll, Reply, StreamManager};
use crate::protocol::extension::MAX_SIZED_LEN;
use crate::protocol::{ChunkId, MAX_FRAME_BODY_LEN, Message};
use crate::status::Code;
use crate::task_signal::TaskSignal;

/// The maximum number of chunks and ordered streams that wait for the handler or a disk. Each `FetchStreams` may
/// have as many again, so that a slow stream holds up no other request.
const MAX_PENDING: usize = 32;

type FetchResult = Result<ManagedBuffer, Failure>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum ResponseKind {
    Chunk,
    /// The response to one of Spark's stream requests, with its position among those that had to wait.
    OrderedStream(u64),
    /// A stream of the request with this id.
    Stream(i64),
}

struct StartedFetch {
    kind: ResponseKind,
    request_id: Option<i64>,
    success: Message,
    /// The item's part of `Serving::request_bytes`.
    request_len: usize,
    record: RequestRecord,
}

pub(super) struct Fetches {
    /// Requests for chunks, and Spark's for streams.
    chunks: FetchQueue,
    streams: FetchQueue,
    /// Alternates, so that neither queue starves the other.
    has_streams_first: bool,
    pending: PendingSet<StartedFetch, ManagedBuffer>,
    /// The number of pending streams of each request that has any, and their sum.
    pending_streams: HashMap<i64, usize>,
    pending_stream_count: usize,
    /// The ordered streams that have completed before an earlier one, by position.
    early_results: BTreeMap<u64, (StartedFetch, FetchResult)>,
    started_ordered_count: u64,
    finished_ordered_count: u64,
}

impl Fetches {
    pub(super) fn new(context: TransportContext, signal: Arc<TaskSignal>) -> Self {
        Self {
            chunks: FetchQueue::default(),
            streams: FetchQueue::default(),
            has_streams_first: false,
            pending: PendingSet::new(context, signal),
            pending_streams: HashMap::default(),
            pending_stream_count: 0,
            early_results: BTreeMap::new(),
            started_ordered_count: 0,
            finished_ordered_count: 0,
        }
    }

    pub(super) fn queued_count(&self) -> usize {
        self.chunks.len() + self.streams.len()
    }

    pub(super) fn pending_count(&self) -> usize {
        self.pending.len() + self.early_results.len()
    }

    /// The memory of the queues and the pending futures, excluding `request_bytes`.
    pub(super) fn get_memory_len(&self) -> usize {
        self.chunks.get_memory_len()
            + self.streams.get_memory_len()
            + self.pending_count() * PENDING_REQUEST_LEN
    }

    pub(super) fn release_buffers(&mut self) {
        self.chunks.release_buffers();
        self.streams.release_buffers();
        self.pending.release_memory();
    }

    #[inline]
    pub(super) fn push_chunk(&mut self, chunk: ChunkId, received_at: Instant) {
        self.chunks.push_chunk(chunk, received_at);
    }

    pub(super) fn push(
        &mut self,
        serving: &mut Serving,
        request_id: Option<i64>,
        items: FetchItems,
        received_at: Instant,
    ) {
        let (queue, request_len) = match &items {
            FetchItems::Chunks { .. } => (&mut self.chunks, 0),
            FetchItems::OrderedStream(name) => (&mut self.chunks, get_name_memory_len(name)),
            FetchItems::Streams { names, .. } => {
                (&mut self.streams, names.iter().map(|name| get_name_memory_len(name)).sum())
            }
        };
        serving.request_bytes += request_len;
        queue.push(request_id, items, received_at);
    }

    /// Sets the `state` of the queued items of the requests whose ids satisfy `is_selected`.
    pub(super) fn set_state(&mut self, state: FetchState, is_selected: impl Fn(i64) -> bool) {
        self.chunks.set_state(state, &is_selected);
        self.streams.set_state(state, &is_selected);
    }

    /// Cancels the requests whose ids satisfy `is_selected`.
    pub(super) fn cancel(
        &mut self,
        serving: &mut Serving,
        output: &mut Output,
        is_selected: impl Fn(i64) -> bool,
    ) {
        self.set_state(FetchState::Cancelled, &is_selected);
        for started in self.pending.remove_if(|started| started.request_id.is_some_and(&is_selected)) {
            self.uncount_pending(&started);
            finish_cancelled(serving, output, started);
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
        // Also while the queue is full, because a future that is not polled may hold a permit of a shared disk.
        while (self.pending.len() <= MAX_PENDING
            || output.is_response_memory_below(serving.limits.response_bytes))
            && let Some((started, result)) = self.pending.poll_next()
        {
            has_progressed = true;
            self.uncount_pending(&started);
            let ResponseKind::OrderedStream(position) = started.kind else {
                finish_fetch(serving, output, started, result)?;
                continue;
            };
            self.early_results.insert(position, (started, result));
            while let Some((started, result)) = self.early_results.remove(&self.finished_ordered_count) {
                self.finished_ordered_count += 1;
                finish_fetch(serving, output, started, result)?;
            }
        }
        Ok(has_progressed)
    }

    /// Passes queued items to the handler while there is capacity. Returns whether it passed any.
    #[inline]
    pub(super) fn start_fetches(&mut self, serving: &mut Serving, output: &mut Output) -> bool {
        if !output.outbound.has_capacity() || !output.is_response_memory_below(serving.limits.response_bytes)
        {
            return false;
        }
        self.has_streams_first = !self.has_streams_first;
        let mut has_progressed = self.has_streams_first && self.start_streams(serving, output);
        has_progressed |= self.start_chunks(serving, output);
        has_progressed | self.start_streams(serving, output)
    }

    #[inline]
    fn start_chunks(&mut self, serving: &mut Serving, output: &mut Output) -> bool {
        let max_pending = MAX_PENDING.min(serving.limits.buffer_len / PENDING_REQUEST_LEN);
        let mut has_progressed = false;
        let mut index = 0;
        while output.outbound.has_capacity() && self.pending_count() - self.pending_stream_count < max_pending
        {
            let can_start =
                |stream: Option<i64>| stream.is_none_or(|stream| output.senders.can_start_chunk(stream));
            let Some((info, item)) = self.chunks.pop_item(&mut index, can_start) else { break };
            self.start_item(serving, output, info, item);
            has_progressed = true;
        }
        has_progressed
    }

    fn start_streams(&mut self, serving: &mut Serving, output: &mut Output) -> bool {
        let mut has_progressed = false;
        let mut index = 0;
        while output.outbound.has_capacity() {
            let can_start = |stream| {
                self.pending_stream_count < serving.limits.call_count
                    && self.pending_streams.get(&stream).is_none_or(|&count| count < MAX_PENDING)
                    && output.senders.can_start_chunk(stream)
            };
            let Some((info, item)) = self.streams.pop_item(&mut index, |stream| stream.is_none_or(can_start))
            else {
                break;
            };
            self.start_item(serving, output, info, item);
            has_progressed = true;
        }
        has_progressed
    }

    #[inline]
    fn start_item(&mut self, serving: &mut Serving, output: &mut Output, info: FetchInfo, item: FetchItem) {
        let FetchInfo { request_id, state, received_at } = info;
        let name = match &item {
            FetchItem::Chunk(_) => None,
            FetchItem::OrderedStream(name) | FetchItem::Stream { name, .. } => Some(name.as_str()),
        };
        let request_len = name.map_or(0, get_name_memory_len);
        let mut record =
            RequestRecord::start(received_at, if name.is_some() { "stream" } else { "chunk" }, name);
        let mut reject_all = RejectAll;
        let manager: &mut dyn StreamManager = serving.handler.stream_manager().unwrap_or(&mut reject_all);
        let handle = || match &item {
            _ if state == FetchState::Cancelled => discard_item(manager, &item),
            FetchItem::Chunk(chunk) => manager.chunk(*chunk),
            FetchItem::OrderedStream(name) | FetchItem::Stream { name, .. } => manager.open_stream(name),
        };
        let reply = catch_panic(&serving.context, || record.span.in_scope(handle));
        let reply = reply.unwrap_or_else(|status| Failure::from(status).into());
        let (kind, success) = match item {
            FetchItem::Chunk(chunk) => (ResponseKind::Chunk, Message::ChunkFetchSuccess { chunk }),
            FetchItem::Stream { chunk, .. } => {
                (ResponseKind::Stream(chunk.stream), Message::ChunkFetchSuccess { chunk })
            }
            FetchItem::OrderedStream(stream_id) => (
                ResponseKind::OrderedStream(self.started_ordered_count),
                Message::StreamResponse { stream_id },
            ),
        };
        if state == FetchState::Cancelled {
            return finish_cancelled(
                serving,
                output,
                StartedFetch { kind, request_id, success, request_len, record },
            );
        }
        let is_in_order = match kind {
            ResponseKind::OrderedStream(position) => position == self.finished_ordered_count,
            _ => true,
        };
        let (success, reply) = match reply {
            Reply::Now(Ok(body)) if is_in_order && body.len() <= kind.get_max_len() => {
                let Err(NotResident(success, segment)) = output.try_send_response(request_id, success, body)
                else {
                    serving.request_bytes -= request_len;
                    return serving.log.record_completion(&record);
                };
                (success, Reply::ok(segment))
            }
            reply => (success, reply),
        };
        record.reporter = manager.create_failure_reporter();
        let future = prepare_response(serving.account.clone(), kind, reply).instrument(record.span.clone());
        self.push_pending(StartedFetch { kind, request_id, success, request_len, record }, future.boxed());
    }

    fn push_pending(&mut self, started: StartedFetch, future: BoxFuture<'static, FetchResult>) {
        match started.kind {
            ResponseKind::Chunk => {}
            ResponseKind::OrderedStream(_) => self.started_ordered_count += 1,
            ResponseKind::Stream(request_id) => {
                *self.pending_streams.entry(request_id).or_default() += 1;
                self.pending_stream_count += 1;
            }
        }
        self.pending.push(started, future);
    }

    fn uncount_pending(&mut self, started: &StartedFetch) {
        if let ResponseKind::Stream(request_id) = started.kind
            && let Some(count) = self.pending_streams.remove(&request_id)
        {
            self.pending_stream_count -= 1;
            if count > 1 {
                self.pending_streams.insert(request_id, count - 1);
            }
        }
    }
}

impl ResponseKind {
    fn get_max_len(self) -> u64 {
        match self {
            Self::Chunk => MAX_FRAME_BODY_LEN,
            Self::Stream(_) => MAX_SIZED_LEN,
            Self::OrderedStream(_) => u64::MAX,
        }
    }
}

/// Tells `manager` of the cancelled `item`, and returns a reply that is never sent.
fn discard_item(manager: &mut dyn StreamManager, item: &FetchItem) -> Reply<ManagedBuffer> {
    match item {
        FetchItem::Chunk(chunk) => manager.discard_chunk(*chunk),
        FetchItem::OrderedStream(name) | FetchItem::Stream { name, .. } => manager.discard_stream(name),
    }
    Reply::ok(ManagedBuffer::default())
}

/// The slow path of a fetch: waits for `reply`, then for the disk.
async fn prepare_response(
    account: MemoryAccount,
    kind: ResponseKind,
    reply: Reply<ManagedBuffer>,
) -> FetchResult {
    let body = reply.await?;
    let len = body.len();
    if len > kind.get_max_len() {
        return Err(Failure::Refuse(match kind {
            ResponseKind::Chunk => format!("{CHUNK_TOO_LARGE} ({len} bytes)"),
            _ => format!("stream length {len} exceeds the limit of {MAX_SIZED_LEN}"),
        }));
    }
    let result = Outbound::prepare_body(body, &account).await;
    result.map_err(|error| Failure::Refuse(format!("cannot read the file: {error}")))
}

fn finish_fetch(
    serving: &mut Serving,
    output: &mut Output,
    started: StartedFetch,
    result: FetchResult,
) -> Result<(), Cause> {
    serving.request_bytes -= started.request_len;
    match result {
        Ok(body) => {
            serving.log.record_completion(&started.record);
            output.send_response(started.request_id, started.success, body);
        }
        Err(failure) => {
            let (code, error) = serving.log.record_failure(started.record, &failure)?;
            output.send_failure(to_failure_message(started.success, error), code);
        }
    }
    Ok(())
}

fn finish_cancelled(serving: &mut Serving, output: &mut Output, started: StartedFetch) {
    serving.request_bytes -= started.request_len;
    serving.log.record_cancellation(&started.record);
    send_cancellation(output, started.success);
}

/// Sends a failure in place of the response `success`, whose request was cancelled.
pub(super) fn send_cancellation(output: &mut Output, success: Message) {
    output.send_failure(to_failure_message(success, CANCELLED_TEXT.to_owned()), Some(Code::Cancelled));
}

fn to_failure_message(success: Message, error: String) -> Message {
    match success {
        Message::ChunkFetchSuccess { chunk } => Message::ChunkFetchFailure { chunk, error },
        Message::StreamResponse { stream_id } => Message::StreamFailure { stream_id, error },
        _ => unreachable!("a fetch is for a chunk or a stream"),
    }
}
