//! The transfers that a connection is sending. They take turns, and other frames pass between the turns.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};

use foldhash::HashMap;
use tokio::task::coop::has_budget_remaining;

use super::outbound::Outbound;
use super::panics::catch_panic;
use super::sender::{SendOutcome, Sender, get_owned_len, push_end};
use super::wake_queue::{KeyWaker, WakeQueue};
use crate::body::Body;
use crate::buffer::ManagedBuffer;
use crate::context::TransportContext;
use crate::error::Cause;
use crate::protocol::extension::{
    ExtensionMessage, REQUEST_STREAM_CREDIT, RESPONSE_STREAM_CREDIT, SIZED_RESPONSE_CREDIT,
};
use crate::protocol::{Header, Message};
use crate::status::{Code, Status};
use crate::task_signal::TaskSignal;

/// No further chunk or stream is started while this many streams are sending a large body.
const MAX_CHUNK_STREAMS: usize = 16;

/// What a transfer is the body of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Request,
    Response,
    /// A chunk of this stream.
    Chunk(i64),
}

pub(super) struct Senders {
    context: TransportContext,
    entries: HashMap<u64, Entry>,
    woken: WakeQueue,
    last_transfer_id: u64,
    /// For each stream that is sending a chunk, the chunks that wait for it. They are sent one at a time, so that
    /// a receiver holds one partial body for each fetch, and a disk reads one file.
    waiting_chunks: HashMap<i64, VecDeque<WaitingChunk>>,
    response_stream_count: usize,
    response_memory: ResponseMemory,
}

struct Entry {
    sender: Sender,
    role: Role,
    waker: KeyWaker,
}

struct WaitingChunk {
    request_id: Option<i64>,
    message: Message,
    body: ManagedBuffer,
    owned_len: usize,
}

/// The response bodies that are in memory and have not been queued for writing.
#[derive(Clone, Copy, Default)]
pub(super) struct ResponseMemory {
    pub(super) count: usize,
    pub(super) len: usize,
}

impl ResponseMemory {
    /// Records that the memory of one body has changed from `old_len` to `new_len`.
    fn update(&mut self, old_len: usize, new_len: usize) {
        self.count = self.count + usize::from(new_len > 0) - usize::from(old_len > 0);
        self.len = self.len + new_len - old_len;
    }
}

