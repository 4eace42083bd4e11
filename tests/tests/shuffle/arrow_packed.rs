//! The packed encoding of Arrow blocks, and the size of output batches.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::*;
use arrow_buffer::OffsetBuffer;
use arrow_schema::{DataType, Field, Schema};
use arrow_select::concat::concat_batches;
use croupier_shuffle::{ArrowEncoding, Codec, ShuffleConfig, ShuffleError, ShuffleSpec};
use croupier_tests::batches::{create_mixed_batch, generate_integer_batch};
use croupier_tests::layouts::{generate_array, generate_field};
use croupier_tests::shuffles::{Executor, format_error_chain, read_batches};
use fastrand::Rng;

const MIB: usize = 1 << 20;

fn create_batch(columns: impl IntoIterator<Item = ArrayRef>) -> RecordBatch {
    let columns = columns.into_iter().enumerate().map(|(index, column)| (index.to_string(), column, true));
    RecordBatch::try_from_iter_with_nullable(columns).unwrap()
}

/// Writes each of `maps` to one partition in its encoding. Returns the output, after checking that it equals the
/// input, and the stored bytes.
fn check_round_trip(
    executor: &Executor,
    maps: &[(ArrowEncoding, RecordBatch)],
    batch_rows: Option<usize>,
) -> (Vec<RecordBatch>, u64) {
    let schema = maps[0].1.schema();
    let spec = ShuffleSpec::arrow(0, maps.len() as u32, 1, schema.clone(), &[]).unwrap();
    let mut stored_bytes = 0;
    for (map_index, (encoding, batch)) in (0..).zip(maps) {
        let mut writer = executor.register(spec.clone().encoding(*encoding)).writer(map_index).unwrap();
        writer.write_to(&vec![0; batch.num_rows()], batch).unwrap();
        stored_bytes += executor.commit_and_register(writer).metrics.bytes;
    }
    let shuffle = executor.register(batch_rows.into_iter().fold(spec, ShuffleSpec::batch_rows));
    let output = read_batches(&mut shuffle.reader(..).unwrap()).unwrap();
    output.iter().flat_map(RecordBatch::columns).for_each(|column| column.to_data().validate_full().unwrap());
    let expected = concat_batches(&schema, maps.iter().map(|(_, batch)| batch)).unwrap();
    assert!(concat_batches(&schema, &output).unwrap() == expected, "the output differs for {schema}");
    assert_eq!(executor.pool.reserved(), 0);
    (output, stored_bytes)
}

fn check_packed(batch: RecordBatch) -> (Vec<RecordBatch>, u64) {
    check_round_trip(&Executor::default(), &[(ArrowEncoding::Packed, batch)], None)
}

fn list_row_counts(batches: &[RecordBatch]) -> Vec<usize> {
    batches.iter().map(RecordBatch::num_rows).collect()
}

/// Returns strings with about `distinct_count` values of up to `max_len` characters, and some nulls.
fn generate_strings(
    random: &mut Rng,
    row_count: usize,
    distinct_count: u64,
    max_len: usize,
) -> Vec<Option<String>> {
    let generate_string = |_| {
        let random = &mut Rng::with_seed(random.u64(..distinct_count));
        let len = random.usize(..=max_len);
        (random.u8(..10) > 0)
            .then(|| (0..len).map(|_| random.choice(['a', 'é', '\0', '語']).unwrap()).collect())
    };
    (0..row_count).map(generate_string).collect()
}

#[test]
fn output_batches_have_the_configured_row_count_whatever_the_blocks_have() {
    let mut random = Rng::with_seed(0);
    let strings = generate_strings(&mut random, 20_000, 300, 20);
    let input = create_batch([
        generate_integer_batch(&mut random, 20_000)["times"].clone(),
        Arc::new(StringViewArray::from(strings.clone())),
        Arc::new(strings.iter().map(Option::as_deref).collect::<DictionaryArray<types::Int32Type>>()),
    ]);
    for encoding in [ArrowEncoding::Packed, ArrowEncoding::Ipc] {
        let maps = [0..1, 1..40, 40..9000, 9000..9000, 9000..20_000]
            .map(|rows| (encoding, input.slice(rows.start, rows.len())));
        for batch_rows in [None, Some(77), Some(15_000), Some(usize::MAX)] {
            let (output, _) = check_round_trip(&Executor::default(), &maps, batch_rows);
            let rows = [(); 20_000];
            let expected: Vec<_> = rows.chunks(batch_rows.unwrap_or(8192)).map(<[_]>::len).collect();
            assert_eq!(list_row_counts(&output), expected, "{encoding:?}");
        }
    }
    let maps = [(ArrowEncoding::Packed, input.slice(0, 3))];
    assert_eq!(list_row_counts(&check_round_trip(&Executor::default(), &maps, Some(0)).0), [1, 1, 1]);
}

