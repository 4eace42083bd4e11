//! The retry limit and backoff of a block client.

use std::time::Duration;

use croupier_transport::Cause;

/// How often and how soon a [`BlockClient`](crate::BlockClient) retries after a lost connection or a
/// timeout. It does not apply to a request that the server rejects.
#[derive(Clone, Debug)]
pub struct RetryPolicy {
    /// The maximum number of consecutive retries that receive no block. `spark.shuffle.io.maxRetries`; 3.
    ///
    /// A closed connection gets one additional, immediate retry, because a server may close an idle
    /// connection at any time.
    pub max_retries: u32,
    /// The base delay. Retries wait for 0.5, 1, and from then on 2 times this, with 20% jitter.
    /// `spark.shuffle.io.retryWait`; 5 s, which outlasts a restart of the service.
    pub wait: Duration,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self { max_retries: 3, wait: Duration::from_secs(5) }
    }
}

/// The retries that one operation has used since it last made progress.
#[derive(Debug, Default)]
pub(super) struct Backoff {
    retry_count: u32,
    has_reconnected: bool,
}

impl Backoff {
    /// Returns the delay before retrying after `cause`, or `None` if the operation must fail.
    pub(super) fn next_delay(&mut self, cause: &Cause, policy: &RetryPolicy) -> Option<Duration> {
        if matches!(cause, Cause::Closed | Cause::Io(_)) && !self.has_reconnected {
            self.has_reconnected = true;
            return Some(Duration::ZERO);
        }
        if !cause.is_transient() || self.retry_count >= policy.max_retries {
            return None;
        }
        let percent = (50 << self.retry_count.min(2)) * fastrand::u32(80..=120) / 100;
        self.retry_count += 1;
        Some((policy.wait / 100).saturating_mul(percent))
    }
}
