//! Routes each received frame: requests to the [`Responder`], responses to the [`Requester`], and the frames of
//! transfers to their receivers and senders.

use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::time::Instant;

use super::body_sink::BodySink;
use super::body_target::{BodyTarget, RequestHead};
use super::calls::Call;
use super::fetch_queue::{FetchItems, FetchState};
use super::negotiation::RequestLimits;
use super::output::Output;
use super::pending_response::PendingResponse;
use super::requester::Requester;
use super::responder::Responder;
use super::sized_receivers::SizedReceivers;
use super::stream_receivers::StreamReceivers;
use crate::body::Body;
use crate::buffer::{ManagedBuffer, Placement};
use crate::call::{Metadata, Request, Response};
use crate::client::{CallResult, ConnectionShared};
use crate::error::Cause;
use crate::handler::{MergedBlock, RpcHandler};
use crate::protocol::extension::{CallBody, ExtensionMessage};
use crate::protocol::{ChunkId, DecodeError, Header, Message};
use crate::status::Status;
use crate::task_signal::TaskSignal;

pub(super) struct Dispatcher {
    pub(super) responder: Responder,
    pub(super) requester: Requester,
    pub(super) sized: SizedReceivers,
    pub(super) streams: StreamReceivers,
    pub(super) output: Output,
    /// A `Ping` awaits its `Pong`.
    pub(super) is_pinged: bool,
    /// The calls that have received their responses since this was last reset.
    pub(super) completed_call_count: usize,
    max_message_len: usize,
}

/// The consumer of the body of one frame.
pub(super) enum FrameTarget {
    Message(BodyTarget),
    /// An item of this stream.
    Item(u64),
    /// A part of this sized transfer.
    Fragment(u64),
    Discard,
}

/// How to receive the body of a frame.
pub(super) enum FrameBody {
    None,
    Whole(FrameTarget, Placement),
    Fragment(u64, BodySink),
}

const DISCARD: FrameBody = FrameBody::Whole(FrameTarget::Discard, Placement::Discard);

impl Dispatcher {
    pub(super) fn new(
        shared: &ConnectionShared,
        handler: Box<dyn RpcHandler>,
        signal: &Arc<TaskSignal>,
        is_zero_copy: bool,
    ) -> Self {
        let ConnectionShared { context, account, .. } = shared;
        Self {
            responder: Responder::new(context, account.clone(), handler, signal),
            requester: Requester::default(),
            sized: SizedReceivers::new(context, account.clone(), signal.clone(), is_zero_copy),
            streams: StreamReceivers::new(
                account.clone(),
                context.config().get_stream_window(),
                signal.clone(),
            ),
            output: Output::new(context, signal, is_zero_copy),
            is_pinged: false,
            completed_call_count: 0,
            max_message_len: context.config().max_message_len,
        }
    }

    /// Handles `header`, of one of Spark's frames.
    #[inline]
    pub(super) fn dispatch_header(&mut self, header: Header) -> Result<FrameBody, Cause> {
        if self.output.negotiation.inspect_header(&header, &mut self.output.outbound) {
            return Ok(DISCARD);
        }
        let body_len = header.body_len;
        Ok(match self.select_target(header)? {
            Some((target, placement)) => FrameBody::Whole(FrameTarget::Message(target), placement),
            None if body_len > 0 => DISCARD,
            None => FrameBody::None,
        })
    }

