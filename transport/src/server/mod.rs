//! Starting and stopping a server.

mod acceptor;
mod listener;
mod monitor;

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use socket2::SockRef;
use tokio::net::{TcpListener, ToSocketAddrs, UnixListener};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use self::acceptor::Acceptor;
use self::listener::{ListeningSocket, SocketFile};
pub use self::monitor::{ServerHealthError, ServerMonitor};
use crate::address::PeerAddr;
use crate::bootstrap::Bootstrap;
use crate::budget::MemoryBudget;
use crate::client::TransportClient;
use crate::context::TransportContext;
use crate::drain::DrainSignal;
use crate::event_loops::EventLoops;
use crate::handler::RpcHandler;
use crate::socket::Socket;

impl TransportContext {
    /// Returns a builder for a server that uses this context.
    pub fn server(&self) -> ServerBuilder {
        ServerBuilder {
            context: self.clone(),
            bootstraps: Vec::new(),
            allows_unauthenticated: false,
            event_loops: None,
        }
    }
}

/// A server that is not yet listening. See [`TransportContext::server`].
#[derive(Debug)]
#[must_use]
pub struct ServerBuilder {
    context: TransportContext,
    bootstraps: Vec<Arc<dyn Bootstrap>>,
    allows_unauthenticated: bool,
    event_loops: Option<EventLoops>,
}

impl ServerBuilder {
    /// Adds `bootstrap` to the steps that each connection must pass before its first request.
    pub fn bootstrap(mut self, bootstrap: impl Bootstrap) -> Self {
        self.bootstraps.push(Arc::new(bootstrap));
        self
    }

    /// Allows listening beyond loopback without authentication. Any peer that can connect is then served.
    pub fn allow_unauthenticated(mut self) -> Self {
        self.allows_unauthenticated = true;
        self
    }

    /// Assigns connections to `event_loops`, round-robin (`spark.shuffle.io.serverThreads`). By default they
    /// run on the runtime that starts the server.
    pub fn event_loops(mut self, event_loops: EventLoops) -> Self {
        self.event_loops = Some(event_loops);
        self
    }

    /// Listens on the first of `address`'s socket addresses that can be bound; port 0 selects a free port.
    /// `handler` is called for each connection, with the client that sends requests over it. Cancel-safe.
    ///
    /// # Errors
    /// [`io::ErrorKind::PermissionDenied`] for an address beyond loopback, unless a bootstrap authenticates or
    /// [`allow_unauthenticated`](Self::allow_unauthenticated) was called. Otherwise, the system's error from
    /// resolving or binding `address`.
    pub async fn bind<H: RpcHandler>(
        self,
        address: impl ToSocketAddrs,
        handler: impl Fn(&TransportClient) -> H + Send + Sync + 'static,
    ) -> io::Result<TransportServer> {
        let mut listener = Err(io::Error::new(io::ErrorKind::NotFound, "the host has no address"));
        for address in tokio::net::lookup_host(address).await? {
            listener = listener.or_else(|_| self.create_listener(address));
        }
        self.spawn_acceptor(ListeningSocket::Tcp(listener?), handler)
    }

    /// Serves on `listener`, a socket that is already listening, such as one from systemd. `handler` is as in
    /// [`bind`](Self::bind). The socket becomes non-blocking, and gets the context's socket options and backlog.
    ///
    /// Stopping the server closes only this descriptor. While another descriptor of the socket is open, new
    /// connections wait in the kernel's queue for the next server.
    ///
    /// # Errors
    /// [`io::ErrorKind::PermissionDenied`] under the same condition as `bind`, or the system's error if
    /// `listener` is not a TCP socket.
    pub async fn serve_listener<H: RpcHandler>(
        self,
        listener: std::net::TcpListener,
        handler: impl Fn(&TransportClient) -> H + Send + Sync + 'static,
    ) -> io::Result<TransportServer> {
        self.check_exposure(listener.local_addr()?)?;
        Socket::configure((&listener).into(), self.context.config())?;
        SockRef::from(&listener).listen(self.backlog().cast_signed())?;
        listener.set_nonblocking(true)?;
        self.spawn_acceptor(ListeningSocket::Tcp(TcpListener::from_std(listener)?), handler)
    }

