//! The block ids of an open stream, in less than twice the size of the request that named them.

use crate::block_id::BlockId;
use crate::block_list::BlockList;

/// The block id of each chunk of a stream.
pub(super) enum BlockIdList {
    /// Single partitions of one shuffle, grouped by map as in a `FetchShuffleBlocks`.
    Partitions {
        shuffle: u32,
        maps: Box<[u64]>,
        /// For each of `maps`, the index in `reduces` after its last partition.
        end_indexes: Box<[u32]>,
        reduces: Box<[u32]>,
    },
    Packed(Box<[PackedId]>),
}

/// A [`BlockId`] without padding. The shortest name, `rdd_0_0`, takes 11 bytes on the wire, and this takes 21.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub(super) struct PackedId {
    kind: IdKind,
    shuffle_or_rdd: u32,
    map: u64,
    start: u32,
    end: u32,
}

#[derive(Clone, Copy)]
enum IdKind {
    Shuffle,
    ShuffleBatch,
    Rdd,
}

impl BlockIdList {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Partitions { reduces, .. } => reduces.len(),
            Self::Packed(ids) => ids.len(),
        }
    }

    /// Returns the id of chunk `index`.
    pub(super) fn get(&self, index: usize) -> Option<BlockId> {
        match self {
            Self::Partitions { shuffle, maps, end_indexes, reduces } => {
                let reduce = *reduces.get(index)?;
                let map = *maps.get(end_indexes.partition_point(|&end| end as usize <= index))?;
                Some(BlockId::Shuffle { shuffle: *shuffle, map, reduce })
            }
            Self::Packed(ids) => ids.get(index).map(|&id| id.into()),
        }
    }

    /// The bytes that the list has allocated.
    pub(super) fn get_memory_len(&self) -> usize {
        match self {
            Self::Partitions { maps, end_indexes, reduces, .. } => {
                size_of_val(&**maps) + size_of_val(&**end_indexes) + size_of_val(&**reduces)
            }
            Self::Packed(ids) => size_of_val(&**ids),
        }
    }
}

impl BlockList for BlockIdList {
    fn for_each_block(&self, visit: &mut dyn FnMut(BlockId)) {
        (0..self.len()).filter_map(|index| self.get(index)).for_each(visit);
    }
}

impl FromIterator<BlockId> for BlockIdList {
    fn from_iter<I: IntoIterator<Item = BlockId>>(ids: I) -> Self {
        Self::Packed(ids.into_iter().map(PackedId::from).collect())
    }
}

impl From<BlockId> for PackedId {
    fn from(id: BlockId) -> Self {
        let (kind, shuffle_or_rdd, map, start, end) = match id {
            BlockId::Shuffle { shuffle, map, reduce } => (IdKind::Shuffle, shuffle, map, reduce, 0),
            BlockId::ShuffleBatch { shuffle, map, start, end } => {
                (IdKind::ShuffleBatch, shuffle, map, start, end)
            }
            BlockId::Rdd { rdd, partition } => (IdKind::Rdd, rdd, 0, partition, 0),
        };
        Self { kind, shuffle_or_rdd, map, start, end }
    }
}

impl From<PackedId> for BlockId {
    fn from(id: PackedId) -> Self {
        let PackedId { kind, shuffle_or_rdd, map, start, end } = id;
        match kind {
            IdKind::Shuffle => Self::Shuffle { shuffle: shuffle_or_rdd, map, reduce: start },
            IdKind::ShuffleBatch => Self::ShuffleBatch { shuffle: shuffle_or_rdd, map, start, end },
            IdKind::Rdd => Self::Rdd { rdd: shuffle_or_rdd, partition: start },
        }
    }
}
