//! Every batch that a writer accepts is read back equal, and is charged for the memory that it retains.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int32Type;
use arrow_array::*;
use arrow_buffer::{Buffer, OffsetBuffer};
use arrow_schema::{DataType, Field, Schema, SchemaRef, TimeUnit, UnionMode};
use croupier_shuffle::{Arrow, ArrowEncoding, Codec, ShuffleConfig, ShuffleSpec, WriteMetrics};
use croupier_tests::layouts::{format_value, generate_array, generate_field, narrow_field};
use croupier_tests::shuffles::{Executor, read_batches};
use fastrand::Rng;

const MIB: usize = 1 << 20;

fn create_batch(column: ArrayRef) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable([("value", column, true)]).unwrap()
}

fn format_rows(schema: &Schema, batch: &RecordBatch) -> Vec<String> {
    let row_field = Field::new_struct("", schema.fields().clone(), false);
    let rows = StructArray::from(batch.clone());
    (0..rows.len()).map(|row| format_value(&row_field, &rows, row)).collect()
}

/// Writes `input` round-robin from each of `map_count` maps. Returns one map's metrics and each partition's
/// batches.
fn run_shuffle(
    executor: &Executor,
    schema: &SchemaRef,
    input: &[RecordBatch],
    map_count: u32,
    partition_count: u32,
) -> (WriteMetrics, Vec<Vec<RecordBatch>>) {
    let spec = ShuffleSpec::arrow(0, map_count, partition_count, schema.clone(), &[]).unwrap();
    run_spec(executor, spec, input)
}

fn run_spec(
    executor: &Executor,
    spec: ShuffleSpec<Arrow>,
    input: &[RecordBatch],
) -> (WriteMetrics, Vec<Vec<RecordBatch>>) {
    let shuffle = executor.register(spec);
    let map_count = shuffle.maps();
    let partition_count = shuffle.partitions();
    let run_map = |map_index| {
        let mut writer = shuffle.writer(map_index).unwrap();
        let mut partitions = (0..partition_count).cycle();
        for batch in input {
            writer.write_to(&partitions.by_ref().take(batch.num_rows()).collect::<Vec<_>>(), batch).unwrap();
        }
        executor.commit_and_register(writer).metrics
    };
    let mut metrics: Vec<_> = (0..map_count).map(run_map).collect();
    let read_partition =
        |partition| read_batches(&mut shuffle.reader(partition..=partition).unwrap()).unwrap();
    (metrics.remove(0), (0..partition_count).map(read_partition).collect())
}

/// Checks that two maps that write `input` to two partitions are read back equal and in order, and returns
/// the output.
fn check_round_trip(executor: &Executor, schema: &SchemaRef, input: &[RecordBatch]) -> Vec<RecordBatch> {
    check_output(schema, input, run_shuffle(executor, schema, input, 2, 2).1)
}

fn check_output(
    schema: &SchemaRef,
    input: &[RecordBatch],
    output: Vec<Vec<RecordBatch>>,
) -> Vec<RecordBatch> {
    let input_rows: Vec<_> = input.iter().flat_map(|batch| format_rows(schema, batch)).collect();
    for (partition, batches) in output.iter().enumerate() {
        let actual: Vec<_> =
            batches.iter().flat_map(|batch| format_rows(batch.schema_ref(), batch)).collect();
        let expected: Vec<_> = input_rows.iter().skip(partition).step_by(2).collect();
        assert_eq!(actual.iter().collect::<Vec<_>>(), expected.repeat(2));
    }
    let output = output.concat();
    for batch in &output {
        assert_eq!(batch.schema_ref(), schema);
        batch.columns().iter().for_each(|column| column.to_data().validate_full().unwrap());
    }
    output
}