    /// Handles the extension frame `message`.
    #[inline]
    pub(super) fn dispatch_extension(&mut self, message: ExtensionMessage) -> Result<FrameBody, Cause> {
        if !self.output.negotiation.is_extended() && !matches!(message, ExtensionMessage::Hello { .. }) {
            return Err(DecodeError::Invalid("received an extension frame before the negotiation").into());
        }
        match message {
            ExtensionMessage::Data { transfer_id, len } => {
                return self.dispatch_data(transfer_id, len.into());
            }
            ExtensionMessage::Call { request_id, timeout, method, metadata, body } => {
                let request = Request { metadata: Metadata(metadata), ..Request::new(method, Body::empty()) };
                return self.dispatch_call(
                    request_id,
                    timeout.into_iter().fold(request, Request::with_timeout),
                    body,
                );
            }
            ExtensionMessage::CallResponse { request_id, metadata, body } => {
                let response = Response { metadata: Metadata(metadata), body: Body::empty() };
                return self.dispatch_call_response(request_id, response, body);
            }
            ExtensionMessage::BeginRequest { transfer_id, header }
            | ExtensionMessage::BeginResponse { transfer_id, header } => {
                let len = header.body_len;
                let destination = self.select_target(header)?;
                self.begin_sized(transfer_id, len, destination)?;
            }
            ExtensionMessage::Failure { code, message } => {
                self.requester.outstanding.match_response(message, Some(code.into()))?;
            }
            ExtensionMessage::End { transfer_id, code, text } => {
                let status = Status::new(code.into(), text);
                match self.sized.remove(transfer_id) {
                    Some(target) => self.complete_message(target, Err(Cause::Status(status))),
                    None => self.streams.end(transfer_id, if code == 0 { Ok(()) } else { Err(status) }),
                }
            }
            ExtensionMessage::FetchChunks { request_id, stream, indexes } => {
                if !indexes.is_empty() {
                    let indexes = indexes.start..=indexes.end - 1;
                    self.responder.push_fetch(Some(request_id), FetchItems::Chunks { stream, indexes });
                }
            }
            ExtensionMessage::FetchStreams { request_id, first_index, names } => {
                if !names.is_empty() {
                    let next = ChunkId { stream: request_id, index: first_index };
                    self.responder
                        .push_fetch(Some(request_id), FetchItems::Streams { next, names: names.into() });
                }
            }
            ExtensionMessage::Hello { max_requests, max_request_bytes } => {
                let limits = RequestLimits { count: max_requests as usize, bytes: max_request_bytes };
                let was_extended = self.output.negotiation.is_extended();
                self.output.negotiation.handle_hello(limits, &mut self.output.outbound);
                if !was_extended {
                    self.requester.outstanding.resend_cancellations(&mut self.output);
                }
            }
            ExtensionMessage::Ping => self.is_pinged = true,
            ExtensionMessage::Pong => {}
            ExtensionMessage::Cancel { request_id } => self.responder.cancel(request_id, &mut self.output),
            ExtensionMessage::Pause { request_id } => {
                self.responder.set_fetch_state(request_id, FetchState::Paused)
            }
            ExtensionMessage::Resume { request_id } => {
                self.responder.set_fetch_state(request_id, FetchState::Active)
            }
            ExtensionMessage::Credit { transfer_id, len } => self.output.senders.add_credit(transfer_id, len),
            ExtensionMessage::Stop { transfer_id } => {
                self.output.senders.remove(transfer_id, &mut self.output.outbound)
            }
        }
        Ok(FrameBody::None)
    }

    /// Handles the body of the last frame, which has been read into `sink`.
    pub(super) fn dispatch_sink(&mut self, target: FrameTarget, sink: BodySink) {
        let FrameTarget::Fragment(transfer_id) = target else {
            return self.dispatch_body(target, sink.into_body());
        };
        if let Some((target, body)) = self.sized.end_frame(transfer_id, sink, &mut self.output) {
            self.complete_message(target, body);
        }
    }

    /// Handles the `body` of the last frame, or the failure to store it.
    #[inline]
    pub(super) fn dispatch_body(&mut self, target: FrameTarget, body: Result<ManagedBuffer, Cause>) {
        match (target, body) {
            (FrameTarget::Message(target), body) => self.complete_message(target, body),
            (FrameTarget::Item(transfer_id), Ok(item)) => self.streams.push_item(transfer_id, item),
            (FrameTarget::Item(transfer_id), Err(cause)) => {
                self.output.send_control(&ExtensionMessage::Stop { transfer_id });
                self.streams.end(transfer_id, Err(Status::new(cause.code(), &cause)));
            }
            (FrameTarget::Fragment(_) | FrameTarget::Discard, _) => {}
        }
    }

