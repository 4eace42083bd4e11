//! Arrow keys are partitioned by value, as Spark SQL does.

use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{
    Array, ArrayRef, DictionaryArray, Int8Array, Int32Array, RecordBatch, RunArray, new_null_array,
};
use arrow_schema::{DataType, Field, Schema, UnionMode};
use arrow_select::concat::concat;
use croupier_shuffle::{Murmur3, ShuffleSpec};
use croupier_tests::keys::generate_key_cases;
use croupier_tests::shuffles::Executor;

const PARTITION_COUNT: u32 = 1009;

/// Returns the partitions that receive a row of `keys`.
fn find_partitions(executor: &Executor, shuffle_id: u32, keys: ArrayRef) -> Vec<u32> {
    let batch = RecordBatch::try_from_iter([("key", keys)]).unwrap();
    let spec = ShuffleSpec::arrow(shuffle_id, 1, PARTITION_COUNT, batch.schema(), &["key"]).unwrap();
    let mut writer = executor.register(spec).writer(0).unwrap();
    writer.write(&batch).unwrap();
    let status = writer.commit().unwrap().status;
    (0..PARTITION_COUNT).filter(|&partition| status.size(partition) > 0).collect()
}

#[test]
fn keys_of_every_type_and_encoding_get_sparks_partition() {
    let executor = Executor::default();
    let mut shuffle_ids = 0..;
    let null_hash = Murmur3::new();
    for case in generate_key_cases() {
        for array in &case.arrays {
            let null = new_null_array(array.data_type(), 1);
            let values = concat(&[&null, array, &null]).unwrap();
            let dictionary =
                DictionaryArray::new(Int8Array::from(vec![Some(0), Some(1), None]), values.clone());
            let runs = RunArray::<Int32Type>::try_new(&Int32Array::from(vec![2, 5, 6]), &values).unwrap();
            let variants: [(ArrayRef, _); 7] = [
                (array.clone(), case.hash),
                (values.slice(1, 1), case.hash),
                (Arc::new(dictionary.slice(0, 1)), null_hash),
                (Arc::new(dictionary.slice(1, 1)), case.hash),
                (Arc::new(dictionary.slice(2, 1)), null_hash),
                (Arc::new(runs.slice(3, 2)), case.hash),
                (Arc::new(runs.slice(5, 1)), null_hash),
            ];
            for (keys, expected_hash) in variants {
                let actual = find_partitions(&executor, shuffle_ids.next().unwrap(), keys.clone());
                assert_eq!(actual, [expected_hash.partition(PARTITION_COUNT)], "{}: {keys:?}", case.sql);
            }
        }
    }
}

#[test]
fn maps_and_unions_are_rejected_as_keys_at_any_depth() {
    let member = Field::new("member", DataType::Int32, false);
    let map =
        Field::new_map("key", "entries", member.clone(), member.clone().with_name("value"), false, true);
    let union = Field::new_union("key", [0], [member], UnionMode::Dense);
    for field in [map.clone(), union, Field::new_list("key", map, true)] {
        let error = ShuffleSpec::arrow(0, 1, 2, Arc::new(Schema::new(vec![field])), &["key"]).unwrap_err();
        assert!(error.to_string().contains("is not supported in a key"), "{error}");
    }
}