#[test]
fn generated_schemas_round_trip() {
    for seed in 0..1000 {
        let random = &mut Rng::with_seed(seed);
        let fields: Vec<_> =
            (0..random.u32(..4)).map(|index| generate_field(random, &index.to_string(), 3 - index)).collect();
        let schema = Arc::new(Schema::new(fields).with_metadata([("seed".to_owned(), seed.to_string())]));
        println!("seed {seed}: {schema}");
        let mut input = Vec::new();
        for _ in 0..random.usize(1..5) {
            let narrower = Schema::new(
                schema.fields().iter().map(|field| narrow_field(random, field)).collect::<Vec<_>>(),
            );
            let batch_schema = if random.bool() { Arc::new(narrower) } else { schema.clone() };
            let row_count = random.choice([0, 1, 30, 150]).unwrap();
            let columns =
                batch_schema.fields().iter().map(|field| generate_array(random, field, row_count)).collect();
            let options = RecordBatchOptions::new().with_row_count(Some(row_count));
            let batch = RecordBatch::try_new_with_options(batch_schema, columns, &options).unwrap();
            let step = random.choice([2, 40, 150]).unwrap();
            input.extend(
                (0..=row_count).step_by(step).map(|start| batch.slice(start, step.min(row_count - start))),
            );
        }
        let memory = random.choice([0, 64 * MIB]).unwrap();
        let executor = Executor::new(ShuffleConfig::default().initial_memory(20_000), memory);
        let encoding = if seed % 4 == 0 { ArrowEncoding::Ipc } else { ArrowEncoding::Packed };
        let spec = ShuffleSpec::arrow(0, 2, 2, schema.clone(), &[]).unwrap().encoding(encoding);
        let spec = spec.batch_rows(random.choice([7, 100, 8192]).unwrap());
        check_output(&schema, &input, run_spec(&executor, spec, &input).1);
        assert_eq!(executor.pool.reserved(), 0);
    }
}

#[test]
fn ordered_dictionaries_stay_complete_and_are_joined_only_if_equal() {
    let create_column = |categories: [&str; 3], key: i8| {
        Arc::new(DictionaryArray::new(
            Int8Array::from(vec![key; 2]),
            Arc::new(StringArray::from_iter_values(categories)),
        ))
    };
    let sizes = ["small", "medium", "large"];
    let field =
        Field::new_dictionary("size", DataType::Int8, DataType::Utf8, false).with_dict_is_ordered(true);
    let schema = Arc::new(Schema::new(vec![field]));
    let create_input =
        |categories, key| RecordBatch::try_new(schema.clone(), vec![create_column(categories, key)]).unwrap();

    let output = check_round_trip(&Executor::default(), &schema, &[2, 0].map(|key| create_input(sizes, key)));
    assert_eq!(output.len(), 2);
    assert!(output[0].column(0).as_any_dictionary().values().as_string::<i32>().iter().flatten().eq(sizes));

    let input = [create_input(sizes, 0), create_input(["large", "medium", "small"], 0)];
    assert_eq!(check_round_trip(&Executor::default(), &schema, &input).len(), 8);
}

#[test]
fn a_large_ordered_dictionary_keeps_the_order_of_its_used_values() {
    let values = Arc::new(Int32Array::from_iter_values((0..50_000).rev()));
    let keys: Int32Array = (0..50_000).map(|row| (row % 9 > 0).then_some(row * 7 % 50_000)).collect();
    let column = DictionaryArray::new(keys, values);
    let schema = Arc::new(Schema::new(vec![
        Field::new("rank", column.data_type().clone(), true).with_dict_is_ordered(true),
    ]));
    let batch = RecordBatch::try_new(schema.clone(), vec![Arc::new(column.clone())]).unwrap();
    let (_, output) = run_shuffle(&Executor::default(), &schema, &[batch], 1, 1);
    let mut start = 0;
    for batch in &output[0] {
        let actual = batch.column(0).as_dictionary::<Int32Type>();
        let values = actual.values().as_primitive::<Int32Type>().values();
        assert!(values.iter().rev().is_sorted());
        assert!(values.len() <= 8192);
        assert_eq!(actual, &column.slice(start, actual.len()));
        start += actual.len();
    }
    assert_eq!(start, column.len());
}

