//! An encrypted byte stream that holds buffers only while they have bytes in them.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::role::Role;
use super::transform::{Decrypt, Encrypt, PlaintextSink, SETTINGS_HINT};
use crate::buffer::Staging;
use crate::socket::ByteStream;

/// The most bytes that one write encrypts. It covers a full queue of gathered frames, or one copied file chunk.
const MAX_WRITE_LEN: usize = 256 << 10;
const MIN_READ_LEN: usize = 4 << 10;
const MAX_READ_LEN: usize = 128 << 10;

pub(in crate::security) struct EncryptedStream<E, D> {
    inner: Box<dyn ByteStream>,
    encryptor: E,
    decryptor: D,
    unsent: Staging,
    received: Staging,
    /// Decrypted bytes that did not fit in the reader's buffer.
    decrypted: Staging,
    /// Grows while reads fill it.
    read_len: usize,
    role: Role,
    first_request: FirstRequest,
    /// The decryption error, if any. Nothing is read after one.
    failure: Option<String>,
}

/// The progress of a client's first encrypted request. A server with other cipher settings cannot send an
/// error and only closes the connection, so the client must add the likely cause itself.
#[derive(PartialEq)]
enum FirstRequest {
    NotSent,
    AwaitingResponse,
    Done,
}

impl<E: Encrypt, D: Decrypt> EncryptedStream<E, D> {
    pub(in crate::security) fn new(
        inner: Box<dyn ByteStream>,
        role: Role,
        encryptor: E,
        decryptor: D,
    ) -> Self {
        Self {
            inner,
            encryptor,
            decryptor,
            unsent: Staging::default(),
            received: Staging::default(),
            decrypted: Staging::default(),
            read_len: MIN_READ_LEN,
            role,
            first_request: if role == Role::Client { FirstRequest::NotSent } else { FirstRequest::Done },
            failure: None,
        }
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let result = self.poll_write_unsent(cx);
        self.unsent.release();
        result
    }

    fn poll_write_unsent(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.inner).poll_write(cx, self.unsent.filled())) {
                Ok(0) => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                Ok(written) => self.unsent.consume(written),
                Err(error) => return Poll::Ready(Err(self.diagnose_close().unwrap_or(error))),
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Reads ciphertext once, and returns its length. Zero means the end of the stream.
    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let mut spare = ReadBuf::new(self.received.spare(self.read_len));
        let result = ready!(Pin::new(&mut self.inner).poll_read(cx, &mut spare));
        let len = spare.filled().len();
        if len == 0 {
            return Poll::Ready(self.diagnose_close().map_or(result.map(|()| 0), Err));
        }
        self.received.commit(len);
        if len == self.read_len {
            self.read_len = MAX_READ_LEN.min(len * 4);
        }
        self.first_request = FirstRequest::Done;
        Poll::Ready(Ok(len))
    }

    /// Returns the error for a closed connection, if no response has been received since the first request.
    fn diagnose_close(&self) -> Option<io::Error> {
        (self.first_request == FirstRequest::AwaitingResponse).then(|| {
            io::Error::other(format!(
                "the server closed the connection at the first encrypted request ({SETTINGS_HINT})"
            ))
        })
    }

    fn poll_decrypt(&mut self, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let initial_remaining = buffer.remaining();
        if self.role == Role::Server {
            // The reader's buffer shrinks under memory pressure, and the ciphertext's must shrink with it.
            self.read_len = self.read_len.min(initial_remaining.max(MIN_READ_LEN));
        }
        while buffer.remaining() > 0 {
            let previous_remaining = buffer.remaining();
            if self.decrypted.is_empty() && self.failure.is_none() {
                let output = PlaintextSink { reader: buffer, overflow: &mut self.decrypted };
                let result = self.decryptor.decrypt(&mut self.received, output);
                self.failure = result.err().map(|error| error.to_string());
            }
            let len = self.decrypted.filled().len().min(buffer.remaining());
            buffer.put_slice(&self.decrypted.filled()[..len]);
            self.decrypted.consume(len);
            if buffer.remaining() < previous_remaining {
                continue;
            } else if buffer.remaining() < initial_remaining {
                break;
            } else if let Some(failure) = &self.failure {
                return Poll::Ready(Err(io::Error::new(io::ErrorKind::InvalidData, failure.clone())));
            } else if ready!(self.poll_receive(cx))? == 0 {
                // A truncated message implies a truncated frame, which the channel reports.
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<E: Encrypt, D: Decrypt> AsyncRead for EncryptedStream<E, D> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let result = this.poll_decrypt(cx, buffer);
        // A client keeps reading, so it would only copy an incomplete segment out and back. A server may pause.
        if result.is_pending() || this.role == Role::Server {
            this.received.release();
            this.decrypted.release();
        }
        result
    }
}

impl<E: Encrypt, D: Decrypt> AsyncWrite for EncryptedStream<E, D> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, plaintext: &[u8]) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        ready!(this.poll_send(cx))?;
        if plaintext.is_empty() {
            return Poll::Ready(Ok(0));
        }
        let consumed_len = this.encryptor.encrypt(plaintext, MAX_WRITE_LEN, &mut this.unsent)?;
        if this.first_request == FirstRequest::NotSent {
            this.first_request = FirstRequest::AwaitingResponse;
        }
        // Bytes that the socket does not accept now are sent by the next write or flush.
        let _ = this.poll_send(cx)?;
        Poll::Ready(Ok(consumed_len))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.encryptor.release_buffers();
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.inner).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.inner).poll_shutdown(cx)
    }
}
