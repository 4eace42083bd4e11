//! The read path. One read may hold many frames, and a large body is read directly into its destination.

use std::task::{Context, Poll, ready};

use bytes::Bytes;

use super::body_sink::{BodySink, FileBuffering};
use super::memory::MAX_BUFFER_LEN;
use super::receive_buffer::ReceiveBuffer;
use crate::buffer::Placement;
use crate::context::TransportContext;
use crate::error::Cause;
use crate::protocol::Header;
use crate::protocol::extension::{DATA_HEADER_LEN, ExtensionMessage, FrameKind};
use crate::socket::Socket;

const MIN_READ_LEN: usize = 4 << 10;
/// A connection keeps what it has read while its handler delays an upload, and a merging service has many of them.
const MAX_UPLOAD_READ_LEN: usize = 64 << 10;

/// A body of at least this length is read into its own buffer, which saves a copy and costs a system call.
const MIN_DIRECT_READ_LEN: u64 = 48 << 10;
const MAX_DIRECT_READ_LEN: u64 = 1 << 20;
/// The bytes of a body in one frame that may wait for the disk.
const MAX_FILE_BUFFER_LEN: u64 = 2 << 20;

pub(super) struct Inbound {
    context: TransportContext,
    buffering: FileBuffering,
    staged: ReceiveBuffer,
    /// The last body was a chunk or a stream, so the next ones probably are too.
    is_fetching: bool,
    /// Grows while reads fill it, so that a quiet connection uses a small buffer.
    read_len: usize,
    max_read_len: usize,
    state: BodyState,
    /// The length of the current frame's body, and the part of it that has not reached the sink.
    body_len: u64,
    remaining_len: u64,
    awaits_disk: bool,
    read_bytes: u64,
}

enum BodyState {
    /// The next bytes are a header.
    None,
    /// The body is not read until memory has been reserved for it.
    Deferred(Placement),
    /// The frame holds all of a body.
    Whole(BodySink),
    /// The frame holds a part of a transfer.
    Fragment(BodySink),
}

/// The result of one step of reading.
pub(super) enum ReadEvent {
    Progress,
    /// The body of the current frame is in this sink. If that is the whole body, it is stored.
    Body(BodySink),
    /// The peer has closed its side.
    Eof,
}

impl Inbound {
    pub(super) fn new(context: TransportContext, is_zero_copy: bool) -> Self {
        Self {
            context,
            buffering: FileBuffering { max_len: MAX_FILE_BUFFER_LEN, is_zero_copy },
            staged: ReceiveBuffer::default(),
            is_fetching: false,
            read_len: MIN_READ_LEN,
            max_read_len: MAX_BUFFER_LEN,
            state: BodyState::None,
            body_len: 0,
            remaining_len: 0,
            awaits_disk: false,
            read_bytes: 0,
        }
    }

    /// The total read from the socket.
    pub(super) fn read_bytes(&self) -> u64 {
        self.read_bytes
    }

    pub(super) fn is_receiving_body(&self) -> bool {
        !matches!(self.state, BodyState::None)
    }

    pub(super) fn has_partial_header(&self) -> bool {
        !self.is_receiving_body() && !self.staged.is_empty()
    }

    pub(super) fn awaits_disk(&self) -> bool {
        self.awaits_disk
    }

    /// Whether an incomplete header has outgrown the smallest buffer.
    pub(super) fn has_long_header(&self) -> bool {
        !self.is_receiving_body() && self.staged.filled().len() >= MIN_READ_LEN
    }

    pub(super) fn set_buffer_limit(&mut self, limit: usize) {
        self.max_read_len = limit;
        self.read_len = self.read_len.min(limit);
    }

    /// Shortens the next read, because uploads are arriving.
    pub(super) fn limit_upload_read(&mut self) {
        self.read_len = self.read_len.min(MAX_UPLOAD_READ_LEN);
    }

    pub(super) fn reset_read_len(&mut self) {
        self.read_len = MIN_READ_LEN;
    }

    pub(super) fn release_buffers(&mut self) {
        self.staged.release();
    }

    /// The memory of the staging buffer.
    pub(super) fn get_memory_len(&self) -> usize {
        self.staged.get_memory_len()
    }

    /// Returns the kind of the next frame, if enough of it has been read. No body may be in progress.
    #[inline]
    pub(super) fn peek_frame(&self) -> Option<FrameKind> {
        FrameKind::peek(self.staged.filled())
    }

    /// Returns the next header, if all of it has been read.
    #[inline]
    pub(super) fn decode_header(&mut self) -> Result<Option<Header>, Cause> {
        let Some((header, len)) = Header::decode(self.staged.filled())? else { return Ok(None) };
        self.staged.consume(len);
        Ok(Some(header))
    }

    /// Like [`decode_header`](Self::decode_header), for an extension frame.
    #[inline]
    pub(super) fn decode_extension(&mut self) -> Result<Option<ExtensionMessage>, Cause> {
        let Some((message, len)) = ExtensionMessage::decode(self.staged.filled())? else { return Ok(None) };
        self.staged.consume(len);
        Ok(Some(message))
    }

    /// Returns the last header's body, of `len` bytes, if it has been read already and needs no buffer from the pool.
    /// If it `is_fetched`, it may share the buffer of the read.
    #[inline]
    pub(super) fn take_body(&mut self, len: u64, is_fetched: bool) -> Option<Bytes> {
        self.is_fetching = is_fetched;
        let len = usize::try_from(len).ok()?;
        if is_fetched && let Some(body) = self.staged.take_slice(len) {
            return Some(body);
        }
        let body = Bytes::copy_from_slice(self.staged.filled().get(..len).filter(|_| len < MIN_READ_LEN)?);
        self.staged.consume(len);
        Some(body)
    }

