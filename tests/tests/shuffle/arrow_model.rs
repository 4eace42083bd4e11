//! Seeded Arrow shuffles, compared with a plain filter and the general-purpose compressor on the same rows.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{ArrayRef, ArrowPrimitiveType, BooleanArray, PrimitiveArray, RecordBatch, StringArray};
use arrow_select::concat::concat_batches;
use arrow_select::filter::filter_record_batch;
use croupier_shuffle::{Codec, MapOutput, ShuffleConfig, ShuffleSpec};
use croupier_tests::batches::generate_integer_batch;
use croupier_tests::shuffles::{Executor, read_batches};
use fastrand::Rng;

/// Writes `input` to `row_partitions` in slices of up to `max_slice_rows`, and checks that each partition has
/// its rows in order.
fn check_shuffle(
    executor: &Executor,
    random: &mut Rng,
    input: &RecordBatch,
    row_partitions: &[u32],
    max_slice_rows: usize,
) -> MapOutput {
    let partition_count = row_partitions.iter().max().unwrap() + 2;
    let shuffle = executor.register(ShuffleSpec::arrow(0, 1, partition_count, input.schema(), &[]).unwrap());
    let mut writer = shuffle.writer(0).unwrap();
    let mut start = 0;
    while start < row_partitions.len() {
        let len = random.usize(0..=max_slice_rows).min(row_partitions.len() - start);
        writer.write_to(&row_partitions[start..start + len], &input.slice(start, len)).unwrap();
        start += len;
    }
    let output = executor.commit_and_register(writer);
    for partition in (0..partition_count).step_by(1 + partition_count as usize / 20) {
        let actual = read_batches(&mut shuffle.reader(partition..=partition).unwrap()).unwrap();
        assert!(actual.iter().all(|batch| (1..=8192).contains(&batch.num_rows())));
        let mask = BooleanArray::from_iter(row_partitions.iter().map(|&other| Some(other == partition)));
        let expected = filter_record_batch(input, &mask).unwrap();
        assert!(concat_batches(&input.schema(), &actual).unwrap() == expected, "partition {partition}");
    }
    assert_eq!(executor.pool.reserved(), 0);
    output
}

/// Nulls occur only in alternate ranges of rows, so that some slices have none.
fn generate_column<T: ArrowPrimitiveType>(
    random: &mut Rng,
    row_count: usize,
    value: fn(i32) -> T::Native,
) -> ArrayRef {
    let range_len = random.usize(1..=row_count);
    let values = (0..row_count)
        .map(|row| ((row / range_len).is_multiple_of(2) || random.bool()).then(|| value(random.i32(..))));
    Arc::new(values.collect::<PrimitiveArray<T>>())
}

fn generate_all_widths(random: &mut Rng, row_count: usize, with_text: bool) -> RecordBatch {
    let mut columns = vec![
        generate_column::<Int8Type>(random, row_count, |value| value as i8),
        generate_column::<UInt16Type>(random, row_count, |value| value as u16),
        generate_column::<Date32Type>(random, row_count, |value| value),
        generate_column::<Float64Type>(random, row_count, f64::from),
        generate_column::<TimestampMicrosecondType>(random, row_count, i64::from),
        generate_column::<Decimal128Type>(random, row_count, i128::from),
        generate_column::<Decimal256Type>(random, row_count, Into::into),
    ];
    if with_text {
        columns.insert(2, Arc::new(StringArray::from_iter_values((0..row_count).map(|row| row.to_string()))));
    }
    let columns = columns.into_iter().enumerate().map(|(index, column)| (index.to_string(), column, true));
    RecordBatch::try_from_iter_with_nullable(columns).unwrap()
}

#[test]
fn values_of_every_width_keep_their_nulls_and_their_order() {
    for seed in 0..24 {
        let mut random = Rng::with_seed(seed);
        let mut choose = |choices: &[usize]| *random.choice(choices).unwrap();
        let row_count = choose(&[1, 5000, 70_000, 200_000]);
        let partition_count = choose(&[1, 3, 40, 700]) as u32;
        let max_slice_rows = choose(&[3, 900, 20_000]);
        let memory = choose(&[0, 6 << 20, 14 << 20, 256 << 20]);
        println!("seed {seed}: {row_count} rows, {partition_count} partitions, {memory} bytes");
        let input = generate_all_widths(&mut random, row_count, seed % 2 == 0);
        // Half of the rows go to one partition.
        let row_partitions: Vec<_> =
            (0..row_count).map(|_| random.u32(0..partition_count) * random.u32(0..2)).collect();
        let config = ShuffleConfig::default().codec(Codec::ALL[seed as usize % 5]);
        let _ = check_shuffle(
            &Executor::new(config, memory),
            &mut random,
            &input,
            &row_partitions,
            max_slice_rows,
        );
    }
}

#[test]
fn rows_that_fit_only_when_compressed_are_not_spilled() {
    let mut random = Rng::with_seed(0);
    let runs = generate_integer_batch(&mut random, 1 << 20)["runs"].clone();
    let input = RecordBatch::try_from_iter(["a", "b", "c", "d", "e", "f"].map(|name| (name, runs.clone())));
    let row_partitions: Vec<_> = (0..runs.len()).map(|_| random.u32(0..100)).collect();
    let executor = Executor::new(ShuffleConfig::default(), 24 << 20);
    assert_eq!(
        check_shuffle(&executor, &mut random, &input.unwrap(), &row_partitions, 20_000).metrics.memory.spills,
        0
    );
}

#[test]
fn integer_columns_round_trip_and_are_not_much_larger_than_with_general_lz4() {
    for seed in 0..20 {
        let mut random = Rng::with_seed(seed);
        let row_count = random.usize(20_000..60_000);
        let partition_count = random.u32(1..12);
        let input = generate_integer_batch(&mut random, row_count);
        let row_partitions: Vec<_> = (0..row_count).map(|_| random.u32(0..partition_count)).collect();
        for (index, field) in input.schema().fields().iter().enumerate() {
            let executor = Executor::default();
            let output = check_shuffle(
                &executor,
                &mut random,
                &input.project(&[index]).unwrap(),
                &row_partitions,
                20_000,
            );
            let values = input.column(index).as_primitive::<Int64Type>().values();
            let mut rows: Vec<_> = row_partitions.iter().zip(values).collect();
            rows.sort_by_key(|&(partition, _)| partition);
            let plain: Vec<_> = rows.into_iter().flat_map(|(_, value)| value.to_le_bytes()).collect();
            let general_size = Codec::Lz4.compress(&plain).unwrap().len();
            let actual_size = output.metrics.bytes as usize;
            let max_size = general_size * 6 / 5;
            let header_size = 500 * partition_count as usize;
            assert!(
                actual_size <= max_size + header_size,
                "seed {seed}, {}: expected at most about {general_size} bytes, got {actual_size}",
                field.name()
            );
        }
    }
}
