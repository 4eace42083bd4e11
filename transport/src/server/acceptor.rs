//! The task that accepts a server's connections and owns their tasks.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::{JoinError, JoinSet};

use super::listener::{AcceptedSocket, ListeningSocket};
use super::monitor::{AcceptReporter, ServerHealthError};
use crate::address::PeerAddr;
use crate::bootstrap::{Bootstrap, Handshake};
use crate::budget::MemoryBudget;
use crate::channel::{Channel, HandlerFactory, log_failure};
use crate::context::TransportContext;
use crate::drain::DrainSignal;
use crate::error::Cause;
use crate::event_loops::EventLoops;

/// At most `max_connections` divided by this may be in their handshake.
const HANDSHAKE_LIMIT_DIVISOR: usize = 4;
/// The delay after `accept` fails, as it does when descriptors are exhausted.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);

pub(super) struct Acceptor {
    pub(super) context: TransportContext,
    pub(super) bootstraps: Vec<Arc<dyn Bootstrap>>,
    pub(super) event_loops: Option<EventLoops>,
    pub(super) create_handler: Box<HandlerFactory>,
    pub(super) drain: DrainSignal,
    pub(super) budget: Arc<MemoryBudget>,
}

/// A connection that has not started its handshake.
struct Accepted {
    socket: AcceptedSocket,
    peer: PeerAddr,
    handshake_permit: OwnedSemaphorePermit,
}

impl Acceptor {
    /// Accepts from `listener` until the drain starts, then waits for every connection to close.
    pub(super) async fn run(self: Arc<Self>, listener: ListeningSocket, reporter: AcceptReporter) {
        let max_connections = self.context.config().max_connections.clamp(1, Semaphore::MAX_PERMITS);
        let max_handshakes = max_connections.div_ceil(HANDSHAKE_LIMIT_DIVISOR);
        let listener = Listener {
            socket: listener,
            handshakes: Arc::new(Semaphore::new(max_handshakes)),
            max_handshakes,
            reporter,
        };
        let mut connections = JoinSet::new();
        let current_runtime = [Handle::current()];
        let runtimes = self.event_loops.as_ref().map_or(&current_runtime[..], EventLoops::handles);
        let mut runtimes = runtimes.iter().cycle();
        loop {
            let has_capacity = connections.len() < max_connections;
            if !has_capacity {
                listener.reporter.report_failure(ServerHealthError::ConnectionLimit(max_connections));
            }
            // At a limit, peers wait in the kernel's queue. Rejecting them would fail their jobs.
            tokio::select! {
                _ = self.drain.wait() => break,
                Some(result) = connections.join_next() => {
                    if let Some(error) = result.err().filter(JoinError::is_panic) {
                        self.context.counters().connections_failed.add(1);
                        tracing::error!(%error, "the task of a connection panicked");
                    }
                }
                Some(accepted) = listener.accept_connection(), if has_capacity => {
                    let runtime = runtimes.next().expect("there is at least one runtime");
                    connections.spawn_on(self.clone().serve_connection(accepted), runtime);
                }
            }
        }
        drop(listener);
        while connections.join_next().await.is_some() {}
    }

    async fn serve_connection(self: Arc<Self>, accepted: Accepted) {
        self.context.counters().connections_opened.add(1);
        let drain = self.drain.create_child();
        // Boxed so that the handshake's state is freed when it ends.
        let Some(handshake) = Box::pin(self.run_handshake(accepted, &drain)).await else { return };
        let account = self.budget.open_account(handshake.identity.as_deref(), handshake.peer.host());
        // Holding `_client` keeps the connection open until the peer closes it.
        let (mut channel, _client) = Channel::new(&self.context, handshake, account, &*self.create_handler);
        channel.run(drain.wait()).await;
    }

    /// Runs the bootstraps. Returns `None` if they fail, or do not finish soon after `drain` starts.
    async fn run_handshake(&self, accepted: Accepted, drain: &DrainSignal) -> Option<Handshake> {
        let Accepted { socket, peer, handshake_permit: _permit } = accepted;
        let config = self.context.config();
        let handshake =
            async { Handshake::run(socket.register(config)?, peer.clone(), &self.bootstraps).await };
        let drain_timeout = async { tokio::time::sleep(drain.wait().await.first_request).await };
        let result = tokio::select! {
            biased;
            result = handshake => result,
            () = tokio::time::sleep(config.handshake_timeout) => Err(Cause::TimedOut(config.handshake_timeout)),
            () = drain_timeout => return None,
        };
        let log_cause = |cause: &Cause| {
            // A port probe connects and closes, which is not a failed handshake.
            if !matches!(cause, Cause::Closed | Cause::Io(_)) {
                self.context.counters().handshakes_failed.add(1);
            }
            tracing::warn_span!("connection", %peer).in_scope(|| log_failure(&self.context, cause, None));
        };
        result.inspect_err(log_cause).ok()
    }
}

struct Listener {
    socket: ListeningSocket,
    /// Has `max_handshakes` permits.
    handshakes: Arc<Semaphore>,
    max_handshakes: usize,
    reporter: AcceptReporter,
}

impl Listener {
    /// Waits for a handshake permit, then for a connection. Cancel-safe.
    async fn accept_connection(&self) -> Option<Accepted> {
        if self.handshakes.available_permits() == 0 {
            self.reporter.report_failure(ServerHealthError::HandshakeLimit(self.max_handshakes));
        }
        let handshake_permit = self.handshakes.clone().acquire_owned().await.ok()?;
        loop {
            let result = poll_fn(|cx| {
                let result = self.socket.poll_accept(cx);
                if !matches!(result, Poll::Ready(Err(_))) {
                    self.reporter.clear_failure();
                }
                result
            });
            match result.await {
                Ok((socket, peer)) => return Some(Accepted { socket, peer, handshake_permit }),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    self.reporter.report_failure(ServerHealthError::AcceptFailed(error.into()));
                    tokio::time::sleep(ACCEPT_BACKOFF).await;
                }
            }
        }
    }
}
