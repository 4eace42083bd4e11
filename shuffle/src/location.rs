//! The executor and server that hold a map output.

use std::fmt;
use std::sync::Arc;

use croupier_transport::{PeerAddr, PeerText};

/// The location of a map output. Cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Location {
    /// The id of the executor that wrote the output.
    pub executor: Arc<str>,
    /// The server that serves the output. If `None`, only `executor` can read it.
    pub server: Option<PeerAddr>,
}

impl Location {
    /// Creates the location of outputs that `executor` wrote and `server` serves.
    pub fn new(executor: &str, server: impl Into<Option<PeerAddr>>) -> Self {
        Self { executor: executor.into(), server: server.into() }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "executor {}", PeerText(&self.executor))?;
        self.server.iter().try_for_each(|server| write!(f, " at {server}"))
    }
}
