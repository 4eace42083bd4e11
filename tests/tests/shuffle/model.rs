//! Every writer, with and without combining and order, compared with an in-memory model.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use croupier_shuffle::{
    Aggregator, BoxError, ByteOrder, Codec, HashPartitioner, IoKey, Partitioner, ShuffleConfig, ShuffleSpec,
    Values, WriterKind,
};
use croupier_tests::shuffles::{Executor, Records, into_sorted, read_records};
use fastrand::Rng;

use crate::WRITERS;

const MAP_COUNT: u32 = 2;
const RECORDS_PER_MAP: u64 = 1200;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Combine {
    Disabled,
    ReduceSide,
    BothSides,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Order {
    None,
    Bytes,
    /// Has no prefix, and compares many distinct keys as equal.
    ByLength,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Spills {
    None,
    One,
    Hundreds,
    /// An empty pool: one spill per record, and a merge fan-in of two.
    EveryRecord,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    seed: u64,
    writer: WriterKind,
    combine: Combine,
    order: Order,
    spills: Spills,
    key_hasher: Option<fn(&[u8]) -> u64>,
}

/// Collects the sorted bytes of all values after a `#` marker. Combiners therefore grow without bound, and a
/// combiner that is merged as a value changes the result.
struct ByteCollector;

impl Aggregator for ByteCollector {
    fn create(&self, combiner: &mut Vec<u8>, value: &[u8]) -> Result<(), BoxError> {
        combiner.push(b'#');
        append_sorted(combiner, [value])
    }

    fn merge_values(&self, combiner: &mut Vec<u8>, values: Values<'_>) -> Result<(), BoxError> {
        append_sorted(combiner, values)
    }

    fn merge_combiners(&self, combiner: &mut Vec<u8>, others: Values<'_>) -> Result<(), BoxError> {
        append_sorted(combiner, others.map(|other| other.strip_prefix(b"#").unwrap()))
    }
}

fn append_sorted<'a>(
    combiner: &mut Vec<u8>,
    values: impl IntoIterator<Item = &'a [u8]>,
) -> Result<(), BoxError> {
    combiner.extend(values.into_iter().flatten());
    combiner[1..].sort();
    Ok(())
}

fn compare_by_length(left: &[u8], right: &[u8]) -> Ordering {
    right.len().cmp(&left.len())
}

/// Generates records with few distinct keys. Some keys are empty, some share more than the sort prefix, and a few
/// values span several compressed blocks.
fn generate_input(random: &mut Rng) -> Records {
    let generate_record = |_| {
        let mut key = [&b""[..], b"a long shared prefix", &[0xff; 130]][random.usize(..3)].to_vec();
        key.extend((0..random.usize(..4)).map(|_| [0, 1, 0x80, 0xff][random.usize(..4)]));
        let len = if random.u32(..600) == 0 { random.usize(30_000..140_000) } else { random.usize(..40) };
        (key, (0..len).map(|_| random.u8(..4)).collect())
    };
    (0..RECORDS_PER_MAP).map(generate_record).collect()
}

fn compute_expected(case: Case, records: Records) -> Records {
    if case.combine == Combine::Disabled {
        return into_sorted(records);
    }
    let mut combined = BTreeMap::<_, Vec<u8>>::new();
    records.into_iter().for_each(|(key, value)| combined.entry(key).or_default().extend(value));
    combined.into_iter().map(|(key, bytes)| (key, [b"#".to_vec(), into_sorted(bytes)].concat())).collect()
}

fn check_case(case: Case) {
    let mut random = Rng::with_seed(case.seed);
    let mut config = ShuffleConfig::default().codec(random.choice(Codec::ALL).unwrap());
    if random.u8(..4) == 0 {
        config = config.encryption(IoKey::new(&[7; 24]).unwrap());
    }
    let (executor, expected_spills) = match case.spills {
        Spills::None => (Executor::new(config, 64 << 20), 0),
        Spills::One => (Executor::new(config.spill_after_records(RECORDS_PER_MAP * 2 / 3), 64 << 20), 1),
        Spills::Hundreds => (Executor::new(config.spill_after_records(4), 2 << 20), RECORDS_PER_MAP / 4),
        Spills::EveryRecord => (Executor::new(config.initial_memory(0), 0), RECORDS_PER_MAP),
    };
    let partitioner = HashPartitioner::new(random.choice([1, 2, 7, 300]).unwrap());
    let mut spec = ShuffleSpec::pairs(0, MAP_COUNT, partitioner).writer(case.writer);
    if case.combine != Combine::Disabled {
        spec = spec.aggregate(ByteCollector).map_side_combine(case.combine == Combine::BothSides);
    }
    spec = match case.order {
        Order::None => spec,
        Order::Bytes => spec.order(ByteOrder),
        Order::ByLength => spec.order(compare_by_length),
    };
    let shuffle = executor.register(case.key_hasher.into_iter().fold(spec, ShuffleSpec::key_hasher));

    let mut written = Records::new();
    for map_index in 0..MAP_COUNT {
        let input = generate_input(&mut random);
        let metrics = executor.write_map(&shuffle, map_index, &input).metrics;
        assert_eq!(metrics.records, RECORDS_PER_MAP, "{case:?}");
        assert_eq!(metrics.memory.spills, expected_spills, "{case:?}");
        written.extend(input);
    }
    let split_partition = random.u32(..=shuffle.partitions());
    for range in [0..split_partition, split_partition..shuffle.partitions()] {
        let output = read_records(&mut shuffle.reader(range.clone()).unwrap()).unwrap();
        let is_sorted = match case.order {
            Order::None => true,
            Order::Bytes => output.is_sorted_by_key(|(key, _)| key),
            Order::ByLength => {
                output.is_sorted_by(|left, right| compare_by_length(&left.0, &right.0).is_le())
            }
        };
        assert!(is_sorted, "{case:?}");
        let range_input =
            written.iter().filter(|(key, _)| range.contains(&partitioner.partition(key).unwrap()));
        assert!(into_sorted(output) == compute_expected(case, range_input.cloned().collect()), "{case:?}");
    }
    assert!(executor.list_temporary_files().is_empty(), "{case:?}");
    assert_eq!(executor.pool.reserved(), 0, "{case:?}");
}

fn generate_cases(spills: Spills) -> impl Iterator<Item = Case> {
    let without_map_side_combine =
        WRITERS.into_iter().flat_map(|writer| [(writer, Combine::Disabled), (writer, Combine::ReduceSide)]);
    let writers = without_map_side_combine.chain([(WriterKind::Sort, Combine::BothSides)]);
    let combinations =
        writers.flat_map(|writer| [Order::None, Order::Bytes, Order::ByLength].map(|order| (writer, order)));
    let seeds = 100 * spills as u64..;
    seeds.zip(combinations).map(move |(seed, ((writer, combine), order))| Case {
        seed,
        writer,
        combine,
        order,
        spills,
        key_hasher: None,
    })
}

#[test]
fn writers_match_the_model_without_spilling() {
    generate_cases(Spills::None).for_each(check_case);
}

#[test]
fn writers_match_the_model_after_one_spill() {
    generate_cases(Spills::One).for_each(check_case);
}

#[test]
fn writers_match_the_model_after_hundreds_of_spills() {
    generate_cases(Spills::Hundreds).for_each(check_case);
}

#[test]
fn writers_match_the_model_with_an_empty_pool() {
    generate_cases(Spills::EveryRecord).step_by(2).for_each(check_case);
}

#[test]
fn keys_with_colliding_hashes_are_distinguished() {
    let combining = [Spills::None, Spills::One, Spills::Hundreds].into_iter().flat_map(generate_cases);
    let combining =
        combining.filter(|case| case.writer == WriterKind::Sort && case.combine != Combine::Disabled);
    combining.for_each(|case| check_case(Case { key_hasher: Some(|_| 7), ..case }));
}

/// Above 8,192 keys, the table defers small records and combines large ones immediately.
#[test]
fn a_large_table_loses_no_value_as_its_combiners_grow_and_move() {
    let mut random = Rng::with_seed(11);
    let generate_record = |_| {
        let len = if random.u8(..50) == 0 { 300 } else { random.usize(..20) };
        (random.u32(..30_000).to_string().into_bytes(), vec![random.u8(..); len])
    };
    let input: Records = (0..200_000).map(generate_record).collect();
    let mut expected = BTreeMap::<_, Vec<u8>>::new();
    input.iter().for_each(|(key, value)| expected.entry(key.clone()).or_default().extend(value));
    let sort_values = |(key, values)| (key, into_sorted(values));
    for pool_size in [3 << 20, 64 << 20] {
        let executor = Executor::new(ShuffleConfig::default(), pool_size);
        let spec = ShuffleSpec::pairs(0, 1, HashPartitioner::new(3))
            .reduce(|combiner, value| combiner.extend(value));
        let shuffle = executor.register(spec);
        assert_eq!(executor.write_map(&shuffle, 0, &input).metrics.memory.spills > 0, pool_size < 64 << 20);
        let output = into_sorted(read_records(&mut shuffle.reader(..).unwrap()).unwrap());
        assert!(output.into_iter().map(sort_values).eq(expected.clone().into_iter().map(sort_values)));
    }
}
