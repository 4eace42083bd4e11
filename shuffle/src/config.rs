//! Settings that apply to every shuffle of a manager.

use croupier_blockstore::files::ChecksumAlgorithm;

use crate::codec::{Codec, IoKey};

/// Storage and spill settings. The defaults are Spark's.
///
/// The writers and readers of a shuffle must use the same codec and encryption key. Otherwise the read fails.
///
/// ```
/// use croupier_shuffle::{ChecksumAlgorithm, Codec, ShuffleConfig};
///
/// let config = ShuffleConfig::default().codec(Codec::Zstd).checksum(Some(ChecksumAlgorithm::Crc32c));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ShuffleConfig {
    pub(crate) codec: Codec,
    pub(crate) zstd_level: i32,
    pub(crate) checksum: Option<ChecksumAlgorithm>,
    pub(crate) encryption_key: Option<IoKey>,
    pub(crate) bypass_threshold: u32,
    pub(crate) initial_memory: usize,
    pub(crate) spill_after_records: u64,
}

impl Default for ShuffleConfig {
    fn default() -> Self {
        Self {
            codec: Codec::Lz4,
            zstd_level: 1,
            checksum: Some(ChecksumAlgorithm::Adler32),
            encryption_key: None,
            bypass_threshold: 200,
            initial_memory: 5 << 20,
            spill_after_records: u64::MAX,
        }
    }
}

impl ShuffleConfig {
    /// Compresses map outputs and spills with `codec` (`spark.io.compression.codec`,
    /// `spark.shuffle.compress`).
    pub fn codec(self, codec: Codec) -> Self {
        Self { codec, ..self }
    }

    /// Sets the compression level of [`Codec::Zstd`] (`spark.io.compression.zstd.level`). A higher
    /// `zstd_level` is smaller and slower. zstd clamps a level outside its range.
    pub fn zstd_level(self, zstd_level: i32) -> Self {
        Self { zstd_level, ..self }
    }

    /// Verifies each block with the algorithm `checksum` (`spark.shuffle.checksum.algorithm`,
    /// `spark.shuffle.checksum.enabled`).
    ///
    /// `None` saves four bytes per block in the tracker. Only the lz4 codec then detects modified bytes.
    pub fn checksum(self, checksum: Option<ChecksumAlgorithm>) -> Self {
        Self { checksum, ..self }
    }

    /// Encrypts map outputs and spills with `key` (`spark.io.encryption.enabled`).
    #[cfg(feature = "encryption")]
    pub fn encryption(self, key: IoKey) -> Self {
        Self { encryption_key: Some(key), ..self }
    }

    /// Selects the bypass writer for shuffles with at most `partition_count` partitions
    /// (`spark.shuffle.sort.bypassMergeThreshold`).
    pub fn bypass_threshold(self, partition_count: u32) -> Self {
        Self { bypass_threshold: partition_count, ..self }
    }

    /// Sets a task's first request to the memory pool to `bytes`
    /// (`spark.shuffle.spill.initialMemoryThreshold`).
    ///
    /// Up to 1 MiB of it is reserved even if the pool is exhausted, which prevents very small spills.
    pub fn initial_memory(self, bytes: usize) -> Self {
        Self { initial_memory: bytes, ..self }
    }

    /// Spills after `record_count` records, even if memory is available
    /// (`spark.shuffle.spill.numElementsForceSpillThreshold`).
    pub fn spill_after_records(self, record_count: u64) -> Self {
        Self { spill_after_records: record_count, ..self }
    }
}
