use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use bytes::Bytes;
use tokio::io::AsyncWrite;

use super::queue::{QueueStatus, QueueWriter, WAKE_INTERVAL};
use crate::buffer::ManagedBuffer;
use crate::status::{Code, Status};

/// A write waits while this much is unread. It must be at least `WAKE_INTERVAL`, or the wait would not end.
const MAX_UNREAD_COST: u64 = 2 * WAKE_INTERVAL;

/// Produces the items of a [`Body::channel`](crate::Body::channel). Writes wait while 256 KiB is unread.
///
/// Call [`finish`](Self::finish), or `shutdown` of [`AsyncWrite`], after the last item. If the writer is dropped
/// without that, the body fails with [`Code::Aborted`]. Each `write` becomes one item, so buffer small writes.
pub struct BodyWriter(pub(super) QueueWriter);

impl BodyWriter {
    /// Waits for capacity, then appends `item`: bytes or a file segment. Cancel-safe.
    ///
    /// # Errors
    /// [`Code::Cancelled`] if the body has been dropped, as when its receiver cancels or disconnects.
    pub async fn send(&mut self, item: impl Into<ManagedBuffer>) -> Result<(), Status> {
        poll_fn(|cx| self.poll_capacity(cx)).await?;
        self.0.push([item.into()]);
        Ok(())
    }

    /// Ends the body successfully, after the items that have been sent.
    pub fn finish(self) {
        self.0.end(Ok(()));
    }

    /// Ends the body with the error `status`, after the items that have been sent.
    pub fn abort(self, status: Status) {
        self.0.end(Err(status));
    }

    fn poll_capacity(&self, cx: &Context<'_>) -> Poll<Result<(), Status>> {
        let is_full = |status: QueueStatus| status.unread_cost >= MAX_UNREAD_COST;
        let status = self.0.get_status(cx.waker(), is_full);
        if status.is_dropped {
            Poll::Ready(Err(Status::new(Code::Cancelled, "the body was dropped before its end")))
        } else if status.is_ended {
            Poll::Ready(Err(Status::new(Code::FailedPrecondition, "the writer has been shut down")))
        } else if is_full(status) {
            Poll::Pending
        } else {
            Poll::Ready(Ok(()))
        }
    }
}

impl AsyncWrite for BodyWriter {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.poll_capacity(cx))?;
        let len = bytes.len().min(MAX_UNREAD_COST as usize);
        if len > 0 {
            self.0.push([Bytes::copy_from_slice(&bytes[..len]).into()]);
        }
        Poll::Ready(Ok(len))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.end(Ok(()));
        Poll::Ready(Ok(()))
    }
}

impl fmt::Debug for BodyWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BodyWriter").finish_non_exhaustive()
    }
}
