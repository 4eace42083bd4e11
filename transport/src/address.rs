use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

/// A host name or IP address, and a port; or the path of a Unix socket. Names are resolved on each connection attempt.
///
/// ```
/// use croupier_transport::PeerAddr;
///
/// let peer: PeerAddr = "[::1]:7337".parse()?;
/// assert_eq!((peer.host(), peer.port()), ("::1", 7337));
/// assert!("localhost".parse::<PeerAddr>().is_err());
/// # Ok::<(), croupier_transport::InvalidPeerAddr>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerAddr {
    host: Arc<str>,
    port: u16,
    unix_path: Option<Arc<PathBuf>>,
}

impl PeerAddr {
    /// The address `host:port`. An IPv6 `host` has no brackets.
    pub fn new(host: &str, port: u16) -> Self {
        Self { host: host.into(), port, unix_path: None }
    }

    /// The address of the Unix socket at `path`. Its host, which TLS verifies, is `localhost`, and its port is 0.
    /// Text never parses to such an address, so a peer cannot name a local socket.
    pub fn unix(path: impl Into<PathBuf>) -> Self {
        Self { unix_path: Some(Arc::new(path.into())), ..Self::new("localhost", 0) }
    }

    /// The path, if this is the address of a Unix socket.
    pub fn unix_path(&self) -> Option<&Path> {
        self.unix_path.as_deref().map(PathBuf::as_path)
    }

    /// The host name or IP address.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port.
    pub fn port(&self) -> u16 {
        self.port
    }
}

impl From<SocketAddr> for PeerAddr {
    fn from(address: SocketAddr) -> Self {
        Self::new(&address.ip().to_canonical().to_string(), address.port())
    }
}

impl FromStr for PeerAddr {
    type Err = InvalidPeerAddr;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (host, port) = text.trim().rsplit_once(':')?;
            let host = match host.strip_prefix('[') {
                Some(bracketed) => bracketed.strip_suffix(']').filter(|ip| ip.parse::<Ipv6Addr>().is_ok())?,
                None if host.is_empty() || host.contains([':', '/', ' ']) => return None,
                None if host.escape_debug().ne(host.chars()) => return None,
                None => host,
            };
            Some(Self::new(host, port.parse().ok()?))
        };
        parse().ok_or_else(|| InvalidPeerAddr(text.to_owned()))
    }
}

impl fmt::Display for PeerAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(path) = self.unix_path() {
            return write!(f, "unix:{}", path.to_string_lossy().escape_debug());
        }
        let host = self.host.escape_debug();
        let port = self.port;
        if self.host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// The error for text that is not a valid [`PeerAddr`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not HOST:PORT or [IPV6]:PORT")]
pub struct InvalidPeerAddr(String);
