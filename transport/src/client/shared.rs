use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use super::mailbox::Mailbox;
use super::request::RequestKind;
use crate::address::PeerAddr;
use crate::budget::MemoryAccount;
use crate::context::TransportContext;
use crate::error::Cause;

/// The state that a connection's task shares with its clients.
pub(crate) struct ConnectionShared {
    pub(crate) context: TransportContext,
    pub(crate) peer: PeerAddr,
    pub(crate) identity: Option<Arc<str>>,
    pub(crate) account: MemoryAccount,
    pub(crate) mailbox: Mailbox<RequestKind>,
    /// Whether the peer might close the connection as idle before a new request arrives.
    pub(crate) is_stale: AtomicBool,
    /// Set before any caller is notified that the connection has ended.
    pub(crate) close_cause: OnceLock<Cause>,
}

impl ConnectionShared {
    /// The cause for a request that the connection's task has dropped.
    pub(crate) fn get_close_cause(&self) -> Cause {
        self.close_cause.get().cloned().unwrap_or(Cause::Closed)
    }
}

impl fmt::Debug for ConnectionShared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectionShared")
            .field("peer", &self.peer)
            .field("identity", &self.identity)
            .field("close_cause", &self.close_cause.get())
            .finish_non_exhaustive()
    }
}
