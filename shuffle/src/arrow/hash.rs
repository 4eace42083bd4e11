//! Spark SQL's hash of Arrow columns.
//!
//! A value is converted to Spark's representation of its type first, so the hash does not depend on the unit,
//! width or encoding of the column. Types that Spark lacks are converted to the type that holds all their
//! values.

use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{
    Array, ArrayAccessor, ArrowPrimitiveType, OffsetSizeTrait, RecordBatch, downcast_dictionary_array,
    downcast_run_array, new_empty_array,
};
use arrow_buffer::{ArrowNativeType, i256};
use arrow_schema::{ArrowError, DataType, IntervalUnit, TimeUnit};

use crate::partition::Murmur3;

/// Spark hashes decimals up to this precision as longs, and others as bytes.
const MAX_LONG_PRECISION: u8 = 18;
const MILLISECONDS_PER_DAY: i64 = 86_400_000;

type BoxedHasher<'a> = Box<dyn ColumnHasher + 'a>;

/// Returns the partition of each row of `batch`, by the hash of the columns at `key_indexes`.
pub(super) fn compute_partitions(
    batch: &RecordBatch,
    key_indexes: &[usize],
    partition_count: u32,
) -> Result<Vec<u32>, ArrowError> {
    let mut hashes = vec![Murmur3::new(); batch.num_rows()];
    for &key_index in key_indexes {
        create_hasher(batch.column(key_index))?.hash_all_rows(&mut hashes);
    }
    Ok(hashes.into_iter().map(|hash| hash.partition(partition_count)).collect())
}

/// Returns an error if a column of `data_type` cannot be a key.
pub(super) fn check_key_type(data_type: &DataType) -> Result<(), ArrowError> {
    create_hasher(&new_empty_array(data_type)).map(drop)
}

/// Adds the values of one array to hashes. The provided methods call `hash_row` without dynamic dispatch.
trait ColumnHasher {
    fn hash_row(&self, hash: Murmur3, row: usize) -> Murmur3;

    /// Adds the values in `rows` to one hash.
    fn hash_range(&self, hash: Murmur3, rows: Range<usize>) -> Murmur3 {
        rows.fold(hash, |hash, row| self.hash_row(hash, row))
    }

    /// Adds each value to the hash with the same index.
    fn hash_all_rows(&self, hashes: &mut [Murmur3]) {
        for (row, hash) in hashes.iter_mut().enumerate() {
            *hash = self.hash_row(*hash, row);
        }
    }
}

impl<F: Fn(Murmur3, usize) -> Murmur3> ColumnHasher for F {
    #[inline]
    fn hash_row(&self, hash: Murmur3, row: usize) -> Murmur3 {
        self(hash, row)
    }
}

