//! Writing and reading Arrow batches.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, Int64Type};
use arrow_array::{
    ArrayRef, DictionaryArray, Int64Array, LargeStringArray, RecordBatch, StringArray, StringViewArray,
};
use croupier_shuffle::{Arrow, Codec, Shuffle, ShuffleConfig, ShuffleSpec};
use croupier_tests::batches::create_mixed_batch;
use croupier_tests::shuffles::{Executor, into_sorted, read_batches};
use croupier_tests::vectors;

fn register_shuffle(
    executor: &Executor,
    map_count: u32,
    partition_count: u32,
    example: &RecordBatch,
    keys: &[&str],
) -> Shuffle<Arrow> {
    executor.register(ShuffleSpec::arrow(0, map_count, partition_count, example.schema(), keys).unwrap())
}

fn read_partition(shuffle: &Shuffle<Arrow>, partition: u32) -> Vec<RecordBatch> {
    read_batches(&mut shuffle.reader(partition..=partition).unwrap()).unwrap()
}

fn collect_ids(batches: &[RecordBatch]) -> Vec<i64> {
    batches.iter().flat_map(|batch| batch["id"].as_primitive::<Int64Type>().values()).copied().collect()
}

fn create_id_batch(ids: impl IntoIterator<Item = i64>) -> RecordBatch {
    RecordBatch::try_from_iter([("id", Arc::new(Int64Array::from_iter_values(ids)) as ArrayRef)]).unwrap()
}

#[test]
fn nulls_strings_views_dictionaries_and_nested_types_round_trip_with_and_without_spills() {
    for (memory, should_spill) in [(64 << 20, false), (0, true)] {
        let executor = Executor::new(ShuffleConfig::default().initial_memory(100_000), memory);
        let shuffle = register_shuffle(&executor, 2, 3, &create_mixed_batch(0..1), &["name", "id"]);
        for map in 0..2 {
            let mut writer = shuffle.writer(map).unwrap();
            for start in (0..2000).step_by(100).map(|start| start + 2000 * i64::from(map)) {
                let batch = create_mixed_batch(start..start + 100);
                [0..0, 0..33, 33..100]
                    .into_iter()
                    .for_each(|rows| writer.write(&batch.slice(rows.start, rows.len())).unwrap());
            }
            let metrics = executor.commit_and_register(writer).metrics;
            assert_eq!((metrics.records, metrics.memory.spills > 0), (2000, should_spill));
        }
        let output: Vec<_> = (0..3).flat_map(|partition| read_partition(&shuffle, partition)).collect();
        assert!(into_sorted(collect_ids(&output)).into_iter().eq(0..4000));
        for batch in &output {
            for (row, id) in collect_ids(std::slice::from_ref(batch)).into_iter().enumerate() {
                assert_eq!(batch.slice(row, 1), create_mixed_batch(id..id + 1));
            }
        }
        assert_eq!(executor.pool.reserved(), 0);
    }
}

#[test]
fn map_output_vectors_hash_as_spark_sql_does_in_every_kind_of_string_column() {
    for case in vectors::load_cases("map-output.json") {
        let rows = case["rows"].as_array().unwrap();
        let iter_texts = || rows.iter().map(|row| row["values"][1].as_str());
        let columns: [ArrayRef; 4] = [
            Arc::new(iter_texts().collect::<StringArray>()),
            Arc::new(iter_texts().collect::<LargeStringArray>()),
            Arc::new(iter_texts().collect::<StringViewArray>()),
            Arc::new(iter_texts().collect::<DictionaryArray<Int32Type>>()),
        ];
        for text in columns {
            let number =
                create_id_batch(rows.iter().map(|row| row["values"][0].as_i64().unwrap()))["id"].clone();
            let id = create_id_batch(0..rows.len() as i64)["id"].clone();
            let batch = RecordBatch::try_from_iter([("id", id), ("text", text), ("number", number)]).unwrap();
            let executor = Executor::default();
            let partition_count = case["lengths"].as_array().unwrap().len() as u32;
            let shuffle = register_shuffle(&executor, 1, partition_count, &batch, &["number", "text"]);
            let mut writer = shuffle.writer(0).unwrap();
            writer.write(&batch).unwrap();
            let _ = executor.commit_and_register(writer);
            for partition in 0..partition_count {
                let expected =
                    (0..).zip(rows).filter(|(_, row)| row["partition"] == partition).map(|(id, _)| id);
                assert_eq!(collect_ids(&read_partition(&shuffle, partition)), expected.collect::<Vec<i64>>());
            }
        }
    }
}

#[test]
fn small_batches_from_many_maps_are_coalesced() {
    let executor = Executor::default();
    let shuffle = register_shuffle(&executor, 10, 2, &create_id_batch([]), &[]);
    for map in 0..10 {
        let mut writer = shuffle.writer(map).unwrap();
        (0..200).for_each(|id| writer.write_to(&[1, 0], &create_id_batch([id, -1])).unwrap());
        let _ = executor.commit_and_register(writer);
    }
    let output = read_partition(&shuffle, 1);
    assert_eq!((output.len(), collect_ids(&output)), (1, Vec::from_iter(0..200).repeat(10)));
}

#[test]
fn a_partition_stores_only_its_own_view_data_and_dictionary_values() {
    let texts: Vec<_> = (0..5000).map(|id| format!("{id:100}")).collect();
    let iter_texts = || texts.iter().map(|text| Some(text.as_str()));
    let columns: [ArrayRef; 2] = [
        Arc::new(iter_texts().collect::<StringViewArray>()),
        Arc::new(iter_texts().collect::<DictionaryArray<Int32Type>>()),
    ];
    let nested = arrow_array::StructArray::from(
        RecordBatch::try_from_iter(["a", "b"].into_iter().zip(columns.clone())).unwrap(),
    );
    for column in columns.into_iter().chain([Arc::new(nested) as ArrayRef]) {
        let batch =
            RecordBatch::try_from_iter([("id", create_id_batch(0..5000)["id"].clone()), ("text", column)])
                .unwrap();
        let executor = Executor::new(ShuffleConfig::default().codec(Codec::None), 64 << 20);
        let mut writer = register_shuffle(&executor, 1, 50, &batch, &["id"]).writer(0).unwrap();
        writer.write(&batch).unwrap();
        assert!(writer.commit().unwrap().metrics.bytes < 3 * 5000 * 100);
    }
}

#[test]
fn mismatched_batches_keys_and_partitions_are_rejected() {
    let error = ShuffleSpec::arrow(0, 1, 2, create_mixed_batch(0..1).schema(), &["missing"]).unwrap_err();
    assert!(error.to_string().contains("missing"));
    let executor = Executor::default();
    let mut writer = register_shuffle(&executor, 1, 2, &create_id_batch([]), &[]).writer(0).unwrap();
    let results = [
        (writer.write(&create_id_batch([1])), "no key columns"),
        (writer.write_to(&[0], &create_mixed_batch(0..1)), "expected a batch with fields"),
        (
            writer.write_to(&[0], &create_id_batch([1, 2])),
            "expected 2 partition ids, one for each row, got 1",
        ),
        (writer.write_to(&[2], &create_id_batch([1])), "partition 2 is out of range"),
    ];
    for (result, reason) in results {
        assert!(result.unwrap_err().to_string().contains(reason), "{reason}");
    }
    assert_eq!(writer.commit().unwrap().metrics.bytes, 0);
}
