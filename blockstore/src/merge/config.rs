//! The settings of a merger.

use std::time::Duration;

/// Settings of a [`Merger`](super::Merger).
#[derive(Clone, Debug)]
pub struct MergeConfig {
    /// A chunk ends after the block that brings it to this many bytes.
    /// `spark.shuffle.push.server.minChunkSizeInMergedShuffleFile`; 2 MiB.
    pub min_chunk_len: u64,
    /// A partition rejects pushes after more than this many failed writes.
    /// `spark.shuffle.push.server.ioExceptionsThresholdDuringMerge`; 4.
    pub max_write_errors: u32,
    /// The memory for queued blocks and open partitions. It is also charged to the server's budget, and should be
    /// half of that. An application may use as much as it leaves free: a quarter of its share for queued blocks,
    /// and the rest for partitions. No Spark key; 128 MiB.
    pub memory_limit: usize,
    /// After this time, finalizing reports the partitions that are complete and omits the rest. It must be less
    /// than the driver's `spark.shuffle.push.results.timeout`; 7.5 s.
    pub finalize_timeout: Duration,
    /// If an application's queue is full and no write completes for this time, its pushes are skipped instead of
    /// delayed. No Spark key; 5 s.
    pub stall_timeout: Duration,
}

impl Default for MergeConfig {
    fn default() -> Self {
        Self {
            min_chunk_len: 2 << 20,
            max_write_errors: 4,
            memory_limit: 128 << 20,
            finalize_timeout: Duration::from_millis(7500),
            stall_timeout: Duration::from_secs(5),
        }
    }
}

impl MergeConfig {
    /// The length of the largest block that is accepted: the queue of an application that is the only one.
    pub(super) fn get_max_block_len(&self) -> u64 {
        self.memory_limit as u64 / 8
    }
}