fn create_hasher(array: &dyn Array) -> Result<BoxedHasher<'_>, ArrowError> {
    use TimeUnit::{Microsecond, Millisecond, Nanosecond, Second};
    let hash_str = |hash: Murmur3, value: &str| hash.bytes(value.as_bytes());
    Ok(match array.data_type() {
        DataType::Null => Box::new(|hash, _row| hash),
        DataType::Boolean => hash_values(array.as_boolean(), |hash, value| hash.int(value.into())),
        DataType::Int8 => hash_as_int::<Int8Type>(array, i32::from),
        DataType::Int16 => hash_as_int::<Int16Type>(array, i32::from),
        DataType::Int32 => hash_as_int::<Int32Type>(array, i32::from),
        DataType::Int64 => hash_as_long::<Int64Type>(array, i64::from),
        // Spark reads Parquet's unsigned integers as short, int, long and decimal(20, 0).
        DataType::UInt8 => hash_as_int::<UInt8Type>(array, i32::from),
        DataType::UInt16 => hash_as_int::<UInt16Type>(array, i32::from),
        DataType::UInt32 => hash_as_long::<UInt32Type>(array, i64::from),
        DataType::UInt64 => hash_as_big_integer::<UInt64Type>(array, |value| i128::from(value).into()),
        DataType::Float16 => {
            hash_values(array.as_primitive::<Float16Type>(), |hash, value| hash.float(value.into()))
        }
        DataType::Float32 => hash_values(array.as_primitive::<Float32Type>(), Murmur3::float),
        DataType::Float64 => hash_values(array.as_primitive::<Float64Type>(), Murmur3::double),

        DataType::Decimal32(..) => hash_as_long::<Decimal32Type>(array, i64::from),
        DataType::Decimal64(..) => hash_as_long::<Decimal64Type>(array, i64::from),
        DataType::Decimal128(..=MAX_LONG_PRECISION, _) => {
            hash_as_long::<Decimal128Type>(array, |value| value as i64)
        }
        DataType::Decimal256(..=MAX_LONG_PRECISION, _) => {
            hash_as_long::<Decimal256Type>(array, |value| value.as_i128() as i64)
        }
        DataType::Decimal128(..) => hash_as_big_integer::<Decimal128Type>(array, i256::from_i128),
        DataType::Decimal256(..) => hash_as_big_integer::<Decimal256Type>(array, |value| value),

        // Dates are days. Timestamps and durations are microseconds, and times are nanoseconds. Values
        // outside Spark's range wrap around, which gives the same result in every unit.
        DataType::Date32 => hash_as_int::<Date32Type>(array, i32::from),
        DataType::Date64 => {
            hash_as_int::<Date64Type>(array, |value| value.div_euclid(MILLISECONDS_PER_DAY) as i32)
        }
        DataType::Timestamp(Second, _) => hash_scaled::<TimestampSecondType, 1_000_000>(array),
        DataType::Timestamp(Millisecond, _) => hash_scaled::<TimestampMillisecondType, 1000>(array),
        DataType::Timestamp(Microsecond, _) => hash_scaled::<TimestampMicrosecondType, 1>(array),
        DataType::Timestamp(Nanosecond, _) => {
            hash_as_long::<TimestampNanosecondType>(array, |value| value.div_euclid(1000))
        }
        DataType::Duration(Second) => hash_scaled::<DurationSecondType, 1_000_000>(array),
        DataType::Duration(Millisecond) => hash_scaled::<DurationMillisecondType, 1000>(array),
        DataType::Duration(Microsecond) => hash_scaled::<DurationMicrosecondType, 1>(array),
        DataType::Duration(Nanosecond) => hash_as_long::<DurationNanosecondType>(array, |value| value / 1000),
        DataType::Time32(Second) => hash_scaled::<Time32SecondType, 1_000_000_000>(array),
        DataType::Time32(Millisecond) => hash_scaled::<Time32MillisecondType, 1_000_000>(array),
        DataType::Time64(Microsecond) => hash_scaled::<Time64MicrosecondType, 1000>(array),
        DataType::Time64(Nanosecond) => hash_scaled::<Time64NanosecondType, 1>(array),
        DataType::Interval(IntervalUnit::YearMonth) => hash_as_int::<IntervalYearMonthType>(array, i32::from),
        DataType::Interval(IntervalUnit::DayTime) => {
            hash_values(array.as_primitive::<IntervalDayTimeType>(), |hash, value| {
                hash.interval(0, value.days, i64::from(value.milliseconds) * 1000)
            })
        }
        DataType::Interval(IntervalUnit::MonthDayNano) => {
            hash_values(array.as_primitive::<IntervalMonthDayNanoType>(), |hash, value| {
                hash.interval(value.months, value.days, value.nanoseconds / 1000)
            })
        }

        DataType::Utf8 => hash_values(array.as_string::<i32>(), hash_str),
        DataType::LargeUtf8 => hash_values(array.as_string::<i64>(), hash_str),
        DataType::Utf8View => hash_values(array.as_string_view(), hash_str),
        DataType::Binary => hash_values(array.as_binary::<i32>(), Murmur3::bytes),
        DataType::LargeBinary => hash_values(array.as_binary::<i64>(), Murmur3::bytes),
        DataType::BinaryView => hash_values(array.as_binary_view(), Murmur3::bytes),
        DataType::FixedSizeBinary(_) => hash_values(array.as_fixed_size_binary(), Murmur3::bytes),
        _ => return create_nested_hasher(array),
    })
}

