//! Key values in Spark SQL and in each Arrow type that can hold them.
//!
//! The `spark` suite checks each expected hash against Spark, and the `shuffle` suite against the Arrow
//! writer.

use std::sync::Arc;

use arrow_array::types::*;
use arrow_array::*;
use arrow_buffer::{NullBuffer, OffsetBuffer, i256};
use arrow_schema::Field;
use croupier_shuffle::{Murmur3, SqlColumn};

/// One key value.
#[derive(Debug)]
pub struct KeyCase {
    /// The value as a Spark SQL expression.
    pub sql: String,
    /// Spark's `hash` of the value.
    pub hash: Murmur3,
    /// The value's column in an `UnsafeRow` with one field, if `SqlPartitioner` supports its type.
    pub column: Option<SqlColumn>,
    /// Arrays of one row that hold the value.
    pub arrays: Vec<ArrayRef>,
}

/// Returns a case for each supported kind of key.
pub fn generate_key_cases() -> Vec<KeyCase> {
    let generators =
        [generate_numbers, generate_decimals, generate_temporals, generate_strings, generate_nested];
    generators.into_iter().flat_map(|generate| generate()).collect()
}

fn create_case<const N: usize>(
    sql: impl Into<String>,
    hash: impl FnOnce(Murmur3) -> Murmur3,
    column: Option<fn(usize) -> SqlColumn>,
    arrays: [ArrayRef; N],
) -> KeyCase {
    KeyCase {
        sql: sql.into(),
        hash: hash(Murmur3::new()),
        column: column.map(|column| column(0)),
        arrays: arrays.into(),
    }
}

fn create_array<T: ArrowPrimitiveType>(value: T::Native) -> ArrayRef {
    Arc::new(PrimitiveArray::<T>::from_iter_values([value]))
}

fn create_decimal<T: DecimalType>(unscaled: T::Native, precision: u8) -> ArrayRef {
    Arc::new(
        PrimitiveArray::<T>::from_iter_values([unscaled]).with_precision_and_scale(precision, 2).unwrap(),
    )
}

fn generate_numbers() -> Vec<KeyCase> {
    use SqlColumn::{Byte, Bytes, Double, Float, Int, Long, Short};
    let create_floats = |value: f32| {
        let half = <Float16Type as ArrowPrimitiveType>::Native::from_f32(value);
        [create_array::<Float16Type>(half), create_array::<Float32Type>(value)]
    };
    let create_double = |value| [create_array::<Float64Type>(value)];
    vec![
        create_case(
            "CAST(NULL AS INT)",
            |hash| hash,
            Some(Int),
            [Arc::new(NullArray::new(1)), Arc::new(Int32Array::new_null(1))],
        ),
        create_case("true", |hash| hash.int(1), Some(Byte), [Arc::new(BooleanArray::from(vec![true]))]),
        create_case("-3Y", |hash| hash.int(-3), Some(Byte), [create_array::<Int8Type>(-3)]),
        create_case("-300S", |hash| hash.int(-300), Some(Short), [create_array::<Int16Type>(-300)]),
        create_case("200S", |hash| hash.int(200), Some(Short), [create_array::<UInt8Type>(200)]),
        create_case(
            "60000",
            |hash| hash.int(60_000),
            Some(Int),
            [create_array::<Int32Type>(60_000), create_array::<UInt16Type>(60_000)],
        ),
        create_case(
            "4000000000L",
            |hash| hash.long(4_000_000_000),
            Some(Long),
            [create_array::<Int64Type>(4_000_000_000), create_array::<UInt32Type>(4_000_000_000)],
        ),
        create_case(
            "CAST(7 AS DECIMAL(20, 0))",
            |hash| hash.bytes(&[7]),
            Some(Bytes),
            [create_array::<UInt64Type>(7)],
        ),
        create_case(
            "18446744073709551615BD",
            |hash| hash.bytes(&[0, 255, 255, 255, 255, 255, 255, 255, 255]),
            Some(Bytes),
            [create_array::<UInt64Type>(u64::MAX)],
        ),
        create_case("1.5F", |hash| hash.int(0x3fc0_0000), Some(Float), create_floats(1.5)),
        create_case("FLOAT('-0.0')", |hash| hash.int(0), Some(Float), create_floats(-0.0)),
        create_case("FLOAT('NaN')", |hash| hash.int(0x7fc0_0000), Some(Float), create_floats(-f32::NAN)),
        create_case("1.5D", |hash| hash.long(0x3ff8 << 48), Some(Double), create_double(1.5)),
        create_case("DOUBLE('-0.0')", |hash| hash.long(0), Some(Double), create_double(-0.0)),
        create_case("DOUBLE('NaN')", |hash| hash.long(0x7ff8 << 48), Some(Double), create_double(-f64::NAN)),
    ]
}

