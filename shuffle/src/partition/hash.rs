//! Partitioning by a hash of the key's bytes.

use twox_hash::XxHash3_64;

use super::partitioner::Partitioner;
use crate::error::BoxError;

/// Distributes keys evenly by a hash of their bytes.
///
/// The partition is the high 64 bits of the product of the key's unseeded XXH3 and the number of partitions.
/// It is the same in every process, on every machine and in every release.
#[derive(Clone, Copy, Debug)]
pub struct HashPartitioner {
    partition_count: u32,
}

impl HashPartitioner {
    /// Creates a partitioner with `partition_count` partitions.
    pub fn new(partition_count: u32) -> Self {
        Self { partition_count }
    }
}

impl Partitioner for HashPartitioner {
    fn partitions(&self) -> u32 {
        self.partition_count
    }

    #[inline]
    fn partition(&self, key: &[u8]) -> Result<u32, BoxError> {
        Ok(((u128::from(XxHash3_64::oneshot(key)) * u128::from(self.partition_count)) >> 64) as u32)
    }
}
