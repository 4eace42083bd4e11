//! Splits blocks into fragments, and decides when those become a batch.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_buffer::Buffer;
use arrow_ipc::reader::StreamDecoder;
use arrow_schema::ArrowError;

use super::columns::Columns;
use super::join::{Fragment, Joiner};
use super::packed::{ChunkAssembler, MAGIC};
use crate::error::{Result, ShuffleError};
use crate::memory::{MemoryPool, Reservation};
use crate::read::{BatchDecoder, DecoderMetrics};
use crate::records::Piece;

/// An IPC message that is contained in one piece is decoded without a copy.
pub(crate) const PIECE_SIZE: usize = 508 << 10;
/// While a batch is decoded, the previous one may be queued, and the consumer may hold the one before.
const LIVE_BATCH_COUNT: usize = 3;
/// A reader may use this much without a reservation, which prevents very small batches if the pool is exhausted.
const UNRESERVED_BYTES: usize = 1 << 20;

pub(super) struct ArrowDecoder {
    columns: Arc<Columns>,
    /// The unread part of the latest piece.
    input: Buffer,
    /// Whether `input` is the end of its block.
    ends_block: bool,
    /// `None` before the first byte of a block.
    block: Option<BlockParser>,
    joiner: Joiner,
    memory_pool: Arc<dyn MemoryPool>,
    /// Exists only while `joiner` has rows, so that an idle reader does not reduce the shares of other tasks.
    reservation: Option<Reservation>,
    metrics: DecoderMetrics,
}

/// The first byte of a block tells its encoding, so the maps of one shuffle may use both.
enum BlockParser {
    Packed(ChunkAssembler),
    Ipc(StreamDecoder),
}

impl BatchDecoder<RecordBatch> for ArrowDecoder {
    fn decode_piece(&mut self, mut piece: Piece, output: &mut VecDeque<RecordBatch>) -> Result<()> {
        // IPC batches retain their piece.
        let is_packed = self
            .block
            .as_ref()
            .map_or(piece.bytes.first() == Some(&MAGIC), |parser| matches!(parser, BlockParser::Packed(_)));
        if !is_packed && piece.bytes.capacity() > 2 * piece.bytes.len() {
            piece.bytes.shrink_to_fit();
        }
        self.input = Buffer::from_vec(piece.bytes);
        self.ends_block = piece.ends_block;
        self.decode_buffered(output).map(drop)
    }

    fn decode_buffered(&mut self, output: &mut VecDeque<RecordBatch>) -> Result<bool> {
        while !self.joiner.has_full_batch() {
            let Some(fragment) = self.read_fragment().map_err(ShuffleError::record("decode"))? else {
                return Ok(false);
            };
            self.joiner.push(fragment);
            if !self.try_reserve() {
                break;
            }
        }
        self.emit_batch(output)?;
        Ok(true)
    }

    fn finish(&mut self, output: &mut VecDeque<RecordBatch>) -> Result<()> {
        while !self.joiner.is_empty() {
            self.emit_batch(output)?;
        }
        Ok(())
    }

    fn metrics(&self) -> DecoderMetrics {
        self.metrics
    }
}

impl ArrowDecoder {
    pub(super) fn new(columns: Arc<Columns>, batch_rows: usize, memory_pool: Arc<dyn MemoryPool>) -> Self {
        Self {
            columns,
            input: Buffer::default(),
            ends_block: false,
            block: None,
            joiner: Joiner::new(batch_rows),
            memory_pool,
            reservation: None,
            metrics: DecoderMetrics::default(),
        }
    }

    /// Consumes the input up to the end of the next fragment. Returns `None` if it is exhausted first.
    fn read_fragment(&mut self) -> Result<Option<Fragment>, ArrowError> {
        let Columns { packed_layout, ipc_layout, .. } = &*self.columns;
        if let Some(&first_byte) = self.input.first() {
            let parser = self.block.get_or_insert_with(|| match first_byte {
                MAGIC => BlockParser::Packed(ChunkAssembler::default()),
                _ => BlockParser::Ipc(StreamDecoder::new()),
            });
            let fragment = match parser {
                BlockParser::Packed(assembler) => assembler
                    .read_chunk(&mut self.input, packed_layout.chunk_type_hash)?
                    .map(|chunk| Fragment::from_chunk(packed_layout.clone(), chunk))
                    .transpose()?,
                BlockParser::Ipc(decoder) => ipc_layout
                    .unpacked
                    .decode_next_batch(decoder, &mut self.input)?
                    .map(|batch| Fragment::from_batch(ipc_layout.clone(), batch)),
            };
            if fragment.is_some() {
                return Ok(fragment);
            }
        }
        if self.input.capacity() > 0 {
            self.input = Buffer::default();
        }
        if std::mem::take(&mut self.ends_block) {
            self.finish_block()?;
        }
        Ok(None)
    }

    fn finish_block(&mut self) -> Result<(), ArrowError> {
        let reason = match self.block.take() {
            Some(BlockParser::Packed(assembler)) if assembler.is_between_chunks() => return Ok(()),
            Some(BlockParser::Ipc(decoder)) if decoder.is_finished() => return Ok(()),
            Some(BlockParser::Packed(_)) => "a block ends inside a packed chunk",
            Some(BlockParser::Ipc(_)) | None => "a block's IPC stream has no end-of-stream marker",
        };
        Err(ArrowError::ParseError(reason.into()))
    }

    /// Reserves memory for the fragments and for decoding them. Returns `false` if the pool denies it.
    fn try_reserve(&mut self) -> bool {
        let required_bytes = self.joiner.memory_size() + LIVE_BATCH_COUNT * self.joiner.decoded_size();
        let create_reservation = || Reservation::new(self.memory_pool.clone(), 0, 0);
        required_bytes <= UNRESERVED_BYTES
            || self.reservation.get_or_insert_with(create_reservation).try_reserve(required_bytes)
    }

    fn emit_batch(&mut self, output: &mut VecDeque<RecordBatch>) -> Result<()> {
        let input_size = self.input.capacity() + self.joiner.memory_size();
        let start = output.len();
        self.joiner.emit_batch(output).map_err(ShuffleError::record("decode"))?;
        let columns = output.range(start..).flat_map(RecordBatch::columns);
        let output_size: usize = columns.map(|column| column.get_buffer_memory_size()).sum();
        self.metrics.output_bytes += output_size as u64;
        self.metrics.peak_memory = self.metrics.peak_memory.max((input_size + output_size) as u64);
        self.reservation = None;
        // The remaining rows wait for the next fragment even if this is denied.
        self.try_reserve();
        Ok(())
    }
}
