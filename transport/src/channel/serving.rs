//! What the code that serves the peer's requests shares.

use super::limits::ServingLimits;
use super::request_log::RequestLog;
use crate::budget::MemoryAccount;
use crate::context::TransportContext;
use crate::handler::RpcHandler;

pub(super) struct Serving {
    pub(super) context: TransportContext,
    pub(super) account: MemoryAccount,
    pub(super) handler: Box<dyn RpcHandler>,
    pub(super) log: RequestLog,
    pub(super) limits: ServingLimits,
    /// The memory of the requests that have been received and have no response yet.
    pub(super) request_bytes: usize,
}
