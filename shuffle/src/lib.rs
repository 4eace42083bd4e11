//! Apache Spark's sort-based shuffle as a library. Describe how records are partitioned, combined and ordered,
//! write them from map tasks, and read ranges of partitions. Data larger than memory spills to disk.
//!
//! Start with [`ShuffleManager`], which represents one executor, and [`ShuffleSpec`], which describes a
//! shuffle. There is no scheduler: the caller runs the tasks.
//!
//! ```
//! use croupier_shuffle::{HashPartitioner, ShuffleManager, ShuffleSpec};
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let directory = tempfile::tempdir()?;
//! let manager = ShuffleManager::new(directory.path())?;
//! let spec = ShuffleSpec::typed::<String, u64>(0, 2, HashPartitioner::new(4));
//! let shuffle = manager.register(spec.reduce(|a, b| a + b).sorted())?;
//!
//! for (map_index, text) in (0..).zip(["to be or", "not to be"]) {
//!     let mut writer = shuffle.writer(map_index)?;
//!     text.split(' ').try_for_each(|word| writer.write(word, &1))?;
//!     manager.tracker().register(writer.commit()?.status).await?;
//! }
//!
//! let counts = shuffle.reader(0..4)?.next_batch().await?.unwrap_or_default();
//! assert_eq!(counts[0], ("be".to_owned(), 2));
//! # Ok(())
//! # }
//! ```
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `arrow` | `ShuffleSpec::arrow`, for record batches |
//! | `encryption` | `ShuffleConfig::encryption`, Spark's I/O encryption, through AWS-LC |

#[cfg(feature = "arrow")]
mod arrow;
mod codec;
mod config;
mod dependency;
mod error;
mod executor;
pub mod fetch;
mod format;
mod location;
mod manager;
mod memory;
mod metrics;
mod partition;
mod random;
mod read;
mod records;
mod resources;
mod shuffle;
mod sort;
mod spec;
mod spill;
mod task_config;
mod tracker;
mod varint;
mod write;

#[cfg(feature = "arrow")]
pub use arrow::{Arrow, ArrowEncoding};
pub use codec::{Codec, Decoder, IoKey, ParseCodecError};
pub use config::ShuffleConfig;
pub use croupier_blockstore::files::{ChecksumAlgorithm, DiskError, LocalDirs};
pub use error::tracker::TrackerError;
pub use error::{BoxError, ShuffleError};
pub use format::{ByteKeys, Format, Opaque, PairBatch, Pairs, RowBatch, Rows, Typed};
pub use manager::{ShuffleManager, ShuffleManagerBuilder};
pub use memory::{FairPool, MemoryConsumer, MemoryPool};
pub use metrics::{MemoryMetrics, PartitionStats, ReadMetrics, WriteMetrics};
pub use partition::{HashPartitioner, Murmur3, Partitioner, RangePartitioner, SqlColumn, SqlPartitioner};
pub use read::{ReadPlan, ShuffleReader};
pub use records::{Aggregator, ByteOrder, EncodesAs, KeyOrder, Piece, Serializable, SortKey, Values};
pub use shuffle::Shuffle;
pub use spec::ShuffleSpec;
pub use task_config::TaskConfig;
pub use tracker::{BlockStatus, MapOutputTracker, MapStatus, TrackerHandler};
pub use write::{AsyncShuffleWriter, MapOutput, ShuffleWriter, WriterChoice, WriterKind};
