//! A connection's socket, and the system calls that transfer bytes with and without copying.

use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, io};

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpSocket;

use crate::config::TransportConfig;
use crate::disk::SendSlices;
use crate::raw_socket::RawSocket;

/// A bidirectional stream of bytes.
pub trait ByteStream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin + 'static> ByteStream for S {}

pub(crate) enum Socket {
    Plain(RawSocket),
    /// Behind a cipher or another layer, which rules out zero-copy calls.
    Layered(Box<dyn ByteStream>),
}

impl Socket {
    /// Creates a configured socket of the family of `address`.
    pub(crate) fn create(address: SocketAddr, config: &TransportConfig) -> io::Result<TcpSocket> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        Self::configure((&socket).into(), config)?;
        Ok(socket)
    }

    /// Applies the socket options of `config`.
    pub(crate) fn configure(socket: SockRef<'_>, config: &TransportConfig) -> io::Result<()> {
        socket.set_tcp_nodelay(true)?;
        socket.set_keepalive(config.keep_alive)?;
        // A short send queue limits the delay of a small response, and exposes a slow reader's progress.
        #[cfg(target_os = "linux")]
        socket.set_tcp_notsent_lowat(512 << 10)?;
        if let Some(len) = config.send_buffer {
            socket.set_send_buffer_size(len)?;
        }
        if let Some(len) = config.receive_buffer {
            socket.set_recv_buffer_size(len)?;
        }
        Ok(())
    }

    pub(crate) fn stream(&mut self) -> &mut dyn ByteStream {
        match self {
            Self::Plain(RawSocket::Tcp(stream)) => stream,
            Self::Plain(RawSocket::Unix(stream)) => stream,
            Self::Layered(stream) => stream,
        }
    }

    pub(crate) fn into_stream(self) -> Box<dyn ByteStream> {
        match self {
            Self::Plain(RawSocket::Tcp(stream)) => Box::new(stream),
            Self::Plain(RawSocket::Unix(stream)) => Box::new(stream),
            Self::Layered(stream) => stream,
        }
    }

    pub(crate) fn is_layered(&self) -> bool {
        matches!(self, Self::Layered(_))
    }

    /// Whether `sendfile` and `splice` can be used.
    pub(crate) fn is_zero_copy(&self, config: &TransportConfig) -> bool {
        cfg!(target_os = "linux") && config.zero_copy && matches!(self, Self::Plain(_))
    }

    pub(crate) fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let mut buffer = ReadBuf::new(buffer);
        Pin::new(self.stream()).poll_read(cx, &mut buffer).map_ok(|()| buffer.filled().len())
    }

    /// Appends at most `len` bytes to `buffer`, which must have the capacity.
    pub(crate) fn poll_append(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut Vec<u8>,
        len: usize,
    ) -> Poll<io::Result<usize>> {
        tokio_util::io::poll_read_buf(Pin::new(self.stream()), cx, &mut bytes::BufMut::limit(buffer, len))
    }

    /// Writes from `bytes`. With `has_more`, the kernel delays a partial packet until the next write.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub(crate) fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[u8],
        has_more: bool,
    ) -> Poll<io::Result<usize>> {
        #[cfg(target_os = "linux")]
        if has_more && matches!(self, Self::Plain(_)) {
            use rustix::net::{SendFlags, send};
            return self.poll_syscall(cx, Interest::WRITABLE, |socket| {
                send(socket, bytes, SendFlags::MORE | SendFlags::NOSIGNAL)
            });
        }
        Pin::new(self.stream()).poll_write(cx, bytes)
    }

    /// Writes from `slices` to a plain socket.
    pub(crate) fn poll_send_slices(
        &mut self,
        cx: &mut Context<'_>,
        slices: &SendSlices<'_>,
    ) -> Poll<io::Result<usize>> {
        self.poll_syscall(cx, Interest::WRITABLE, |socket| slices.send_to(socket))
    }

    /// Waits until a write may succeed. A layer cannot tell, so it is always ready.
    pub(crate) fn poll_write_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self {
            Self::Plain(socket) => socket.poll_ready(cx, Interest::WRITABLE),
            Self::Layered(_) => Poll::Ready(Ok(())),
        }
    }

    pub(crate) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.stream()).poll_flush(cx)
    }

    fn poll_syscall<T>(
        &mut self,
        cx: &mut Context<'_>,
        interest: Interest,
        syscall: impl Fn(std::os::fd::BorrowedFd<'_>) -> rustix::io::Result<T>,
    ) -> Poll<io::Result<T>> {
        let Self::Plain(socket) = self else { return Poll::Ready(Err(io::ErrorKind::Unsupported.into())) };
        socket.poll_syscall(cx, interest, syscall)
    }
}

#[cfg(target_os = "linux")]
impl Socket {
    pub(crate) fn poll_sendfile(
        &mut self,
        cx: &mut Context<'_>,
        file: &std::fs::File,
        offset: u64,
        len: usize,
    ) -> Poll<io::Result<usize>> {
        self.poll_syscall(cx, Interest::WRITABLE, |socket| {
            rustix::fs::sendfile(socket, file, Some(&mut { offset }), len)
        })
    }

    /// Moves at most `len` bytes to `pipe`. Returns `None` if that is full, which it cannot be if it `is_empty`.
    pub(crate) fn poll_splice(
        &mut self,
        cx: &mut Context<'_>,
        pipe: &io::PipeWriter,
        len: usize,
        is_empty: bool,
    ) -> Poll<io::Result<Option<usize>>> {
        use rustix::net::{RecvFlags, recv};
        use rustix::pipe::{SpliceFlags, splice};
        self.poll_syscall(cx, Interest::READABLE, |socket| {
            match splice(socket, None, pipe, None, len, SpliceFlags::NONBLOCK) {
                // A full pipe and an empty socket return the same error.
                Err(rustix::io::Errno::AGAIN) if !is_empty => {
                    recv(socket, &mut [0], RecvFlags::PEEK).map(|_| None)
                }
                result => result.map(Some),
            }
        })
    }
}

#[cfg(not(target_os = "linux"))]
impl Socket {
    pub(crate) fn poll_splice(
        &mut self,
        _: &mut Context<'_>,
        _: &io::PipeWriter,
        _: usize,
        _: bool,
    ) -> Poll<io::Result<Option<usize>>> {
        Poll::Ready(Err(io::ErrorKind::Unsupported.into()))
    }

    pub(crate) fn poll_sendfile(
        &mut self,
        _: &mut Context<'_>,
        _: &std::fs::File,
        _: u64,
        _: usize,
    ) -> Poll<io::Result<usize>> {
        Poll::Ready(Err(io::ErrorKind::Unsupported.into()))
    }
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(stream) => stream.fmt(f),
            Self::Layered(_) => f.write_str("Layered(..)"),
        }
    }
}
