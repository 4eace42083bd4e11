//! The code shared by the formats that write one framed record at a time.

use super::factory::{Format, FormatFactory};
use crate::error::{Result, ShuffleError};
use crate::read::{BatchDecoder, PieceDecoder};
use crate::records::{Piece, Record};
use crate::resources::TaskResources;
use crate::spill::{BlockSink, Spiller};
use crate::write::{MapAttempt, MapTask, RecordWriteBuffer, ShuffleWriter, WriteBuffer};

/// A format that wraps a [`RecordWriteBuffer`], and decodes each piece into one batch.
pub(crate) trait RecordFormat: Format + Sized {
    fn from_buffer(buffer: RecordWriteBuffer) -> Self;

    fn buffer_mut(&mut self) -> &mut RecordWriteBuffer;

    fn decode_piece(piece: Piece) -> Result<Self::Batch>;
}

/// The factory of every [`RecordFormat`].
pub(crate) struct RecordFactory;

impl<F: RecordFormat> FormatFactory<F> for RecordFactory {
    fn create_writer(&self, attempt: MapAttempt) -> Result<ShuffleWriter<F>> {
        let buffer = RecordWriteBuffer::new(&attempt);
        let bytes_per_partition = buffer.bytes_per_partition();
        ShuffleWriter::new(attempt, F::from_buffer(buffer), bytes_per_partition)
    }

    fn create_decoder(&self, _resources: &TaskResources) -> Box<dyn BatchDecoder<F::Batch>> {
        Box::new(PieceDecoder(F::decode_piece))
    }
}

impl<F: RecordFormat> WriteBuffer for F {
    fn write_output(&mut self, spiller: &mut Spiller, sink: &mut dyn BlockSink) -> Result<()> {
        self.buffer_mut().write_output(spiller, sink)
    }
}

impl<F: RecordFormat> MapTask<F> {
    /// Adds `record` to the partition of its key.
    #[inline]
    pub(super) fn write_record(&mut self, record: Record<'_>) -> Result<()> {
        let partition = self.dependency().partitioner.partition(record.key);
        self.write_record_to(partition.map_err(ShuffleError::record("partition"))?, record)
    }

    #[inline]
    pub(super) fn write_record_to(&mut self, partition: u32, record: Record<'_>) -> Result<()> {
        self.check_partition(partition)?;
        record.check_len()?;
        self.insert_records(1, |format, spiller| format.buffer_mut().insert(spiller, partition, record))
    }
}
