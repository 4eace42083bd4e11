//! The write path. Small bodies are gathered behind their headers, and large files are sent by `sendfile`.

mod writes;

use std::collections::VecDeque;
use std::io;

use bytes::Bytes;

use super::file_reads::{self, DiskRead, SENDFILE_WINDOW};
use super::memory::{MAX_BUFFER_LEN, get_optional_len};
use super::send_timer::SendTimer;
use crate::budget::{MemoryAccount, PoolKind};
use crate::buffer::{MAX_SLOW_DISTANCE, ManagedBuffer, Staging, is_slow_copy};
use crate::context::TransportContext;
use crate::disk::{Access, FileSegment};
use crate::protocol::extension::ExtensionMessage;
use crate::protocol::{Header, Message};

/// Up to this length, copying a body costs less than the system calls that would send it separately.
const MAX_GATHERED_LEN: u64 = 32 << 10;
/// The parts of an item share one system call in any case, so only short ones are worth a copy.
const MAX_GATHERED_PART_LEN: usize = 2 << 10;
/// No new message is started while this many bytes are queued. It is also the size of one gathered write.
const MAX_QUEUED_LEN: u64 = 256 << 10;
/// The capacity that an empty queue keeps.
const RETAINED_QUEUE_LEN: usize = 4;
/// The capacity that the buffer for headers keeps.
const RETAINED_HEADER_LEN: usize = 128;

/// A message that was not queued, because its body is not in the page cache.
pub(super) struct NotResident(pub(super) Message, pub(super) FileSegment);

pub(super) struct Outbound {
    context: TransportContext,
    is_zero_copy: bool,
    /// The peer has the extensions, and so ignores a `Pong`.
    can_pad: bool,
    /// Bounds the queue, a gathered body, and each copied range of a file. It decreases under memory pressure.
    buffer_limit: u64,
    queue: VecDeque<QueuedWrite>,
    /// The bytes of every [`QueuedWrite::Gathered`], in order.
    gathered: Staging,
    /// The next bytes of a [`QueuedWrite::CopiedFile`] at the front of the queue.
    copied: Staging,
    /// The encoded header of the message that is being queued.
    header: Vec<u8>,
    queued_len: u64,
    /// Gathered body bytes that have not been added to the shared metrics.
    unreported_len: u64,
    disk_read: Option<DiskRead>,
    needs_flush: bool,
    /// The length of the last write to a layer, which may buffer that much until it is flushed.
    layer_buffered_len: usize,
    written_bytes: u64,
    large_body_bytes: u64,
    send_timer: SendTimer,
}

enum QueuedWrite {
    /// This many bytes of `Outbound::gathered`.
    Gathered(usize),
    /// A small body that the socket copies from its file's mapping, in one call with its neighbours.
    Mapped(FileSegment),
    /// `owned_len` is the memory that is freed when the write completes: 0 if the handler shares `bytes`.
    Memory {
        bytes: Bytes,
        owned_len: usize,
    },
    /// The first `resident_len` bytes of `segment` were seen in the page cache. If `is_expired`, they may have
    /// been evicted since.
    Sendfile {
        segment: FileSegment,
        resident_len: u64,
        is_expired: bool,
    },
    CopiedFile(FileSegment),
}

impl Outbound {
    pub(super) fn new(context: TransportContext, is_zero_copy: bool) -> Self {
        Self {
            context,
            is_zero_copy,
            can_pad: false,
            buffer_limit: MAX_BUFFER_LEN as u64,
            queue: VecDeque::new(),
            gathered: Staging::default(),
            copied: Staging::default(),
            header: Vec::new(),
            queued_len: 0,
            unreported_len: 0,
            disk_read: None,
            needs_flush: false,
            layer_buffered_len: 0,
            written_bytes: 0,
            large_body_bytes: 0,
            send_timer: SendTimer::default(),
        }
    }

    /// Whether another message may be started. Capacity is restored as bytes are written to the socket.
    pub(super) fn has_capacity(&self) -> bool {
        self.queued_len < MAX_QUEUED_LEN.min(self.buffer_limit)
    }

    /// Whether the queued bodies take less memory than `limit`.
    #[inline]
    pub(super) fn is_memory_below(&self, limit: usize) -> bool {
        self.queued_len < limit as u64 || self.get_memory_len() < limit
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty() && !self.needs_flush
    }

    pub(super) fn awaits_disk(&self) -> bool {
        self.disk_read.is_some()
    }

    /// The total written to the socket.
    pub(super) fn written_bytes(&self) -> u64 {
        self.written_bytes
    }

