use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use bytes::{Buf, Bytes, BytesMut};
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt, TryStreamExt};
use tokio::io::{AsyncBufRead, AsyncRead, ReadBuf};
use tokio::time::{Instant, Sleep, sleep_until};
use tokio_util::io::ReaderStream;

use super::queue::{QueueReader, create_queue};
use super::writer::BodyWriter;
use crate::buffer::ManagedBuffer;
use crate::disk::FileSegment;
use crate::protocol::extension::MAX_ITEM_LEN;
use crate::status::{Code, Status};

/// The length of each read from a file or an `AsyncRead`.
const READ_LEN: usize = 256 << 10;

/// The content of a request or a response: a sequence of items, of any total length.
///
/// Create one from bytes or a file with `into`, or with [`from_stream`](Self::from_stream),
/// [`from_reader`](Self::from_reader) or [`channel`](Self::channel). It is polled only as fast as its receiver
/// reads. Files are sent by `sendfile`.
///
/// Read one as a [`Stream`] of [`Bytes`], through [`AsyncRead`], or with [`into_bytes`](Self::into_bytes) or
/// [`save_as`](Self::save_as). An item of up to 1 MiB in memory arrives as one item, so items can be messages.
/// Longer items and files may be split. Reading is cancel-safe. A body that is cut short ends with an error, and
/// dropping a received body stops its sender.
///
/// ```
/// use croupier_transport::Body;
/// use futures::{StreamExt, stream};
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), croupier_transport::Status> {
/// let body = Body::from_stream(stream::iter(["one", "two"]).map(Ok));
/// assert_eq!(body.into_bytes(100).await?, "onetwo");
/// # Ok(())
/// # }
/// ```
#[derive(Default)]
pub struct Body {
    /// The content is `buffered`, then `file_read`, then `remainder`, then the items of `source`.
    buffered: Bytes,
    file_read: Option<BoxFuture<'static, io::Result<Bytes>>>,
    /// The part of a file item that has not been read.
    remainder: Option<ManagedBuffer>,
    source: Source,
    deadline: Option<Pin<Box<Sleep>>>,
}

#[derive(Default)]
enum Source {
    #[default]
    Finished,
    /// Every later read fails too, so that a retried read cannot mistake the failure for the end.
    Failed(Status),
    Stream(BoxStream<'static, Result<Item, Status>>),
    Queue(QueueReader),
}

/// An item as it was produced.
pub(crate) enum Item {
    Whole(ManagedBuffer),
    /// At most `MAX_ITEM_LEN` bytes in all.
    Parts(Vec<Bytes>),
}

impl Item {
    fn into_buffer(self) -> ManagedBuffer {
        match self {
            Self::Whole(buffer) => buffer,
            Self::Parts(parts) => parts.concat().into(),
        }
    }
}

impl Body {
    /// Creates a body with no items.
    pub fn empty() -> Self {
        Self::default()
    }

    /// Creates a body of the items of `stream`, each bytes or a file segment. An error ends the body.
    ///
    /// When the body is sent, `stream` is polled on the connection's task and must not block.
    pub fn from_stream<T: Into<ManagedBuffer>>(
        stream: impl Stream<Item = Result<T, Status>> + Send + 'static,
    ) -> Self {
        Self {
            source: Source::Stream(stream.map_ok(|item| Item::Whole(item.into())).boxed()),
            ..Self::default()
        }
    }

    /// Like [`from_stream`](Self::from_stream), for items that consist of several buffers, as an Arrow IPC message
    /// does. The sender does not concatenate them, and the receiver gets them in one buffer. If they exceed 1 MiB in
    /// all, each is an item of its own.
    ///
    /// ```
    /// use futures::{TryStreamExt, stream};
    ///
    /// # #[tokio::main]
    /// # async fn main() -> Result<(), croupier_transport::Status> {
    /// let message = vec!["header, ".into(), "payload".into()];
    /// let mut body = croupier_transport::Body::from_vectored_stream(stream::iter([Ok(message)]));
    /// assert_eq!(body.try_next().await?.unwrap(), "header, payload");
    /// # Ok(())
    /// # }
    /// ```
    pub fn from_vectored_stream(
        stream: impl Stream<Item = Result<Vec<Bytes>, Status>> + Send + 'static,
    ) -> Self {
        let to_items = |parts: Vec<Bytes>| {
            let items = if parts.iter().map(Bytes::len).sum::<usize>() <= MAX_ITEM_LEN {
                vec![Item::Parts(parts)]
            } else {
                parts.into_iter().map(|part| Item::Whole(part.into())).collect()
            };
            futures::stream::iter(items).map(Ok)
        };
        Self { source: Source::Stream(stream.map_ok(to_items).try_flatten().boxed()), ..Self::default() }
    }

    /// Creates a body of the bytes of `reader`.
    pub fn from_reader(reader: impl AsyncRead + Send + 'static) -> Self {
        Self::from_stream(ReaderStream::with_capacity(reader, READ_LEN).map_err(Status::from))
    }

    /// Creates a body, and the writer that produces its items.
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> Result<(), croupier_transport::Status> {
    /// let (mut writer, body) = croupier_transport::Body::channel();
    /// writer.send("item").await?;
    /// writer.finish();
    /// assert_eq!(body.into_bytes(100).await?, "item");
    /// # Ok(())
    /// # }
    /// ```
    pub fn channel() -> (BodyWriter, Self) {
        let (writer, reader) = create_queue(None);
        (BodyWriter(writer), Self::from_queue(reader))
    }

    /// Reads the entire body into memory.
    ///
    /// # Errors
    /// [`Code::ResourceExhausted`] as soon as it exceeds `max_len` bytes, or the error that ended the body.
    pub async fn into_bytes(mut self, max_len: usize) -> Result<Bytes, Status> {
        let mut first = Bytes::new();
        let mut joined = BytesMut::new();
        while let Some(item) = std::future::poll_fn(|cx| self.poll_bytes(cx)).await? {
            if first.len() + joined.len() + item.len() > max_len {
                let message = format_args!("the body exceeds max_len of {max_len} bytes");
                return Err(Status::new(Code::ResourceExhausted, message));
            }
            if first.is_empty() && joined.is_empty() {
                first = item;
            } else {
                joined.extend_from_slice(&std::mem::take(&mut first));
                joined.extend_from_slice(&item);
            }
        }
        Ok(if joined.is_empty() { first } else { joined.freeze() })
    }

    pub(crate) fn from_queue(reader: QueueReader) -> Self {
        Self { source: Source::Queue(reader), ..Self::default() }
    }

    /// The entire content, if it is in memory already.
    pub(crate) fn as_bytes(&self) -> Option<&Bytes> {
        let is_complete =
            matches!(self.source, Source::Finished) && self.file_read.is_none() && self.remainder.is_none();
        is_complete.then_some(&self.buffered)
    }

    /// Takes the content if [`as_bytes`](Self::as_bytes) returns at most `max_len` bytes.
    pub(crate) fn take_bytes(&mut self, max_len: usize) -> Option<Bytes> {
        self.as_bytes().filter(|bytes| bytes.len() <= max_len)?;
        Some(std::mem::take(&mut self.buffered))
    }

    /// Makes the body fail at `deadline`, unless it has an earlier deadline or is complete in memory.
    pub(crate) fn set_deadline(&mut self, deadline: Option<Instant>) {
        if let Some(deadline) = deadline
            && self.as_bytes().is_none()
            && self.deadline.as_ref().is_none_or(|current| deadline < current.deadline())
        {
            self.deadline = Some(Box::pin(sleep_until(deadline)));
        }
    }

    /// Returns the error of an expired deadline.
    #[inline]
    pub(crate) fn check_deadline(&mut self, cx: &mut Context<'_>) -> Result<(), Status> {
        if self.deadline.as_mut().is_some_and(|deadline| deadline.poll_unpin(cx).is_ready()) {
            let status = Status::new(Code::DeadlineExceeded, "the deadline expired before the body ended");
            return Err(self.fail(status));
        }
        Ok(())
    }

    /// Returns the next item as it was produced, without reading files.
    #[inline]
    pub(crate) fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Item>, Status>> {
        self.check_deadline(cx)?;
        let item = if !self.buffered.is_empty() {
            Some(Ok(Item::Whole(std::mem::take(&mut self.buffered).into())))
        } else if let Some(file_read) = &mut self.file_read {
            let result = ready!(file_read.poll_unpin(cx));
            self.file_read = None;
            Some(result.map(|bytes| Item::Whole(bytes.into())).map_err(Status::from))
        } else if let Some(remainder) = self.remainder.take() {
            Some(Ok(Item::Whole(remainder)))
        } else {
            match &mut self.source {
                Source::Finished => None,
                Source::Failed(status) => Some(Err(status.clone())),
                Source::Stream(stream) => ready!(stream.poll_next_unpin(cx)),
                Source::Queue(reader) => ready!(reader.poll_item(cx)).map(|item| item.map(Item::Whole)),
            }
        };
        if item.is_none() {
            *self = Self::default();
        }
        Poll::Ready(item.transpose().map_err(|status| self.fail(status)))
    }

    /// Returns the next item in memory.
    #[inline]
    pub(super) fn poll_bytes(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Status>> {
        loop {
            match ready!(self.poll_item(cx))?.map(Item::into_buffer) {
                None => return Poll::Ready(Ok(None)),
                Some(ManagedBuffer::Memory(bytes)) => return Poll::Ready(Ok(Some(bytes))),
                Some(mut file) => {
                    self.file_read = Some(file.split_to(READ_LEN as u64).into_bytes().boxed());
                    self.remainder = (!file.is_empty()).then_some(file);
                }
            }
        }
    }

    fn fail(&mut self, status: Status) -> Status {
        *self = Self { source: Source::Failed(status.clone()), ..Self::default() };
        status
    }
}

/// The stream ends after its first error.
impl Stream for Body {
    type Item = Result<Bytes, Status>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if matches!(self.source, Source::Failed(_)) {
            return Poll::Ready(None);
        }
        self.poll_bytes(cx).map(Result::transpose)
    }
}

impl AsyncBufRead for Body {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let body = self.get_mut();
        while body.buffered.is_empty()
            && let Some(bytes) = ready!(body.poll_bytes(cx))?
        {
            body.buffered = bytes;
        }
        Poll::Ready(Ok(&body.buffered))
    }

    fn consume(mut self: Pin<&mut Self>, len: usize) {
        self.buffered.advance(len);
    }
}

impl AsyncRead for Body {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let bytes = ready!(self.as_mut().poll_fill_buf(cx))?;
        let len = bytes.len().min(buffer.remaining());
        buffer.put_slice(&bytes[..len]);
        self.consume(len);
        Poll::Ready(Ok(()))
    }
}

/// A body of one item, or of none if `buffer` is empty.
impl From<ManagedBuffer> for Body {
    fn from(buffer: ManagedBuffer) -> Self {
        match buffer {
            ManagedBuffer::Memory(buffered) => Self { buffered, ..Self::default() },
            file => Self { remainder: (!file.is_empty()).then_some(file), ..Self::default() },
        }
    }
}

macro_rules! from_buffer {
    ($($source:ty),*) => {$(
        impl From<$source> for Body {
            fn from(content: $source) -> Self {
                ManagedBuffer::from(content).into()
            }
        }
    )*};
}

from_buffer!(FileSegment, Bytes, Vec<u8>, String, &'static [u8], &'static str);

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").field("len", &self.as_bytes().map(Bytes::len)).finish_non_exhaustive()
    }
}
