//! The bytes that a connection has read and not yet decoded.

use std::io;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};

use crate::buffer::{BufferPool, Staging};
use crate::socket::Socket;

/// Slices of a shorter read would save too little copying to pay for its buffer.
const MIN_SHARED_READ_LEN: usize = 64 << 10;
/// Unread bytes are copied before each shared read, so a long header is not read that way.
const MAX_CARRIED_LEN: usize = 256;

/// A byte queue from which bodies can be taken without a copy, if they were read into a shared buffer.
#[derive(Default)]
pub(super) struct ReceiveBuffer {
    /// At most one of these has bytes.
    staged: Staging,
    shared: Bytes,
    /// The read filled at least half of `shared`'s buffer.
    is_sliceable: bool,
}

impl ReceiveBuffer {
    #[inline]
    pub(super) fn filled(&self) -> &[u8] {
        if self.shared.is_empty() { self.staged.filled() } else { &self.shared }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.filled().is_empty()
    }

    pub(super) fn get_memory_len(&self) -> usize {
        self.staged.capacity() + self.shared.len()
    }

    #[inline]
    pub(super) fn consume(&mut self, len: usize) {
        if self.shared.is_empty() { self.staged.consume(len) } else { self.shared.advance(len) }
    }

    /// Takes the next `len` bytes without a copy, if they are in a shared buffer that is worth keeping.
    #[inline]
    pub(super) fn take_slice(&mut self, len: usize) -> Option<Bytes> {
        (self.is_sliceable && (1..=self.shared.len()).contains(&len)).then(|| self.shared.split_to(len))
    }

    /// Releases the buffers that are mostly empty.
    pub(super) fn release(&mut self) {
        if self.shared.len() <= MAX_CARRIED_LEN {
            self.end_sharing();
        }
        self.staged.release();
    }

    /// Reads at most `max_len` bytes, and returns their number. With a `pool`, a long read gets a shared buffer.
    pub(super) fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        socket: &mut Socket,
        max_len: usize,
        pool: Option<&BufferPool>,
    ) -> Poll<io::Result<usize>> {
        let carried_len = self.filled().len();
        if let Some(pool) = pool
            && max_len >= MIN_SHARED_READ_LEN
            && carried_len <= MAX_CARRIED_LEN
            && let Some(mut buffer) = pool.allocate_shared(MAX_CARRIED_LEN + max_len)
        {
            buffer.bytes.extend_from_slice(self.filled());
            let len = ready!(socket.poll_append(cx, &mut buffer.bytes, max_len))?;
            self.consume(carried_len);
            self.shared = buffer.freeze();
            self.is_sliceable = len >= max_len / 2;
            return Poll::Ready(Ok(len));
        }
        self.end_sharing();
        let len = ready!(socket.poll_read(cx, self.staged.spare(max_len)))?;
        self.staged.commit(len);
        Poll::Ready(Ok(len))
    }

    fn end_sharing(&mut self) {
        let unread = std::mem::take(&mut self.shared);
        if !unread.is_empty() {
            self.staged.spare(unread.len()).copy_from_slice(&unread);
            self.staged.commit(unread.len());
        }
    }
}
