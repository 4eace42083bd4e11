//! The block server: Spark's `ExternalBlockHandler`, over any source of blocks.

mod activity;
mod fields;
mod handler;
mod id_list;
pub(crate) mod merging;
mod metrics;
mod request;
pub(crate) mod source;
mod state;
mod streams;

use std::sync::Arc;
use std::{fmt, io};

use croupier_transport::{RpcHandler, ServerBuilder, TransportClient, TransportServer};
use parking_lot::Mutex;
use tokio::net::ToSocketAddrs;

use self::activity::ActivityTable;
pub use self::activity::AppActivity;
use self::handler::BlockHandler;
use self::merging::MergeService;
pub use self::metrics::{BlockServerMetrics, Timing};
pub use self::source::{BlockSource, Blocks};
use self::state::ServerState;

/// Serves Spark's block requests. Clones share the source and the metrics.
///
/// An authenticated connection can access only its own application, and a stream is accessible only
/// to the connection that opened it. See the [crate's example](crate).
#[derive(Clone)]
pub struct BlockServer(Arc<ServerState>);

impl BlockServer {
    /// Creates a server for the blocks of `source`. It listens once it is [bound](Self::bind).
    pub fn new(source: impl BlockSource) -> Self {
        Self::with_merging(source, None)
    }

    /// Without `merge`, the requests of push-based merge are rejected.
    pub(crate) fn with_merging(source: impl BlockSource, merge: Option<Arc<dyn MergeService>>) -> Self {
        Self(Arc::new(ServerState {
            source: Box::new(source),
            merge,
            metrics: Mutex::default(),
            activity: ActivityTable::new(),
        }))
    }

    /// Starts `server` on `address`, with this block server as its handler. Cancel-safe.
    ///
    /// # Errors
    ///
    /// Returns the errors of [`ServerBuilder::bind`].
    pub async fn bind(
        &self,
        server: ServerBuilder,
        address: impl ToSocketAddrs,
    ) -> io::Result<TransportServer> {
        let block_server = self.clone();
        server.bind(address, move |client| block_server.handler(client)).await
    }

    /// Creates the handler for the connection to `client`, for a server that also has RPCs of its own.
    pub fn handler(&self, client: &TransportClient) -> impl RpcHandler + use<> {
        BlockHandler::new(self.0.clone(), client)
    }

    /// Returns a snapshot of the totals.
    pub fn metrics(&self) -> BlockServerMetrics {
        *self.0.metrics.lock()
    }

    /// Returns a snapshot of the connections, transfers and totals of the application `app`.
    ///
    /// Beyond 16,384 applications, the totals of the least recently accessed are reset. Their `idle_time` may then
    /// be too short, and is never too long.
    pub fn get_app_activity(&self, app: &str) -> AppActivity {
        self.0.activity.get_activity(app)
    }

    /// Resets the totals of the application `app`, which has ended, in case its id is used again.
    pub fn forget_app(&self, app: &str) {
        self.0.activity.reset_totals(app);
    }
}

impl fmt::Debug for BlockServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockServer").field("metrics", &self.metrics()).finish_non_exhaustive()
    }
}