#[test]
fn one_reader_accepts_maps_of_both_encodings() {
    let encodings = [ArrowEncoding::Packed, ArrowEncoding::Ipc, ArrowEncoding::Ipc, ArrowEncoding::Packed];
    let maps = encodings.map(|encoding| (encoding, generate_integer_batch(&mut Rng::with_seed(0), 100)));
    assert_eq!(list_row_counts(&check_round_trip(&Executor::default(), &maps, None).0), [100, 200, 100]);
}

#[test]
fn integers_of_every_range_round_trip() {
    let mut random = Rng::with_seed(0);
    for bit_width in 0..=128 {
        let base = *random.choice(&[0, -1, i64::MIN.into(), i64::MAX.into(), i128::MIN, i128::MAX]).unwrap();
        let row_count = random.choice([1, 31, 33, 1024, 2500]).unwrap();
        let mut generate_value =
            |_| base.wrapping_add(random.u128(..).unbounded_shr(128 - bit_width).cast_signed());
        let values: Vec<i128> = (0..row_count).map(&mut generate_value).collect();
        let input = create_batch([
            Arc::new(Decimal128Array::from(values.clone())) as ArrayRef,
            Arc::new(Int64Array::from_iter_values(values.iter().map(|&value| value as i64))),
            Arc::new(UInt32Array::from_iter_values(values.iter().map(|&value| value as u32))),
            Arc::new(Int16Array::from_iter_values(values.iter().map(|&value| value as i16))),
            Arc::new(UInt8Array::from_iter_values(values.iter().map(|&value| value as u8))),
            Arc::new(Float64Array::from_iter_values(
                values.iter().map(|&value| f64::from_bits(value as u64)),
            )),
        ]);
        check_round_trip(
            &Executor::default(),
            &[(ArrowEncoding::Packed, input)],
            Some(random.usize(1..3000)),
        );
    }
}

#[test]
fn strings_round_trip_as_their_dictionary_overflows() {
    for seed in 0..30 {
        let random = &mut Rng::with_seed(seed);
        let generate_map = |_| {
            let row_count = random.choice([1, 700, 5000]).unwrap();
            let distinct_count = random.choice([1, 20, 1100, 1300, u64::MAX]).unwrap();
            let max_len = random.choice([0, 4, 14, 100]).unwrap();
            let strings = generate_strings(random, row_count, distinct_count, max_len);
            let columns: [ArrayRef; 3] = [
                Arc::new(StringArray::from(strings.clone())),
                Arc::new(LargeBinaryArray::from_iter(strings.iter().map(Option::as_deref))),
                Arc::new(StringViewArray::from(strings)),
            ];
            (ArrowEncoding::Packed, create_batch(columns))
        };
        let maps: Vec<_> = (0..3).map(generate_map).collect();
        check_round_trip(&Executor::default(), &maps, Some(random.usize(100..9000)));
    }
}

#[test]
fn narrow_values_repeated_strings_and_nulls_take_few_bits() {
    let mut random = Rng::with_seed(0);
    let rows = 0..100_000;
    let modes = ["REGULAR AIR FREIGHT", "RAIL", "SHIP", "TRUCK"];
    let columns: [(ArrayRef, u64); 4] = [
        (Arc::new(Decimal128Array::from_iter_values(rows.clone().map(|_| random.i128(-500..500)))), 10),
        (Arc::new(Date32Array::from_iter_values(rows.clone().map(|_| random.i32(19_000..19_100)))), 7),
        (Arc::new(StringViewArray::from_iter_values(rows.clone().map(|_| modes[random.usize(..4)]))), 2),
        (
            Arc::new(rows.clone().map(|row| (row % 64 == 0).then(|| random.i64(..))).collect::<Int64Array>()),
            2,
        ),
    ];
    for (column, expected_bits) in columns {
        let executor = Executor::new(ShuffleConfig::default().codec(Codec::None), 64 * MIB);
        let (_, stored_bytes) =
            check_round_trip(&executor, &[(ArrowEncoding::Packed, create_batch([column]))], None);
        let max_bytes = expected_bits * 100_000 / 8 + 1000;
        assert!(stored_bytes <= max_bytes, "expected at most {max_bytes} bytes, got {stored_bytes}");
    }
}

#[test]
fn compression_resumes_after_incompressible_data() {
    let mut random = Rng::with_seed(0);
    let generate_value = |row: usize| {
        let mut value = format!("{row:01000}").into_bytes();
        if row < 2000 {
            random.fill(&mut value);
        }
        value
    };
    let input =
        create_batch([Arc::new(BinaryArray::from_iter_values((0..10_000).map(generate_value))) as ArrayRef]);
    for codec in Codec::ALL.into_iter().filter(|&codec| codec != Codec::None) {
        let executor = Executor::new(ShuffleConfig::default().codec(codec), 64 * MIB);
        let (_, stored_bytes) = check_round_trip(&executor, &[(ArrowEncoding::Packed, input.clone())], None);
        assert!((2_000_000..4_500_000).contains(&stored_bytes), "{codec}: {stored_bytes} bytes");
    }
}

