//! The handle that sends requests over a connection, and the queues between it and the connection's task.

mod fetch_flow;
mod handle;
mod mailbox;
mod replies;
mod request;
mod shared;

pub(crate) use self::fetch_flow::{FetchResult, ReplySender};
pub use self::handle::TransportClient;
pub(crate) use self::mailbox::{Control, Mailbox};
pub use self::replies::Replies;
pub(crate) use self::request::{CallKind, CallResult, FetchKind, RequestKind, ResultSender};
pub(crate) use self::shared::ConnectionShared;
