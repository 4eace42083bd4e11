//! Typed records, and pre-encoded partitions.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::atomic::{AtomicUsize, Ordering};

use croupier_blockstore::BlockId;
use croupier_shuffle::{HashPartitioner, ShuffleConfig, ShuffleSpec, SortKey};
use croupier_tests::shuffles::{Executor, format_error_chain, into_sorted, read_batches};
use serde::{Deserialize, Deserializer, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Location {
    Unknown,
    City { country: String, name: String },
}

impl SortKey for Location {}

fn check_order<K: SortKey + Clone + Debug>(mut generate_key: impl FnMut(&mut fastrand::Rng) -> K) {
    let mut random = fastrand::Rng::with_seed(3);
    let keys: Vec<K> = (0..2000).map(|_| generate_key(&mut random)).collect();
    let executor = Executor::new(ShuffleConfig::default().spill_after_records(300), 64 << 20);
    let shuffle = executor.register(ShuffleSpec::typed::<K, ()>(0, 1, HashPartitioner::new(3)).sorted());
    let mut writer = shuffle.writer(0).unwrap();
    keys.iter().for_each(|key| writer.write(key, &()).unwrap());
    let _ = executor.commit_and_register(writer);
    let records = read_batches(&mut shuffle.reader(..).unwrap()).unwrap().concat();
    assert_eq!(records.into_iter().map(|(key, ())| key).collect::<Vec<_>>(), into_sorted(keys));
}

fn generate_word(random: &mut fastrand::Rng) -> String {
    (0..random.usize(..14)).map(|_| random.choice(['\0', 'a', 'a', 'a', 'é']).unwrap()).collect()
}

#[test]
fn typed_keys_are_sorted_by_ord() {
    check_order(|random| random.i64(..) >> random.u8(..64));
    check_order(|random| random.i8(..));
    check_order(|random| random.i128(..) >> random.u8(..128));
    check_order(|random| Reverse(random.u32(..)));
    check_order(generate_word);
    check_order(|random| generate_word(random).into_bytes());
    check_order(|random| (random.bool().then(|| random.u16(..3)), generate_word(random)));
    check_order(|random| match random.u8(..9) {
        0 => Location::Unknown,
        _ => Location::City { country: generate_word(random), name: generate_word(random) },
    });
}

#[test]
fn grouping_decodes_each_value_a_bounded_number_of_times() {
    static DECODE_COUNT: AtomicUsize = AtomicUsize::new(0);

    #[derive(Serialize)]
    struct Counted(u32);

    impl<'de> Deserialize<'de> for Counted {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            DECODE_COUNT.fetch_add(1, Ordering::Relaxed);
            u32::deserialize(deserializer).map(Self)
        }
    }

    let executor = Executor::new(ShuffleConfig::default().spill_after_records(1000), 64 << 20);
    let spec = ShuffleSpec::typed::<String, Counted>(0, 1, HashPartitioner::new(2));
    let extend = |mut group: Vec<Counted>, others: Vec<Counted>| {
        group.extend(others);
        group
    };
    let shuffle = executor.register(spec.aggregate(
        |value| vec![value],
        move |group, value| extend(group, vec![value]),
        extend,
    ));
    let mut writer = shuffle.writer(0).unwrap();
    (0..100_000).for_each(|number| writer.write("hot", &Counted(number)).unwrap());
    let _ = executor.commit_and_register(writer);
    let [(key, group)] = &read_batches(&mut shuffle.reader(..).unwrap()).unwrap().remove(0)[..] else {
        panic!("expected one key")
    };
    assert_eq!(key, "hot");
    assert!(into_sorted(group.iter().map(|value| value.0).collect()).into_iter().eq(0..100_000));
    assert!(DECODE_COUNT.load(Ordering::Relaxed) < 20 * 100_000, "{DECODE_COUNT:?}");
}

#[test]
fn reading_records_as_another_type_fails_and_names_the_type() {
    let executor = Executor::default();
    let mut writer =
        executor.register(ShuffleSpec::typed::<u8, String>(0, 1, HashPartitioner::new(1))).writer(0).unwrap();
    writer.write(&1, "text").unwrap();
    let _ = executor.commit_and_register(writer);
    let shuffle = executor.register(ShuffleSpec::typed::<u8, u64>(0, 1, HashPartitioner::new(1)));
    let error = read_batches(&mut shuffle.reader(..).unwrap()).unwrap_err();
    assert_eq!(
        format_error_chain(&error),
        "cannot decode a record: invalid encoding of u64: 4 trailing bytes"
    );
}

#[test]
fn opaque_partitions_are_read_block_by_block() {
    let mut random = fastrand::Rng::with_seed(4);
    let executor = Executor::new(ShuffleConfig::default(), 2 << 20);
    let shuffle = executor.register(ShuffleSpec::opaque(0, 2, 300));
    let mut expected = BTreeMap::<_, Vec<u8>>::new();
    for map in 0..2 {
        let mut writer = shuffle.writer_with_id(map, map.into()).unwrap();
        for (reduce, len) in [(299, 5), (0, 65_536), (1, 9 << 20), (299, 70_000), (2, 1)] {
            let mut bytes = vec![0; len];
            random.fill(&mut bytes);
            writer.write_to(reduce, &bytes).unwrap();
            expected
                .entry(BlockId::Shuffle { shuffle: 0, map: map.into(), reduce })
                .or_default()
                .extend(bytes);
        }
        let memory = executor.commit_and_register(writer).metrics.memory;
        assert!(memory.spills >= 4 && memory.peak <= 2 << 20, "{memory:?}");
    }
    let pieces = read_batches(&mut shuffle.reader(..).unwrap()).unwrap();
    let blocks = pieces.split_inclusive(|piece| piece.ends_block());
    let blocks = blocks
        .map(|block| (block[0].block(), block.iter().flat_map(|piece| piece.bytes()).copied().collect()));
    assert!(blocks.collect::<BTreeMap<_, Vec<u8>>>() == expected);
}
