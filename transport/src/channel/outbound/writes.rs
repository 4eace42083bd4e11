//! Moves the queue's entries to the socket.

use std::io;
use std::task::{Context, Poll, ready};

use bytes::Buf;

use super::{Outbound, QueuedWrite};
use crate::channel::file_reads::{self, SENDFILE_WINDOW, poll_copy, poll_prefetch};
use crate::disk::SendSlices;
use crate::error::Cause;
use crate::socket::Socket;

/// Linux's `IOV_MAX`.
const MAX_SLICE_COUNT: usize = 1024;

impl Outbound {
    /// Writes until the queue is empty or half of `SENDFILE_WINDOW` has been written. Returns whether it wrote.
    pub(in crate::channel) fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        socket: &mut Socket,
    ) -> Result<bool, Cause> {
        self.send_timer.record_queued(self.written_bytes.saturating_add(self.queued_len));
        // Before the write too, so that a peer that has received a body finds it counted.
        self.report_gathered_bytes();
        let initial_bytes = self.written_bytes;
        while !self.queue.is_empty()
            && self.written_bytes - initial_bytes < SENDFILE_WINDOW / 2
            && let Poll::Ready(written_len) = self.poll_write_front(cx, socket)?
        {
            self.queued_len -= written_len as u64;
            self.written_bytes += written_len as u64;
            self.needs_flush = true;
            self.layer_buffered_len = if socket.is_layered() { written_len } else { 0 };
        }
        self.send_timer.record_written(self.written_bytes, self.context.counters());
        self.report_gathered_bytes();
        if self.queue.is_empty() && self.needs_flush && socket.poll_flush(cx)?.is_ready() {
            self.needs_flush = false;
            self.layer_buffered_len = 0;
        }
        Ok(self.written_bytes > initial_bytes)
    }

    fn report_gathered_bytes(&mut self) {
        if self.unreported_len > 0 {
            self.context.counters().bytes_gathered.add(std::mem::take(&mut self.unreported_len));
        }
    }

    /// Writes part of the first queue entry, and removes the entry once it is complete.
    fn poll_write_front(&mut self, cx: &mut Context<'_>, socket: &mut Socket) -> Poll<Result<usize, Cause>> {
        let entries = (self.queue.front(), self.queue.get(1));
        if let (Some(QueuedWrite::Mapped(_)), _)
        | (Some(QueuedWrite::Memory { .. }), Some(_))
        | (Some(QueuedWrite::Gathered(_)), Some(QueuedWrite::Memory { .. } | QueuedWrite::Mapped(_))) =
            entries
            && !socket.is_layered()
        {
            match ready!(self.poll_write_slices(cx, socket)) {
                Ok(written_len @ 1..) => return Poll::Ready(Ok(written_len)),
                Err(error) if rustix::io::Errno::from_io_error(&error) != Some(rustix::io::Errno::FAULT) => {
                    return Poll::Ready(Err(error.into()));
                }
                // A mapped file has been truncated. Copying its bodies reports which one.
                _ => self.copy_mapped_bodies(),
            }
        }
        let has_more = self.queue.len() > 1;
        let Some(front) = self.queue.front_mut() else { return Poll::Ready(Ok(0)) };
        let counters = self.context.counters();
        let (written_len, is_complete) = match front {
            QueuedWrite::Gathered(len) => {
                let written_len = ready!(socket.poll_send(cx, &self.gathered.filled()[..*len], has_more))?;
                self.gathered.consume(written_len);
                *len -= written_len;
                (written_len, *len == 0)
            }
            QueuedWrite::Memory { bytes, .. } => {
                // A layer copies what it is given.
                let max_len = if socket.is_layered() { self.buffer_limit as usize } else { usize::MAX };
                let written_len = ready!(socket.poll_send(cx, &bytes[..bytes.len().min(max_len)], has_more))?;
                counters.bytes_copied.add(written_len as u64);
                bytes.advance(written_len);
                (written_len, bytes.is_empty())
            }
            QueuedWrite::Sendfile { segment, resident_len, is_expired } => {
                if *is_expired {
                    // An earlier disk read would be wasted, and would exempt a stalled peer from its timeout.
                    ready!(socket.poll_write_ready(cx))?;
                    *resident_len = 0;
                    *is_expired = false;
                }
                if *resident_len == 0 {
                    *resident_len = ready!(poll_prefetch(cx, segment, &mut self.disk_read))?;
                }
                let file = segment.file().file();
                let written_len =
                    match ready!(socket.poll_sendfile(cx, file, segment.offset(), *resident_len as usize)) {
                        // File systems reject `sendfile` with various errors. If the file or the socket has
                        // really failed, the copy reports which.
                        Err(error)
                            if !matches!(
                                error.kind(),
                                io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset
                            ) =>
                        {
                            *front = QueuedWrite::CopiedFile(segment.clone());
                            return self.poll_write_front(cx, socket);
                        }
                        result => result?,
                    };
                if written_len == 0 {
                    return Poll::Ready(Err(file_reads::to_truncation_error(segment)));
                }
                counters.bytes_sendfile.add(written_len as u64);
                *resident_len -= written_len as u64;
                segment.advance(written_len as u64);
                (written_len, segment.is_empty())
            }
            QueuedWrite::CopiedFile(segment) | QueuedWrite::Mapped(segment) => {
                if self.copied.is_empty() {
                    ready!(poll_copy(cx, segment, self.buffer_limit, &mut self.copied, &mut self.disk_read))?;
                }
                let written_len = ready!(socket.poll_send(cx, self.copied.filled(), false))?;
                counters.bytes_copied.add(written_len as u64);
                self.copied.consume(written_len);
                segment.advance(written_len as u64);
                (written_len, segment.is_empty())
            }
        };
        if !matches!(front, QueuedWrite::Gathered(_)) {
            self.large_body_bytes += written_len as u64;
        }
        if is_complete {
            self.queue.pop_front();
        }
        Poll::Ready(if written_len == 0 { Err(Cause::Closed) } else { Ok(written_len) })
    }

    /// Writes the entries in memory and in mappings at the front of the queue with one system call.
    fn poll_write_slices(&mut self, cx: &mut Context<'_>, socket: &mut Socket) -> Poll<io::Result<usize>> {
        ready!(socket.poll_write_ready(cx))?;
        let mut slices = SendSlices::with_capacity(self.queue.len().min(MAX_SLICE_COUNT));
        let mut gathered = self.gathered.filled();
        for write in self.queue.iter().take(MAX_SLICE_COUNT) {
            match write {
                QueuedWrite::Gathered(len) => {
                    slices.push_memory(gathered.split_off(..*len).unwrap_or_default())
                }
                QueuedWrite::Memory { bytes, .. } => slices.push_memory(bytes),
                QueuedWrite::Mapped(segment) => {
                    if !segment.file().push_mapped(segment.range(), &mut slices) {
                        break;
                    }
                }
                _ => break,
            }
        }
        let written_len = ready!(socket.poll_send_slices(cx, &slices))?;
        self.consume_slices(written_len);
        Poll::Ready(Ok(written_len))
    }

    /// Removes `written_len` bytes that [`poll_write_slices`](Self::poll_write_slices) wrote from the queue.
    fn consume_slices(&mut self, mut written_len: usize) {
        while written_len > 0 {
            let is_complete = match self.queue.front_mut() {
                Some(QueuedWrite::Gathered(len)) => {
                    let consumed_len = written_len.min(*len);
                    self.gathered.consume(consumed_len);
                    written_len -= consumed_len;
                    *len -= consumed_len;
                    *len == 0
                }
                Some(QueuedWrite::Mapped(segment)) => {
                    let consumed_len = segment.len().min(written_len as u64);
                    self.unreported_len += consumed_len;
                    written_len -= consumed_len as usize;
                    segment.advance(consumed_len);
                    segment.is_empty()
                }
                Some(QueuedWrite::Memory { bytes, .. }) => {
                    let consumed_len = written_len.min(bytes.len());
                    self.context.counters().bytes_copied.add(consumed_len as u64);
                    self.large_body_bytes += consumed_len as u64;
                    written_len -= consumed_len;
                    bytes.advance(consumed_len);
                    bytes.is_empty()
                }
                _ => return,
            };
            if is_complete {
                self.queue.pop_front();
            }
        }
    }

    /// Replaces each mapped body with a copy, so that it holds no descriptor and cannot be evicted.
    pub(super) fn copy_mapped_bodies(&mut self) {
        for write in &mut self.queue {
            let QueuedWrite::Mapped(segment) = write else { continue };
            let mut bytes = vec![0; segment.len() as usize];
            *write = if file_reads::try_read(segment, &mut bytes) {
                QueuedWrite::Memory { owned_len: bytes.len(), bytes: bytes.into() }
            } else {
                QueuedWrite::CopiedFile(segment.clone())
            };
        }
    }
}
