//! The states of a connection.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use crate::drain::DrainTimeouts;

/// ```text
///        last client dropped   ┌───────────┐   no work left
///       ┌─────────────────────▶│ Abandoned ├──────────────────────────┐
///       │                      └─────┬─────┘                          │
///       │                            ▼ end of input                   ▼
///    ┌──┴───┐  end of input   ┌────────────┐   responses written   closed
///    │ Open ├────────────────▶│ PeerClosed ├──────────────────────▶   ▲
///    └──┬───┘                 └────────────┘                          │
///       │                            ▲ end of input                   │
///       │   server shuts down  ┌─────┴─────┐   no work left, and quiet│
///       └─────────────────────▶│ Draining  ├──────────────────────────┘
///                              └───────────┘
/// ```
///
/// An error or a timeout closes the connection from any state.
pub(super) enum ConnectionState {
    Open,
    /// Every client has been dropped. A server keeps a client for each connection, so never gets here.
    Abandoned,
    /// The server is shutting down. Requests are still handled.
    Draining(QuietTimer),
    /// The peer has closed its side. The requests that it sent before are still handled.
    PeerClosed,
}

/// Expires when a draining connection has transferred nothing for the quiet period.
pub(super) struct QuietTimer {
    quiet_period: Duration,
    sleep: Pin<Box<Sleep>>,
}

impl QuietTimer {
    /// `unused_since` is when the connection was opened, if it has not yet received anything.
    pub(super) fn new(timeouts: DrainTimeouts, unused_since: Option<Instant>) -> Self {
        let mut deadline = Instant::now() + timeouts.quiet_period;
        if let Some(opened_at) = unused_since {
            deadline = deadline.max(opened_at + timeouts.first_request);
        }
        Self { quiet_period: timeouts.quiet_period, sleep: Box::pin(sleep_until(deadline)) }
    }

    pub(super) fn restart(&mut self) {
        self.sleep.as_mut().reset(Instant::now() + self.quiet_period);
    }

    pub(super) fn poll_expired(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.sleep.as_mut().poll(cx)
    }
}
