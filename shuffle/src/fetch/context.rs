//! The factory of an executor's fetchers.

use std::sync::Arc;

use croupier_blockstore::files::ChecksumAlgorithm;
use croupier_blockstore::{BlockClient, LocalBlocks};
use tokio::runtime::Handle;

use super::config::FetchConfig;
use super::fetcher::ShuffleBlockFetcher;
use super::plan::{BlockRequest, merge_adjacent_requests};
use super::planner::PARALLEL_REQUESTS;
use super::resources::{FetchResources, LocalExecutor};
use crate::location::Location;
use crate::memory::MemoryPool;

/// The limits, connections and local blocks that an executor's fetchers share. Cheap to clone.
#[derive(Clone, Debug)]
pub struct FetchContext(FetchResources);

impl FetchContext {
    /// Creates a context with the limits of `config`. Its fetchers do their I/O on `runtime`, and can be
    /// polled from any thread.
    pub fn new(config: FetchConfig, runtime: Handle) -> Self {
        Self(FetchResources {
            config: Arc::new(config),
            runtime,
            client: None,
            local_executor: None,
            checksum_algorithm: ChecksumAlgorithm::default(),
        })
    }

    /// Sets the `client` that fetches other executors' blocks.
    #[must_use]
    pub fn client(self, client: BlockClient) -> Self {
        Self(FetchResources { client: Some(client), ..self.0 })
    }

    /// Reads the blocks of `executor` directly from `blocks`, and not over the network.
    #[must_use]
    pub fn local(self, executor: &str, blocks: LocalBlocks) -> Self {
        Self(FetchResources { local_executor: Some(LocalExecutor { id: executor.into(), blocks }), ..self.0 })
    }

    /// Sets the `algorithm` of the maps' checksum files, which is needed to diagnose corrupt blocks.
    /// `spark.shuffle.checksum.algorithm`; ADLER32.
    #[must_use]
    pub fn checksum(self, algorithm: ChecksumAlgorithm) -> Self {
        Self(FetchResources { checksum_algorithm: algorithm, ..self.0 })
    }

    /// Returns a context with the same connections, and the limits of `config`.
    pub(crate) fn with_config(&self, config: FetchConfig) -> Self {
        Self(FetchResources { config: Arc::new(config), ..self.0.clone() })
    }

    /// Returns a context whose blocks also count against `memory_pool`, as one task of that pool.
    pub(crate) fn with_memory_pool(&self, memory_pool: Arc<dyn MemoryPool>) -> Self {
        let budget = self.config().budget.with_memory_pool(memory_pool);
        self.with_config(FetchConfig { budget, ..self.config().clone() })
    }

    /// Returns the limits.
    pub fn config(&self) -> &FetchConfig {
        &self.0.config
    }

    /// Returns a stream of `blocks`, each with its requested id. It does nothing until it is polled.
    pub fn fetch(&self, blocks: Vec<(Location, Vec<BlockRequest>)>) -> ShuffleBlockFetcher {
        ShuffleBlockFetcher::new(self.0.clone(), blocks)
    }

    /// Like [`fetch`](Self::fetch), but adjacent partitions of one map are delivered as one range.
    ///
    /// List the empty partitions in `blocks` too, because a gap ends a range. Do not use this for encrypted
    /// blocks, which cannot be concatenated.
    pub fn fetch_ranges(&self, mut blocks: Vec<(Location, Vec<BlockRequest>)>) -> ShuffleBlockFetcher {
        let config = self.config();
        let max_range_bytes =
            (config.max_bytes_in_flight / PARALLEL_REQUESTS).min(config.max_block_in_memory);
        for (_, requests) in &mut blocks {
            merge_adjacent_requests(requests, max_range_bytes);
        }
        self.fetch(blocks)
    }
}
