//! Encodes sorted rows as chunks or IPC batches, and compresses those into blocks.

use std::ops::Range;

use arrow_buffer::Buffer;

use super::batches::BATCH_ROWS;
use super::ipc::IpcEncoder;
use super::layout::Layout;
use super::packed::{ChunkWriter, SECTION_COUNT, Scratch};
use super::stage::SortedRows;
use crate::codec::CompressionHistory;
use crate::error::{Result, ShuffleError};
use crate::spill::{BlockEncoder, BlockSink};

/// A section or an IPC buffer of at least this size gets its own blocks. That avoids a copy, and allows it to
/// be stored if its kind of data does not compress.
const MIN_SEPARATE_SECTION_SIZE: usize = 1 << 10;
const MIN_SEPARATE_BUFFER_SIZE: usize = 8 << 10;

/// What a task has learned from encoding its earlier rows.
pub(super) struct EncodingHistory {
    /// The number of rows that are expected to fit a chunk.
    max_chunk_rows: usize,
    sections: [CompressionHistory; SECTION_COUNT],
    /// One for each separately compressed IPC buffer of a batch, in order.
    ipc_buffers: Vec<CompressionHistory>,
}

impl Default for EncodingHistory {
    fn default() -> Self {
        Self { max_chunk_rows: BATCH_ROWS, sections: Default::default(), ipc_buffers: Vec::new() }
    }
}

pub(super) struct RowEncoder<'a> {
    layout: &'a Layout,
    rows: &'a SortedRows,
    chunk: ChunkWriter,
    scratch: Scratch,
    ipc_encoder: IpcEncoder<'a>,
}

/// Where encoded rows go.
pub(super) struct Destination<'a> {
    pub(super) partition: u32,
    pub(super) history: &'a mut EncodingHistory,
    pub(super) encoder: &'a mut BlockEncoder,
    pub(super) sink: &'a mut dyn BlockSink,
}

impl<'a> RowEncoder<'a> {
    pub(super) fn new(layout: &'a Layout, rows: &'a SortedRows) -> Self {
        let ipc_encoder = IpcEncoder::new(&layout.unpacked);
        Self { layout, rows, chunk: ChunkWriter::default(), scratch: Scratch::default(), ipc_encoder }
    }

    /// Writes the first of `remaining_rows` as one chunk or IPC batch in complete blocks, and advances past
    /// them.
    pub(super) fn write_next_rows(
        &mut self,
        remaining_rows: &mut Range<usize>,
        destination: Destination<'_>,
    ) -> Result<()> {
        let max_unpacked_rows = self.rows.unpacked.as_ref().map_or(usize::MAX, |rows| rows.max_batch_rows);
        let max_rows = &mut destination.history.max_chunk_rows;
        // The chunks get equal sizes, so that the last is not tiny.
        let chunk_count = remaining_rows.len().div_ceil(max_unpacked_rows.min(*max_rows));
        let mut row_count = remaining_rows.len().div_ceil(chunk_count);
        let ipc_messages = loop {
            match self.encode_rows(remaining_rows.start..remaining_rows.start + row_count)? {
                Some(ipc_messages) => break ipc_messages,
                None => row_count = row_count.div_ceil(2),
            }
            *max_rows = row_count;
        };
        if 2 * row_count >= *max_rows && self.chunk.is_small() {
            *max_rows = BATCH_ROWS.min(2 * *max_rows);
        }
        remaining_rows.start += row_count;
        self.compress_rows(&ipc_messages, destination)
    }

    /// Writes the packed columns of `rows` to the chunk, and returns the IPC messages of the others. Returns
    /// `None` if the rows must be split.
    fn encode_rows(&mut self, rows: Range<usize>) -> Result<Option<Vec<Buffer>>> {
        self.chunk.start_chunk(rows.len());
        for column in &self.rows.packed {
            if column.write_rows(&mut self.chunk, &mut self.scratch, rows.clone()).is_err() {
                return Ok(None);
            }
        }
        let Some(unpacked) = &self.rows.unpacked else { return Ok(Some(Vec::new())) };
        match unpacked.gather_batch(rows.clone()) {
            // Fewer rows may fit 32-bit offsets, or one dictionary.
            Err(_) if rows.len() > 1 => Ok(None),
            batch => {
                let messages = batch.and_then(|batch| self.ipc_encoder.encode_batch(&batch));
                messages.map(Some).map_err(ShuffleError::record("encode"))
            }
        }
    }

    fn compress_rows(&mut self, ipc_messages: &[Buffer], destination: Destination<'_>) -> Result<()> {
        let Destination { partition, history, encoder, sink } = destination;
        if let Some(type_hash) = self.layout.chunk_type_hash {
            let sections = self.chunk.finish_chunk(type_hash, ipc_messages.iter().map(Buffer::len).sum());
            for (section, history) in sections.iter().zip(&mut history.sections) {
                if section.len() < MIN_SEPARATE_SECTION_SIZE {
                    encoder.write_bytes(sink, partition, section)?;
                } else {
                    encoder.write_column(sink, partition, section, history)?;
                }
            }
        }
        let mut history_index = 0;
        for buffer in ipc_messages {
            if buffer.len() < MIN_SEPARATE_BUFFER_SIZE {
                encoder.write_bytes(sink, partition, buffer)?;
                continue;
            }
            if history_index == history.ipc_buffers.len() {
                history.ipc_buffers.push(CompressionHistory::default());
            }
            encoder.write_column(sink, partition, buffer, &mut history.ipc_buffers[history_index])?;
            history_index += 1;
        }
        encoder.flush(sink)
    }
}