    /// The part of `written_bytes` that belongs to bodies too large to gather.
    pub(super) fn large_body_bytes(&self) -> u64 {
        self.large_body_bytes
    }

    pub(super) fn enable_padding(&mut self) {
        self.can_pad = true;
    }

    pub(super) fn set_buffer_limit(&mut self, limit: usize) {
        self.buffer_limit = limit as u64;
    }

    /// Requires another residency test before each queued file is sent. Call it periodically: while the peer does
    /// not read, pages can be evicted, and `sendfile` would then wait for the disk.
    pub(super) fn expire_residency(&mut self) {
        self.copy_mapped_bodies();
        for write in &mut self.queue {
            if let QueuedWrite::Sendfile { resident_len: 1.., is_expired, .. } = write {
                *is_expired = true;
            }
        }
    }

    pub(super) fn release_buffers(&mut self) {
        self.gathered.release();
        self.copied.release();
        self.header.clear();
        self.header.shrink_to(RETAINED_HEADER_LEN);
        if self.queue.is_empty() {
            self.queue.shrink_to(RETAINED_QUEUE_LEN);
        }
    }

    /// The memory of the buffers and of the queued bodies.
    pub(super) fn get_memory_len(&self) -> usize {
        let get_owned_len = |write: &QueuedWrite| match write {
            QueuedWrite::Memory { owned_len, .. } => *owned_len,
            // It is copied to memory if the peer stops reading.
            QueuedWrite::Mapped(segment) => segment.len() as usize,
            _ => 0,
        };
        let body_len: usize = self.queue.iter().map(get_owned_len).sum();
        let disk_read_len = self.disk_read.as_ref().map_or(0, |read| read.memory_len);
        body_len + disk_read_len + self.gathered.capacity() + self.copied.capacity() + self.layer_buffered_len
    }

    /// Queues `message`. If `body` is not in the page cache, it delays the messages behind it.
    pub(super) fn push(&mut self, message: Message, body: ManagedBuffer) {
        // The response to an echoed RPC shares the request's buffer, whose charge ends now.
        let is_rpc_response = matches!(message, Message::RpcResponse { .. });
        self.encode_header(message, body.len());
        self.push_body(body, is_rpc_response, 0);
    }

    /// Queues `message`. A file in `body` must be in the page cache.
    #[inline]
    pub(super) fn push_extension(&mut self, message: &ExtensionMessage, body: ManagedBuffer) {
        self.header.clear();
        message.encode(&mut self.header);
        let len = body.len();
        match body {
            ManagedBuffer::File(segment)
                if len <= MAX_GATHERED_LEN
                    && file_reads::try_read(&segment, self.stage_frame(len as usize)) =>
            {
                self.commit_frame(len as usize);
            }
            body => self.push_body(body, true, len),
        }
    }

    /// Queues `message`, with the concatenation of `parts` as its body.
    pub(super) fn push_parts(&mut self, message: &ExtensionMessage, parts: Vec<Bytes>) {
        self.push_extension(message, ManagedBuffer::default());
        self.header.clear();
        for bytes in parts {
            if self.is_zero_copy && bytes.len() > MAX_GATHERED_PART_LEN {
                self.push_large_body(
                    bytes.len() as u64,
                    QueuedWrite::Memory { owned_len: bytes.len(), bytes },
                );
            } else {
                self.push_body(bytes.into(), true, 0);
            }
        }
    }

    /// Puts `Pong` frames before the encoded header, if the kernel would otherwise copy `body` slowly. A write to an
    /// idle socket starts at a page boundary.
    fn pad_header(&mut self, body: &[u8]) {
        let offset = (self.queued_len as usize).wrapping_add(self.header.len());
        if self.can_pad && !self.header.is_empty() && is_slow_copy(body, offset) {
            let header_len = self.header.len();
            while self.header.len() < header_len + MAX_SLOW_DISTANCE {
                ExtensionMessage::Pong.encode(&mut self.header);
            }
            self.header.rotate_left(header_len);
        }
    }

    /// Queues the encoded header and `body`. Memory is charged to the connection if it `is_owned` or is not shared.
    /// The first `resident_len` bytes of a file are in the page cache.
    #[inline]
    fn push_body(&mut self, body: ManagedBuffer, is_owned: bool, resident_len: u64) {
        match body {
            ManagedBuffer::Memory(bytes) if bytes.len() as u64 <= MAX_GATHERED_LEN => {
                self.stage_frame(bytes.len()).copy_from_slice(&bytes);
                self.commit_frame(bytes.len());
            }
            ManagedBuffer::Memory(bytes) => {
                self.pad_header(&bytes);
                let owned_len = if is_owned || bytes.is_unique() { bytes.len() } else { 0 };
                self.push_large_body(bytes.len() as u64, QueuedWrite::Memory { bytes, owned_len });
            }
            ManagedBuffer::File(segment) if segment.is_empty() => self.commit_header(),
            ManagedBuffer::File(segment) => self.push_file(segment, resident_len),
        }
    }

