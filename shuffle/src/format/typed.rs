//! Keys and values of Rust types, through serde.

use std::marker::PhantomData;

use super::factory::Format;
use super::record::RecordFormat;
use crate::error::{Result, ShuffleError};
use crate::records::{EncodesAs, Framing, Piece, Serializable, decode};
use crate::write::{RecordWriteBuffer, ShuffleWriter};

/// The format of keys of type `K` with values of type `V`. Readers yield values of type `C`, which is the
/// combiner type if the shuffle aggregates.
///
/// See [`Serializable`] for the supported types.
#[derive(Debug)]
pub struct Typed<K, V, C = V> {
    buffer: RecordWriteBuffer,
    types: PhantomData<fn(K, V) -> C>,
}

impl<K: Serializable, V: Serializable, C: Serializable> Format for Typed<K, V, C> {
    type Batch = Vec<(K, C)>;
}

impl<K: Serializable, V: Serializable, C: Serializable> RecordFormat for Typed<K, V, C> {
    fn from_buffer(buffer: RecordWriteBuffer) -> Self {
        Self { buffer, types: PhantomData }
    }

    #[inline]
    fn buffer_mut(&mut self) -> &mut RecordWriteBuffer {
        &mut self.buffer
    }

    fn decode_piece(piece: Piece) -> Result<Vec<(K, C)>> {
        let mut batch = Vec::with_capacity(piece.record_count);
        for record in piece.iter_records(Framing::Pairs) {
            let key = decode(record.key).map_err(ShuffleError::record("decode"))?;
            let value = decode(record.value).map_err(ShuffleError::record("decode"))?;
            batch.push((key, value));
        }
        Ok(batch)
    }
}

impl<K: Serializable, V: Serializable, C: Serializable> ShuffleWriter<Typed<K, V, C>> {
    /// Adds `key` and `value` to the partition of `key`.
    ///
    /// # Errors
    ///
    /// [`ShuffleError::Record`] if the partitioner rejects `key`, and the errors of
    /// [`write_to`](Self::write_to).
    #[inline]
    pub fn write(
        &mut self,
        key: &(impl EncodesAs<K> + ?Sized),
        value: &(impl EncodesAs<V> + ?Sized),
    ) -> Result<(), ShuffleError> {
        self.task.write_record(self.record_encoder.encode::<K, V>(key, value)?)
    }

    /// Adds `key` and `value` to `partition`.
    ///
    /// # Errors
    ///
    /// [`ShuffleError::Record`] if `key` or `value` cannot be encoded. [`ShuffleError::Invalid`] if
    /// `partition` is out of range or the record exceeds 2 GiB. A failure to combine or spill poisons the
    /// writer.
    #[inline]
    pub fn write_to(
        &mut self,
        partition: u32,
        key: &(impl EncodesAs<K> + ?Sized),
        value: &(impl EncodesAs<V> + ?Sized),
    ) -> Result<(), ShuffleError> {
        self.task.write_record_to(partition, self.record_encoder.encode::<K, V>(key, value)?)
    }
}
