//! The Arrow writer's buffer. Rows stay uncompressed while that gives larger chunks and memory is available.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::RecordBatch;

use super::batches::BATCH_ROWS;
use super::encode::{Destination, EncodingHistory, RowEncoder};
use super::layout::Layout;
use super::size::estimate_used_size;
use super::stage::Stage;
use crate::error::{Result, ShuffleError};
use crate::spill::{BlockEncoder, BlockSink, Spillable, Spiller};
use crate::write::BlockBuffer;

/// The approximate limit on the data that is copied between two checks of the memory budget.
const MAX_SLICE_BYTES: usize = 2 << 20;
/// The limit on the packed columns of one row, which keeps the offsets in a chunk within 32 bits.
const MAX_ROW_BYTES: usize = 2000 << 20;
/// Prevents a spill for each chunk if another task has taken the memory that the first spill released.
const MIN_SPILL_BYTES: usize = 1 << 20;

pub(super) struct ArrowBuffer {
    layout: Arc<Layout>,
    stage: Stage,
    /// The compressed rows, which precede those of `stage`.
    blocks: BlockBuffer,
    history: EncodingHistory,
}

/// Rows of a batch that have been measured, and are within the limit on a row's size.
pub(super) struct MeasuredRows {
    rows: Range<usize>,
    /// An upper bound of the decoded size of the packed columns.
    packed_size: usize,
}

impl ArrowBuffer {
    /// The memory use of an empty partition.
    pub(super) const BYTES_PER_PARTITION: usize =
        BlockBuffer::BYTES_PER_PARTITION + Stage::BYTES_PER_PARTITION;

    pub(super) fn new(layout: Arc<Layout>, partition_count: u32) -> Self {
        let stage = Stage::new(layout.clone(), partition_count);
        Self { layout, stage, blocks: BlockBuffer::new(partition_count), history: EncodingHistory::default() }
    }

    /// Divides `batch` into slices, so that the budget holds for any size. Rejects a row over the limit.
    pub(super) fn plan_slices(&self, batch: &RecordBatch) -> Result<Vec<MeasuredRows>> {
        let mut slices = Vec::new();
        self.add_slices(batch, 0..batch.num_rows(), self.choose_slice_rows(batch), &mut slices)?;
        Ok(slices)
    }

    /// Adds the `slices` of `batch`, whose rows belong to `partitions`.
    pub(super) fn insert_slices(
        &mut self,
        spiller: &mut Spiller,
        partitions: &[u32],
        batch: &RecordBatch,
        slices: Vec<MeasuredRows>,
    ) -> Result<()> {
        for MeasuredRows { rows, packed_size } in slices {
            self.stage
                .append(partitions, batch, rows, packed_size)
                .map_err(ShuffleError::record("encode"))?;
            if !spiller.try_reserve_used(self.memory_size())
                || !spiller.try_reserve(self.blocks.memory_size() + self.stage.max_size())
            {
                spiller.spill_early(self)?;
            } else if self.stage.is_at_limit() || self.should_compress(spiller) {
                self.compress_stage(spiller)?;
            }
        }
        Ok(())
    }

    /// Returns the number of rows of `batch` whose unpacked columns fit a slice on average.
    fn choose_slice_rows(&self, batch: &RecordBatch) -> usize {
        if batch.num_rows() <= 1 {
            return 1;
        }
        let sizes = self.layout.unpacked_indexes.iter().map(|&index| estimate_used_size(batch.column(index)));
        let row_size = sizes.sum::<usize>() / batch.num_rows();
        (MAX_SLICE_BYTES / row_size.max(1)).clamp(1, BATCH_ROWS)
    }

    /// Divides `rows` of `batch` into `slices` of at most `slice_rows`, and divides those that are too large again.
    fn add_slices(
        &self,
        batch: &RecordBatch,
        rows: Range<usize>,
        slice_rows: usize,
        slices: &mut Vec<MeasuredRows>,
    ) -> Result<()> {
        for start in rows.clone().step_by(slice_rows) {
            let rows = start..rows.end.min(start + slice_rows);
            let packed_size = self.layout.measure_packed_rows(batch, &rows);
            if packed_size > MAX_SLICE_BYTES && rows.len() > 1 {
                let smaller_slice_rows = rows.len() / (packed_size / MAX_SLICE_BYTES + 1);
                self.add_slices(batch, rows, smaller_slice_rows.max(1), slices)?;
            } else if packed_size > MAX_ROW_BYTES {
                return Err(ShuffleError::Invalid(format!(
                    "row {start} has {packed_size} bytes, maximum {MAX_ROW_BYTES}"
                )));
            } else {
                slices.push(MeasuredRows { rows, packed_size });
            }
        }
        Ok(())
    }

    /// The stage and its blocks are in memory together, so the stage is compressed shortly before they would
    /// not fit. If it is still too small then, it fills the memory and is spilled directly.
    fn should_compress(&self, spiller: &mut Spiller) -> bool {
        let stage_size = self.stage.max_size() + self.stage.buffered_size();
        let required_size = self.blocks.memory_size() + stage_size;
        let headroom = stage_size / 8 + 2 * MAX_SLICE_BYTES;
        self.stage.has_min_size()
            && spiller.try_reserve(required_size)
            && (self.stage.is_full() || !spiller.try_reserve(required_size + headroom))
    }

    fn compress_stage(&mut self, spiller: &mut Spiller) -> Result<()> {
        let stage_size = self.stage.peak_size();
        let sorted_rows = self.stage.take_sorted();
        let layout = self.layout.clone();
        let mut row_encoder = RowEncoder::new(&layout, &sorted_rows);
        for partition in 0..sorted_rows.partition_count() {
            let mut rows = sorted_rows.get_rows(partition);
            while !rows.is_empty() {
                let Self { history, blocks, .. } = self;
                let destination =
                    Destination { partition, history, encoder: &mut spiller.encoder, sink: blocks };
                row_encoder.write_next_rows(&mut rows, destination)?;
                // The blocks can be much larger than the rows, since each chunk gets its own copy of shared values.
                let blocks_size = self.blocks.memory_size();
                if !spiller.try_reserve_used(blocks_size + stage_size) && blocks_size >= MIN_SPILL_BYTES {
                    spiller.spill_early(self)?;
                }
            }
        }
        Ok(())
    }
}

impl Spillable for ArrowBuffer {
    fn memory_size(&self) -> usize {
        self.blocks.memory_size() + self.stage.peak_size()
    }

    fn drain(&mut self, encoder: &mut BlockEncoder, sink: &mut dyn BlockSink) -> Result<()> {
        let sorted_rows = self.stage.take_sorted();
        let mut row_encoder = RowEncoder::new(&self.layout, &sorted_rows);
        self.blocks.drain(sink, |partition, sink| {
            let mut rows = sorted_rows.get_rows(partition);
            while !rows.is_empty() {
                let destination = Destination { partition, history: &mut self.history, encoder, sink };
                row_encoder.write_next_rows(&mut rows, destination)?;
            }
            Ok(())
        })
    }
}
