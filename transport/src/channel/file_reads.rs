//! Every disk operation of the write path. None of them blocks the network thread.

use std::io;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};

use crate::buffer::Staging;
use crate::disk::{Access, DiskError, FileSegment, describe_early_end};
use crate::error::Cause;

/// The length of each file range that is tested for residency and then passed to `sendfile`.
pub(super) const SENDFILE_WINDOW: u64 = 2 << 20;

/// A read in progress for the file at the front of the queue.
pub(super) struct DiskRead {
    /// A prefetch returns no bytes.
    future: BoxFuture<'static, io::Result<Bytes>>,
    pub(super) memory_len: usize,
}

/// Whether the first `len` bytes of `segment` are in the page cache, so that `sendfile` will not block.
/// `len` must not be 0.
#[inline]
pub(super) fn is_resident(segment: &FileSegment, len: u64) -> bool {
    segment.file().is_ready_to_send(segment.offset()..segment.offset() + len)
}

/// Whether `sendfile` is safe for resident bytes of `segment`. On NFS and FUSE, it may call the server even then.
pub(super) fn can_sendfile(segment: &FileSegment) -> bool {
    !segment.file().is_remote()
}

/// Fills `buffer` from the start of `segment`. Returns false if that would block, or fails.
#[inline]
pub(super) fn try_read(segment: &FileSegment, buffer: &mut [u8]) -> bool {
    segment.file().try_read_exact_at(buffer, segment.offset())
}

/// Returns how the small, non-empty `segment` can be gathered, or `None` if it is not in the page cache.
#[inline]
pub(super) fn prepare_gather(segment: &FileSegment) -> Option<Access> {
    segment.file().prepare_gather(segment.range())
}

/// Like [`try_read`], for a `segment` that [`prepare_gather`] has just accepted.
#[inline]
pub(super) fn read_resident(segment: &FileSegment, buffer: &mut [u8]) -> bool {
    segment.file().read_resident(buffer, segment.offset())
}

/// Reads the first `len` bytes of `segment` into memory.
pub(super) fn load(segment: &FileSegment, len: u64) -> impl Future<Output = io::Result<Bytes>> + use<> {
    segment.prefix(len).load()
}

/// Reads the start of `segment`, at least one `sendfile` window, into the page cache.
pub(super) fn prefetch(segment: &FileSegment) -> impl Future<Output = io::Result<()>> + use<> {
    segment.clone().prefetch()
}

/// Converts `error`, from reading `segment`, to the cause that closes the connection.
pub(super) fn to_disk_error(segment: &FileSegment, error: io::Error) -> Cause {
    DiskError::new("read", segment.file().path(), error).into()
}

/// The cause that closes the connection when the file ends before `segment` does.
pub(super) fn to_truncation_error(segment: &FileSegment) -> Cause {
    to_disk_error(segment, describe_early_end(io::ErrorKind::UnexpectedEof.into()))
}

/// Waits until the next window of `segment` is in the page cache, and returns its length.
pub(super) fn poll_prefetch(
    cx: &mut Context<'_>,
    segment: &FileSegment,
    disk_read: &mut Option<DiskRead>,
) -> Poll<Result<u64, Cause>> {
    let len = segment.len().min(SENDFILE_WINDOW);
    if disk_read.is_some() || !is_resident(segment, len) {
        let start_read =
            || DiskRead { future: prefetch(segment).map_ok(|()| Bytes::new()).boxed(), memory_len: 0 };
        ready!(poll_disk_read(cx, segment, disk_read, start_read))?;
    }
    Poll::Ready(Ok(len))
}

/// Reads at most `max_len` bytes from the start of `segment` into `buffer`.
pub(super) fn poll_copy(
    cx: &mut Context<'_>,
    segment: &FileSegment,
    max_len: u64,
    buffer: &mut Staging,
    disk_read: &mut Option<DiskRead>,
) -> Poll<Result<(), Cause>> {
    let len = segment.len().min(max_len);
    if disk_read.is_none() && try_read(segment, buffer.spare(len as usize)) {
        buffer.commit(len as usize);
    } else {
        let start_read = || DiskRead { future: load(segment, len).boxed(), memory_len: len as usize };
        let bytes = ready!(poll_disk_read(cx, segment, disk_read, start_read))?;
        buffer.spare(bytes.len()).copy_from_slice(&bytes);
        buffer.commit(bytes.len());
    }
    Poll::Ready(Ok(()))
}

/// Polls `disk_read`, after calling `start_read` if none is in progress.
fn poll_disk_read(
    cx: &mut Context<'_>,
    segment: &FileSegment,
    disk_read: &mut Option<DiskRead>,
    start_read: impl FnOnce() -> DiskRead,
) -> Poll<Result<Bytes, Cause>> {
    let result = ready!(disk_read.get_or_insert_with(start_read).future.poll_unpin(cx));
    *disk_read = None;
    Poll::Ready(result.map_err(|error| to_disk_error(segment, error)))
}
