//! This side's requests: takes them from the clients, and sends them when the peer can receive them.

use std::collections::VecDeque;

use tokio::time::Instant;

use super::limits::PENDING_REQUEST_LEN;
use super::negotiation::PeerProtocol;
use super::output::Output;
use super::outstanding::{CallTimeout, Outstanding, PendingCall};
use super::pending_response::PendingFetch;
use super::senders::Role;
use crate::buffer::ManagedBuffer;
use crate::call::Request;
use crate::client::{CallKind, Control, FetchKind, Mailbox, RequestKind, ResultSender};
use crate::error::Cause;
use crate::handler::MergedBlock;
use crate::protocol::extension::{ExtensionMessage, MAX_STREAM_NAME_COUNT};
use crate::protocol::{ChunkId, Message};

/// New requests wait while this many responses from a peer without the extensions are pending.
const MAX_OUTSTANDING: usize = 1 << 16;
/// A longer body waits for the negotiation. It exceeds what a block client sends, so Spark's service sees no probe.
const MAX_UNNEGOTIATED_LEN: u64 = 4 << 20;
/// A `FetchStreams` takes no further name once it has this length.
const MAX_NAMES_LEN: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Requester {
    /// The requests that have not been sent, in order of id. Each has a caller that waits, or a permit.
    waiting: VecDeque<(i64, RequestKind)>,
    pub(super) outstanding: Outstanding,
}

/// What the clients have done since the last look at their mailbox.
pub(super) struct ClientActivity {
    pub(super) has_cancelled: bool,
    pub(super) is_abandoned: bool,
}

