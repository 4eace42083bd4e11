//! Equal typed keys are partitioned and combined together, however they are represented in memory.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Debug;

use croupier_shuffle::{HashPartitioner, Serializable, ShuffleError, ShuffleSpec};
use croupier_tests::shuffles::{Executor, format_error_chain, read_batches};
use serde::{Deserialize, Serialize};

const RECORD_COUNT: u32 = 100;

/// Counts the equal keys that `create_key` returns for each record index, over two maps.
fn count_keys<K: Serializable>(create_key: impl Fn(u32) -> K) -> Result<Vec<(K, u32)>, ShuffleError> {
    let executor = Executor::default();
    let shuffle =
        executor.register(ShuffleSpec::typed::<K, u32>(0, 2, HashPartitioner::new(7)).reduce(|a, b| a + b));
    for map_index in 0..2 {
        let mut writer = shuffle.writer(map_index).unwrap();
        (map_index..RECORD_COUNT).step_by(2).try_for_each(|index| writer.write(&create_key(index), &1))?;
        let _ = executor.commit_and_register(writer);
    }
    Ok(read_batches(&mut shuffle.reader(..).unwrap()).unwrap().into_iter().flatten().collect())
}

#[track_caller]
fn assert_combined<K: Serializable + PartialEq + Debug>(create_key: impl Fn(u32) -> K) {
    assert_eq!(count_keys(&create_key).unwrap(), [(create_key(0), RECORD_COUNT)]);
}

fn create_set() -> HashSet<u32> {
    (120..140).collect()
}

#[test]
fn hash_sets_and_hash_maps_are_combined_at_any_depth() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(transparent)]
    struct Tags(HashSet<u32>);

    assert_combined(|_| create_set());
    assert_combined(|_| Tags(create_set()));
    assert_combined(|_| (1, Some(vec![Box::new(create_set())])));
    assert_combined(|_| (0..9).map(|id| (id.to_string(), create_set())).collect::<HashMap<_, _>>());
    assert_combined(|_| BTreeMap::from([(300, create_set()), (2, create_set())]));
}

#[test]
fn a_hash_set_that_follows_empty_ones_is_combined() {
    let counts =
        count_keys(|index| (index >= 10).then(|| if index < 20 { HashSet::new() } else { create_set() }))
            .unwrap();
    assert_eq!(counts.len(), 3);
    assert!(counts.contains(&(Some(create_set()), 80)));
}

#[test]
fn both_zeros_and_all_nans_are_combined() {
    let get_sign = |index: u32| if index.is_multiple_of(3) { -1.0 } else { 1.0 };
    assert_combined(|index| 0.0f64.copysign(get_sign(index)));
    assert_combined(|index| vec![Some((1, 0.0f32.copysign(get_sign(index) as f32)))]);
    let counts = count_keys(|index| f64::from_bits(f64::NAN.to_bits() + u64::from(index))).unwrap();
    assert!(matches!(counts[..], [(key, RECORD_COUNT)] if key.is_nan()));
}

#[test]
fn a_key_whose_conversion_hides_a_hash_set_is_rejected() {
    #[derive(Clone, Debug, Serialize, Deserialize)]
    #[serde(from = "Vec<u32>", into = "Vec<u32>")]
    struct Tags(HashSet<u32>);

    impl From<Vec<u32>> for Tags {
        fn from(tags: Vec<u32>) -> Self {
            Self(tags.into_iter().collect())
        }
    }

    impl From<Tags> for Vec<u32> {
        fn from(tags: Tags) -> Self {
            tags.0.into_iter().collect()
        }
    }

    let message = format_error_chain(&count_keys(|_| Tags(create_set())).unwrap_err());
    assert!(message.contains("Tags: equal keys would have different encodings"), "{message}");

    // As a value, its order is irrelevant.
    let executor = Executor::default();
    let shuffle = executor.register(ShuffleSpec::typed::<u8, Tags>(0, 1, HashPartitioner::new(1)));
    let mut writer = shuffle.writer(0).unwrap();
    (0..100).for_each(|len| writer.write(&0, &Tags((0..len % 5).collect())).unwrap());
    assert_eq!(writer.commit().unwrap().metrics.records, 100);
}
