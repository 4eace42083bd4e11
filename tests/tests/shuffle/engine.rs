//! What a query engine uses: partition statistics, ranges of Arrow blocks, and each task's own resources.

use std::sync::{Arc, Mutex};

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray, StringViewArray};
use croupier_blockstore::BlockId;
use croupier_faults::leaks::{eventually, files_under};
use croupier_faults::{Fault, Harm, Proxy};
use croupier_shuffle::fetch::{FetchConfig, Location, Remedy};
use croupier_shuffle::{
    Arrow, ChecksumAlgorithm, FairPool, LocalDirs, MapStatus, MemoryConsumer, MemoryPool, ReadPlan, Shuffle,
    ShuffleConfig, ShuffleError, ShuffleSpec, TaskConfig,
};
use croupier_tests::shuffles::{
    Executor, RUNTIME, generate_random_records, into_sorted, read_batches, read_records,
};
use futures::TryStreamExt;

use crate::support::{create_spec, serve_executor};

const PARTITION_COUNT: u32 = 8;
const ROW_COUNT: i64 = 4000;

/// Returns rows whose first column is their index, and whose second is incompressible.
fn create_batch() -> RecordBatch {
    let mut random = fastrand::Rng::with_seed(0);
    let ids: ArrayRef = Arc::new(Int64Array::from_iter_values(0..ROW_COUNT));
    let values: ArrayRef = Arc::new(Int64Array::from_iter_values((0..ROW_COUNT).map(|_| random.i64(..))));
    RecordBatch::try_from_iter([("id", ids), ("value", values)]).unwrap()
}

fn register_arrow(executor: &Executor) -> Shuffle<Arrow> {
    executor.register(ShuffleSpec::arrow(0, 1, PARTITION_COUNT, create_batch().schema(), &[]).unwrap())
}

/// Commits [`create_batch`] to the even partitions.
fn commit_arrow_map(executor: &Executor) -> MapStatus {
    let partitions: Vec<u32> = (0..PARTITION_COUNT).step_by(2).cycle().take(ROW_COUNT as usize).collect();
    let mut writer = register_arrow(executor).writer(0).unwrap();
    writer.write_to(&partitions, &create_batch()).unwrap();
    writer.commit().unwrap().status
}

/// Plans all partitions of `status` one block at a time, as an engine does that relays only numbers.
fn plan_blocks(status: &MapStatus, location: &Location) -> ReadPlan {
    let mut plan = ReadPlan::new();
    for partition in 0..PARTITION_COUNT {
        let id = BlockId::Shuffle { shuffle: 0, map: status.map_id(), reduce: partition };
        let checksum = status.blocks(partition..partition + 1).next().and_then(|block| block.checksum);
        let checksum = checksum.map(|value| (ChecksumAlgorithm::Adler32, value));
        plan.add_block(id, location, status.size(partition), checksum).unwrap();
    }
    plan
}

#[track_caller]
fn assert_all_rows(batches: &[RecordBatch]) {
    let ids = batches.iter().flat_map(|batch| batch.column(0).as_primitive::<Int64Type>().values().to_vec());
    assert_eq!(into_sorted(ids.collect()), Vec::from_iter(0..ROW_COUNT));
}

#[test]
fn partition_stats_are_exact_for_skewed_strings_across_spills() {
    let executor = Executor::new(ShuffleConfig::default().initial_memory(0), 0);
    let mut random = fastrand::Rng::with_seed(1);
    let partitions: Vec<u32> = (0..500).map(|_| random.u32(0..3)).collect();
    let texts: Vec<_> =
        partitions.iter().map(|&partition| "x".repeat(random.usize(0..=100 * partition as usize))).collect();
    let columns: [(&str, ArrayRef); 3] = [
        ("id", Arc::new(Int64Array::from_iter_values(0..500))),
        ("text", Arc::new(StringArray::from(texts.clone()))),
        ("view", Arc::new(StringViewArray::from(texts.clone()))),
    ];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let mut writer =
        executor.register(ShuffleSpec::arrow(0, 1, 4, batch.schema(), &[]).unwrap()).writer(0).unwrap();
    for start in (0..500).step_by(100) {
        writer.write_to(&partitions[start..start + 100], &batch.slice(start, 100)).unwrap();
    }
    let output = writer.commit().unwrap();
    assert!(output.metrics.memory.spills > 0);

    let mut expected = [(0, 0); 4];
    for (&partition, text) in partitions.iter().zip(&texts) {
        let view_data_len = if text.len() > 12 { text.len() } else { 0 };
        expected[partition as usize].0 += 1;
        expected[partition as usize].1 += (8 + 4 + text.len() + 16 + view_data_len) as u64;
    }
    assert_eq!(
        Vec::from_iter(output.partition_stats.iter().map(|stats| (stats.rows, stats.bytes))),
        expected
    );
}

