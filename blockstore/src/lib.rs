//! Apache Spark's shuffle files, the server for their blocks, and its client. Blocks are opaque
//! bytes here. For records, see `croupier-shuffle`.
//!
//! Start with [`BlockServer`] and [`BlockClient`]. Either works with Spark at the other end.
//!
//! ```
//! use croupier_blockstore::files::{LocalDirs, MapOutputWriter};
//! use croupier_blockstore::{BlockClient, BlockServer, LocalBlocks, OutputCache};
//! use croupier_transport::TransportContext;
//! use futures::StreamExt;
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let directory = tempfile::tempdir()?;
//! let dirs = LocalDirs::new([directory.path()], 64)?;
//! let mut output = MapOutputWriter::create(&dirs, 0, 7, 2, None)?;
//! output.write(1, b"records")?;
//! output.commit()?;
//!
//! let context = TransportContext::default();
//! let blocks = LocalBlocks::open(&dirs, &OutputCache::default())?;
//! let server = BlockServer::new(blocks).bind(context.server(), "127.0.0.1:0").await?;
//!
//! let client = BlockClient::new(context.client_factory(), "app");
//! let mut fetch = client.fetch(&server.peer_addr(), "executor", vec!["shuffle_0_7_1".parse()?]);
//! while let Some((_position, block)) = fetch.next().await {
//!     assert_eq!(block?.into_bytes().await?, "records");
//! }
//! # Ok(())
//! # }
//! ```

mod block_id;
mod block_list;
mod client;
mod corruption;
mod executor_id;
pub mod files;
mod local;
mod merge;
pub mod message;
mod registry;
mod server;

pub use block_id::{BlockId, ParseBlockIdError, PartitionRange};
pub use block_list::BlockList;
pub use client::{BlockClient, BlockFetch, OneForOneBlockFetcher, RetryPolicy, Transfer};
pub use corruption::CorruptionCause;
pub use executor_id::ExecutorId;
pub use local::{LocalBlocks, OutputCache, OutputCacheConfig};
pub use merge::{MergeConfig, MergeMetrics, Merger};
pub use registry::{
    AppSummary, AppUsage, DiskSpace, DiskStatus, ExecutorRegistry, RegistryConfig, RegistryError,
    RegistryMetrics, RemovedApp, StorageMonitor,
};
pub use server::{AppActivity, BlockServer, BlockServerMetrics, BlockSource, Blocks, Timing};
