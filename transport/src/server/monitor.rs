//! A server's health, for a liveness or readiness probe.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::budget::MemoryBudget;

/// Observes a [`TransportServer`](crate::TransportServer), and does not keep it running. Cheap to clone.
#[derive(Clone, Debug)]
pub struct ServerMonitor(Arc<MonitorState>);

#[derive(Debug)]
struct MonitorState {
    budget: Arc<MemoryBudget>,
    /// Each runtime that the server uses. Its one permit bounds the probes that queue on it if it hangs.
    runtimes: Vec<(Handle, Arc<Semaphore>)>,
    /// Since when, and why, the server has been unable to accept.
    accept_failure: Mutex<Option<(Instant, ServerHealthError)>>,
}

/// The reason that a server cannot serve a new connection.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ServerHealthError {
    /// `accept` keeps failing with this error, for example because descriptors are exhausted.
    #[error("cannot accept connections: {0}")]
    AcceptFailed(Arc<io::Error>),
    /// This many connections, the maximum, are open and none has closed.
    #[error("cannot accept connections: the limit of {0} open connections is reached")]
    ConnectionLimit(usize),
    /// This many handshakes, the maximum, are in progress and none has ended.
    #[error("cannot accept connections: the limit of {0} handshakes in progress is reached")]
    HandshakeLimit(usize),
    /// One of the server's runtimes did not run a task within this time.
    #[error("a network thread did not respond within {0:?}")]
    Unresponsive(Duration),
    /// The server is draining, or has been dropped.
    #[error("the server has stopped accepting connections")]
    Stopped,
}

impl ServerMonitor {
    /// Creates a monitor, and the reporter through which the accepting task updates it.
    pub(super) fn new(
        budget: Arc<MemoryBudget>,
        runtimes: impl Iterator<Item = Handle>,
    ) -> (Self, AcceptReporter) {
        let runtimes = runtimes.map(|runtime| (runtime, Arc::new(Semaphore::new(1)))).collect();
        let state = Arc::new(MonitorState { budget, runtimes, accept_failure: Mutex::new(None) });
        (Self(state.clone()), AcceptReporter(state))
    }

    /// Checks that the server can serve a new connection. Takes at most `timeout`. Cancel-safe.
    ///
    /// # Errors
    /// If the server has stopped, has been unable to accept for at least `timeout`, or has a runtime that does
    /// not run a task within `timeout`.
    pub async fn check_health(&self, timeout: Duration) -> Result<(), ServerHealthError> {
        let accept_failure = self.0.accept_failure.lock().clone();
        if let Some((since, error)) = accept_failure
            && (since.elapsed() >= timeout || matches!(error, ServerHealthError::Stopped))
        {
            return Err(error);
        }
        let probes = self.0.runtimes.iter().map(|(runtime, semaphore)| async move {
            let permit = semaphore.clone().acquire_owned().await;
            runtime.spawn(async move { drop(permit) }).await
        });
        match tokio::time::timeout(timeout, try_join_all(probes)).await {
            Ok(Ok(_)) => Ok(()),
            _ => Err(ServerHealthError::Unresponsive(timeout)),
        }
    }

    /// The bytes of [`server_memory_limit`](crate::TransportConfig::server_memory_limit) that are in use.
    pub fn memory_used(&self) -> usize {
        self.0.budget.used()
    }
}

/// Reports whether a server can accept. Dropping it reports that the server has stopped.
pub(super) struct AcceptReporter(Arc<MonitorState>);

impl AcceptReporter {
    pub(super) fn report_failure(&self, error: ServerHealthError) {
        let mut failure = self.0.accept_failure.lock();
        let since = failure.take().map_or_else(Instant::now, |(since, _)| since);
        *failure = Some((since, error));
    }

    pub(super) fn clear_failure(&self) {
        *self.0.accept_failure.lock() = None;
    }
}

impl Drop for AcceptReporter {
    fn drop(&mut self) {
        self.report_failure(ServerHealthError::Stopped);
    }
}