    /// Listens on a Unix socket at `path`, whose file is removed when the server stops. `handler` is as in
    /// [`bind`](Self::bind). The permissions of the file and its directory decide who can connect.
    ///
    /// # Errors
    /// [`io::ErrorKind::AddrInUse`] if `path` exists, unless it is the socket of a server that has ended. Otherwise,
    /// the system's error from binding `path`.
    pub async fn bind_unix<H: RpcHandler>(
        self,
        path: impl AsRef<Path>,
        handler: impl Fn(&TransportClient) -> H + Send + Sync + 'static,
    ) -> io::Result<TransportServer> {
        let (listener, socket_file) = SocketFile::bind(path.as_ref()).await?;
        let server = self.serve_unix_listener(listener.into_std()?, handler).await?;
        Ok(TransportServer { _socket_file: Some(socket_file), ..server })
    }

    /// Like [`serve_listener`](Self::serve_listener), for a Unix socket. Its file is never removed.
    ///
    /// # Errors
    /// The system's error if `listener` is not a Unix socket.
    pub async fn serve_unix_listener<H: RpcHandler>(
        self,
        listener: std::os::unix::net::UnixListener,
        handler: impl Fn(&TransportClient) -> H + Send + Sync + 'static,
    ) -> io::Result<TransportServer> {
        let address = PeerAddr::unix(listener.local_addr()?.as_pathname().unwrap_or(Path::new("")));
        SockRef::from(&listener).listen(self.backlog().cast_signed())?;
        listener.set_nonblocking(true)?;
        self.spawn_acceptor(ListeningSocket::Unix(UnixListener::from_std(listener)?, address), handler)
    }

    fn spawn_acceptor<H: RpcHandler>(
        self,
        listener: ListeningSocket,
        handler: impl Fn(&TransportClient) -> H + Send + Sync + 'static,
    ) -> io::Result<TransportServer> {
        let (address, peer_addr) = listener.get_addresses()?;
        let drain = DrainSignal::default();
        let budget = MemoryBudget::new(self.context.config().server_memory_limit);
        let runtimes =
            self.event_loops.iter().flat_map(EventLoops::handles).cloned().chain([Handle::current()]);
        let (monitor, reporter) = ServerMonitor::new(budget.clone(), runtimes);
        let acceptor = Arc::new(Acceptor {
            budget,
            context: self.context,
            bootstraps: self.bootstraps,
            event_loops: self.event_loops,
            create_handler: Box::new(move |client| Box::new(handler(client))),
            drain: drain.clone(),
        });
        let task = AbortOnDropHandle::new(tokio::spawn(acceptor.run(listener, reporter)));
        Ok(TransportServer { address, peer_addr, drain, monitor, task, _socket_file: None })
    }

    fn create_listener(&self, address: SocketAddr) -> io::Result<TcpListener> {
        self.check_exposure(address)?;
        let socket = Socket::create(address, self.context.config())?;
        if address.is_ipv6() {
            SockRef::from(&socket).set_only_v6(false)?;
        }
        // A restarted server must be able to bind its port while old connections are in TIME_WAIT.
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(self.backlog())
    }

    fn check_exposure(&self, address: SocketAddr) -> io::Result<()> {
        let is_allowed = self.allows_unauthenticated
            || self.bootstraps.iter().any(|bootstrap| bootstrap.authenticates())
            || address.ip().to_canonical().is_loopback();
        if !is_allowed {
            let message = format!("listening on {address} needs authentication, or `allow_unauthenticated`");
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
        }
        Ok(())
    }

    fn backlog(&self) -> u32 {
        self.context.config().backlog.unwrap_or(u32::MAX).min(i32::MAX as u32)
    }
}

/// A listening server. Dropping it closes the listener and every connection without draining.
#[derive(Debug)]
#[must_use = "dropping the server stops it"]
pub struct TransportServer {
    address: SocketAddr,
    peer_addr: PeerAddr,
    drain: DrainSignal,
    monitor: ServerMonitor,
    task: AbortOnDropHandle<()>,
    _socket_file: Option<SocketFile>,
}

impl TransportServer {
    /// The address of the listener. For a Unix socket it is `0.0.0.0:0`.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The address of the listener, in the form that clients take.
    pub fn peer_addr(&self) -> PeerAddr {
        self.peer_addr.clone()
    }

    /// Returns a handle that reports the server's health and memory usage.
    pub fn monitor(&self) -> ServerMonitor {
        self.monitor.clone()
    }

    /// Stops accepting, and closes each connection once it has no transfer in progress and has been quiet
    /// briefly. Until then it responds to new requests, since Spark does not retry all of them. Returns false
    /// if `grace` expired and transfers were aborted.
    ///
    /// Dropping the future aborts them immediately.
    pub async fn shutdown(mut self, grace: Duration) -> bool {
        self.drain.start(grace);
        tokio::time::timeout(grace, &mut self.task).await.is_ok()
    }
}
