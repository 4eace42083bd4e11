//! An RPC and file transport on tokio that speaks Apache Spark's protocol: calls, streaming bodies, chunks and
//! uploads over TCP or Unix sockets, with files sent by `sendfile`. For shuffle blocks, see `croupier-blockstore`.
//!
//! Start with [`TransportContext`], which creates servers and clients, and [`RpcHandler`], which
//! handles a server's requests. Between two croupier peers, [`TransportClient::send_call`] adds method names,
//! metadata and a streaming [`Body`] in each direction.
//!
//! ```
//! use bytes::Bytes;
//! use croupier_transport::{Reply, RpcHandler, TransportContext};
//!
//! struct Uppercase;
//!
//! impl RpcHandler for Uppercase {
//!     fn receive(&mut self, request: Bytes) -> Reply<Bytes> {
//!         Reply::ok(request.to_ascii_uppercase())
//!     }
//! }
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let context = TransportContext::default();
//! let server = context.server().bind("127.0.0.1:0", |_| Uppercase).await?;
//!
//! let client = context.client_factory().client(&server.peer_addr()).await?;
//! assert_eq!(client.send_rpc("hello").await?, "HELLO");
//! # Ok(())
//! # }
//! ```

mod address;
mod body;
mod bootstrap;
mod budget;
mod buffer;
mod call;
mod channel;
mod client;
mod codec;
mod config;
mod context;
pub mod disk;
mod drain;
mod error;
mod event_loops;
mod factory;
mod handler;
mod metrics;
mod peer_text;
pub mod protocol;
mod raw_socket;
#[cfg(any(feature = "aes-ctr", feature = "tls"))]
pub mod security;
mod server;
#[cfg(feature = "tower")]
mod service;
mod socket;
mod status;
mod task_signal;

pub use address::{InvalidPeerAddr, PeerAddr};
pub use body::{Body, BodyWriter};
pub use bootstrap::{Bootstrap, Handshake};
pub use budget::MemoryCharge;
pub use buffer::{BufferReader, ManagedBuffer, Placement, Placer};
pub use call::{Metadata, Request, Response};
pub use client::{Replies, TransportClient};
pub use config::TransportConfig;
pub use context::TransportContext;
pub use disk::{FileSegment, LatencyHistogram};
pub use error::{CHUNK_TOO_LARGE, Cause, TransportError};
pub use event_loops::EventLoops;
pub use factory::ClientFactory;
pub use handler::{Failure, FailureReporter, MergedBlock, MergedBlockMeta, Reply, RpcHandler, StreamManager};
pub use metrics::TransportMetrics;
pub use peer_text::PeerText;
pub use server::{ServerBuilder, ServerHealthError, ServerMonitor, TransportServer};
#[cfg(feature = "tower")]
pub use service::ServiceHandler;
pub use socket::ByteStream;
pub use status::{Code, Status};
