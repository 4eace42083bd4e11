//! The location of a map output, and the size and checksum of each of its blocks.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use croupier_blockstore::files::{ChecksumAlgorithm, CommittedOutput};
use croupier_transport::PeerAddr;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::encoding::Encoding;
use crate::location::Location;
use crate::varint;

/// The number of blocks between two entries of the skip index.
const SKIP_INTERVAL: usize = 64;

/// The metadata of one map output. Cheap to clone, and serializable with serde.
///
/// It has the exact size and the checksum of each non-empty block, in five to eight bytes for typical sizes.
/// Empty blocks use no memory. Exact sizes expose skew, and let a reader detect a truncated or modified block
/// with any codec.
#[derive(Clone, PartialEq, Eq)]
pub struct MapStatus(Arc<StatusData>);

#[derive(PartialEq, Eq)]
struct StatusData {
    header: StatusHeader,
    /// For each non-empty block: a varint of `size << 1 | has_gap`, then a varint of the number of empty
    /// blocks before it if `has_gap`, then its checksum if there is an algorithm.
    packed_blocks: Box<[u8]>,
    /// For every [`SKIP_INTERVAL`]th block: one more than the partition of the previous block, and the block's
    /// offset in `packed_blocks`.
    skip_index: Box<[(u32, u32)]>,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct StatusHeader {
    pub(crate) shuffle_id: u32,
    pub(crate) map_index: u32,
    pub(crate) map_id: u64,
    pub(crate) location: Location,
    pub(crate) encoding: Encoding,
    pub(crate) checksum_algorithm: Option<ChecksumAlgorithm>,
}

/// The metadata of a non-empty block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockStatus {
    /// The block's partition.
    pub partition: u32,
    /// The number of stored bytes.
    pub size: u64,
    /// The checksum of the stored bytes, or `None` if checksums are disabled.
    pub checksum: Option<u32>,
}

impl MapStatus {
    pub(crate) fn from_output(header: StatusHeader, output: &CommittedOutput) -> Self {
        let non_empty_sizes = (0..).zip(output.index.lengths()).filter(|&(_, size)| size > 0);
        let blocks = non_empty_sizes.map(|(partition, size)| {
            let checksum = output.checksums.as_ref().map(|checksums| checksums.0[partition as usize]);
            BlockStatus { partition, size, checksum }
        });
        Self::pack_blocks(header, blocks)
    }

    /// Returns the shuffle id.
    pub fn shuffle(&self) -> u32 {
        self.0.header.shuffle_id
    }

    /// Returns the zero-based index of the map.
    pub fn map(&self) -> u32 {
        self.0.header.map_index
    }

    /// Returns the id of the attempt, which appears in block ids and file names.
    pub fn map_id(&self) -> u64 {
        self.0.header.map_id
    }

    /// Returns the executor and the server that have the files.
    pub fn location(&self) -> &Location {
        &self.0.header.location
    }

    /// Returns the non-empty blocks of `partitions`, in order.
    pub fn blocks(&self, partitions: Range<u32>) -> impl Iterator<Item = BlockStatus> {
        let StatusData { header, packed_blocks, skip_index } = &*self.0;
        let skipped_count = skip_index.partition_point(|&(partition, _)| partition <= partitions.start);
        let (next_partition, offset) = skip_index[..skipped_count].last().copied().unwrap_or_default();
        let has_checksums = header.checksum_algorithm.is_some();
        BlockUnpacker { bytes: &packed_blocks[offset as usize..], next_partition, has_checksums }
            .skip_while(move |block| block.partition < partitions.start)
            .take_while(move |block| block.partition < partitions.end)
    }

    /// Returns the stored size of `partition`, which is 0 only if it is empty.
    pub fn size(&self, partition: u32) -> u64 {
        self.blocks(partition..partition.saturating_add(1)).next().map_or(0, |block| block.size)
    }

    pub(crate) fn header(&self) -> &StatusHeader {
        &self.0.header
    }

    pub(super) fn partition_count(&self) -> u32 {
        self.0.header.encoding.partitions
    }

    /// Returns whether `other`, a status of the same shuffle, names the same files on the same executor.
    pub(super) fn has_same_files(&self, other: &Self) -> bool {
        self.map_id() == other.map_id() && self.location().executor == other.location().executor
    }

    /// Returns a copy with only the blocks of `partitions`.
    pub(super) fn slice_partitions(&self, partitions: Range<u32>) -> Self {
        Self::pack_blocks(self.0.header.clone(), self.blocks(partitions))
    }

    /// The inverse of [`Self::slice_partitions`]. Returns `None` unless `parts` are slices of one status, in
    /// partition order.
    pub(super) fn concat_parts(parts: &[Self]) -> Option<Self> {
        let header = parts.first()?.header();
        let iter_blocks = || parts.iter().flat_map(|part| part.blocks(0..u32::MAX));
        let is_valid = parts.iter().all(|part| part.header() == header)
            && iter_blocks().is_sorted_by(|left, right| left.partition < right.partition)
            && has_valid_total_size(iter_blocks());
        is_valid.then(|| Self::pack_blocks(header.clone(), iter_blocks()))
    }

