//! The names of the files that an executor keeps.

use std::fmt;
use std::str::FromStr;

use super::checksum::ChecksumAlgorithm;
use crate::block_id::{BlockId, truncate_for_error};

/// The name of a shuffle or cache file. It prints as a single path component, whatever it was parsed from.
///
/// ```
/// use croupier_blockstore::files::FileName;
///
/// assert_eq!("shuffle_1_2_0.index".parse(), Ok(FileName::Index { shuffle: 1, map: 2 }));
/// assert!("../shuffle_1_2_0.index".parse::<FileName>().is_err());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FileName {
    /// `shuffle_S_M_0.data`
    Data {
        /// The shuffle's id.
        shuffle: u32,
        /// The map id.
        map: u64,
    },
    /// `shuffle_S_M_0.index`
    Index {
        /// The shuffle's id.
        shuffle: u32,
        /// The map id.
        map: u64,
    },
    /// `shuffle_S_M_0.checksum.ALGORITHM`
    Checksum {
        /// The shuffle's id.
        shuffle: u32,
        /// The map id.
        map: u64,
        /// The algorithm of the checksums.
        algorithm: ChecksumAlgorithm,
    },
    /// `rdd_I_P`
    Rdd {
        /// The RDD's id.
        rdd: u32,
        /// The partition.
        partition: u32,
    },
}

/// Text that is not a [`FileName`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not named like shuffle_S_M_0.data, .index, .checksum.ALGORITHM or rdd_I_P")]
pub struct ParseFileNameError {
    text: String,
}

impl FileName {
    /// The shuffle's id and the map id, if this is a file of a map output.
    pub fn map_output(self) -> Option<(u32, u64)> {
        match self {
            Self::Data { shuffle, map }
            | Self::Index { shuffle, map }
            | Self::Checksum { shuffle, map, .. } => Some((shuffle, map)),
            Self::Rdd { .. } => None,
        }
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stem = |shuffle, map| BlockId::Shuffle { shuffle, map, reduce: 0 };
        match *self {
            Self::Data { shuffle, map } => write!(f, "{}.data", stem(shuffle, map)),
            Self::Index { shuffle, map } => write!(f, "{}.index", stem(shuffle, map)),
            Self::Checksum { shuffle, map, algorithm } => {
                write!(f, "{}.checksum.{algorithm}", stem(shuffle, map))
            }
            Self::Rdd { rdd, partition } => BlockId::Rdd { rdd, partition }.fmt(f),
        }
    }
}

impl FromStr for FileName {
    type Err = ParseFileNameError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse_file_name(text).ok_or_else(|| ParseFileNameError { text: truncate_for_error(text) })
    }
}

fn parse_file_name(text: &str) -> Option<FileName> {
    let (stem, suffix) = text.split_at(text.find('.').unwrap_or(text.len()));
    match (stem.parse().ok()?, suffix) {
        (BlockId::Rdd { rdd, partition }, "") => Some(FileName::Rdd { rdd, partition }),
        (BlockId::Shuffle { shuffle, map, reduce: 0 }, ".data") => Some(FileName::Data { shuffle, map }),
        (BlockId::Shuffle { shuffle, map, reduce: 0 }, ".index") => Some(FileName::Index { shuffle, map }),
        (BlockId::Shuffle { shuffle, map, reduce: 0 }, _) => {
            let name = suffix.strip_prefix(".checksum.")?;
            let algorithm = ChecksumAlgorithm::ALL.into_iter().find(|known| known.name() == name)?;
            Some(FileName::Checksum { shuffle, map, algorithm })
        }
        _ => None,
    }
}
