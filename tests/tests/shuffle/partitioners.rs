//! Assignment of keys to partitions.

use croupier_shuffle::{
    ByteOrder, HashPartitioner, Murmur3, Partitioner, RangePartitioner, ShuffleSpec, SqlColumn,
    SqlPartitioner,
};
use croupier_tests::shuffles::{Executor, into_sorted, read_batches};
use croupier_tests::vectors;

#[test]
fn hash_partitions_are_stable() {
    // XXH3 of the empty string is 0x2d06800538d394c2, and of "a" 0xe6c632b61e964e1f.
    let get_partition =
        |partition_count, key: &[u8]| HashPartitioner::new(partition_count).partition(key).unwrap();
    assert_eq!(
        [get_partition(1 << 16, b""), get_partition(1 << 16, b"a"), get_partition(200, b"a")],
        [0x2d06, 0xe6c6, 180]
    );
}

#[test]
fn murmur3_vectors_match_spark_sql() {
    for case in vectors::load_cases("map-output.json") {
        for row in case["rows"].as_array().unwrap() {
            let hash = Murmur3::new().long(row["values"][0].as_i64().unwrap());
            let hash = row["values"][1].as_str().map_or(hash, |text| hash.bytes(text.as_bytes()));
            assert_eq!(i64::from(hash.finish()), row["hash"].as_i64().unwrap(), "{row}");
        }
    }
}

#[test]
fn range_partitions_are_globally_sorted_and_balanced() {
    let mut random = fastrand::Rng::with_seed(5);
    let keys: Vec<i64> = (0..20_000).map(|_| random.i64(..) >> random.u8(..40)).collect();
    let partitioner = RangePartitioner::from_typed_sample(10, &keys[..2000]).unwrap();
    let executor = Executor::default();
    let shuffle = executor.register(ShuffleSpec::typed::<i64, ()>(0, 1, partitioner).sorted());
    let mut writer = shuffle.writer(0).unwrap();
    keys.iter().for_each(|key| writer.write(key, &()).unwrap());
    let _ = executor.commit_and_register(writer);
    let read_partition =
        |partition| read_batches(&mut shuffle.reader(partition..=partition).unwrap()).unwrap().concat();
    let partitions: Vec<_> = (0..10).map(read_partition).collect();
    assert!(partitions.iter().all(|partition| (1600..2400).contains(&partition.len())));
    assert!(partitions.concat().into_iter().map(|(key, ())| key).eq(into_sorted(keys)));
}

#[test]
fn a_frequent_key_takes_one_range_and_an_empty_sample_gives_one_range() {
    let sample = ["a"; 90].into_iter().chain(["b", "c", "d"]);
    let partitioner = RangePartitioner::from_sample(4, sample, ByteOrder);
    assert_eq!(
        ["", "a", "b", "c", "z"].map(|key| partitioner.partition(key.as_bytes()).unwrap()),
        [0, 0, 1, 2, 3]
    );
    assert_eq!(RangePartitioner::from_sample(4, [""; 0], ByteOrder).partition(b"any").unwrap(), 0);
}

#[test]
fn sql_partitioner_normalizes_floats_and_rejects_truncated_rows() {
    let get_partition = |column, slot: u64| {
        SqlPartitioner::new(1009, 1, [column]).partition([0, slot].map(u64::to_le_bytes).as_flattened()).ok()
    };
    let get_double_partition = |value: f64| get_partition(SqlColumn::Double(0), value.to_bits());
    assert_eq!(get_double_partition(-0.0), Some(Murmur3::new().long(0).partition(1009)));
    assert_eq!(get_double_partition(-f64::NAN), get_double_partition(f64::NAN));
    assert_eq!(get_partition(SqlColumn::Float(0), 1 << 31), Some(Murmur3::new().int(0).partition(1009)));
    assert_eq!(get_partition(SqlColumn::Interval(0), 8 << 32 | 8), None);
    assert_eq!(get_partition(SqlColumn::Bytes(0), 16 << 32 | 1), None);
}