impl Requester {
    pub(super) fn has_waiting_requests(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub(super) fn release_memory(&mut self) {
        self.waiting.shrink_to_fit();
        self.outstanding.release_memory();
    }

    /// Takes the requests of `mailbox`, and applies its controls.
    #[inline]
    pub(super) fn read_mailbox(
        &mut self,
        mailbox: &Mailbox<RequestKind>,
        output: &mut Output,
    ) -> ClientActivity {
        let (controls, is_abandoned) = mailbox.take(&mut self.waiting);
        let mut has_cancelled = false;
        for control in controls {
            match control {
                Control::Pause(request_id) => output.send_control(&ExtensionMessage::Pause { request_id }),
                Control::Resume(request_id) => output.send_control(&ExtensionMessage::Resume { request_id }),
                Control::Cancel(request_id) => {
                    has_cancelled = true;
                    match self.waiting.binary_search_by_key(&request_id, |entry| entry.0) {
                        Ok(index) => drop(self.waiting.remove(index)),
                        Err(_) => self.outstanding.cancel(request_id, output),
                    }
                }
            }
        }
        ClientActivity { has_cancelled, is_abandoned }
    }

    /// Sends waiting requests while there is capacity. `stream_count` is the number of responses that are still
    /// streaming. Returns whether it sent any.
    #[inline]
    pub(super) fn send_requests(&mut self, output: &mut Output, stream_count: usize) -> bool {
        let mut has_progressed = false;
        while output.outbound.has_capacity()
            && let Some((_, kind)) = self.waiting.front()
            && self.admit_request(kind, output, stream_count)
            && let Some((request_id, kind)) = self.waiting.pop_front()
        {
            match kind {
                RequestKind::OneWay(body, _permit) => {
                    output.outbound.push(Message::OneWayMessage, body.into())
                }
                RequestKind::Call(call, sender) => self.send_call(request_id, call, sender, output),
                RequestKind::Fetch(fetch, replies) => {
                    self.send_fetch(fetch, &PendingFetch::new(request_id, replies), output);
                }
            }
            has_progressed = true;
        }
        has_progressed
    }

    /// Returns whether `kind` may be sent now. Starts the negotiation if it has to wait for that.
    #[inline]
    fn admit_request(&self, kind: &RequestKind, output: &mut Output, stream_count: usize) -> bool {
        let limits = output.negotiation.peer_limits;
        let count = self.outstanding.get_request_count() + stream_count;
        let is_within_limits = matches!(kind, RequestKind::OneWay(..))
            || count == 0
            || (count < limits.count && self.outstanding.request_bytes() < limits.bytes);
        match output.negotiation.protocol {
            PeerProtocol::Spark => self.outstanding.get_response_count() < MAX_OUTSTANDING,
            PeerProtocol::Extended => is_within_limits,
            PeerProtocol::Unknown if is_within_limits && !needs_negotiation(kind) => true,
            PeerProtocol::Unknown => {
                output.negotiation.send_probe(&mut output.outbound);
                false
            }
        }
    }

    #[inline]
    fn send_call(&mut self, request_id: i64, call: CallKind, sender: ResultSender, output: &mut Output) {
        let mut timeout = CallTimeout::IdleAndRequest;
        let (request_len, transfer_id) = match call {
            CallKind::Rpc(body) => {
                (body.len(), output.send_request(Message::RpcRequest { request_id }, body.into()))
            }
            CallKind::Upload { meta, body } => {
                (meta.len(), output.send_request(Message::UploadStream { request_id, meta }, body))
            }
            CallKind::MergedMeta(MergedBlock { app_id, shuffle_id, merge_id, reduce_id }) => {
                let request_len = app_id.len();
                let message =
                    Message::MergedBlockMetaRequest { request_id, app_id, shuffle_id, merge_id, reduce_id };
                (request_len, output.send_request(message, ManagedBuffer::default()))
            }
            CallKind::Method(_) if !output.negotiation.is_extended() => {
                return drop(sender.send(Err(Cause::Unsupported)));
            }
            CallKind::Method(request) => {
                timeout =
                    if request.deadline.is_some() { CallTimeout::Deadline } else { CallTimeout::Request };
                (request.get_memory_len(), send_method(request_id, *request, output))
            }
        };
        let request_len = (request_len + transfer_id.map_or(0, |_| PENDING_REQUEST_LEN)) as u64;
        let call =
            PendingCall { sender: Some(sender), request_len, transfer_id, timeout, waiting_since: None };
        self.outstanding.insert_call(request_id, call);
    }

    fn send_fetch(&mut self, kind: FetchKind, fetch: &PendingFetch, output: &mut Output) {
        let request_id = fetch.caller.request_id;
        let is_extended = output.negotiation.is_extended();
        match kind {
            FetchKind::Chunks { stream, indexes } => {
                for indexes in self.outstanding.insert_chunks(stream, indexes, fetch) {
                    if is_extended {
                        output.send_control(&ExtensionMessage::FetchChunks { request_id, stream, indexes });
                        continue;
                    }
                    for chunk in indexes.map(|index| ChunkId { stream, index }) {
                        output.outbound.push(Message::ChunkFetchRequest { chunk }, ManagedBuffer::default());
                    }
                }
            }
            FetchKind::Streams(names) if is_extended => {
                self.outstanding.insert_chunks(request_id, 0..names.len() as i32, fetch);
                send_stream_names(request_id, names, output);
            }
            FetchKind::Streams(names) => {
                for (position, stream_id) in names.into_iter().enumerate() {
                    self.outstanding.insert_stream(stream_id.clone(), fetch.clone().with_position(position));
                    output.outbound.push(Message::StreamRequest { stream_id }, ManagedBuffer::default());
                }
            }
        }
    }
}

/// Whether `kind` could not be sent, cancelled or overtaken if it were sent before the peer's protocol is known.
fn needs_negotiation(kind: &RequestKind) -> bool {
    match kind {
        RequestKind::OneWay(..) | RequestKind::Call(CallKind::MergedMeta(_), _) => false,
        RequestKind::Call(CallKind::Rpc(body), _) => body.len() as u64 > MAX_UNNEGOTIATED_LEN,
        RequestKind::Call(CallKind::Upload { body, .. }, _) => body.len() > MAX_UNNEGOTIATED_LEN,
        RequestKind::Call(CallKind::Method(_), _) | RequestKind::Fetch(..) => true,
    }
}

/// Sends `request`. Returns the id of the transfer of its body, if it needs one.
fn send_method(request_id: i64, request: Request, output: &mut Output) -> Option<u64> {
    let Request { method, metadata, mut body, deadline } = request;
    body.set_deadline(deadline);
    let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    output.send_call_message(Role::Request, body, |body| ExtensionMessage::Call {
        request_id,
        timeout,
        method: method.into_owned(),
        metadata: metadata.0,
        body,
    })
}

fn send_stream_names(request_id: i64, names: Vec<String>, output: &mut Output) {
    let mut remaining = names.into_iter().peekable();
    let mut first_index = 0;
    while remaining.peek().is_some() {
        let mut names = Vec::new();
        let mut names_len = 0;
        while names.len() < MAX_STREAM_NAME_COUNT
            && names_len < MAX_NAMES_LEN
            && let Some(name) = remaining.next()
        {
            names_len += name.len();
            names.push(name);
        }
        let count = names.len() as i32;
        output.send_control(&ExtensionMessage::FetchStreams { request_id, first_index, names });
        first_index += count;
    }
}
