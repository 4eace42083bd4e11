//! Rows in Spark SQL's framing.

use super::factory::{ByteKeys, Format};
use super::record::RecordFormat;
use crate::error::{Result, ShuffleError};
use crate::records::{Framing, Piece, Record};
use crate::write::{RecordWriteBuffer, ShuffleWriter};

/// The format of rows as Spark SQL stores them: a big-endian 32-bit length, then the row.
///
/// A row is its own key: partitioners and key orders receive the entire row.
#[derive(Debug)]
pub struct Rows(RecordWriteBuffer);

impl Format for Rows {
    type Batch = RowBatch;
}

impl ByteKeys for Rows {}

impl RecordFormat for Rows {
    fn from_buffer(buffer: RecordWriteBuffer) -> Self {
        Self(buffer)
    }

    #[inline]
    fn buffer_mut(&mut self) -> &mut RecordWriteBuffer {
        &mut self.0
    }

    fn decode_piece(piece: Piece) -> Result<RowBatch> {
        Ok(RowBatch(piece))
    }
}

impl ShuffleWriter<Rows> {
    /// Adds `row` to the partition that the partitioner returns for it.
    ///
    /// # Errors
    ///
    /// [`ShuffleError::Record`] if the partitioner rejects `row`, and the errors of
    /// [`write_to`](Self::write_to).
    #[inline]
    pub fn write(&mut self, row: &[u8]) -> Result<(), ShuffleError> {
        self.task.write_record(Record { key: row, value: &[] })
    }

    /// Adds `row` to `partition`.
    ///
    /// # Errors
    ///
    /// [`ShuffleError::Invalid`] if `partition` is out of range or `row` exceeds 2 GiB. A failure to spill
    /// poisons the writer.
    #[inline]
    pub fn write_to(&mut self, partition: u32, row: &[u8]) -> Result<(), ShuffleError> {
        self.task.write_record_to(partition, Record { key: row, value: &[] })
    }
}

/// One or more rows in one buffer.
#[derive(Clone, Debug)]
pub struct RowBatch(Piece);

#[expect(clippy::len_without_is_empty, reason = "a batch is never empty")]
impl RowBatch {
    /// Returns each row, without its length prefix.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter_records(Framing::Rows).map(|record| record.key)
    }

    /// Returns the number of rows.
    pub fn len(&self) -> usize {
        self.0.record_count
    }
}
