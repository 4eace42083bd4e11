//! Keys and values as bytes.

use super::factory::{ByteKeys, Format};
use super::record::RecordFormat;
use crate::error::{Result, ShuffleError};
use crate::records::{Framing, Piece, Record};
use crate::write::{RecordWriteBuffer, ShuffleWriter};

/// The format of keys and values as borrowed bytes. Each record is stored after two varint lengths.
#[derive(Debug)]
pub struct Pairs(RecordWriteBuffer);

impl Format for Pairs {
    type Batch = PairBatch;
}

impl ByteKeys for Pairs {}

impl RecordFormat for Pairs {
    fn from_buffer(buffer: RecordWriteBuffer) -> Self {
        Self(buffer)
    }

    #[inline]
    fn buffer_mut(&mut self) -> &mut RecordWriteBuffer {
        &mut self.0
    }

    fn decode_piece(piece: Piece) -> Result<PairBatch> {
        Ok(PairBatch(piece))
    }
}

impl ShuffleWriter<Pairs> {
    /// Adds `key` and `value` to the partition of `key`.
    ///
    /// # Errors
    ///
    /// [`ShuffleError::Record`] if the partitioner rejects `key`, and the errors of
    /// [`write_to`](Self::write_to).
    #[inline]
    pub fn write(&mut self, key: &[u8], value: &[u8]) -> Result<(), ShuffleError> {
        self.task.write_record(Record { key, value })
    }

    /// Adds `key` and `value` to `partition`.
    ///
    /// # Errors
    ///
    /// [`ShuffleError::Invalid`] if `partition` is out of range or the record exceeds 2 GiB. A failure to
    /// combine or spill poisons the writer.
    #[inline]
    pub fn write_to(&mut self, partition: u32, key: &[u8], value: &[u8]) -> Result<(), ShuffleError> {
        self.task.write_record_to(partition, Record { key, value })
    }
}

/// One or more keys and values in one buffer.
#[derive(Clone, Debug)]
pub struct PairBatch(Piece);

#[expect(clippy::len_without_is_empty, reason = "a batch is never empty")]
impl PairBatch {
    /// Returns each key with its value, or with its combiner if the shuffle aggregates.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.0.iter_records(Framing::Pairs).map(|record| (record.key, record.value))
    }

    /// Returns the number of records.
    pub fn len(&self) -> usize {
        self.0.record_count
    }
}