    /// Admits, completes and grants credit to incoming transfers. Returns whether it admitted or completed any.
    #[inline]
    pub(super) fn poll_receivers(&mut self, cx: &mut Context<'_>) -> bool {
        if !self.streams.is_empty() {
            self.streams.flush();
            self.streams.advance_woken(&mut self.output);
        }
        if self.sized.is_empty() {
            return false;
        }
        let is_admitted =
            self.sized.poll_admit(cx, |cx| self.responder.poll_upload_ready(cx)) == Poll::Ready(());
        let finished = self.sized.advance_woken(&mut self.output);
        let has_progressed = is_admitted || !finished.is_empty();
        for (target, body) in finished {
            self.complete_message(target, body);
        }
        has_progressed
    }

    /// Fails the sized transfers that [`SizedReceivers::expire_stalled`] stops.
    pub(super) fn expire_transfers(&mut self, now: Instant, is_reading_frame: bool) {
        for (target, body) in self.sized.expire_stalled(now, is_reading_frame, &mut self.output) {
            self.complete_message(target, body);
        }
    }

    /// The memory of the requests that wait for a transfer, excluding their bodies.
    #[inline]
    pub(super) fn get_incomplete_request_bytes(&self) -> usize {
        self.sized.request_bytes() + self.streams.request_bytes()
    }

    /// Handles `header`. If its body has a consumer, returns that, and where to receive the body.
    #[inline]
    fn select_target(&mut self, header: Header) -> Result<Option<(BodyTarget, Placement)>, Cause> {
        let Header { message, body_len } = header;
        let (request_id, head, placement) = match message {
            Message::ChunkFetchRequest { chunk } => {
                self.responder.push_chunk_request(chunk);
                return Ok(None);
            }
            Message::StreamRequest { stream_id } => {
                self.responder.push_fetch(None, FetchItems::OrderedStream(stream_id));
                return Ok(None);
            }
            Message::MergedBlockMetaRequest { request_id, app_id, shuffle_id, merge_id, reduce_id } => {
                let block = MergedBlock { app_id, shuffle_id, merge_id, reduce_id };
                self.responder.push_call(Some(request_id), Call::MergedMeta(block));
                return Ok(None);
            }
            Message::RpcRequest { request_id } => {
                DecodeError::check_limit("RPC length", body_len, self.max_message_len)?;
                (Some(request_id), RequestHead::Rpc, Placement::Memory)
            }
            Message::OneWayMessage => {
                DecodeError::check_limit("one-way message length", body_len, self.max_message_len)?;
                (None, RequestHead::OneWay, Placement::Memory)
            }
            Message::UploadStream { request_id, meta } => match self.responder.accept_upload(&meta, body_len)
            {
                Ok(placement) => (Some(request_id), RequestHead::Upload { meta }, placement),
                Err(failure) => {
                    self.responder.push_call(Some(request_id), Call::Failed(failure));
                    return Ok(None);
                }
            },
            response => {
                let pending = self.requester.outstanding.match_response(response, None)?;
                return Ok(pending.and_then(|pending| self.place_response(pending, body_len)));
            }
        };
        Ok(Some((BodyTarget::Request { request_id, head }, placement)))
    }

    /// Returns where to receive the body of `pending`, of `len` bytes. Fails it if that body is to be discarded.
    #[inline]
    fn place_response(&self, mut pending: PendingResponse, len: u64) -> Option<(BodyTarget, Placement)> {
        match pending.select_placement(len, self.max_message_len) {
            Placement::Discard => {
                pending.complete(Err(Cause::TooLarge(len)));
                None
            }
            placement => Some((BodyTarget::Response(pending), placement)),
        }
    }