#[test]
fn batches_of_large_rows_end_at_the_size_limit() {
    // The first 2,000 rows are small, so an average says nothing about the others.
    let lengths = (0..2040).map(|row| if row < 2000 { 1 } else { MIB / 4 + row });
    let offsets = OffsetBuffer::<i32>::from_lengths(lengths);
    let elements = Arc::new(Int32Array::from_iter_values(0..offsets[2040]));
    let field = Arc::new(Field::new_list_field(DataType::Int32, true));
    let (output, _) =
        check_packed(create_batch([Arc::new(ListArray::new(field, offsets, elements, None)) as ArrayRef]));
    assert_eq!(output.len(), 3);
    assert!(output.iter().all(|batch| batch.get_array_memory_size() < 18 * MIB));
}

#[test]
fn a_row_over_the_size_limit_is_rejected_and_the_writer_continues() {
    let value = BinaryViewArray::from_iter_values([vec![7; MIB]]);
    let elements = arrow_select::take::take(&value, &UInt32Array::from(vec![0; 2002]), None).unwrap();
    let field = Arc::new(Field::new_list_field(DataType::BinaryView, true));
    let lists = ListArray::new(field, OffsetBuffer::from_lengths([1, 2001]), elements, None);
    let input = create_batch([Arc::new(lists) as ArrayRef]);
    let executor = Executor::default();
    let mut writer =
        executor.register(ShuffleSpec::arrow(0, 1, 1, input.schema(), &[]).unwrap()).writer(0).unwrap();
    let error = writer.write_to(&[0, 0], &input).unwrap_err();
    assert!(matches!(&error, ShuffleError::Invalid(reason) if reason.starts_with("row 1 has")), "{error}");
    writer.write_to(&[0], &input.slice(0, 1)).unwrap();
    assert_eq!(writer.commit().unwrap().metrics.records, 1);
}

#[test]
fn views_of_short_strings_retain_no_data_buffer() {
    let column = StringViewArray::from_iter_values((0..5000).map(|id| id.to_string()));
    let (output, _) = check_packed(create_batch([Arc::new(column) as ArrayRef]));
    assert!(output[0].column(0).as_string_view().data_buffers().iter().all(|buffer| buffer.is_empty()));
}

/// Without checksums and compression, any modified byte reaches the decoder.
#[test]
fn corrupt_blocks_give_an_error_or_valid_arrays() {
    let mut error_count = 0;
    for seed in 0..150 {
        let random = &mut Rng::with_seed(seed);
        let input = if seed == 0 {
            create_mixed_batch(0..50)
        } else {
            let fields: Vec<_> =
                (0..2).map(|depth| generate_field(random, &depth.to_string(), 2 * depth)).collect();
            let columns = fields.iter().map(|field| generate_array(random, field, 40)).collect();
            RecordBatch::try_new(Arc::new(Schema::new(fields)), columns).unwrap()
        };
        let executor = Executor::new(ShuffleConfig::default().codec(Codec::None).checksum(None), 64 * MIB);
        let shuffle =
            executor.register(ShuffleSpec::arrow(0, 1, 1, input.schema(), &[]).unwrap().batch_rows(25));
        let mut writer = shuffle.writer(0).unwrap();
        writer.write_to(&vec![0; input.num_rows()], &input).unwrap();
        let path = executor.get_data_path(&executor.commit_and_register(writer).status);
        let original = std::fs::read(&path).unwrap();
        let file = std::fs::File::options().write(true).open(&path).unwrap();
        for _ in 0..60 {
            let mut bytes = original.clone();
            for _ in 0..random.usize(1..3) {
                // The header and the tags are at the start.
                let end = random.choice([bytes.len().min(60), bytes.len()]).unwrap();
                let value = random.u8(..);
                bytes[random.usize(..end)] = random.choice([0, 1, 2, 0xff, value]).unwrap();
            }
            std::os::unix::fs::FileExt::write_all_at(&file, &bytes, 0).unwrap();
            match read_batches(&mut shuffle.reader(..).unwrap()) {
                Ok(output) => output
                    .iter()
                    .flat_map(RecordBatch::columns)
                    .for_each(|column| column.to_data().validate_full().unwrap()),
                Err(ShuffleError::Record { action: "decode", .. }) => error_count += 1,
                Err(error) => panic!("seed {seed}: {}", format_error_chain(&error)),
            }
        }
    }
    assert!(error_count > 2000, "only {error_count} errors");
}