#[test]
fn adjacent_arrow_partitions_are_fetched_as_one_range_and_coalesced() {
    let (mapper, _server) = serve_executor(|builder| builder);
    let status = commit_arrow_map(&mapper);
    let reducer = Executor::default();
    let mut reader =
        register_arrow(&reducer).reader_of_plan(plan_blocks(&status, status.location())).decode_inline();
    let batches: Vec<_> = RUNTIME.block_on((&mut reader).try_collect()).unwrap();
    assert_all_rows(&batches);
    assert_eq!(batches.len(), 1);
    assert_eq!(reader.metrics().fetch.remote_blocks, 1);
}

#[test]
fn a_range_of_opaque_partitions_keeps_their_boundaries() {
    let executor = Executor::default();
    let shuffle = executor.register(ShuffleSpec::opaque(0, 1, 4));
    let mut writer = shuffle.writer(0).unwrap();
    let expected = [(0, b"first".to_vec()), (1, b"second".to_vec()), (3, b"last".to_vec())];
    for (partition, bytes) in &expected {
        writer.write_to(*partition, bytes).unwrap();
    }
    let map = executor.commit_and_register(writer).status.map_id();
    let mut reader = shuffle.reader(..).unwrap();
    let pieces = read_batches(&mut reader).unwrap();
    let actual: Vec<_> =
        pieces.into_iter().map(|piece| (piece.block(), piece.ends_block(), piece.into_bytes())).collect();
    assert_eq!(
        actual,
        expected.map(|(reduce, bytes)| (BlockId::Shuffle { shuffle: 0, map, reduce }, true, bytes))
    );
    assert_eq!(reader.metrics().fetch.local_blocks, 1);
}

#[test]
fn a_range_that_is_corrupted_in_transit_is_fetched_again() {
    let (mapper, server) = serve_executor(|builder| builder);
    let status = commit_arrow_map(&mapper);
    let proxy = RUNTIME.block_on(Proxy::once(server.peer_addr(), Fault::to_client(20_000, Harm::Corrupt(1))));
    let location = Location::new(&status.location().executor, proxy.peer_addr());
    let reducer = Executor::default();
    let mut reader = register_arrow(&reducer).reader_of_plan(plan_blocks(&status, &location));
    assert_all_rows(&read_batches(&mut reader).unwrap());
    assert_eq!(reader.metrics().fetch.refetches, 1);
}

#[test]
fn a_range_that_is_corrupt_on_disk_yields_no_rows_and_reruns_the_map() {
    let (mapper, _server) = serve_executor(|builder| builder);
    let status = commit_arrow_map(&mapper);
    let path = mapper.get_data_path(&status);
    let mut bytes = std::fs::read(&path).unwrap();
    let offset = bytes.len() - 1000;
    bytes[offset] ^= 1;
    std::fs::write(path, bytes).unwrap();
    let reducer = Executor::default();
    let mut reader = register_arrow(&reducer).reader_of_plan(plan_blocks(&status, status.location()));
    let Err(ShuffleError::Fetch(error)) = reader.next_batch_blocking() else {
        panic!("expected a fetch error")
    };
    assert_eq!(error.remedy(), Remedy::RunMapAgain, "{error}");
}