fn generate_decimals() -> Vec<KeyCase> {
    let narrow = [
        create_decimal::<Decimal32Type>(-250, 9),
        create_decimal::<Decimal64Type>(-250, 18),
        create_decimal::<Decimal128Type>(-250, 18),
        create_decimal::<Decimal256Type>(i256::from(-250), 18),
    ];
    let mut cases = vec![create_case(
        "CAST(-2.50 AS DECIMAL(18, 2))",
        |hash| hash.long(-250),
        Some(SqlColumn::Long),
        narrow,
    )];
    let wide: [(i128, u8, &[u8]); 7] = [
        (0, 19, &[0]),
        (-1, 19, &[0xff]),
        (127, 19, &[0x7f]),
        (128, 19, &[0, 0x80]),
        (-128, 38, &[0x80]),
        (-129, 38, &[0xff, 0x7f]),
        (1 << 120, 38, &(1i128 << 120).to_be_bytes()),
    ];
    for (unscaled, precision, bytes) in wide {
        let sql = format!("CAST('{unscaled}E-2' AS DECIMAL({precision}, 2))");
        let arrays = [
            create_decimal::<Decimal128Type>(unscaled, precision),
            create_decimal::<Decimal256Type>(i256::from_i128(unscaled), precision),
            create_decimal::<Decimal256Type>(i256::from_i128(unscaled), 76),
        ];
        cases.push(create_case(sql, |hash| hash.bytes(bytes), Some(SqlColumn::Bytes), arrays));
    }
    cases
}

fn generate_temporals() -> Vec<KeyCase> {
    use SqlColumn::{Int, Interval, Long};
    let dates = [
        create_array::<Date32Type>(-3),
        create_array::<Date64Type>(-3 * 86_400_000),
        create_array::<Date64Type>(-3 * 86_400_000 + 1),
    ];
    let timestamps = [
        create_array::<TimestampSecondType>(-2),
        create_array::<TimestampMillisecondType>(-2000),
        create_array::<TimestampMicrosecondType>(-2_000_000),
        create_array::<TimestampNanosecondType>(-2_000_000_000),
        create_array::<TimestampNanosecondType>(-1_999_999_001),
        Arc::new(TimestampSecondArray::from(vec![-2]).with_timezone("+05:00")),
    ];
    let times = [
        create_array::<Time32SecondType>(3661),
        create_array::<Time32MillisecondType>(3_661_000),
        create_array::<Time64MicrosecondType>(3_661_000_000),
        create_array::<Time64NanosecondType>(3_661_000_000_000),
    ];
    let durations = [
        create_array::<DurationSecondType>(-5),
        create_array::<DurationMillisecondType>(-5000),
        create_array::<DurationMicrosecondType>(-5_000_000),
        create_array::<DurationNanosecondType>(-5_000_000_000),
    ];
    let create_interval = |months| {
        create_array::<IntervalMonthDayNanoType>(IntervalMonthDayNano::new(months, -2, 3_000_000_000))
    };
    let day_intervals =
        [create_interval(0), create_array::<IntervalDayTimeType>(IntervalDayTime::new(-2, 3000))];
    vec![
        create_case("DATE '1969-12-29'", |hash| hash.int(-3), Some(Int), dates),
        create_case(
            "TIMESTAMP '1969-12-31 23:59:58Z'",
            |hash| hash.long(-2_000_000),
            Some(Long),
            timestamps.clone(),
        ),
        create_case(
            "TIMESTAMP_NTZ '1969-12-31 23:59:58'",
            |hash| hash.long(-2_000_000),
            Some(Long),
            timestamps,
        ),
        create_case("TIME '01:01:01'", |hash| hash.long(3_661_000_000_000), Some(Long), times),
        create_case("INTERVAL '-5' SECOND", |hash| hash.long(-5_000_000), Some(Long), durations),
        create_case(
            "INTERVAL '1-2' YEAR TO MONTH",
            |hash| hash.int(14),
            Some(Int),
            [create_array::<IntervalYearMonthType>(14)],
        ),
        create_case(
            "make_interval(0, 0, 0, -2, 0, 0, 3)",
            |hash| hash.long(3_000_000).int(-2).int(0),
            Some(Interval),
            day_intervals,
        ),
        create_case(
            "make_interval(0, 7, 0, -2, 0, 0, 3)",
            |hash| hash.long(3_000_000).int(-2).int(7),
            Some(Interval),
            [create_interval(7)],
        ),
    ]
}

