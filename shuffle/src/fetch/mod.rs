//! Fetches blocks within memory limits, so that skew and faults cannot exhaust memory, hang a reader or
//! lose rows.
//!
//! ```
//! use croupier_blockstore::files::{LocalDirs, MapOutputWriter};
//! use croupier_blockstore::{BlockClient, BlockServer, LocalBlocks, OutputCache};
//! use croupier_shuffle::fetch::{BlockRequest, FetchConfig, FetchContext, Location};
//! use croupier_transport::TransportContext;
//! use futures::TryStreamExt;
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let directory = tempfile::tempdir()?;
//! # let dirs = LocalDirs::new([directory.path()], 64)?;
//! # let mut output = MapOutputWriter::create(&dirs, 0, 7, 2, None)?;
//! # output.write(1, b"records")?;
//! # output.commit()?;
//! # let transport = TransportContext::default();
//! # let blocks = LocalBlocks::open(&dirs, &OutputCache::default())?;
//! # let server = BlockServer::new(blocks).bind(transport.server(), "127.0.0.1:0").await?;
//! let context = FetchContext::new(FetchConfig::default(), tokio::runtime::Handle::current())
//!     .client(BlockClient::new(transport.client_factory(), "app"));
//!
//! let requests = vec![BlockRequest { id: "shuffle_0_7_1".parse()?, size_hint: 7 }];
//! let mut fetcher = context.fetch(vec![(Location::new("executor", server.peer_addr()), requests)]);
//! while let Some(block) = fetcher.try_next().await? {
//!     assert_eq!(block.buffer().len(), 7);
//! }
//! # Ok(())
//! # }
//! ```

mod block;
mod budget;
mod config;
mod context;
mod diagnosis;
mod fetcher;
mod local;
mod plan;
mod planner;
mod remote;
mod resources;

pub use block::FetchedBlock;
pub use budget::FetchBudget;
pub use config::FetchConfig;
pub use context::FetchContext;
pub use fetcher::ShuffleBlockFetcher;
pub use plan::BlockRequest;

pub use crate::error::fetch::{FetchError, FetchErrorKind, Remedy};
pub use crate::location::Location;
pub use crate::metrics::FetchMetrics;