    /// Returns the approximate memory use, which is more than the serialized size.
    pub(super) fn memory_size(&self) -> usize {
        let StatusData { header: StatusHeader { location, .. }, packed_blocks, skip_index } = &*self.0;
        let host_len = location.server.as_ref().map_or(0, |server| server.host().len());
        let heap_size = location.executor.len() + host_len + packed_blocks.len() + size_of_val(&**skip_index);
        2 * size_of::<StatusData>() + heap_size
    }

    /// `blocks` must be non-empty blocks in ascending partition order.
    fn pack_blocks(header: StatusHeader, blocks: impl Iterator<Item = BlockStatus>) -> Self {
        let mut bytes = Vec::new();
        let mut skip_index = Vec::new();
        let mut next_partition = 0;
        for (index, BlockStatus { partition, size, checksum }) in blocks.enumerate() {
            if index > 0 && index.is_multiple_of(SKIP_INTERVAL) {
                skip_index.push((next_partition, bytes.len() as u32));
            }
            let gap = partition - next_partition;
            varint::write_u64(&mut bytes, size << 1 | u64::from(gap > 0));
            if gap > 0 {
                varint::write_u64(&mut bytes, gap.into());
            }
            bytes.extend(checksum.into_iter().flat_map(u32::to_le_bytes));
            next_partition = partition + 1;
        }
        Self(Arc::new(StatusData { header, packed_blocks: bytes.into(), skip_index: skip_index.into() }))
    }
}

/// Returns whether the total size of `blocks` is a valid file offset.
fn has_valid_total_size(mut blocks: impl Iterator<Item = BlockStatus>) -> bool {
    blocks.try_fold(0i64, |total, block| total.checked_add_unsigned(block.size)).is_some()
}

/// Decodes packed blocks. Stops before the first malformed one.
#[derive(Clone)]
struct BlockUnpacker<'a> {
    bytes: &'a [u8],
    next_partition: u32,
    has_checksums: bool,
}

impl Iterator for BlockUnpacker<'_> {
    type Item = BlockStatus;

    fn next(&mut self) -> Option<BlockStatus> {
        let mut bytes = self.bytes;
        let size_and_flag = varint::read_u64(&mut bytes).filter(|&value| value > 1)?;
        let gap = if size_and_flag & 1 == 1 { varint::read_u64(&mut bytes)?.try_into().ok()? } else { 0 };
        let checksum = if self.has_checksums {
            Some(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?))
        } else {
            None
        };
        let partition = self.next_partition.checked_add(gap)?;
        self.next_partition = partition.checked_add(1)?;
        self.bytes = bytes;
        Some(BlockStatus { partition, size: size_and_flag >> 1, checksum })
    }
}

/// The serialized form of a [`MapStatus`]. Its field names and their order are a stable format.
#[derive(Serialize, Deserialize)]
#[serde(rename = "Wire")]
struct SerializedStatus {
    shuffle: u32,
    map: u32,
    map_id: u64,
    executor: String,
    server: Option<(String, u16)>,
    encoding: Encoding,
    algorithm: Option<String>,
    blocks: Box<[u8]>,
}

impl Serialize for MapStatus {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let header = self.header();
        let serialized = SerializedStatus {
            shuffle: header.shuffle_id,
            map: header.map_index,
            map_id: header.map_id,
            executor: header.location.executor.to_string(),
            server: header.location.server.as_ref().map(|server| (server.host().to_owned(), server.port())),
            encoding: header.encoding,
            algorithm: header.checksum_algorithm.map(|algorithm| algorithm.to_string()),
            blocks: self.0.packed_blocks.clone(),
        };
        serialized.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for MapStatus {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let SerializedStatus { shuffle, map, map_id, executor, server, encoding, algorithm, blocks } =
            SerializedStatus::deserialize(deserializer)?;
        let checksum_algorithm = algorithm.map(|name| name.parse()).transpose().map_err(de::Error::custom)?;
        let unpacker =
            BlockUnpacker { bytes: &blocks, next_partition: 0, has_checksums: checksum_algorithm.is_some() };
        let mut validator = unpacker.clone();
        if !has_valid_total_size(&mut validator)
            || !validator.bytes.is_empty()
            || validator.next_partition > encoding.partitions
        {
            return Err(de::Error::custom("a map status has a malformed list of blocks"));
        }
        let location = Location::new(&executor, server.map(|(host, port)| PeerAddr::new(&host, port)));
        let header = StatusHeader {
            shuffle_id: shuffle,
            map_index: map,
            map_id,
            location,
            encoding,
            checksum_algorithm,
        };
        Ok(Self::pack_blocks(header, unpacker))
    }
}

impl fmt::Debug for MapStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MapStatus")
            .field("shuffle", &self.shuffle())
            .field("map", &self.map())
            .field("map_id", &self.map_id())
            .field("location", self.location())
            .finish_non_exhaustive()
    }
}
