//! Connecting to peers, and the pool of connections.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fmt, io};

use futures::future::{BoxFuture, Shared};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::net::UnixStream;

use crate::address::PeerAddr;
use crate::bootstrap::{Bootstrap, Handshake};
use crate::budget::MemoryAccount;
use crate::channel::{Channel, HandlerFactory};
use crate::client::TransportClient;
use crate::context::TransportContext;
use crate::error::{Cause, TransportError};
use crate::handler::{RejectAll, RpcHandler};
use crate::raw_socket::RawSocket;
use crate::socket::Socket;

/// The delay before a host's next address is tried concurrently (RFC 8305).
const NEXT_ADDRESS_DELAY: Duration = Duration::from_millis(250);

/// Connections to peers, pooled by address. Clones share the pool.
///
/// There is one connection attempt at a time for each peer, and all waiting callers share its result. So
/// an unreachable host costs one timeout, however many callers there are.
#[derive(Clone)]
pub struct ClientFactory {
    context: TransportContext,
    bootstraps: Vec<Arc<dyn Bootstrap>>,
    create_handler: Arc<HandlerFactory>,
    pool: Arc<Mutex<Pool>>,
}

type Pool = HashMap<PeerAddr, Connections>;
type Attempt = Shared<BoxFuture<'static, Result<TransportClient, Cause>>>;

#[derive(Default)]
struct Connections {
    clients: Vec<TransportClient>,
    /// The round-robin position in `clients`.
    next_index: usize,
    attempt: Option<Attempt>,
}

impl Connections {
    fn remove_unusable(&mut self) {
        self.clients.retain(|client| client.is_active() && !client.is_stale());
        // An attempt removes itself, unless its task panicked or was aborted.
        self.attempt.take_if(|attempt| attempt.peek().is_some());
    }
}

impl TransportContext {
    /// Creates a factory with an empty pool of connections.
    pub fn client_factory(&self) -> ClientFactory {
        ClientFactory {
            context: self.clone(),
            bootstraps: Vec::new(),
            create_handler: Arc::new(|_| Box::new(RejectAll)),
            pool: Arc::default(),
        }
    }
}

impl ClientFactory {
    /// Adds `bootstrap` to the setup of each connection. The returned factory has a new pool.
    #[must_use]
    pub fn bootstrap(mut self, bootstrap: impl Bootstrap) -> Self {
        self.bootstraps.push(Arc::new(bootstrap));
        Self { pool: Arc::default(), ..self }
    }

    /// Handles requests from servers, which are otherwise rejected. `create_handler` is called for each
    /// connection. The returned factory has a new pool.
    #[must_use]
    pub fn handler<H: RpcHandler>(
        self,
        create_handler: impl Fn(&TransportClient) -> H + Send + Sync + 'static,
    ) -> Self {
        Self {
            create_handler: Arc::new(move |client| Box::new(create_handler(client))),
            pool: Arc::default(),
            ..self
        }
    }

    /// The context that created this factory.
    pub fn context(&self) -> &TransportContext {
        &self.context
    }

    /// Returns a pooled connection to `peer`, and connects if there is none. Cancel-safe.
    ///
    /// Call this for each unit of work: the pool replaces connections that have failed, and those
    /// that the peer may be about to close as idle.
    ///
    /// # Errors
    /// As [`connect`](Self::connect).
    pub async fn client(&self, peer: &PeerAddr) -> Result<TransportClient, TransportError> {
        let (attempt, existing) = {
            let mut pool = self.pool.lock();
            if !pool.contains_key(peer) && pool.len() == pool.capacity() {
                pool.retain(|_, connections| {
                    connections.remove_unusable();
                    !connections.clients.is_empty() || connections.attempt.is_some()
                });
            }
            let connections = pool.entry(peer.clone()).or_default();
            connections.remove_unusable();
            let index = connections.next_index % self.context.config().connections_per_peer.max(1);
            connections.next_index = index + 1;
            if let Some(client) = connections.clients.get(index) {
                return Ok(client.clone());
            }
            let attempt = connections.attempt.get_or_insert_with(|| self.spawn_attempt(peer)).clone();
            (attempt, connections.clients.first().cloned())
        };
        // An existing connection is used immediately, while the pool fills in the background.
        match existing {
            Some(client) => Ok(client),
            None => attempt.await.map_err(|cause| cause.with_peer(peer)),
        }
    }

