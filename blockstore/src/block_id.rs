//! The names by which blocks are requested.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

/// Identifies a block, as Spark's `BlockId` does.
///
/// ```
/// use croupier_blockstore::BlockId;
///
/// let id: BlockId = "shuffle_1_20_3".parse()?;
/// assert_eq!(id, BlockId::Shuffle { shuffle: 1, map: 20, reduce: 3 });
/// assert_eq!(id.to_string(), "shuffle_1_20_3");
/// # Ok::<(), croupier_blockstore::ParseBlockIdError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum BlockId {
    /// One partition of a map output: `shuffle_S_M_R`.
    Shuffle {
        /// The shuffle's id.
        shuffle: u32,
        /// The map id, which identifies one attempt of a map task.
        map: u64,
        /// The partition.
        reduce: u32,
    },
    /// Adjacent partitions of a map output: `shuffle_S_M_A_B`.
    ShuffleBatch {
        /// The shuffle's id.
        shuffle: u32,
        /// The map id, which identifies one attempt of a map task.
        map: u64,
        /// The first partition.
        start: u32,
        /// The partition after the last.
        end: u32,
    },
    /// A cached partition: `rdd_I_P`.
    Rdd {
        /// The RDD's id.
        rdd: u32,
        /// The partition.
        partition: u32,
    },
}

/// The partitions of one map output that a shuffle block contains.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PartitionRange {
    /// The shuffle's id.
    pub shuffle: u32,
    /// The map id.
    pub map: u64,
    /// The partitions.
    pub partitions: Range<u32>,
}

impl BlockId {
    /// Returns the partitions that this block contains. `None` for an RDD block, for a batch that ends before it
    /// starts, and for partition `u32::MAX`, none of which any map output has.
    ///
    /// ```
    /// # use croupier_blockstore::BlockId;
    /// let id = BlockId::Shuffle { shuffle: 1, map: 20, reduce: 3 };
    /// assert_eq!(id.partition_range().map(|range| range.partitions), Some(3..4));
    /// ```
    #[inline]
    pub fn partition_range(self) -> Option<PartitionRange> {
        let (shuffle, map, partitions) = match self {
            Self::Shuffle { shuffle, map, reduce } => (shuffle, map, reduce..reduce.checked_add(1)?),
            Self::ShuffleBatch { shuffle, map, start, end } => (shuffle, map, start..end),
            Self::Rdd { .. } => return None,
        };
        (partitions.start <= partitions.end).then_some(PartitionRange { shuffle, map, partitions })
    }
}

/// One chunk of a push-merged partition: `shuffleChunk_SHUFFLE_MERGE_REDUCE_CHUNK`.
///
/// A merged partition has a data file and an index, like a map output whose partitions are its chunks. A stream
/// holds it as such a [`BlockId`], whose map id combines the merge id and the reduce id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MergedChunkId {
    pub(crate) shuffle: u32,
    pub(crate) merge: u32,
    pub(crate) reduce: u32,
    pub(crate) chunk: u32,
}

impl MergedChunkId {
    pub(crate) const PREFIX: &str = "shuffleChunk_";

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.strip_prefix(Self::PREFIX)?.splitn(4, '_').map(parse_int);
        let [shuffle, merge, reduce, chunk] = [(); 4].map(|()| numbers.next().flatten());
        Some(Self { shuffle: shuffle?, merge: merge?, reduce: reduce?, chunk: chunk? })
    }

    /// Returns the map id that stands for the partition `reduce` of the merge `merge`.
    pub(crate) fn to_map_id(merge: u32, reduce: u32) -> u64 {
        u64::from(merge) << 32 | u64::from(reduce)
    }

    pub(crate) fn to_block_id(self) -> BlockId {
        BlockId::Shuffle {
            shuffle: self.shuffle,
            map: Self::to_map_id(self.merge, self.reduce),
            reduce: self.chunk,
        }
    }

    pub(crate) fn from_block_id(id: BlockId) -> Option<Self> {
        let BlockId::Shuffle { shuffle, map, reduce: chunk } = id else { return None };
        Some(Self { shuffle, merge: (map >> 32) as u32, reduce: map as u32, chunk })
    }
}

/// Text that is not a [`BlockId`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a block id: expected shuffle_S_M_R, shuffle_S_M_START_END or rdd_I_P")]
pub struct ParseBlockIdError {
    text: String,
}

impl fmt::Display for BlockId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shuffle { shuffle, map, reduce } => write!(f, "shuffle_{shuffle}_{map}_{reduce}"),
            Self::ShuffleBatch { shuffle, map, start, end } => {
                write!(f, "shuffle_{shuffle}_{map}_{start}_{end}")
            }
            Self::Rdd { rdd, partition } => write!(f, "rdd_{rdd}_{partition}"),
        }
    }
}

impl FromStr for BlockId {
    type Err = ParseBlockIdError;

    /// Accepts only what [`Display`](fmt::Display) writes, with numbers in the range of Java's types.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse_block_id(text).ok_or_else(|| ParseBlockIdError { text: truncate_for_error(text) })
    }
}

fn parse_block_id(text: &str) -> Option<BlockId> {
    let mut parts = text.split('_');
    match [(); 6].map(|()| parts.next()) {
        [Some("shuffle"), Some(shuffle), Some(map), Some(reduce), None, _] => Some(BlockId::Shuffle {
            shuffle: parse_int(shuffle)?,
            map: parse_long(map)?,
            reduce: parse_int(reduce)?,
        }),
        [Some("shuffle"), Some(shuffle), Some(map), Some(start), Some(end), None] => {
            let id = BlockId::ShuffleBatch {
                shuffle: parse_int(shuffle)?,
                map: parse_long(map)?,
                start: parse_int(start)?,
                end: parse_int(end)?,
            };
            id.partition_range().map(|_| id)
        }
        [Some("rdd"), Some(rdd), Some(partition), None, ..] => {
            Some(BlockId::Rdd { rdd: parse_int(rdd)?, partition: parse_int(partition)? })
        }
        _ => None,
    }
}

/// Parses a non-negative Java `long` that has no sign and no leading zero.
fn parse_long(digits: &str) -> Option<u64> {
    let is_canonical = digits == "0" || digits.starts_with(|first| matches!(first, '1'..='9'));
    digits.parse::<i64>().ok().filter(|_| is_canonical).map(i64::cast_unsigned)
}

pub(crate) fn parse_int(digits: &str) -> Option<u32> {
    i32::try_from(parse_long(digits)?).ok().map(i32::cast_unsigned)
}

/// Limits how much of a peer's `text` an error stores.
pub(crate) fn truncate_for_error(text: &str) -> String {
    text[..text.floor_char_boundary(100)].to_owned()
}
