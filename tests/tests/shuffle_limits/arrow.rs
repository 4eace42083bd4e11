//! The memory of Arrow writers and readers, beside their pool and their metrics.

use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use arrow_schema::Schema;
use croupier_shuffle::{ArrowEncoding, ShuffleConfig, ShuffleSpec};
use croupier_tests::layouts::{generate_array, generate_field};
use croupier_tests::shuffles::{Executor, RUNTIME};
use fastrand::Rng;

use crate::{HEAP, TEST_MUTEX};

const MIB: usize = 1 << 20;
const POOL_SIZE: usize = 10 * MIB;

/// Returns the result of `operation`, and by how much it grew the heap at its peak.
fn measure_heap<T>(operation: impl FnOnce() -> T) -> (T, usize) {
    let baseline_bytes = HEAP.current_usage();
    HEAP.reset_peak_usage();
    let result = operation();
    (result, HEAP.peak_usage() - baseline_bytes)
}

/// Writes `input` to random partitions and reads it. Checks the heap against the pool and the metrics, and returns
/// the number of spills.
fn check_memory(name: &str, encoding: ArrowEncoding, partition_count: u32, input: &[RecordBatch]) -> u64 {
    let executor = Executor::new(ShuffleConfig::default(), POOL_SIZE);
    let spec = ShuffleSpec::arrow(0, 1, partition_count, input[0].schema(), &[]).unwrap();
    let shuffle = executor.register(spec.encoding(encoding));
    let mut random = Rng::with_seed(0);
    let max_row_count = input.iter().map(RecordBatch::num_rows).max().unwrap();
    let partitions: Vec<_> = (0..max_row_count).map(|_| random.u32(..partition_count)).collect();

    let (metrics, writer_bytes) = measure_heap(|| {
        let mut writer = shuffle.writer(0).unwrap();
        input.iter().for_each(|batch| writer.write_to(&partitions[..batch.num_rows()], batch).unwrap());
        executor.commit_and_register(writer).metrics
    });
    let writer_peak = metrics.memory.peak as usize;

    let mut reader = shuffle.reader(..).unwrap();
    let mut row_count = 0;
    let mut max_batch_size = 0;
    let ((), reader_bytes) = measure_heap(|| {
        while let Some(batch) = RUNTIME.block_on(reader.next_batch()).unwrap() {
            row_count += batch.num_rows() as u64;
            max_batch_size = max_batch_size.max(batch.get_array_memory_size());
        }
    });
    let reader_peak = reader.metrics().memory.peak as usize;

    let summary = format!(
        "{name}, {encoding:?}: the writer used {writer_bytes} bytes and reports {writer_peak}, the reader used \
         {reader_bytes} and reports {reader_peak}, the largest batch reports {max_batch_size}"
    );
    println!("{summary}");
    assert_eq!(row_count, metrics.records);
    assert!(writer_bytes.max(reader_bytes) <= POOL_SIZE * 13 / 10, "{summary}");
    assert!(writer_bytes <= writer_peak * 13 / 10 && writer_peak <= POOL_SIZE, "{summary}");
    // A batch that reported shared memory several times would exceed the heap's growth.
    assert!(max_batch_size <= reader_bytes && reader_peak <= reader_bytes * 13 / 10, "{summary}");
    assert_eq!(executor.pool.reserved(), 0);
    metrics.memory.spills
}

#[test]
fn generated_schemas_stay_within_the_pool() {
    let _guard = TEST_MUTEX.lock();
    let mut spilling_seed_count = 0;
    for seed in 0..24 {
        let random = &mut Rng::with_seed(seed);
        let fields: Vec<_> =
            (0..8).map(|index| generate_field(random, &index.to_string(), index % 3)).collect();
        let columns = fields.iter().map(|field| generate_array(random, field, 3000)).collect();
        let parent = RecordBatch::try_new(Arc::new(Schema::new(fields)), columns).unwrap();
        let slice_rows = random.choice([200, 2500]).unwrap();
        let input: Vec<_> =
            (0..100_000 / slice_rows).map(|_| parent.slice(random.usize(..500), slice_rows)).collect();
        let encoding = if seed % 4 == 0 { ArrowEncoding::Ipc } else { ArrowEncoding::Packed };
        let spill_count =
            check_memory(&format!("seed {seed}"), encoding, random.choice([1, 20, 300]).unwrap(), &input);
        spilling_seed_count += u32::from(spill_count > 0);
    }
    assert!(spilling_seed_count >= 6, "only {spilling_seed_count} seeds filled the pool");
}

#[test]
fn rows_that_are_much_smaller_when_packed_stay_within_the_pool() {
    let _guard = TEST_MUTEX.lock();
    let create_batch = |column: ArrayRef| {
        RecordBatch::try_from_iter((0..40).map(|index| (index.to_string(), column.clone()))).unwrap()
    };
    // The outliers widen every column when it is sorted.
    let mut integers = vec![create_batch(Arc::new(Int64Array::from(vec![0; 1024]))); 400];
    let outliers = create_batch(Arc::new(Int64Array::from(vec![i64::MAX; 1024])));
    integers.iter_mut().skip(20).step_by(50).for_each(|batch| *batch = outliers.clone());
    check_memory("integers", ArrowEncoding::Packed, 300, &integers);
    let strings = create_batch(Arc::new(StringArray::from(vec!["x".repeat(500); 1000])));
    check_memory("strings", ArrowEncoding::Packed, 1, &vec![strings; 10]);
}