    /// Queues `message`, unless the start of `body` is not in the page cache.
    pub(super) fn try_push(&mut self, message: Message, body: ManagedBuffer) -> Result<(), NotResident> {
        let segment = match body {
            ManagedBuffer::File(segment) if !segment.is_empty() => segment,
            body => {
                self.push(message, body);
                return Ok(());
            }
        };
        let len = segment.len();
        let message = self.encode_header(message, len);
        let window_len = len.min(SENDFILE_WINDOW);
        let is_gathered = len <= MAX_GATHERED_LEN.min(self.buffer_limit);
        let access = is_gathered.then(|| file_reads::prepare_gather(&segment)).flatten();
        if access == Some(Access::Mapped) && self.is_zero_copy {
            self.push_large_body(len, QueuedWrite::Mapped(segment));
        } else if access.is_some() && file_reads::read_resident(&segment, self.stage_frame(len as usize)) {
            self.commit_frame(len as usize);
        } else if !is_gathered && file_reads::is_resident(&segment, window_len) {
            self.push_file(segment, window_len);
        } else {
            return Err(NotResident(message, segment));
        }
        Ok(())
    }

    /// Whether the start of the large `body` can be sent without waiting for the disk.
    pub(super) fn is_ready_to_send(body: &ManagedBuffer) -> bool {
        let ManagedBuffer::File(segment) = body else { return true };
        file_reads::is_resident(segment, segment.len().min(SENDFILE_WINDOW))
    }

    /// Waits for the disk until `body` can be passed to [`push`](Self::push) without delaying other messages.
    pub(super) async fn prepare_body(
        body: ManagedBuffer,
        account: &MemoryAccount,
    ) -> io::Result<ManagedBuffer> {
        let ManagedBuffer::File(segment) = &body else { return Ok(body) };
        // Under memory pressure, a small body also waits in the page cache instead of in a buffer.
        if segment.len() <= MAX_GATHERED_LEN.min(get_optional_len(account) as u64) {
            let mut charge = account.create_charge(PoolKind::Buffers);
            charge.resize(segment.len() as usize);
            return Ok(file_reads::load(segment, segment.len()).await?.into());
        }
        if !Self::is_ready_to_send(&body) {
            file_reads::prefetch(segment).await?;
        }
        Ok(body)
    }

    /// Encodes the header into `self.header`, and returns `message`.
    fn encode_header(&mut self, message: Message, body_len: u64) -> Message {
        let header = Header { message, body_len };
        self.header.clear();
        header.encode(&mut self.header);
        header.message
    }

    /// Stages the encoded header, and returns the `body_len` bytes behind it for the caller to fill.
    fn stage_frame(&mut self, body_len: usize) -> &mut [u8] {
        let (header, body) =
            self.gathered.spare(self.header.len() + body_len).split_at_mut(self.header.len());
        header.copy_from_slice(&self.header);
        body
    }

    /// Queues the frame that [`stage_frame`](Self::stage_frame) staged.
    fn commit_frame(&mut self, body_len: usize) {
        let len = self.header.len() + body_len;
        self.gathered.commit(len);
        self.queued_len += len as u64;
        self.unreported_len += body_len as u64;
        match self.queue.back_mut() {
            _ if len == 0 => {}
            Some(QueuedWrite::Gathered(last_len)) => *last_len += len,
            _ => self.queue.push_back(QueuedWrite::Gathered(len)),
        }
    }

    fn commit_header(&mut self) {
        self.stage_frame(0);
        self.commit_frame(0);
    }

    fn push_file(&mut self, segment: FileSegment, resident_len: u64) {
        let len = segment.len();
        if self.is_zero_copy && file_reads::can_sendfile(&segment) {
            self.push_large_body(len, QueuedWrite::Sendfile { segment, resident_len, is_expired: false });
        } else {
            self.push_large_body(len, QueuedWrite::CopiedFile(segment));
        }
    }

    fn push_large_body(&mut self, len: u64, body: QueuedWrite) {
        self.commit_header();
        self.queued_len = self.queued_len.saturating_add(len);
        self.queue.push_back(body);
    }
}
