//! Task metrics.

use std::time::Duration;

/// The metrics of one map task.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WriteMetrics {
    /// The number of records passed to the writer, before combining.
    pub records: u64,
    /// The size of the data file in bytes.
    pub bytes: u64,
    /// The time spent spilling and committing.
    pub write_time: Duration,
    /// Memory use and spills.
    pub memory: MemoryMetrics,
}

/// The rows that one map task wrote to one partition, as a query planner needs them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartitionStats {
    /// The number of rows.
    pub rows: u64,
    /// The size of the rows as Arrow arrays, before encoding and compression.
    ///
    /// Fixed-width values, strings and binary values count exactly, and validity bitmaps are rounded up to a
    /// byte per row. List elements, and values of other nested types, count with their batch's average size.
    pub bytes: u64,
}

/// A snapshot of the metrics of one reduce task.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReadMetrics {
    /// The number of records decoded, before combining. Opaque bytes and Arrow rows are not counted.
    pub records: u64,
    /// Fetch wait time, and local and remote block counts.
    pub fetch: FetchMetrics,
    /// Memory use and spills of combining and sorting, or the memory use of joining Arrow batches.
    pub memory: MemoryMetrics,
}

/// The memory use and spills of one task.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryMetrics {
    /// The peak memory use in bytes.
    pub peak: u64,
    /// The number of spills before the end of the input.
    pub spills: u64,
    /// The bytes of memory that spilling released.
    pub spilled_memory_bytes: u64,
    /// The bytes written to spill files, including intermediate merge passes.
    pub spilled_disk_bytes: u64,
}

/// A snapshot of the metrics of one fetcher.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FetchMetrics {
    /// The number of blocks read from the executor's own files.
    pub local_blocks: u64,
    /// The total size of the local blocks in bytes.
    pub local_bytes: u64,
    /// The number of blocks fetched over the network.
    pub remote_blocks: u64,
    /// The total size of the remote blocks in bytes.
    pub remote_bytes: u64,
    /// The number of remote blocks written to temporary files.
    pub blocks_to_disk: u64,
    /// The total size of the blocks in temporary files, in bytes.
    pub bytes_to_disk: u64,
    /// The number of requests retried after a connection failure or a timeout.
    pub retries: u64,
    /// The number of blocks fetched again because they were corrupt.
    pub refetches: u64,
    /// The time that the consumer spent waiting for blocks.
    pub wait: Duration,
}