fn create_nested_hasher(array: &dyn Array) -> Result<BoxedHasher<'_>, ArrowError> {
    match array.data_type() {
        DataType::Struct(_) => {
            let columns = array.as_struct().columns().iter();
            let fields: Vec<_> = columns.map(|column| create_hasher(column)).collect::<Result<_, _>>()?;
            Ok(skip_nulls(array, move |hash, row| {
                fields.iter().fold(hash, |hash, field| field.hash_row(hash, row))
            }))
        }
        DataType::List(_) => hash_lists::<i32>(array),
        DataType::LargeList(_) => hash_lists::<i64>(array),
        DataType::ListView(_) => hash_list_views::<i32>(array),
        DataType::LargeListView(_) => hash_list_views::<i64>(array),
        DataType::FixedSizeList(_, len) => {
            let len = len.as_usize();
            hash_child_ranges(array, array.as_fixed_size_list().values(), move |row| {
                row * len..(row + 1) * len
            })
        }
        _ => downcast_dictionary_array! {
            array => {
                let values = create_hasher(array.values())?;
                let keys = array.keys().values();
                Ok(skip_nulls(array, move |hash, row| values.hash_row(hash, keys[row].as_usize())))
            },
            _ => downcast_run_array! {
                array => {
                    let values = create_hasher(array.values())?;
                    Ok(skip_nulls(array, move |hash, row| values.hash_row(hash, array.get_physical_index(row))))
                },
                // Spark does not hash maps, and has no unions.
                data_type => Err(ArrowError::SchemaError(format!(
                    "type {data_type} is not supported in a key: compute the partitions and call `write_to`"
                ))),
            },
        },
    }
}

/// Returns a hasher that calls `hash_row` for the valid rows of `array`. A null leaves the hash unchanged.
fn skip_nulls<'a>(array: &dyn Array, hash_row: impl Fn(Murmur3, usize) -> Murmur3 + 'a) -> BoxedHasher<'a> {
    match array.nulls().cloned() {
        None => Box::new(hash_row),
        Some(nulls) => {
            Box::new(move |hash, row| if nulls.is_valid(row) { hash_row(hash, row) } else { hash })
        }
    }
}

fn hash_values<'a, A: Array>(
    array: &'a A,
    hash_value: impl Fn(Murmur3, <&'a A as ArrayAccessor>::Item) -> Murmur3 + 'a,
) -> BoxedHasher<'a>
where
    &'a A: ArrayAccessor,
{
    skip_nulls(array, move |hash, row| hash_value(hash, ArrayAccessor::value(&array, row)))
}

fn hash_as_int<T: ArrowPrimitiveType>(
    array: &dyn Array,
    convert: impl Fn(T::Native) -> i32 + 'static,
) -> BoxedHasher<'_> {
    hash_values(array.as_primitive::<T>(), move |hash, value| hash.int(convert(value)))
}

fn hash_as_long<T: ArrowPrimitiveType>(
    array: &dyn Array,
    convert: impl Fn(T::Native) -> i64 + 'static,
) -> BoxedHasher<'_> {
    hash_values(array.as_primitive::<T>(), move |hash, value| hash.long(convert(value)))
}

fn hash_scaled<T: ArrowPrimitiveType<Native: Into<i64>>, const FACTOR: i64>(
    array: &dyn Array,
) -> BoxedHasher<'_> {
    hash_as_long::<T>(array, |value| value.into().wrapping_mul(FACTOR))
}

/// Hashes the bytes of Java's `BigInteger.toByteArray`: the shortest big-endian two's complement
/// representation.
fn hash_as_big_integer<T: ArrowPrimitiveType>(
    array: &dyn Array,
    convert: impl Fn(T::Native) -> i256 + 'static,
) -> BoxedHasher<'_> {
    hash_values(array.as_primitive::<T>(), move |hash, value| {
        let value = convert(value);
        let sign_bit_count =
            if value.is_negative() { (!value).leading_zeros() } else { value.leading_zeros() };
        hash.bytes(&value.to_be_bytes()[(sign_bit_count as usize - 1) / 8..])
    })
}

fn hash_lists<O: OffsetSizeTrait>(array: &dyn Array) -> Result<BoxedHasher<'_>, ArrowError> {
    let lists = array.as_list::<O>();
    let offsets = lists.value_offsets();
    hash_child_ranges(array, lists.values(), move |row| offsets[row].as_usize()..offsets[row + 1].as_usize())
}

fn hash_list_views<O: OffsetSizeTrait>(array: &dyn Array) -> Result<BoxedHasher<'_>, ArrowError> {
    let lists = array.as_list_view::<O>();
    hash_child_ranges(array, lists.values(), move |row| {
        let start = lists.value_offset(row).as_usize();
        start..start + lists.value_size(row).as_usize()
    })
}

/// Hashes each row of `array` as the range of `elements` that `get_range` returns for it.
fn hash_child_ranges<'a>(
    array: &dyn Array,
    elements: &'a dyn Array,
    get_range: impl Fn(usize) -> Range<usize> + 'a,
) -> Result<BoxedHasher<'a>, ArrowError> {
    let elements = create_hasher(elements)?;
    Ok(skip_nulls(array, move |hash, row| elements.hash_range(hash, get_range(row))))
}
