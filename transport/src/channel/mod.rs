//! A connection's task, which is the same on clients and servers.
//!
//! ```text
//!                                          ┌─▶ Responder: Calls, Fetches ─┐  (the peer's requests)
//! Inbound ─▶ FrameReader ─▶ Dispatcher ────┼─▶ Requester: Outstanding ────┼─▶ Output: Senders ─▶ Outbound
//!                                          └─▶ receivers of transfers ────┘
//! ```
//!
//! The `Requester` takes its requests from the mailbox of the connection's clients.

mod body_sink;
mod body_target;
mod calls;
mod dispatch;
mod fetch_queue;
mod fetches;
mod file_reads;
mod file_sink;
mod inbound;
mod limits;
mod memory;
mod negotiation;
mod outbound;
mod output;
mod outstanding;
mod panics;
mod pending_chunks;
mod pending_response;
mod pending_set;
mod reader;
mod receive_buffer;
mod request_log;
mod requester;
mod responder;
mod send_timer;
mod sender;
mod senders;
mod serving;
mod sized_receivers;
mod state;
mod stream_receivers;
mod task;
mod timeouts;
mod wake_queue;
mod write_batch;

pub(crate) use self::task::{Channel, HandlerFactory, log_failure};
