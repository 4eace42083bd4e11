//! Integration with systemd: socket activation and readiness notification.

use std::io;
use std::net::TcpListener;
use std::os::unix::net::UnixDatagram;

use anyhow::{Context, Result, ensure};
use listenfd::ListenFd;

/// Returns the listener that systemd passed to this process, if any.
///
/// systemd keeps the socket open during a restart, so connections wait in its queue instead of being rejected.
/// This modifies the environment, so call it before any thread starts.
pub(super) fn take_listener() -> Result<Option<TcpListener>> {
    let mut sockets = ListenFd::from_env();
    ensure!(
        sockets.len() <= 1,
        "LISTEN_FDS is {}, but the service accepts exactly one socket",
        sockets.len()
    );
    sockets.take_tcp_listener(0).context("cannot use the socket that LISTEN_FDS passes")
}

/// Sends `state`, one line of the `sd_notify` protocol, if the unit has `Type=notify`.
pub(super) fn notify_state(state: &str) {
    let Some(path) = std::env::var_os("NOTIFY_SOCKET") else { return };
    let send = || -> io::Result<usize> {
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        socket.send_to(state.as_bytes(), &path)
    };
    if let Err(error) = send() {
        tracing::warn!(?path, %error, "cannot notify systemd");
    }
}