impl Senders {
    pub(super) fn new(context: TransportContext, signal: Arc<TaskSignal>) -> Self {
        Self {
            context,
            entries: HashMap::default(),
            woken: WakeQueue::new(signal),
            last_transfer_id: 0,
            waiting_chunks: HashMap::default(),
            response_stream_count: 0,
            response_memory: ResponseMemory::default(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn response_stream_count(&self) -> usize {
        self.response_stream_count
    }

    pub(super) fn response_memory(&self) -> ResponseMemory {
        self.response_memory
    }

    pub(super) fn is_open_stream(&self, transfer_id: u64) -> bool {
        self.entries.get(&transfer_id).is_some_and(|entry| entry.sender.is_stream())
    }

    pub(super) fn awaits_disk(&self) -> bool {
        self.entries.values().any(|entry| entry.sender.awaits_disk())
    }

    /// Whether any transfer is a stream or may wait for credit. One behind a hung disk should time out.
    pub(super) fn awaits_peer(&self) -> bool {
        self.entries.values().any(|entry| entry.sender.is_stream() || !entry.sender.awaits_disk())
    }

    /// Whether another chunk of `stream` may be started.
    #[inline]
    pub(super) fn can_start_chunk(&self, stream: i64) -> bool {
        self.waiting_chunks.is_empty()
            || (self.waiting_chunks.len() < MAX_CHUNK_STREAMS && !self.waiting_chunks.contains_key(&stream))
    }

    pub(super) fn expire_residency(&mut self) {
        self.entries.values_mut().for_each(|entry| entry.sender.expire_residency());
    }

    pub(super) fn release_memory(&mut self) {
        self.entries.shrink_to_fit();
    }

    /// Starts a sized transfer of `body`, and returns its id. The caller queues the frame that announces it.
    pub(super) fn start_sized(&mut self, role: Role, body: ManagedBuffer) -> u64 {
        let credit = if role == Role::Request { 0 } else { SIZED_RESPONSE_CREDIT };
        // The response to an echoed RPC shares the request's buffer, whose charge ends now.
        self.insert(role, |transfer_id| Sender::new_sized(transfer_id, body, role == Role::Response, credit))
    }

    /// Like [`start_sized`](Self::start_sized), for a stream.
    pub(super) fn start_stream(&mut self, role: Role, body: Body) -> u64 {
        let credit = if role == Role::Request { REQUEST_STREAM_CREDIT } else { RESPONSE_STREAM_CREDIT };
        self.response_stream_count += usize::from(role != Role::Request);
        self.insert(role, |transfer_id| Sender::new_stream(transfer_id, body, credit))
    }

    /// Sends the response `message` to `request_id`, with `body` as a sized transfer.
    pub(super) fn send_response(
        &mut self,
        request_id: Option<i64>,
        message: Message,
        body: ManagedBuffer,
        outbound: &mut Outbound,
    ) {
        let Message::ChunkFetchSuccess { chunk } = message else {
            return self.begin_response(Role::Response, message, body, outbound);
        };
        if let Some(waiting) = self.waiting_chunks.get_mut(&chunk.stream) {
            let owned_len = get_owned_len(&body, false);
            self.response_memory.update(0, owned_len);
            waiting.push_back(WaitingChunk { request_id, message, body, owned_len });
        } else {
            self.waiting_chunks.insert(chunk.stream, VecDeque::new());
            self.begin_response(Role::Chunk(chunk.stream), message, body, outbound);
        }
    }

    /// Drops the waiting chunks of the fetch `request_id`, and returns their messages.
    pub(super) fn cancel_waiting_chunks(&mut self, request_id: i64) -> Vec<Message> {
        let mut messages = Vec::new();
        for waiting in self.waiting_chunks.values_mut() {
            waiting.retain(|chunk| {
                let is_cancelled = chunk.request_id == Some(request_id);
                if is_cancelled {
                    self.response_memory.update(chunk.owned_len, 0);
                    messages.push(chunk.message.clone());
                }
                !is_cancelled
            });
        }
        messages
    }

    pub(super) fn add_credit(&mut self, transfer_id: u64, len: u64) {
        if let Some(entry) = self.entries.get_mut(&transfer_id) {
            entry.sender.add_credit(len);
            entry.waker.wake();
        }
    }

    /// Lets every sized response be sent without further credit. Call it while this side does not read, because the
    /// credit would be among the unread frames.
    pub(super) fn waive_response_credit(&mut self) {
        let is_sized_response = |entry: &&mut Entry| entry.role != Role::Request && !entry.sender.is_stream();
        for entry in self.entries.values_mut().filter(is_sized_response) {
            if entry.sender.waive_credit() {
                entry.waker.wake();
            }
        }
    }

    /// Drops the transfer `transfer_id`, and tells its receiver that it was cancelled.
    pub(super) fn cancel(&mut self, transfer_id: u64, outbound: &mut Outbound) {
        if self.entries.contains_key(&transfer_id) {
            push_end(
                outbound,
                transfer_id,
                Some(&Status::new(Code::Cancelled, "the caller cancelled the request")),
            );
            self.remove(transfer_id, outbound);
        }
    }

    /// Drops the transfer `transfer_id`, and begins the chunk that waits for it.
    pub(super) fn remove(&mut self, transfer_id: u64, outbound: &mut Outbound) {
        let Some(Entry { sender, role, .. }) = self.entries.remove(&transfer_id) else { return };
        if role != Role::Request {
            self.response_memory.update(sender.owned_len(), 0);
            self.response_stream_count -= usize::from(sender.is_stream());
        }
        // The transfer has ended whether or not the destructor of its stream panics.
        let _ = catch_panic(&self.context, || drop(sender));
        let Role::Chunk(stream) = role else { return };
        match self.waiting_chunks.get_mut(&stream).and_then(VecDeque::pop_front) {
            Some(next) => {
                self.response_memory.update(next.owned_len, 0);
                self.begin_response(role, next.message, next.body, outbound);
            }
            None => drop(self.waiting_chunks.remove(&stream)),
        }
    }

    /// Drops every transfer, because the peer has closed the connection.
    pub(super) fn clear(&mut self) {
        self.entries.clear();
        self.waiting_chunks.clear();
        self.response_stream_count = 0;
        self.response_memory = ResponseMemory::default();
    }

    /// Gives each woken transfer a turn, until `outbound` is full. The first gets a turn even if it is full already.
    /// Returns whether any had one.
    pub(super) fn send_frames(&mut self, outbound: &mut Outbound) -> Result<bool, Cause> {
        if self.entries.is_empty() {
            return Ok(false);
        }
        self.woken.collect_woken();
        let mut has_progressed = false;
        while (!has_progressed || outbound.has_capacity())
            && has_budget_remaining()
            && let Some(transfer_id) = self.woken.pop()
        {
            let Some(Entry { sender, role, waker }) = self.entries.get_mut(&transfer_id) else { continue };
            has_progressed = true;
            let old_len = sender.owned_len();
            let outcome =
                sender.poll_send(&mut Context::from_waker(waker.rearm()), &self.context, outbound)?;
            if *role != Role::Request {
                self.response_memory.update(old_len, sender.owned_len());
            }
            match outcome {
                Poll::Pending => {}
                Poll::Ready(SendOutcome::TurnEnded) => waker.wake(),
                Poll::Ready(SendOutcome::Finished) => self.remove(transfer_id, outbound),
            }
        }
        Ok(has_progressed)
    }

    fn begin_response(&mut self, role: Role, message: Message, body: ManagedBuffer, outbound: &mut Outbound) {
        let header = Header { message, body_len: body.len() };
        let transfer_id = self.start_sized(role, body);
        outbound.push_extension(
            &ExtensionMessage::BeginResponse { transfer_id, header },
            ManagedBuffer::default(),
        );
    }

    fn insert(&mut self, role: Role, create_sender: impl FnOnce(u64) -> Sender) -> u64 {
        self.last_transfer_id += 1;
        let transfer_id = self.last_transfer_id;
        let sender = create_sender(transfer_id);
        if role != Role::Request {
            self.response_memory.update(0, sender.owned_len());
        }
        self.entries.insert(transfer_id, Entry { sender, role, waker: self.woken.create_waker(transfer_id) });
        transfer_id
    }
}
