//! A TCP or Unix socket, with the operations that both have.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::task::{Context, Poll, ready};

use tokio::io::Interest;
use tokio::net::{TcpStream, UnixStream};

#[derive(Debug)]
pub(crate) enum RawSocket {
    Tcp(TcpStream),
    Unix(UnixStream),
}

impl RawSocket {
    pub(crate) fn poll_ready(&self, cx: &mut Context<'_>, interest: Interest) -> Poll<io::Result<()>> {
        match self {
            Self::Tcp(stream) if interest.is_writable() => stream.poll_write_ready(cx),
            Self::Tcp(stream) => stream.poll_read_ready(cx),
            Self::Unix(stream) if interest.is_writable() => stream.poll_write_ready(cx),
            Self::Unix(stream) => stream.poll_read_ready(cx),
        }
    }

    /// Retries `syscall` whenever the socket is ready for `interest`, until it does not return `EAGAIN`.
    pub(crate) fn poll_syscall<T>(
        &self,
        cx: &mut Context<'_>,
        interest: Interest,
        syscall: impl Fn(BorrowedFd<'_>) -> rustix::io::Result<T>,
    ) -> Poll<io::Result<T>> {
        loop {
            ready!(self.poll_ready(cx, interest))?;
            let result = match self {
                Self::Tcp(stream) => stream.try_io(interest, || Ok(syscall(stream.as_fd())?)),
                Self::Unix(stream) => stream.try_io(interest, || Ok(syscall(stream.as_fd())?)),
            };
            match result {
                Err(error)
                    if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
                result => return Poll::Ready(result),
            }
        }
    }
}
