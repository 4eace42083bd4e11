//! A connection's timeouts. A state machine with no I/O: time is an argument.

use std::time::Duration;

use tokio::time::Instant;

use crate::config::TransportConfig;

/// A snapshot of a connection's byte counts and of what it waits for.
#[derive(Clone, Copy, Default)]
pub(super) struct Activity {
    pub(super) read_bytes: u64,
    pub(super) written_bytes: u64,
    /// Bytes written of bodies too large to gather. Smaller writes fit in the socket buffer even if the
    /// peer is dead, so they do not reset the response timeout.
    pub(super) large_body_bytes: u64,
    /// A response from the peer is pending.
    pub(super) awaits_response: bool,
    /// The socket's send buffer is full.
    pub(super) awaits_socket: bool,
    /// The handler or a disk is busy, or memory is exhausted. That time is not counted against the peer.
    pub(super) awaits_local_work: bool,
}

pub(super) enum TimeoutStatus {
    Active,
    /// No activity since the previous check.
    Quiet,
    /// Idle for half of `idle_timeout`, so a new request could cross the peer's close.
    Stale,
    /// Idle for `idle_timeout`.
    Idle,
    /// Waiting without progress for this long.
    TimedOut(Duration),
}

pub(super) struct Timeouts {
    idle_timeout: Duration,
    request_timeout: Duration,
    previous: Activity,
    last_transfer_at: Instant,
    last_read_at: Instant,
    response_wait_start: Instant,
    socket_wait_start: Instant,
}

impl Timeouts {
    pub(super) fn new(config: &TransportConfig, now: Instant) -> Self {
        Self {
            idle_timeout: config.idle_timeout,
            request_timeout: config.request_timeout,
            previous: Activity::default(),
            last_transfer_at: now,
            last_read_at: now,
            response_wait_start: now,
            socket_wait_start: now,
        }
    }

    /// The interval at which to call [`check_timeouts`](Self::check_timeouts).
    pub(super) fn check_interval(&self) -> Duration {
        (self.idle_timeout.min(self.request_timeout) / 8)
            .clamp(Duration::from_millis(1), Duration::from_secs(1))
    }

    /// Whether the peer has been silent for so long that a connection that must stay open should ping it.
    pub(super) fn is_ping_due(&self, now: Instant) -> bool {
        now - self.last_read_at >= self.idle_timeout / 4
    }

    /// Whether part of a large body has been written since the previous check.
    pub(super) fn is_uploading(&self, activity: &Activity) -> bool {
        activity.large_body_bytes > self.previous.large_body_bytes
    }

    /// Whether a connection that has written `written_bytes` in total may have written within `period` of `now`.
    pub(super) fn has_written_within(&self, period: Duration, now: Instant, written_bytes: u64) -> bool {
        written_bytes > self.previous.written_bytes
            || (written_bytes > 0 && now - self.last_transfer_at < period)
    }

    pub(super) fn check_timeouts(&mut self, now: Instant, activity: Activity) -> TimeoutStatus {
        let is_uploading = self.is_uploading(&activity);
        let previous = std::mem::replace(&mut self.previous, activity);
        let has_read = activity.read_bytes > previous.read_bytes;
        let has_written = activity.written_bytes > previous.written_bytes;
        if has_read || has_written {
            self.last_transfer_at = now;
        }
        if has_read {
            self.last_read_at = now;
        }
        // A wait is timed from the first check that observed it, so it never expires early.
        if has_read || is_uploading || !previous.awaits_response || activity.awaits_local_work {
            self.response_wait_start = now;
        }
        // A peer may stop reading while it sends a response.
        if has_written || !previous.awaits_socket || (has_read && activity.awaits_response) {
            self.socket_wait_start = now;
        }
        let idle_time = now - self.last_transfer_at;
        let is_waiting = activity.awaits_response || activity.awaits_socket || activity.awaits_local_work;
        if (activity.awaits_response && now - self.response_wait_start >= self.idle_timeout)
            || (activity.awaits_socket && now - self.socket_wait_start >= self.idle_timeout)
        {
            TimeoutStatus::TimedOut(self.idle_timeout)
        } else if activity.awaits_local_work && idle_time >= self.request_timeout {
            TimeoutStatus::TimedOut(self.request_timeout)
        } else if has_read || has_written || is_waiting {
            TimeoutStatus::Active
        } else if idle_time >= self.idle_timeout {
            TimeoutStatus::Idle
        } else if idle_time >= self.idle_timeout / 2 {
            TimeoutStatus::Stale
        } else {
            TimeoutStatus::Quiet
        }
    }
}
