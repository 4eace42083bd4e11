//! The `Arrow` format type, and its writer's methods.

use std::fmt;
use std::sync::Arc;

use arrow_array::RecordBatch;

use super::batches::BATCH_ROWS;
use super::buffer::ArrowBuffer;
use super::columns::Columns;
use super::hash;
use super::read::ArrowDecoder;
use crate::dependency::Envelope;
use crate::error::{Result, ShuffleError};
use crate::format::{Format, FormatFactory};
use crate::read::BatchDecoder;
use crate::resources::TaskResources;
use crate::spill::{BlockSink, Spiller};
use crate::write::{MapAttempt, ShuffleWriter, WriteBuffer};

/// The format of Arrow [`RecordBatch`]es. Requires the `arrow` feature.
pub struct Arrow {
    columns: Arc<Columns>,
    buffer: ArrowBuffer,
}

impl Format for Arrow {
    type Batch = RecordBatch;
}

impl WriteBuffer for Arrow {
    fn write_output(&mut self, spiller: &mut Spiller, sink: &mut dyn BlockSink) -> Result<()> {
        spiller.concatenate(&mut self.buffer, sink)
    }
}

impl fmt::Debug for Arrow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arrow").finish_non_exhaustive()
    }
}

/// How the writers of an Arrow shuffle store its blocks. Readers accept both, whichever is set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ArrowEncoding {
    /// Bit-packed integers and dictionary-encoded strings. The faster and smaller encoding, which only this
    /// crate reads.
    #[default]
    Packed,
    /// Each block decompresses to a standard Arrow IPC stream, which other libraries such as pyarrow can read.
    Ipc,
}

#[derive(Clone)]
pub(crate) struct ArrowFactory {
    pub(crate) columns: Arc<Columns>,
    pub(crate) encoding: ArrowEncoding,
    /// The number of rows in a reader's batches.
    pub(crate) batch_rows: usize,
}

impl ArrowFactory {
    pub(crate) fn new(columns: Columns) -> Self {
        Self { columns: Arc::new(columns), encoding: ArrowEncoding::default(), batch_rows: BATCH_ROWS }
    }

    /// Returns the bytes before and after the contents of each block.
    pub(crate) fn create_envelope(&self) -> Envelope {
        match self.encoding {
            ArrowEncoding::Packed => Envelope::default(),
            ArrowEncoding::Ipc => self.columns.create_ipc_envelope(),
        }
    }
}

impl FormatFactory<Arrow> for ArrowFactory {
    fn create_writer(&self, attempt: MapAttempt) -> Result<ShuffleWriter<Arrow>> {
        let layout = match self.encoding {
            ArrowEncoding::Packed => &self.columns.packed_layout,
            ArrowEncoding::Ipc => &self.columns.ipc_layout,
        };
        let buffer = ArrowBuffer::new(layout.clone(), attempt.context.dependency.partition_count);
        let format = Arrow { columns: self.columns.clone(), buffer };
        ShuffleWriter::new(attempt, format, ArrowBuffer::BYTES_PER_PARTITION)
            .map(ShuffleWriter::with_partition_stats)
    }

    fn create_decoder(&self, resources: &TaskResources) -> Box<dyn BatchDecoder<RecordBatch>> {
        Box::new(ArrowDecoder::new(self.columns.clone(), self.batch_rows, resources.memory_pool.clone()))
    }
}

impl ShuffleWriter<Arrow> {
    /// Adds each row of `batch` to the partition of its keys.
    ///
    /// # Errors
    ///
    /// [`ShuffleError::Invalid`] if `batch` does not match the schema, has a row over 2,000 MiB, or the
    /// shuffle has no key columns.
    /// [`ShuffleError::Record`] if a key cannot be hashed. A failure to encode or spill poisons the writer.
    pub fn write(&mut self, batch: &RecordBatch) -> Result<(), ShuffleError> {
        let columns = &self.task.buffer()?.columns;
        columns.check_batch(batch)?;
        if columns.key_indexes.is_empty() {
            return Err(ShuffleError::Invalid("the shuffle has no key columns: call `write_to`".into()));
        }
        let partitions =
            hash::compute_partitions(batch, &columns.key_indexes, self.task.dependency().partition_count);
        self.insert_batch(&partitions.map_err(ShuffleError::record("partition"))?, batch)
    }

    /// Adds each row of `batch` to the partition at the same index in `partitions`.
    ///
    /// # Errors
    ///
    /// [`ShuffleError::Invalid`] if `batch` does not match the schema or has a row over 2,000 MiB, or if
    /// `partitions` has the wrong length or a value out of range. A failure to encode or spill poisons the writer.
    pub fn write_to(&mut self, partitions: &[u32], batch: &RecordBatch) -> Result<(), ShuffleError> {
        self.task.buffer()?.columns.check_batch(batch)?;
        if partitions.len() != batch.num_rows() {
            return Err(ShuffleError::Invalid(format!(
                "expected {} partition ids, one for each row, got {}",
                batch.num_rows(),
                partitions.len()
            )));
        }
        self.task.check_partition(partitions.iter().copied().max().unwrap_or(0))?;
        self.insert_batch(partitions, batch)
    }

    fn insert_batch(&mut self, partitions: &[u32], batch: &RecordBatch) -> Result<()> {
        let row_count = partitions.len() as u64;
        let slices = self.task.buffer()?.buffer.plan_slices(batch)?;
        self.task.insert_records(row_count, |format, spiller| {
            format.buffer.insert_slices(spiller, partitions, batch, slices)
        })?;
        super::statistics::count_rows(&mut self.task.partition_stats, partitions, batch);
        Ok(())
    }
}
