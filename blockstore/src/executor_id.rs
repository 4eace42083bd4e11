//! The identity of an executor.

use std::fmt;

use croupier_transport::PeerText;

/// Identifies the executor whose blocks a request refers to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ExecutorId {
    /// The application's id.
    pub app: String,
    /// The executor's id within the application.
    pub executor: String,
}

impl ExecutorId {
    /// Creates the id of `executor` in the application `app`.
    pub fn new(app: impl Into<String>, executor: impl Into<String>) -> Self {
        Self { app: app.into(), executor: executor.into() }
    }
}

/// Uses the format of Spark's error messages, with control characters escaped.
impl fmt::Display for ExecutorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "appId={}, execId={}", PeerText(&self.app), PeerText(&self.executor))
    }
}
