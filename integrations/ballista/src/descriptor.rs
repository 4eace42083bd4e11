//! What a reader needs to fetch and verify a block, packed into the fields that the scheduler relays.
//!
//! For each block the scheduler relays a `file_id` and three counts. It plans from the row and byte counts, and
//! never uses the batch count, so the descriptor takes that field too:
//!
//! ```text
//! file_id:      1 (1 bit) | output number (31) | checksum (32)
//! num_batches:  0 (1 bit) | codec (3) | port (16) | size (44)
//! ```
//!
//! Ballista's own file ids are task ids, whose top bit is 0. It discards a count whose top bit is 1.

use ballista_core::serde::protobuf;
use ballista_core::serde::scheduler::PartitionLocation;
use croupier_shuffle::Codec;

const MARKER: u64 = 1 << 63;
pub(crate) const MAX_OUTPUT_NUMBER: u32 = u32::MAX >> 1;
const SIZE_BITS: u32 = 44;
const CODEC_SHIFT: u32 = SIZE_BITS + u16::BITS;
const MAX_SIZE: u64 = (1 << SIZE_BITS) - 1;
/// Indexed by the codec field.
const CODECS: [Codec; 5] = [Codec::None, Codec::Lz4, Codec::Zstd, Codec::Snappy, Codec::Lzf];

/// The part of a descriptor that is also in a Flight ticket. It cannot be guessed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FileId {
    /// Identifies the map output among those of its executor and stage. Random.
    pub(crate) output_number: u32,
    pub(crate) checksum: u32,
}

impl FileId {
    /// Returns `None` if `file_id` is one of Ballista's own.
    pub(crate) fn decode(file_id: u64) -> Option<Self> {
        let output_number = (file_id >> u32::BITS) as u32 & MAX_OUTPUT_NUMBER;
        (file_id & MARKER != 0).then_some(Self { output_number, checksum: file_id as u32 })
    }

    fn encode(self) -> u64 {
        MARKER | (u64::from(self.output_number) << u32::BITS) | u64::from(self.checksum)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockDescriptor {
    pub(crate) file_id: FileId,
    pub(crate) codec: Codec,
    /// The port of the executor's block server.
    pub(crate) port: u16,
    /// The number of stored bytes.
    pub(crate) size: u64,
}

impl BlockDescriptor {
    /// Returns the values of `file_id` and `num_batches`, or `None` if the block has 16 TiB or more.
    pub(crate) fn encode(self) -> Option<(u64, u64)> {
        let codec_index = CODECS.iter().position(|&codec| codec == self.codec)? as u64;
        let batch_count = (codec_index << CODEC_SHIFT) | (u64::from(self.port) << SIZE_BITS) | self.size;
        (self.size <= MAX_SIZE).then_some((self.file_id.encode(), batch_count))
    }

    /// Returns the descriptor of `location`, or `None` if Ballista's own writer wrote it.
    pub(crate) fn decode(location: &PartitionLocation) -> Option<Self> {
        // Only the protobuf form exposes the batch count.
        let stats: protobuf::PartitionStats = location.partition_stats.into();
        let batch_count = u64::try_from(stats.num_batches).ok()?;
        Some(Self {
            file_id: FileId::decode(location.file_id?)?,
            codec: *CODECS.get((batch_count >> CODEC_SHIFT) as usize)?,
            port: (batch_count >> SIZE_BITS) as u16,
            size: batch_count & MAX_SIZE,
        })
    }
}