#[test]
fn dictionaries_are_merged_without_duplicates_and_split_on_overflow() {
    let create_input = |start: i32| {
        let values = Int32Array::from_iter_values(start..start + 100);
        create_batch(Arc::new(DictionaryArray::new(Int8Array::from_iter_values(0..100), Arc::new(values))))
    };
    let schema = create_input(0).schema();
    let output = check_round_trip(&Executor::default(), &schema, &[0, 0, 0].map(create_input));
    assert_eq!(
        output.iter().map(|batch| batch.column(0).as_any_dictionary().values().len()).collect::<Vec<_>>(),
        [50, 50]
    );
    assert!(check_round_trip(&Executor::default(), &schema, &[0, 100, 200].map(create_input)).len() > 2);
}

#[test]
fn run_ends_that_overflow_together_are_split() {
    let runs = RunArray::try_new(&Int16Array::from(vec![20_000]), &BooleanArray::from(vec![true])).unwrap();
    let element = Arc::new(Field::new_list_field(runs.data_type().clone(), true));
    let batch = create_batch(Arc::new(ListArray::new(
        element,
        OffsetBuffer::from_lengths([20_000]),
        Arc::new(runs),
        None,
    )));
    check_round_trip(&Executor::default(), &batch.schema(), &vec![batch; 4]);
}

#[test]
fn unsupported_schemas_and_batches_are_rejected_and_the_writer_continues() {
    let dictionary = DataType::Dictionary(DataType::Int8.into(), DataType::Utf8.into());
    let invalid_types = [
        DataType::Dictionary(DataType::Int8.into(), dictionary.into()),
        DataType::Dictionary(DataType::Utf8.into(), DataType::Utf8.into()),
        DataType::Time32(TimeUnit::Nanosecond),
    ];
    for data_type in invalid_types {
        let schema = Arc::new(Schema::new(vec![Field::new("key", data_type.clone(), true)]));
        assert!(ShuffleSpec::arrow(0, 1, 1, schema, &["key"]).is_err(), "{data_type}");
    }

    let members = ["a", "b"].map(|name| Field::new(name, DataType::Int8, true));
    let [subset, complete] = [1, 2].map(|len| {
        let field = Field::new_union("value", 0..len, members[..len as usize].to_vec(), UnionMode::Sparse);
        create_batch(new_null_array(field.data_type(), 1))
    });
    let executor = Executor::default();
    let mut writer =
        executor.register(ShuffleSpec::arrow(0, 1, 1, complete.schema(), &[]).unwrap()).writer(0).unwrap();
    assert!(writer.write_to(&[0], &subset).is_err());
    writer.write_to(&[0], &complete).unwrap();
    assert_eq!(writer.commit().unwrap().metrics.records, 1);
}

/// Returns the buffers of `array` and its descendants.
fn collect_buffers(array: &dyn Array) -> Vec<Buffer> {
    let data = array.to_data();
    let children = data.child_data().iter().flat_map(|child| collect_buffers(&make_array(child.clone())));
    children.chain(data.buffers().iter().cloned()).collect()
}

#[test]
fn slices_of_any_layout_do_not_retain_more_than_the_pool_reports() {
    let executor = Executor::new(ShuffleConfig::default().initial_memory(1), 64 * MIB);
    for seed in 0..200 {
        let random = &mut Rng::with_seed(seed);
        let field = generate_field(random, "value", 2);
        let parent = generate_array(random, &field, 5000);
        let schema = Arc::new(Schema::new(vec![field]));
        let slice = RecordBatch::try_new(schema.clone(), vec![parent.slice(100, 2)]).unwrap();
        let mut buffers = collect_buffers(&parent);
        buffers.sort_by_key(Buffer::data_ptr);
        buffers.dedup_by_key(|buffer| buffer.data_ptr());

        let shuffle = executor.register(ShuffleSpec::arrow(seed as u32, 1, 1, schema.clone(), &[]).unwrap());
        let mut writer = shuffle.writer(0).unwrap();
        writer.write_to(&[0, 0], &slice).unwrap();
        drop(slice);
        drop(parent);
        let retained_size: usize =
            buffers.iter().filter(|buffer| buffer.strong_count() > 1).map(Buffer::capacity).sum();
        assert!(retained_size <= executor.pool.reserved(), "seed {seed}: {schema}");
        // Only an ordered dictionary of up to 8 values is kept in full.
        assert!(
            retained_size < 4500 || format!("{schema:?}").contains("dict_is_ordered: true"),
            "seed {seed}: {schema}"
        );
    }
}

