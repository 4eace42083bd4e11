//! Spark SQL's hash partitioning of `UnsafeRow`s.

use super::murmur3::Murmur3;
use super::partitioner::Partitioner;
use crate::error::BoxError;

/// A key column of an `UnsafeRow`: its type, and the index of its field.
///
/// Arrays and structs are not supported. Hash those with [`Murmur3`], and use `write_to`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SqlColumn {
    /// A boolean or a byte.
    Byte(usize),
    /// A short.
    Short(usize),
    /// An int, a date or a year-month interval.
    Int(usize),
    /// A long, a timestamp, a time, a day-time interval, or a decimal of up to 18 digits.
    Long(usize),
    /// A string in the default collation, binary, or a decimal of more than 18 digits.
    Bytes(usize),
    /// A float. Both zeros have one hash, and so do all NaNs.
    Float(usize),
    /// A double. Both zeros have one hash, and so do all NaNs.
    Double(usize),
    /// A calendar interval of months, days and microseconds.
    Interval(usize),
}

/// Assigns each `UnsafeRow` to the partition that Spark's `repartition(n, columns)` would. For
/// [`Rows`](crate::Rows).
#[derive(Clone, Debug)]
pub struct SqlPartitioner {
    partition_count: u32,
    field_count: usize,
    columns: Vec<SqlColumn>,
}

impl SqlPartitioner {
    /// Creates a partitioner that assigns rows of `field_count` fields to `partition_count` partitions by the
    /// hash of `columns`.
    pub fn new(partition_count: u32, field_count: usize, columns: impl Into<Vec<SqlColumn>>) -> Self {
        Self { partition_count, field_count, columns: columns.into() }
    }

    /// Returns `None` if a key column is out of the bounds of `row`.
    #[inline]
    fn hash_row(&self, row: &[u8]) -> Option<Murmur3> {
        use SqlColumn::{Byte, Bytes, Double, Float, Int, Interval, Long, Short};
        let (null_bitmap, slots) = row.split_at_checked(self.field_count.div_ceil(64) * 8)?;
        let slots = slots.as_chunks().0.get(..self.field_count)?;
        self.columns.iter().try_fold(Murmur3::new(), |hash, &column| {
            let (Byte(index) | Short(index) | Int(index) | Long(index) | Bytes(index) | Float(index)
            | Double(index) | Interval(index)) = column;
            let slot = u64::from_le_bytes(*slots.get(index)?);
            if null_bitmap[index / 8] >> (index % 8) & 1 == 1 {
                return Some(hash);
            }
            Some(match column {
                Byte(_) => hash.int((slot as i8).into()),
                Short(_) => hash.int((slot as i16).into()),
                Int(_) => hash.int(slot as i32),
                Long(_) => hash.long(slot.cast_signed()),
                Float(_) => hash.float(f32::from_bits(slot as u32)),
                Double(_) => hash.double(f64::from_bits(slot)),
                Bytes(_) => hash.bytes(get_variable_length_value(row, slot)?),
                Interval(_) => {
                    let fields = i128::from_le_bytes(*get_variable_length_value(row, slot)?.first_chunk()?);
                    hash.interval(fields as i32, (fields >> 32) as i32, (fields >> 64) as i64)
                }
            })
        })
    }
}

/// Returns the bytes of `row` whose offset is in the high half of `slot`, and whose length is in the low
/// half.
#[inline]
fn get_variable_length_value(row: &[u8], slot: u64) -> Option<&[u8]> {
    row.get((slot >> 32) as usize..)?.get(..slot as u32 as usize)
}

impl Partitioner for SqlPartitioner {
    fn partitions(&self) -> u32 {
        self.partition_count
    }

    fn partition(&self, row: &[u8]) -> Result<u32, BoxError> {
        match self.hash_row(row) {
            Some(hash) if self.partition_count > 0 => Ok(hash.partition(self.partition_count)),
            _ => Err(format!("a row of {} bytes is not a valid UnsafeRow for {self:?}", row.len()).into()),
        }
    }
}