    /// Opens a connection to `peer` that is not pooled. Dropping the future cancels the attempt.
    ///
    /// # Errors
    /// [`Cause::Connect`] if `peer` is unreachable, [`Cause::TimedOut`] after `connect_timeout`, or the error of
    /// a bootstrap.
    pub async fn connect(&self, peer: &PeerAddr) -> Result<TransportClient, TransportError> {
        self.open_connection(peer).await.map_err(|cause| cause.with_peer(peer))
    }

    /// Removes `client` from the pool, so that later calls get another connection. Requests in progress
    /// continue, and the connection closes when its last clone is dropped.
    pub fn evict_client(&self, client: &TransportClient) {
        if let Some(connections) = self.pool.lock().get_mut(client.peer()) {
            connections.clients.retain(|pooled| !pooled.is_same_connection(client));
        }
    }

    fn spawn_attempt(&self, peer: &PeerAddr) -> Attempt {
        let pool: Weak<_> = Arc::downgrade(&self.pool);
        let factory = Self { pool: Arc::default(), ..self.clone() };
        let peer = peer.clone();
        // A separate task, so that a caller that pauses or cancels does not block the others.
        let task = tokio::spawn(async move {
            let result = factory.open_connection(&peer).await;
            if let Some(pool) = pool.upgrade()
                && let Some(connections) = pool.lock().get_mut(&peer)
            {
                connections.attempt = None;
                connections.clients.extend(result.clone());
            }
            result
        });
        task.map(|joined| joined.unwrap_or(Err(Cause::Closed))).boxed().shared()
    }

    async fn open_connection(&self, peer: &PeerAddr) -> Result<TransportClient, Cause> {
        let timeout = self.context.config().connect_timeout;
        let handshake = async {
            let stream = self.connect_socket(peer).await.map_err(|error| Cause::Connect(error.into()))?;
            self.context.counters().connections_opened.add(1);
            Handshake::run(stream, peer.clone(), &self.bootstraps).await
        };
        let handshake =
            tokio::time::timeout(timeout, handshake).await.or(Err(Cause::TimedOut(timeout)))??;
        let (mut channel, client) =
            Channel::new(&self.context, handshake, MemoryAccount::unlimited(), &*self.create_handler);
        tokio::spawn(async move { channel.run(std::future::pending()).await });
        Ok(client)
    }

    async fn connect_socket(&self, peer: &PeerAddr) -> io::Result<RawSocket> {
        if let Some(path) = peer.unix_path() {
            return UnixStream::connect(path).await.map(RawSocket::Unix);
        }
        let connect_address = async |address: SocketAddr| {
            Socket::create(address, self.context.config())?.connect(address).await
        };
        let mut addresses = tokio::net::lookup_host((peer.host(), peer.port())).await?.peekable();
        let mut last_error = io::Error::new(io::ErrorKind::NotFound, "the host has no address");
        let mut attempts = FuturesUnordered::new();
        loop {
            attempts.extend(addresses.next().map(connect_address));
            tokio::select! {
                result = attempts.next() => match result {
                    Some(Ok(stream)) => return Ok(RawSocket::Tcp(stream)),
                    Some(Err(error)) => last_error = error,
                    None => return Err(last_error),
                },
                () = tokio::time::sleep(NEXT_ADDRESS_DELAY), if addresses.peek().is_some() => {}
            }
        }
    }
}

impl fmt::Debug for ClientFactory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientFactory").field("bootstraps", &self.bootstraps).finish_non_exhaustive()
    }
}
