//! Verifying one fetched block, and decompressing it into pieces.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use bytes::Bytes;
use croupier_blockstore::BlockId;
use croupier_transport::ManagedBuffer;

use super::context::ReduceTask;
use super::plan::PlannedBlock;
use crate::codec::Decompressor;
use crate::dependency::{DEFAULT_PIECE_SIZE, Dependency};
use crate::error::corrupt;
use crate::error::fetch::status_mismatch;
use crate::fetch::FetchedBlock;
use crate::records::{Framing, Piece};

/// A block in a file is loaded into memory if it has at most this size. A larger one is read twice: once to
/// verify it, and once to decompress it.
const MAX_LOADED_BLOCK_SIZE: u64 = 1 << 20;
const READ_BUFFER_SIZE: usize = 256 << 10;

pub(super) struct BlockDecoder {
    id: BlockId,
    /// Limited to the current partition if the block is decoded one partition at a time.
    compressed: io::Take<Box<dyn BufRead + Send>>,
    /// The id and size of each later partition, last first. Empty if the block is decoded as one stream.
    remaining_partitions: Vec<(BlockId, u64)>,
    framing: Framing,
    /// Decompressed bytes that are not part of a piece yet.
    decompressed: Vec<u8>,
    piece_size: usize,
    /// The initial capacity of each piece.
    piece_capacity: usize,
    /// Whether a piece has been returned. Fetching the block again would then duplicate records.
    pub(super) has_delivered_records: bool,
}

impl BlockDecoder {
    /// Opens `block`. Fails unless its bytes match the sizes and checksums of `planned_blocks`.
    pub(super) fn open(
        task: &ReduceTask,
        block: &FetchedBlock,
        planned_blocks: &[PlannedBlock],
    ) -> io::Result<Self> {
        let buffer = block.buffer();
        let loaded_bytes = load_small_block(buffer)?;
        let open_reader = || -> Box<dyn BufRead + Send> {
            match &loaded_bytes {
                Some(bytes) => Box::new(Cursor::new(bytes.clone())),
                None => Box::new(BufReader::with_capacity(READ_BUFFER_SIZE, buffer.reader())),
            }
        };
        verify_block(&mut open_reader(), buffer.len(), planned_blocks)?;
        let compressed = match &task.resources.encryption_key {
            Some(key) => {
                Box::new(BufReader::with_capacity(DEFAULT_PIECE_SIZE, key.decryptor(open_reader())?))
            }
            None => open_reader(),
        };
        let Dependency { framing, piece_size, .. } = task.context.dependency;
        // Unframed bytes would lose their partition boundaries if a range were decoded as one stream.
        let remaining_partitions =
            if framing == Framing::None { split_range(block.id(), planned_blocks) } else { Vec::new() };
        let mut decoder = Self {
            id: block.id(),
            compressed: compressed.take(u64::MAX),
            remaining_partitions,
            framing,
            decompressed: Vec::new(),
            piece_size,
            piece_capacity: estimate_piece_capacity(buffer.len(), piece_size),
            has_delivered_records: false,
        };
        decoder.start_next_partition();
        Ok(decoder)
    }

    /// Continues with the next partition of a range that is decoded one partition at a time. Returns false if
    /// there is none.
    pub(super) fn start_next_partition(&mut self) -> bool {
        let Some((id, size)) = self.remaining_partitions.pop() else { return false };
        self.id = id;
        self.compressed.set_limit(size);
        self.piece_capacity = estimate_piece_capacity(size, self.piece_size);
        true
    }

    /// Decompresses the next piece. After a piece that ends a block, call [`Self::start_next_partition`].
    pub(super) fn next_piece(&mut self, decompressor: &mut Decompressor) -> io::Result<Piece> {
        self.decompressed.reserve(self.piece_capacity);
        loop {
            let has_more = decompressor.next_block(&mut self.compressed, &mut self.decompressed)?;
            if has_more && self.decompressed.len() < self.piece_size {
                continue;
            }
            let (record_count, records_len) = self.framing.count_records(&self.decompressed)?;
            if !has_more {
                decompressor.finish()?;
                if records_len < self.decompressed.len() {
                    return Err(corrupt("the block ends with a truncated record"));
                }
            } else if records_len == 0 {
                continue;
            }
            let incomplete_record = self.decompressed.split_off(records_len);
            let bytes = std::mem::replace(&mut self.decompressed, incomplete_record);
            self.has_delivered_records = true;
            return Ok(Piece { bytes, record_count, block: self.id, ends_block: !has_more });
        }
    }
}

/// Returns the initial capacity of a piece of a block with `stored_len` bytes.
fn estimate_piece_capacity(stored_len: u64, piece_size: usize) -> usize {
    stored_len.saturating_mul(4).min(piece_size as u64 + 4096) as usize
}

/// Returns the id and size of each non-empty partition in the range `id`, last first. Returns nothing if `id` is
/// a single partition.
fn split_range(id: BlockId, planned_blocks: &[PlannedBlock]) -> Vec<(BlockId, u64)> {
    let BlockId::ShuffleBatch { shuffle, map, .. } = id else { return Vec::new() };
    let non_empty_blocks = planned_blocks.iter().rev().filter(|block| block.size > 0);
    non_empty_blocks
        .map(|block| (BlockId::Shuffle { shuffle, map, reduce: block.partition }, block.size))
        .collect()
}

/// Returns the contents of `buffer` if it is in memory, or is small enough to load.
fn load_small_block(buffer: &ManagedBuffer) -> io::Result<Option<Bytes>> {
    if buffer.as_bytes().is_some() || buffer.len() > MAX_LOADED_BLOCK_SIZE {
        return Ok(buffer.as_bytes().cloned());
    }
    let mut bytes = vec![0; buffer.len() as usize];
    buffer.reader().read_exact(&mut bytes)?;
    Ok(Some(bytes.into()))
}

/// Checks the `len` bytes of `reader` against the sizes and checksums of `planned_blocks`.
fn verify_block(reader: &mut dyn BufRead, len: u64, planned_blocks: &[PlannedBlock]) -> io::Result<()> {
    let expected_len = planned_blocks.iter().map(|block| block.size).fold(0, u64::saturating_add);
    if len != expected_len {
        return Err(status_mismatch(format!("it has {len} bytes, but its map wrote {expected_len}")));
    }
    if planned_blocks.iter().all(|block| block.checksum.is_none()) {
        return Ok(());
    }
    for &PlannedBlock { partition, size, checksum } in planned_blocks {
        let mut partition_reader = reader.take(size);
        let Some((algorithm, expected_checksum)) = checksum else {
            io::copy(&mut partition_reader, &mut io::sink())?;
            continue;
        };
        let actual_checksum = algorithm.checksum_reader(&mut partition_reader)?;
        if partition_reader.limit() > 0 || actual_checksum != expected_checksum {
            return Err(status_mismatch(format!(
                "partition {partition} does not match its {algorithm} checksum"
            )));
        }
    }
    Ok(())
}
