//! The settings of a fetcher.

use std::path::PathBuf;

use super::budget::FetchBudget;

/// The limits of each [`ShuffleBlockFetcher`](super::ShuffleBlockFetcher).
#[derive(Clone, Debug)]
pub struct FetchConfig {
    /// The maximum bytes that are requested or held in memory, until the consumer drops them. Each request
    /// uses about a fifth of this. A block that exceeds it is fetched only when no other block is in flight
    /// or held. `spark.reducer.maxSizeInFlight`; 48 MiB.
    pub max_bytes_in_flight: u64,
    /// The maximum number of concurrent requests. `spark.reducer.maxReqsInFlight`; 256 (unlimited in Spark).
    pub max_requests_in_flight: usize,
    /// The maximum number of blocks in flight from one server.
    /// `spark.reducer.maxBlocksInFlightPerAddress`; 65,536 (unlimited in Spark).
    pub max_blocks_in_flight_per_peer: usize,
    /// The size above which a block is always written to disk.
    /// `spark.network.maxRemoteBlockSizeFetchToMem`; 200 MiB.
    pub max_block_in_memory: u64,
    /// The memory limit of all fetchers that have a clone of it. Blocks that do not fit are written to
    /// disk. No Spark key; 256 MiB.
    pub budget: FetchBudget,
    /// The directory for blocks that are written to disk. `spark.local.dir`; the local executor's first
    /// directory, or the system's temporary directory.
    pub temp_dir: Option<PathBuf>,
    /// The seed for the random order of requests, which makes it reproducible. No Spark key; none.
    pub seed: Option<u64>,
}

impl Default for FetchConfig {
    fn default() -> Self {
        Self {
            max_bytes_in_flight: 48 << 20,
            max_requests_in_flight: 256,
            max_blocks_in_flight_per_peer: 1 << 16,
            max_block_in_memory: 200 << 20,
            budget: FetchBudget::new(256 << 20),
            temp_dir: None,
            seed: None,
        }
    }
}