    #[inline]
    fn dispatch_data(&mut self, transfer_id: u64, len: u64) -> Result<FrameBody, Cause> {
        if self.streams.begin_item(transfer_id, len)? {
            return Ok(FrameBody::Whole(FrameTarget::Item(transfer_id), Placement::Memory));
        }
        let sink = self.sized.begin_frame(transfer_id, len)?;
        Ok(sink.map_or(DISCARD, |sink| FrameBody::Fragment(transfer_id, sink)))
    }

    fn dispatch_call(
        &mut self,
        request_id: i64,
        mut request: Request,
        body: CallBody,
    ) -> Result<FrameBody, Cause> {
        let request_id = Some(request_id);
        let len = match body {
            CallBody::Inline { len } => len.into(),
            CallBody::Sized { len, .. } => len,
            CallBody::Stream { transfer_id } => {
                request.body = self.begin_stream(transfer_id, false)?;
                self.responder.push_call(request_id, Call::Method(request.into()));
                return Ok(FrameBody::None);
            }
        };
        let target = BodyTarget::Request { request_id, head: RequestHead::Method(request.into()) };
        if len > self.max_message_len as u64 {
            self.complete_message(target, Err(Cause::TooLarge(len)));
            return self.begin_call_body(body, None);
        }
        self.begin_call_body(body, Some((target, Placement::Memory)))
    }

    fn dispatch_call_response(
        &mut self,
        request_id: i64,
        response: Response,
        body: CallBody,
    ) -> Result<FrameBody, Cause> {
        let pending =
            self.requester.outstanding.remove_call(request_id, CallResult::Method(response.into()))?;
        let len = match body {
            CallBody::Inline { len } => len.into(),
            CallBody::Sized { len, .. } => len,
            CallBody::Stream { transfer_id } => {
                pending.complete_stream(self.begin_stream(transfer_id, true)?);
                return Ok(FrameBody::None);
            }
        };
        let destination = self.place_response(pending, len);
        self.begin_call_body(body, destination)
    }

    /// Begins the inline or sized `body`, which is discarded if it has no `destination`.
    fn begin_call_body(
        &mut self,
        body: CallBody,
        destination: Option<(BodyTarget, Placement)>,
    ) -> Result<FrameBody, Cause> {
        if let CallBody::Sized { transfer_id, len } = body {
            self.begin_sized(transfer_id, len, destination)?;
            return Ok(FrameBody::None);
        }
        Ok(destination
            .map_or(DISCARD, |(target, placement)| FrameBody::Whole(FrameTarget::Message(target), placement)))
    }

    fn begin_sized(
        &mut self,
        transfer_id: u64,
        len: u64,
        destination: Option<(BodyTarget, Placement)>,
    ) -> Result<(), Cause> {
        self.check_new_transfer(transfer_id)?;
        match destination {
            Some((target, placement)) => self.sized.insert(transfer_id, target, len, placement),
            None => self.output.send_control(&ExtensionMessage::Stop { transfer_id }),
        }
        Ok(())
    }

    fn begin_stream(&mut self, transfer_id: u64, is_response: bool) -> Result<Body, DecodeError> {
        self.check_new_transfer(transfer_id)?;
        Ok(self.streams.insert(transfer_id, is_response))
    }

    fn check_new_transfer(&self, transfer_id: u64) -> Result<(), DecodeError> {
        if self.sized.contains(transfer_id) || self.streams.contains(transfer_id) {
            return Err(DecodeError::Invalid("a transfer id is in use"));
        }
        Ok(())
    }

    #[inline]
    fn complete_message(&mut self, target: BodyTarget, body: Result<ManagedBuffer, Cause>) {
        match target {
            BodyTarget::Response(pending) => {
                self.completed_call_count += usize::from(matches!(pending, PendingResponse::Call { .. }));
                pending.complete(body);
            }
            BodyTarget::Request { request_id, head } => {
                self.responder.push_call(request_id, head.into_call(body))
            }
        }
    }
}
