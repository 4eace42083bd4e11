//! Reads frames and passes them to the [`Dispatcher`], as far as the connection has capacity and memory for them.

use std::task::{Context, Poll, ready};

use super::body_target::BodyTarget;
use super::dispatch::{Dispatcher, FrameBody, FrameTarget};
use super::inbound::{Inbound, ReadEvent};
use super::memory::ConnectionMemory;
use crate::buffer::Placement;
use crate::error::Cause;
use crate::protocol::MAX_FIELDS_LEN;
use crate::socket::Socket;

pub(super) struct FrameReader {
    pub(super) inbound: Inbound,
    /// Set between a header and the end of its body.
    target: Option<FrameTarget>,
    /// The current body is that of an upload for which the handler is not yet ready.
    awaits_handler: bool,
    /// Reading waits for this side, so the peer's later frames are not seen.
    is_blocked: bool,
}

pub(super) enum ReadOutcome {
    NoProgress,
    Progress,
    /// The peer has closed its side.
    Eof,
}

impl FrameReader {
    pub(super) fn new(inbound: Inbound) -> Self {
        Self { inbound, target: None, awaits_handler: false, is_blocked: false }
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    pub(super) fn awaits_handler(&self) -> bool {
        self.awaits_handler
    }

    /// The message whose body is being received in one frame.
    pub(super) fn current_message(&self) -> Option<&BodyTarget> {
        match &self.target {
            Some(FrameTarget::Message(target)) => Some(target),
            _ => None,
        }
    }

    /// The memory of the peer's requests that have no response yet, excluding the bodies that are being received.
    pub(super) fn get_request_bytes(&self, dispatcher: &Dispatcher) -> usize {
        dispatcher.responder.request_bytes()
            + dispatcher.get_incomplete_request_bytes()
            + self.current_message().map_or(0, BodyTarget::get_request_len)
    }

    /// Discards the current body if its caller has cancelled.
    pub(super) fn discard_cancelled_body(&mut self, dispatcher: &Dispatcher) {
        let is_cancelled = match &self.target {
            Some(FrameTarget::Message(target)) => target.is_cancelled(),
            Some(FrameTarget::Fragment(transfer_id)) => !dispatcher.sized.contains(*transfer_id),
            _ => false,
        };
        if is_cancelled {
            self.target = Some(FrameTarget::Discard);
            self.inbound.discard_body();
        }
    }

    /// Dispatches the buffered frames, and reads from the socket at most once.
    pub(super) fn poll_frames(
        &mut self,
        cx: &mut Context<'_>,
        socket: &mut Socket,
        dispatcher: &mut Dispatcher,
        memory: &mut ConnectionMemory,
    ) -> Result<ReadOutcome, Cause> {
        let mut outcome = ReadOutcome::NoProgress;
        let initial_bytes = self.inbound.read_bytes();
        self.is_blocked = false;
        loop {
            let has_read = self.inbound.read_bytes() > initial_bytes;
            let event = if let Some(len) = self.inbound.deferred_memory_len() {
                let result = self.poll_resume_body(cx, dispatcher, memory, len);
                self.is_blocked = result.is_pending();
                result.map(|()| ReadEvent::Progress)
            } else if self.inbound.is_receiving_body() {
                if has_read && self.inbound.needs_read() {
                    break;
                }
                self.inbound.poll_body(cx, socket)?
            } else if self.is_at_capacity(dispatcher) && !memory.awaits_reservation() {
                self.is_blocked = true;
                break;
            } else if self.dispatch_frame(cx, dispatcher, memory)? {
                Poll::Ready(ReadEvent::Progress)
            } else if has_read {
                break;
            } else if self.inbound.has_long_header() && !memory.has_reservation() {
                let result = self.poll_reserve(cx, dispatcher, memory, MAX_FIELDS_LEN as u64);
                self.is_blocked = result.is_pending();
                result.map(|()| ReadEvent::Progress)
            } else {
                self.inbound.poll_read(cx, socket)?
            };
            match event {
                Poll::Pending => break,
                Poll::Ready(ReadEvent::Progress) => {}
                Poll::Ready(ReadEvent::Body(sink)) => {
                    memory.end_reservation();
                    dispatcher.dispatch_sink(self.target.take().unwrap_or(FrameTarget::Discard), sink);
                }
                Poll::Ready(ReadEvent::Eof) => return Ok(ReadOutcome::Eof),
            }
            outcome = ReadOutcome::Progress;
        }
        Ok(outcome)
    }

    /// Whether the next frame is a request for which there is no capacity. Responses, transfers and cancellations are
    /// always read, because they are what frees capacity.
    #[inline]
    fn is_at_capacity(&self, dispatcher: &Dispatcher) -> bool {
        self.inbound.peek_frame().is_some_and(|frame| frame.is_request)
            && !dispatcher.responder.has_capacity(dispatcher.get_incomplete_request_bytes())
    }

    /// Dispatches the next header, if all of it has been read, and begins its body. Returns whether it did.
    #[inline]
    fn dispatch_frame(
        &mut self,
        cx: &mut Context<'_>,
        dispatcher: &mut Dispatcher,
        memory: &mut ConnectionMemory,
    ) -> Result<bool, Cause> {
        let is_extension = self.inbound.peek_frame().is_some_and(|frame| frame.is_extension);
        let (len, body) = if is_extension && dispatcher.output.negotiation.is_enabled() {
            let Some(message) = self.inbound.decode_extension()? else { return Ok(false) };
            (message.body_len().into(), dispatcher.dispatch_extension(message)?)
        } else {
            let Some(header) = self.inbound.decode_header()? else { return Ok(false) };
            (header.body_len, dispatcher.dispatch_header(header)?)
        };
        memory.end_reservation();
        match body {
            FrameBody::None => {}
            FrameBody::Whole(target, placement) => self.begin_body(cx, dispatcher, target, placement, len),
            FrameBody::Fragment(transfer_id, sink) => {
                self.target = Some(FrameTarget::Fragment(transfer_id));
                self.inbound.begin_fragment(len, sink);
            }
        }
        Ok(true)
    }

    #[inline]
    fn begin_body(
        &mut self,
        cx: &mut Context<'_>,
        dispatcher: &mut Dispatcher,
        target: FrameTarget,
        placement: Placement,
        len: u64,
    ) {
        let (is_budgeted, is_upload) = match &target {
            FrameTarget::Message(target) => (target.is_request(), target.is_upload()),
            FrameTarget::Item(_) => (true, false),
            FrameTarget::Fragment(_) | FrameTarget::Discard => (false, false),
        };
        let is_fetched = matches!(&target, FrameTarget::Message(target) if target.is_fetched());
        if is_upload {
            self.inbound.limit_upload_read();
        }
        self.awaits_handler = is_upload && dispatcher.responder.poll_upload_ready(cx).is_pending();
        let must_wait =
            self.awaits_handler || (is_budgeted && !dispatcher.responder.limits().has_ample_memory);
        if !must_wait
            && matches!(placement, Placement::Memory)
            && let Some(body) = self.inbound.take_body(len, is_fetched)
        {
            return dispatcher.dispatch_body(target, Ok(body.into()));
        }
        self.target = Some(target);
        if is_budgeted {
            self.inbound.defer_body(len, placement);
        } else {
            self.inbound.begin_body(len, placement);
        }
    }

    /// Waits until the deferred body, which needs `len` bytes of memory, may be read.
    fn poll_resume_body(
        &mut self,
        cx: &mut Context<'_>,
        dispatcher: &mut Dispatcher,
        memory: &mut ConnectionMemory,
        len: u64,
    ) -> Poll<()> {
        if self.awaits_handler {
            ready!(dispatcher.responder.poll_upload_ready(cx));
            self.awaits_handler = false;
        }
        ready!(self.poll_reserve(cx, dispatcher, memory, len));
        self.inbound.resume_body();
        Poll::Ready(())
    }

    fn poll_reserve(
        &self,
        cx: &mut Context<'_>,
        dispatcher: &Dispatcher,
        memory: &mut ConnectionMemory,
        len: u64,
    ) -> Poll<()> {
        let request_bytes = self.get_request_bytes(dispatcher);
        let is_item = matches!(self.target, Some(FrameTarget::Item(_)));
        if !is_item && dispatcher.sized.covers_requests(dispatcher.responder.request_bytes() as u64 + len) {
            memory.force_reserve(len);
            return Poll::Ready(());
        }
        memory.poll_reserve(cx, request_bytes, len)
    }
}
