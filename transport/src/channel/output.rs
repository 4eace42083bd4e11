//! Selects the frames of each message, by the length of its body and the protocol of the peer.

use std::sync::Arc;

use super::negotiation::Negotiation;
use super::outbound::{NotResident, Outbound};
use super::senders::{Role, Senders};
use crate::body::Body;
use crate::buffer::ManagedBuffer;
use crate::context::TransportContext;
use crate::protocol::extension::{CallBody, ExtensionMessage, MAX_ITEM_LEN, MAX_SIZED_LEN};
use crate::protocol::{Header, Message};
use crate::status::Code;
use crate::task_signal::TaskSignal;

/// Everything that writes to a connection.
pub(super) struct Output {
    pub(super) outbound: Outbound,
    pub(super) senders: Senders,
    pub(super) negotiation: Negotiation,
    max_message_len: usize,
}

impl Output {
    pub(super) fn new(context: &TransportContext, signal: &Arc<TaskSignal>, is_zero_copy: bool) -> Self {
        Self {
            outbound: Outbound::new(context.clone(), is_zero_copy),
            senders: Senders::new(context.clone(), signal.clone()),
            negotiation: Negotiation::new(context.config()),
            max_message_len: context.config().max_message_len,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.outbound.is_empty() && self.senders.is_empty()
    }

    /// Whether the unwritten responses take less memory than `limit`. One transfer may be of any size, so that it
    /// does not hold up small calls.
    #[inline]
    pub(super) fn is_response_memory_below(&self, limit: usize) -> bool {
        let memory = self.senders.response_memory();
        (memory.count <= 1 || memory.len < limit) && self.outbound.is_memory_below(limit)
    }

    /// Queues `message`, which has no body, if the peer knows it.
    pub(super) fn send_control(&mut self, message: &ExtensionMessage) {
        if self.negotiation.is_extended() {
            self.outbound.push_extension(message, ManagedBuffer::default());
        }
    }

    /// Sends the request `message`. Returns the id of the transfer of `body`, if it needs one.
    #[inline]
    pub(super) fn send_request(&mut self, message: Message, body: ManagedBuffer) -> Option<u64> {
        if !self.needs_transfer(&message, &body) {
            self.outbound.push(message, body);
            return None;
        }
        let header = Header { message, body_len: body.len() };
        let transfer_id = self.senders.start_sized(Role::Request, body);
        self.send_control(&ExtensionMessage::BeginRequest { transfer_id, header });
        Some(transfer_id)
    }

    /// Sends the successful response `message` to `request_id`. The start of `body` should be in the page cache.
    #[inline]
    pub(super) fn send_response(&mut self, request_id: Option<i64>, message: Message, body: ManagedBuffer) {
        if self.needs_transfer(&message, &body) {
            self.senders.send_response(request_id, message, body, &mut self.outbound);
        } else {
            self.outbound.push(message, body);
        }
    }

    /// Like [`send_response`](Self::send_response), unless the start of `body` is not in the page cache.
    #[inline]
    pub(super) fn try_send_response(
        &mut self,
        request_id: Option<i64>,
        message: Message,
        body: ManagedBuffer,
    ) -> Result<(), NotResident> {
        if !self.needs_transfer(&message, &body) {
            return self.outbound.try_push(message, body);
        }
        match (Outbound::is_ready_to_send(&body), body) {
            (false, ManagedBuffer::File(segment)) => return Err(NotResident(message, segment)),
            (_, body) => self.senders.send_response(request_id, message, body, &mut self.outbound),
        }
        Ok(())
    }

    /// Sends the failure `message`, with its `code` if it has one and the peer can receive it.
    pub(super) fn send_failure(&mut self, message: Message, code: Option<Code>) {
        match code {
            Some(code)
                if self.negotiation.is_extended() && !matches!(message, Message::StreamFailure { .. }) =>
            {
                self.send_control(&ExtensionMessage::Failure { code: code as u8, message });
            }
            _ => self.outbound.push(message, ManagedBuffer::default()),
        }
    }

    /// Sends the call or the response that `create_message` makes, with `body`. Returns the id of the body's
    /// transfer, if it needs one.
    pub(super) fn send_call_message(
        &mut self,
        role: Role,
        mut body: Body,
        create_message: impl FnOnce(CallBody) -> ExtensionMessage,
    ) -> Option<u64> {
        let (transfer_id, call_body) = match body.take_bytes(self.max_message_len) {
            Some(bytes) if bytes.len() <= MAX_ITEM_LEN => {
                let message = create_message(CallBody::Inline { len: bytes.len() as u32 });
                self.outbound.push_extension(&message, bytes.into());
                return None;
            }
            Some(bytes) => {
                let len = bytes.len() as u64;
                let transfer_id = self.senders.start_sized(role, bytes.into());
                (transfer_id, CallBody::Sized { transfer_id, len })
            }
            None => {
                let transfer_id = self.senders.start_stream(role, body);
                (transfer_id, CallBody::Stream { transfer_id })
            }
        };
        self.send_control(&create_message(call_body));
        Some(transfer_id)
    }

    /// Whether `body` is sent in fragments. Spark's streams are matched by position, so they cannot be overtaken.
    #[inline]
    fn needs_transfer(&self, message: &Message, body: &ManagedBuffer) -> bool {
        (MAX_ITEM_LEN as u64 + 1..=MAX_SIZED_LEN).contains(&body.len())
            && self.negotiation.is_extended()
            && !matches!(message, Message::StreamResponse { .. })
    }
}
