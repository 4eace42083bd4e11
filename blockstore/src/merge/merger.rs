//! The public handle of push-based merge.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::config::MergeConfig;
use super::context::MergeContext;
use super::memory::MergeBudget;
use super::metrics::MergeMetrics;
use super::store::Store;
use super::table::AppTable;
use crate::registry::ExecutorRegistry;
use crate::server::BlockServer;

/// Merges the blocks that Spark's mappers push into one file for each partition, and serves those files.
/// Cheap to clone.
///
/// An application can push once one of its executors has registered a merge directory. Its files are deleted
/// when the registry has no executor of it any more, for whatever reason.
///
/// ```
/// use croupier_blockstore::{ExecutorRegistry, MergeConfig, Merger, OutputCache, RegistryConfig};
/// use croupier_transport::TransportContext;
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let root = tempfile::tempdir()?;
/// let config = RegistryConfig { roots: vec![root.path().into()], ..Default::default() };
/// let registry = ExecutorRegistry::open(config, &OutputCache::default())?;
/// let merger = Merger::open(MergeConfig::default(), &registry);
/// let server = merger.create_server().bind(TransportContext::default().server(), "127.0.0.1:0").await?;
/// assert_eq!(merger.metrics().merged_blocks, 0);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Merger(Arc<AppTable>);

impl Merger {
    /// Restores the finalized merges from the state directories of `registry`, which must have no other merger.
    /// Blocks the thread, for two seconds at most if a disk is hung.
    ///
    /// Unreadable state is logged and skipped, because reducers then fetch the map outputs. The merger's tasks
    /// run on the current runtime until the merger and its servers are dropped.
    ///
    /// # Panics
    /// If it is called outside a tokio runtime.
    pub fn open(config: MergeConfig, registry: &ExecutorRegistry) -> Self {
        let table = AppTable::open(MergeContext {
            registry: registry.clone(),
            runtime: Handle::current(),
            budget: MergeBudget::new(config.memory_limit),
            store: Store::new(registry.state_dirs()),
            metrics: Mutex::default(),
            config,
        });
        registry.set_merged_file_owner(Arc::<AppTable>::downgrade(&table));
        Self(table)
    }

    /// Creates a server that serves the registry's blocks, and also accepts pushes and serves merged chunks.
    pub fn create_server(&self) -> BlockServer {
        BlockServer::with_merging(self.0.context.registry.clone(), Some(self.0.clone()))
    }

    /// Returns a snapshot of the totals and the current values.
    pub fn metrics(&self) -> MergeMetrics {
        let mut metrics = *self.0.context.metrics.lock();
        for app in self.0.list_apps() {
            let inner = app.inner.lock();
            let blocks = inner.state.get_unwritten_blocks();
            metrics.apps += 1;
            metrics.open_partitions += inner.state.partition_count() as u64;
            metrics.queued_blocks += blocks.count as u64;
            metrics.queued_bytes += blocks.memory_len as u64;
        }
        metrics
    }
}

impl fmt::Debug for Merger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Merger").field("config", &self.0.context.config).finish_non_exhaustive()
    }
}