fn generate_strings() -> Vec<KeyCase> {
    let text = "more than 12 bytes: é";
    let bytes = text.as_bytes();
    let arrays: [ArrayRef; 7] = [
        Arc::new(StringArray::from(vec![text])),
        Arc::new(LargeStringArray::from(vec![text])),
        Arc::new(StringViewArray::from(vec![text])),
        Arc::new(BinaryArray::from(vec![bytes])),
        Arc::new(LargeBinaryArray::from(vec![bytes])),
        Arc::new(BinaryViewArray::from(vec![bytes])),
        Arc::new(FixedSizeBinaryArray::try_from_iter([bytes].into_iter()).unwrap()),
    ];
    vec![create_case(
        format!("CAST(X'{}' AS STRING)", hex::encode(text)),
        |hash| hash.bytes(bytes),
        Some(SqlColumn::Bytes),
        arrays,
    )]
}

/// Returns `elements` as the one row of each kind of list.
fn create_lists(elements: ArrayRef, is_valid: bool) -> [ArrayRef; 5] {
    let field = Arc::new(Field::new_list_field(elements.data_type().clone(), true));
    let len = elements.len();
    let nulls = Some(NullBuffer::from(vec![is_valid]));
    let list =
        ListArray::new(field.clone(), OffsetBuffer::from_lengths([len]), elements.clone(), nulls.clone());
    let large_list = LargeListArray::new(
        field.clone(),
        OffsetBuffer::from_lengths([len]),
        elements.clone(),
        nulls.clone(),
    );
    [
        Arc::new(ListViewArray::from(list.clone())),
        Arc::new(LargeListViewArray::from(large_list.clone())),
        Arc::new(list),
        Arc::new(large_list),
        Arc::new(FixedSizeListArray::new(field, len as i32, elements, nulls)),
    ]
}

fn create_struct(columns: Vec<ArrayRef>, validity: &[bool]) -> ArrayRef {
    let fields = columns
        .iter()
        .enumerate()
        .map(|(index, column)| Field::new(index.to_string(), column.data_type().clone(), true));
    Arc::new(StructArray::new(fields.collect(), columns, Some(validity.into())))
}

fn generate_nested() -> Vec<KeyCase> {
    let integers: ArrayRef = Arc::new(Int32Array::from(vec![Some(1), None, Some(2)]));
    let words: ArrayRef =
        Arc::new([Some("a"), Some("b"), None].into_iter().collect::<DictionaryArray<Int8Type>>());
    let structs = create_struct(vec![integers.clone(), words], &[true, false, true]);
    let [.., list] = create_lists(integers.clone(), true);
    let fields = vec![create_array::<TimestampSecondType>(1), Arc::new(StringArray::new_null(1)), list];
    vec![
        create_case(
            "array(1, NULL, 2)",
            |hash| hash.int(1).int(2),
            None,
            create_lists(integers.clone(), true),
        ),
        create_case("array()", |hash| hash, None, create_lists(integers.slice(0, 0), true)),
        create_case("CAST(NULL AS ARRAY<INT>)", |hash| hash, None, create_lists(integers, false)),
        create_case(
            "array(struct(1, 'a'), NULL, struct(2, STRING(NULL)))",
            |hash| hash.int(1).bytes(b"a").int(2),
            None,
            create_lists(structs, true),
        ),
        create_case(
            "struct(timestamp_seconds(1), STRING(NULL), array(1, NULL, 2))",
            |hash| hash.long(1_000_000).int(1).int(2),
            None,
            [create_struct(fields.clone(), &[true])],
        ),
        create_case("CAST(NULL AS STRUCT<a: INT>)", |hash| hash, None, [create_struct(fields, &[false])]),
    ]
}