#[test]
fn a_task_uses_its_own_pool_and_spill_directory() {
    let executor = Executor::default();
    let spill_directory = tempfile::tempdir().unwrap();
    let pool = Arc::new(FairPool::new(2 << 20));
    let consumers = Arc::new(Mutex::new(Vec::new()));
    let register = {
        let (pool, consumers) = (pool.clone(), consumers.clone());
        move |consumer| -> Arc<dyn MemoryPool> {
            consumers.lock().unwrap().push(consumer);
            pool.clone()
        }
    };
    let spill_dirs = LocalDirs::new([spill_directory.path()], 1).unwrap();
    let task_config = TaskConfig::default().register_consumers(register).spill_dirs(spill_dirs);
    let shuffle = executor.register(create_spec(1, 3)).for_task(task_config);

    let records = generate_random_records(0, 5000, 1000);
    let mut writer = shuffle.writer(0).unwrap();
    records.iter().for_each(|(key, value)| writer.write(key, value).unwrap());
    assert!(pool.reserved() > 0);
    assert_eq!(executor.pool.reserved(), 0);
    assert_eq!(files_under(spill_directory.path()).len(), 1);
    assert!(executor.list_files().is_empty());

    let _ = executor.commit_and_register(writer);
    assert!(files_under(spill_directory.path()).is_empty());
    assert_eq!(into_sorted(read_records(&mut shuffle.reader(..).unwrap()).unwrap()), records);
    assert_eq!(pool.reserved(), 0);
    let expected =
        [MemoryConsumer::Writer { shuffle_id: 0, map_index: 0 }, MemoryConsumer::Reader { shuffle_id: 0 }];
    assert_eq!(*consumers.lock().unwrap(), expected);
}

#[test]
fn fetched_blocks_count_against_the_task_pool_or_go_to_its_directory() {
    let (mapper, _server) = serve_executor(|builder| builder);
    let records = generate_random_records(0, 1000, 1000);
    let status = mapper.write_map(&mapper.register(create_spec(1, 1)), 0, &records).status;
    let reducer = Executor::default();
    for (pool_size, expected_disk_blocks) in [(4 << 20, 0), (100 << 10, 1)] {
        let spill_directory = tempfile::tempdir().unwrap();
        let pool = Arc::new(FairPool::new(pool_size));
        let fetch_config = FetchConfig::default();
        let task_config = TaskConfig::default()
            .memory_pool(pool.clone())
            .spill_dirs(LocalDirs::new([spill_directory.path()], 1).unwrap())
            .fetch_config(fetch_config.clone());
        let shuffle = reducer.register(create_spec(1, 1)).for_task(task_config);
        let mut reader = shuffle.reader_of_plan(ReadPlan::from_statuses([&status], 0..1).unwrap());
        reader.next_batch_blocking().unwrap().unwrap();

        assert_eq!(reader.metrics().fetch.blocks_to_disk, expected_disk_blocks);
        assert_eq!(
            croupier_faults::leaks::open_files_under(spill_directory.path()) as u64,
            expected_disk_blocks
        );
        assert_eq!(pool.reserved() as u64, fetch_config.budget.used());
        assert_eq!(pool.reserved() as u64 >= status.size(0), expected_disk_blocks == 0);
        drop(reader);
        RUNTIME.block_on(eventually("the block is released", || pool.reserved() == 0));
    }
}

#[test]
fn a_subdirectory_has_its_own_files_and_shuffle_ids() {
    let executor = Executor::default();
    let stages = ["job/1", "job/2"].map(|path| executor.manager.for_subdirectory(path).unwrap());
    for (seed, stage) in (0..).zip(&stages) {
        let shuffle = stage.register(create_spec(1, 1)).unwrap();
        let records = generate_random_records(seed, 10, 10);
        let mut writer = shuffle.writer_with_id(0, 7).unwrap();
        records.iter().for_each(|(key, value)| writer.write(key, value).unwrap());
        let plan = ReadPlan::from_statuses([&writer.commit().unwrap().status], 0..1).unwrap();
        assert_eq!(read_records(&mut shuffle.reader_of_plan(plan)).unwrap(), records);
    }
    assert_eq!(*stages[0].location().executor, format!("{}/job/1", executor.manager.location().executor));
    std::fs::remove_dir_all(executor.directory.path().join("job")).unwrap();
    assert!(executor.list_files().is_empty());

    for path in ["", "/job", "../job", "job/../.."] {
        let error = executor.manager.for_subdirectory(path).unwrap_err();
        assert!(error.to_string().contains("is not the relative path of a subdirectory"), "{error}");
    }
}
