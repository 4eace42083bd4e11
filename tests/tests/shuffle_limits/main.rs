//! Limits on descriptors and on memory. Both are process-wide, so a mutex serializes these tests.

mod arrow;

use croupier_faults::leaks::CountingAllocator;
use croupier_shuffle::WriterKind::{Bypass, Serialized, Sort};
use croupier_shuffle::{ByteOrder, HashPartitioner, ShuffleConfig, ShuffleSpec};
use croupier_tests::batches::generate_integer_batch;
use croupier_tests::shuffles::{Executor, generate_random_records, read_sorted_records};
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[global_allocator]
static HEAP: CountingAllocator = CountingAllocator;
static TEST_MUTEX: Mutex<()> = Mutex::new(());

const BUDGET: usize = 64 << 20;

fn create_spec() -> ShuffleSpec {
    ShuffleSpec::pairs(0, 1, HashPartitioner::new(16_000))
}

/// Returns 1 MiB of incompressible bytes.
fn generate_random_bytes() -> Vec<u8> {
    generate_random_records(0, 1, 1 << 20).remove(0).1
}

#[track_caller]
fn assert_within(budget: usize, name: &str, growth_bytes: usize) {
    assert!(
        (budget / 3..=budget * 6 / 5).contains(&growth_bytes),
        "{name} grew by {growth_bytes} bytes with a budget of {budget}"
    );
}

#[track_caller]
fn assert_heap_within(budget: usize, operation: impl FnOnce()) {
    let baseline_bytes = HEAP.current_usage();
    HEAP.reset_peak_usage();
    operation();
    assert_within(budget, "the heap", HEAP.peak_usage() - baseline_bytes);
}

/// For writers that use `mmap`, which bypasses the allocator.
#[track_caller]
fn assert_resident_within(budget: usize, operation: impl FnOnce()) {
    let read_peak_resident_bytes = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
    };
    // Resets the peak to the current resident size.
    std::fs::write("/proc/self/clear_refs", "5").unwrap();
    let baseline_bytes = read_peak_resident_bytes();
    operation();
    assert_within(budget, "resident memory", read_peak_resident_bytes() - baseline_bytes);
}

/// Writes incompressible records. Also reads them if `checks_reader`, for specs whose readers reserve memory.
fn assert_shuffle_within(
    budget: usize,
    spec: ShuffleSpec,
    record_count: u32,
    value_len: usize,
    checks_reader: bool,
) {
    let executor = Executor::new(ShuffleConfig::default(), budget);
    let shuffle = executor.register(spec);
    let random_bytes = generate_random_bytes();
    assert_heap_within(budget, || {
        let mut writer = shuffle.writer(0).unwrap();
        for (index, value) in (0..record_count).zip(random_bytes.chunks_exact(value_len).cycle()) {
            writer.write(&index.to_le_bytes(), value).unwrap();
        }
        assert!(executor.commit_and_register(writer).metrics.memory.spills >= 2);
    });
    if checks_reader {
        assert_heap_within(budget, || {
            let mut reader = shuffle.reader(..).unwrap();
            let batches = std::iter::from_fn(|| reader.next_batch_blocking().unwrap());
            assert_eq!(batches.map(|batch| batch.len()).sum::<usize>(), record_count as usize);
        });
    }
    assert_eq!(executor.pool.reserved(), 0);
}

#[test]
fn two_gibibytes_to_sixteen_thousand_partitions_stay_within_the_budget() {
    let _guard = TEST_MUTEX.lock();
    assert_shuffle_within(BUDGET, create_spec(), 1 << 19, 4096, false);
}

#[test]
fn the_other_writers_and_a_sorting_reader_stay_within_the_budget() {
    let _guard = TEST_MUTEX.lock();
    assert_shuffle_within(BUDGET, create_spec().writer(Bypass), 1 << 18, 1024, false);
    assert_shuffle_within(BUDGET, create_spec().writer(Sort).order(ByteOrder), 1 << 18, 1024, true);
}

#[test]
fn compressed_blocks_and_arrow_rows_stay_within_the_budget() {
    let _guard = TEST_MUTEX.lock();
    let batch = generate_integer_batch(&mut fastrand::Rng::with_seed(0), 100_000);
    for partition_count in [8, 200, 4000] {
        let executor = Executor::new(ShuffleConfig::default(), BUDGET);
        let shuffle =
            executor.register(ShuffleSpec::arrow(0, 1, partition_count, batch.schema(), &["ids"]).unwrap());
        assert_resident_within(BUDGET, || {
            let mut writer = shuffle.writer(0).unwrap();
            (0..40).for_each(|_| writer.write(&batch).unwrap());
            assert!(executor.commit_and_register(writer).metrics.memory.spills >= 1);
        });
    }
    let executor = Executor::new(ShuffleConfig::default(), BUDGET);
    let random_bytes = generate_random_bytes();
    let shuffle = executor.register(ShuffleSpec::pairs(0, 1, HashPartitioner::new(8)).writer(Bypass));
    assert_resident_within(BUDGET, || {
        let mut writer = shuffle.writer(0).unwrap();
        (0..200u32).for_each(|index| writer.write(&index.to_le_bytes(), &random_bytes).unwrap());
        assert!(executor.commit_and_register(writer).metrics.memory.spills >= 2);
    });
}

#[test]
fn tiny_records_and_combining_tables_stay_within_the_budget() {
    let _guard = TEST_MUTEX.lock();
    assert_shuffle_within(BUDGET / 8, create_spec(), 2_000_000, 1, false);
    for (record_count, value_len) in [(1_000_000, 1), (100_000, 200)] {
        assert_shuffle_within(
            BUDGET / 8,
            create_spec().reduce(|_, _| unreachable!("keys are distinct")),
            record_count,
            value_len,
            true,
        );
    }
}

#[test]
fn a_thousand_spills_to_sixteen_thousand_partitions_need_few_descriptors() {
    let _guard = TEST_MUTEX.lock();
    setrlimit(Resource::Nofile, Rlimit { current: Some(256), ..getrlimit(Resource::Nofile) }).unwrap();
    let input = generate_random_records(0, 50_000, 10);
    for spec in [Bypass, Serialized, Sort].map(|kind| create_spec().writer(kind).order(ByteOrder)) {
        let executor = Executor::new(ShuffleConfig::default().spill_after_records(50), BUDGET);
        let shuffle = executor.register(spec);
        assert_eq!(executor.write_map(&shuffle, 0, &input).metrics.memory.spills, 1000);
        assert!(read_sorted_records(&shuffle).unwrap() == input);
    }
}
