//! The timing of a graceful shutdown.
//!
//! Spark does not retry every request, so a draining server responds to everything that it receives.
//! It closes a connection only when a new request is unlikely to cross the close.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio_util::sync::CancellationToken;

/// A client often sends its next request as soon as it has a response.
const QUIET_PERIOD: Duration = Duration::from_millis(100);
/// A client opens a connection because it is about to send a request.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(1);

/// How long a draining server waits for requests that have not arrived.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DrainTimeouts {
    /// A connection stays open for this long after its last read or write.
    pub(crate) quiet_period: Duration,
    /// A new connection has this long to finish its handshake, and again to send its first request.
    pub(crate) first_request: Duration,
}

/// Notifies a server's tasks that it is shutting down. Clones share the signal.
#[derive(Clone, Debug, Default)]
pub(crate) struct DrainSignal {
    token: CancellationToken,
    grace: Arc<OnceLock<Duration>>,
}

impl DrainSignal {
    /// Starts a drain that lasts at most `grace`.
    pub(crate) fn start(&self, grace: Duration) {
        self.grace.get_or_init(|| grace);
        self.token.cancel();
    }

    /// Returns a signal that starts with this one and has its own lock, so that connections do not contend.
    pub(crate) fn create_child(&self) -> Self {
        Self { token: self.token.child_token(), grace: self.grace.clone() }
    }

    /// Completes when the drain has started. Cancel-safe.
    pub(crate) async fn wait(&self) -> DrainTimeouts {
        self.token.cancelled().await;
        // Idle connections must close well within the grace period.
        let max_timeout = self.grace.get().copied().unwrap_or_default() / 4;
        DrainTimeouts {
            quiet_period: QUIET_PERIOD.min(max_timeout),
            first_request: FIRST_REQUEST_TIMEOUT.min(max_timeout),
        }
    }
}
