//! A listening TCP or Unix socket.

use std::fs;
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::task::{Context, Poll, ready};

use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

use crate::address::PeerAddr;
use crate::config::TransportConfig;
use crate::raw_socket::RawSocket;
use crate::socket::Socket;

pub(super) enum ListeningSocket {
    Tcp(TcpListener),
    /// Its clients have no addresses, so each is known by the listener's.
    Unix(UnixListener, PeerAddr),
}

/// Not registered with a runtime, because the runtime that serves it must be the one that polls it.
pub(super) enum AcceptedSocket {
    Tcp(std::net::TcpStream),
    Unix(std::os::unix::net::UnixStream),
}

impl ListeningSocket {
    /// The address of a TCP listener, and the address of either kind in the form that clients take.
    pub(super) fn get_addresses(&self) -> io::Result<(SocketAddr, PeerAddr)> {
        match self {
            Self::Tcp(listener) => listener.local_addr().map(|address| (address, address.into())),
            Self::Unix(_, address) => Ok((([0, 0, 0, 0], 0).into(), address.clone())),
        }
    }

    pub(super) fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<(AcceptedSocket, PeerAddr)>> {
        Poll::Ready(Ok(match self {
            Self::Tcp(listener) => {
                let (stream, address) = ready!(listener.poll_accept(cx))?;
                (AcceptedSocket::Tcp(stream.into_std()?), address.into())
            }
            Self::Unix(listener, address) => {
                let (stream, _) = ready!(listener.poll_accept(cx))?;
                (AcceptedSocket::Unix(stream.into_std()?), address.clone())
            }
        }))
    }
}

impl AcceptedSocket {
    /// Registers the socket with the current runtime.
    pub(super) fn register(self, config: &TransportConfig) -> io::Result<RawSocket> {
        match self {
            Self::Tcp(stream) => {
                // A connection that was queued before `serve_listener` has not inherited the options.
                Socket::configure((&stream).into(), config)?;
                TcpStream::from_std(stream).map(RawSocket::Tcp)
            }
            Self::Unix(stream) => UnixStream::from_std(stream).map(RawSocket::Unix),
        }
    }
}

/// The file of a Unix socket. It is removed on drop, unless another server has replaced it.
#[derive(Debug)]
pub(super) struct SocketFile {
    path: PathBuf,
    identity: FileIdentity,
}

/// A device, an inode and the time of its creation, because a file system reuses inode numbers.
type FileIdentity = (u64, u64, Option<std::time::SystemTime>);

impl SocketFile {
    /// Listens at `path`. A socket file there that refuses connections, as a killed server leaves, is replaced.
    pub(super) async fn bind(path: &Path) -> io::Result<(UnixListener, Self)> {
        let path = std::path::absolute(path)?;
        let is_socket = fs::symlink_metadata(&path).is_ok_and(|metadata| metadata.file_type().is_socket());
        if is_socket
            && UnixStream::connect(&path)
                .await
                .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            fs::remove_file(&path)?;
        }
        let listener = UnixListener::bind(&path)?;
        Ok((listener, Self { identity: get_file_identity(&path)?, path }))
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if get_file_identity(&self.path).is_ok_and(|identity| identity == self.identity)
            && let Err(error) = fs::remove_file(&self.path)
        {
            tracing::warn!(%error, path = ?self.path, "cannot remove the socket file");
        }
    }
}

fn get_file_identity(path: &Path) -> io::Result<FileIdentity> {
    let metadata = fs::symlink_metadata(path)?;
    Ok((metadata.dev(), metadata.ino(), metadata.created().ok()))
}