#[test]
fn shared_buffers_do_not_cause_extra_spills() {
    let strings: Vec<_> = (0..100_000).map(|id| format!("{id:0100}")).collect();
    let values: ArrayRef = Arc::new(StringArray::from_iter_values(&strings));
    let columns: [ArrayRef; 3] = [
        values.clone(),
        Arc::new(StringViewArray::from_iter_values(&strings)),
        Arc::new(DictionaryArray::new(Int32Array::from_iter_values(0..100_000), values)),
    ];
    let spill_counts = columns.map(|column| {
        let batch = create_batch(column);
        let executor = Executor::new(ShuffleConfig::default(), 12 * MIB);
        run_shuffle(&executor, &batch.schema(), &[batch], 1, 20).0.memory.spills
    });
    assert!(spill_counts.iter().all(|&count| count <= spill_counts[0] + 1), "{spill_counts:?}");
}

#[test]
fn repeated_views_are_not_expanded() {
    let value = BinaryViewArray::from_iter_values([vec![7; 100_000]]);
    let repeated = arrow_select::take::take(&value, &UInt32Array::from(vec![0; 5000]), None).unwrap();
    let batch = create_batch(repeated);
    let executor = Executor::new(ShuffleConfig::default().codec(Codec::None), 64 * MIB);
    let (metrics, _) = run_shuffle(&executor, &batch.schema(), &[batch], 1, 4);
    assert!(metrics.bytes < MIB as u64, "{metrics:?}");
}

#[test]
fn a_dictionary_that_every_partition_repeats_is_spilled_within_the_budget() {
    let mut value = vec![0; 5 * MIB];
    Rng::with_seed(0).fill(&mut value);
    let values = Arc::new(BinaryArray::from_iter_values([value]));
    let batch = create_batch(Arc::new(DictionaryArray::new(Int32Array::from(vec![0; 8192]), values)));
    let executor = Executor::new(ShuffleConfig::default(), 24 * MIB);
    let (metrics, output) = run_shuffle(&executor, &batch.schema(), &[batch], 1, 10);
    assert!(metrics.memory.spills > 0 && metrics.memory.peak <= 24 << 20, "{metrics:?}");
    assert_eq!(output.iter().flatten().map(RecordBatch::num_rows).sum::<usize>(), 8192);
}

#[test]
fn output_batches_report_about_their_own_size() {
    for row_count in [100, 20_000] {
        let integers: ArrayRef = Arc::new(PrimitiveArray::<Int32Type>::from_iter_values(0..row_count));
        let strings: ArrayRef =
            Arc::new(StringArray::from_iter_values((0..row_count).map(|id| id.to_string())));
        let columns = [&integers, &strings].into_iter().cycle().take(10).enumerate();
        let batch =
            RecordBatch::try_from_iter(columns.map(|(index, column)| (index.to_string(), column.clone())))
                .unwrap();
        for batch in run_shuffle(&Executor::default(), &batch.schema(), &[batch], 1, 1).1.concat() {
            for column in batch.columns() {
                let used_size = column.to_data().get_slice_memory_size().unwrap();
                assert!(column.get_buffer_memory_size() <= used_size * 13 / 10 + 128, "{row_count} rows");
            }
        }
    }
}