    /// Begins to receive the last header's body, of `len` bytes, into `placement`.
    pub(super) fn begin_body(&mut self, len: u64, placement: Placement) {
        self.set_body(len, BodyState::Whole(BodySink::new(&self.context, placement, len, self.buffering)));
    }

    /// Begins to append the last header's body, of `len` bytes, to `sink`.
    pub(super) fn begin_fragment(&mut self, len: u64, sink: BodySink) {
        let is_file = matches!(sink, BodySink::File(_));
        self.set_body(len, BodyState::Fragment(sink));
        if is_file && len >= MIN_DIRECT_READ_LEN {
            // Bytes that are read with the next fragment's header would need a write of their own.
            self.read_len = DATA_HEADER_LEN;
        }
    }

    /// Like [`begin_body`](Self::begin_body), but allocates and reads nothing until [`resume_body`](Self::resume_body).
    pub(super) fn defer_body(&mut self, len: u64, placement: Placement) {
        self.set_body(len, BodyState::Deferred(placement));
    }

    /// The memory that the deferred body needs, if there is one.
    pub(super) fn deferred_memory_len(&self) -> Option<u64> {
        let BodyState::Deferred(placement) = &self.state else { return None };
        Some(self.buffering.get_memory_len(placement, self.body_len))
    }

    pub(super) fn resume_body(&mut self) {
        if let BodyState::Deferred(placement) = std::mem::replace(&mut self.state, BodyState::None) {
            self.begin_body(self.body_len, placement);
        }
    }

    /// Discards the received part of the current body, and the rest as it arrives.
    pub(super) fn discard_body(&mut self) {
        self.state = BodyState::Whole(BodySink::Discard(Cause::Closed));
    }

    /// Whether the current body needs a socket read to progress.
    pub(super) fn needs_read(&self) -> bool {
        self.remaining_len > self.staged.filled().len() as u64
    }

    /// Reads once into the staging buffer.
    pub(super) fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        socket: &mut Socket,
    ) -> Poll<Result<ReadEvent, Cause>> {
        let pool = self.is_fetching.then(|| self.context.pool());
        let len = ready!(self.staged.poll_read(cx, socket, self.read_len, pool))?;
        if len == self.read_len {
            self.read_len = self.max_read_len.min(self.read_len * 4);
        }
        self.read_len = self.read_len.max(MIN_READ_LEN);
        Poll::Ready(Ok(self.record_read(len)))
    }

    /// Advances the current body, with at most one read.
    pub(super) fn poll_body(
        &mut self,
        cx: &mut Context<'_>,
        socket: &mut Socket,
    ) -> Poll<Result<ReadEvent, Cause>> {
        let is_whole = matches!(self.state, BodyState::Whole(_));
        let (BodyState::Whole(sink) | BodyState::Fragment(sink)) = &mut self.state else {
            return Poll::Ready(Ok(ReadEvent::Progress));
        };
        let buffered_len = sink.get_buffered_len(cx.waker());
        let capacity = match sink {
            BodySink::File(file) => file.max_buffered_len().saturating_sub(buffered_len),
            _ => u64::MAX,
        };
        self.awaits_disk = capacity == 0 && self.remaining_len > 0;
        if self.awaits_disk {
            return Poll::Pending;
        }
        let staged_len = self.remaining_len.min(self.staged.filled().len() as u64) as usize;
        sink.extend(&self.staged.filled()[..staged_len]);
        self.staged.consume(staged_len);
        self.remaining_len -= staged_len as u64;
        let bytes_to_disk = &self.context.counters().bytes_received_to_disk;
        if matches!(sink, BodySink::File(_)) {
            bytes_to_disk.add(staged_len as u64);
        }
        if self.remaining_len == 0 {
            self.awaits_disk = is_whole && sink.poll_stored(cx.waker()).is_pending();
            return if self.awaits_disk { Poll::Pending } else { Poll::Ready(Ok(self.end_body())) };
        }
        let max_len = self.remaining_len.min(MAX_DIRECT_READ_LEN).min(capacity) as usize;
        let len = match sink {
            BodySink::Memory(buffer) if self.body_len >= MIN_DIRECT_READ_LEN => {
                ready!(socket.poll_append(cx, &mut buffer.bytes, max_len))?
            }
            BodySink::File(file) => {
                let len = ready!(file.poll_fill(cx, socket, max_len))?;
                bytes_to_disk.add(len as u64);
                len
            }
            _ => return self.poll_read(cx, socket),
        };
        self.remaining_len -= len as u64;
        Poll::Ready(Ok(self.record_read(len)))
    }

    fn set_body(&mut self, len: u64, state: BodyState) {
        self.state = state;
        self.body_len = len;
        self.remaining_len = len;
        if len >= MIN_DIRECT_READ_LEN {
            // The next body is probably large too, and any part of it that is read with its header is copied.
            self.read_len = MIN_READ_LEN;
        }
    }

    fn end_body(&mut self) -> ReadEvent {
        match std::mem::replace(&mut self.state, BodyState::None) {
            BodyState::Whole(sink) | BodyState::Fragment(sink) => ReadEvent::Body(sink),
            BodyState::None | BodyState::Deferred(_) => ReadEvent::Progress,
        }
    }

    fn record_read(&mut self, len: usize) -> ReadEvent {
        self.read_bytes += len as u64;
        if len == 0 { ReadEvent::Eof } else { ReadEvent::Progress }
    }
}
