//! The storage of a body that is being received.

use std::task::{Poll, Waker};

use super::file_sink::{FileSink, WriteProgress};
use crate::buffer::{ManagedBuffer, Placement, PooledBuffer};
use crate::context::TransportContext;
use crate::error::Cause;

pub(super) enum BodySink {
    Memory(PooledBuffer),
    File(Box<FileSink>),
    /// A body that cannot be stored is still read to its end, so that the connection remains usable.
    Discard(Cause),
}

/// How a body for a file is buffered.
#[derive(Clone, Copy)]
pub(super) struct FileBuffering {
    pub(super) max_len: u64,
    pub(super) is_zero_copy: bool,
}

impl FileBuffering {
    /// The memory that a body of `len` bytes needs at `placement`.
    pub(super) fn get_memory_len(self, placement: &Placement, len: u64) -> u64 {
        match placement {
            Placement::Memory => len,
            Placement::Disk(_) => len.min(self.max_len),
            Placement::Discard => 0,
        }
    }
}

impl BodySink {
    /// Creates the sink of a body of `len` bytes.
    #[inline]
    pub(super) fn new(
        context: &TransportContext,
        placement: Placement,
        len: u64,
        buffering: FileBuffering,
    ) -> Self {
        let allocate = || context.pool().allocate(len.try_into().ok()?).map(Self::Memory);
        let sink = match placement {
            Placement::Disk(spool) if len > 0 => {
                Some(Self::File(FileSink::new(spool, len, buffering.max_len, buffering.is_zero_copy).into()))
            }
            Placement::Memory | Placement::Disk(_) => allocate(),
            Placement::Discard => None,
        };
        sink.unwrap_or_else(|| Self::Discard(Cause::TooLarge(len)))
    }

    #[inline]
    pub(super) fn extend(&mut self, bytes: &[u8]) {
        match self {
            Self::Memory(buffer) => buffer.bytes.extend_from_slice(bytes),
            Self::File(file) if !bytes.is_empty() => file.extend(bytes),
            _ => {}
        }
    }

    /// Returns the number of bytes that wait for the disk, and has `waker` woken when it changes. A sink whose file
    /// has failed begins to discard.
    #[inline]
    pub(super) fn get_buffered_len(&mut self, waker: &Waker) -> u64 {
        let Self::File(file) = self else { return 0 };
        match file.get_progress(waker) {
            WriteProgress::Buffered(len) => return len,
            WriteProgress::Finished(Err(cause)) => *self = Self::Discard(cause),
            WriteProgress::Finished(Ok(_)) => {}
        }
        0
    }

    /// Waits until the body, all of which has been received, is stored.
    #[inline]
    pub(super) fn poll_stored(&self, waker: &Waker) -> Poll<()> {
        match self {
            Self::File(file) if matches!(file.get_progress(waker), WriteProgress::Buffered(_)) => {
                Poll::Pending
            }
            _ => Poll::Ready(()),
        }
    }

    /// Returns the body, once [`poll_stored`](Self::poll_stored) is ready.
    #[inline]
    pub(super) fn into_body(self) -> Result<ManagedBuffer, Cause> {
        match self {
            Self::Memory(buffer) => Ok(buffer.freeze().into()),
            Self::File(file) => match file.get_progress(Waker::noop()) {
                WriteProgress::Finished(result) => result.map(ManagedBuffer::from),
                WriteProgress::Buffered(_) => Err(Cause::Closed),
            },
            Self::Discard(cause) => Err(cause),
        }
    }
}
