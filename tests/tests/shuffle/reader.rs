//! Reading: ranges, threads and cancellation.

use std::collections::HashSet;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use croupier_faults::BadDisk;
use croupier_faults::leaks::eventually;
use croupier_shuffle::{ByteOrder, ShuffleConfig, ShuffleError, ShuffleManager, TrackerError};
use croupier_tests::shuffles::{
    Executor, RUNTIME, generate_random_records, into_sorted, read_records, read_sorted_records,
};
use croupier_transport::TransportContext;
use futures::{FutureExt, TryStreamExt};
use parking_lot::Mutex;

use crate::support::create_spec;

#[test]
fn a_range_of_maps_yields_only_their_records() {
    let executor = Executor::default();
    let shuffle = executor.register(create_spec(4, 3));
    let inputs = [0, 1, 2].map(|seed| generate_random_records(seed, 100, 10));
    for (map_index, input) in (0..).zip(&inputs) {
        let _ = executor.write_map(&shuffle, map_index, input);
    }
    assert_eq!(
        into_sorted(read_records(&mut shuffle.reader_of_maps(.., 1..3).unwrap()).unwrap()),
        inputs[1..3].concat()
    );
    assert_eq!(read_records(&mut shuffle.reader_of_maps(2..2, ..3).unwrap()).unwrap(), []);
    let error = read_sorted_records(&shuffle).unwrap_err();
    assert!(
        matches!(error, ShuffleError::Tracker(TrackerError::MissingOutput { shuffle: 0, map: 3 })),
        "{error}"
    );
}

#[test]
fn consecutive_partitions_are_read_as_one_block_across_empty_partitions() {
    let executor = Executor::default();
    let shuffle = executor.register(create_spec(1, 1000));
    let input = generate_random_records(0, 300, 10);
    let written_bytes = executor.write_map(&shuffle, 0, &input).metrics.bytes;
    let mut reader = shuffle.reader(..).unwrap();
    assert_eq!(into_sorted(read_records(&mut reader).unwrap()), input);
    let metrics = reader.metrics();
    assert_eq!(metrics.records, 300);
    assert_eq!(metrics.fetch.local_blocks, 1);
    assert_eq!(metrics.fetch.local_bytes, written_bytes);
}

#[test]
fn concurrent_readers_share_one_blocking_thread() {
    let runtime =
        tokio::runtime::Builder::new_current_thread().max_blocking_threads(1).enable_all().build().unwrap();
    let directory = tempfile::tempdir().unwrap();
    runtime.block_on(async {
        let builder = ShuffleManager::builder(directory.path().join("mapper"));
        let (mapper, _server) =
            builder.serve(TransportContext::default().server(), "127.0.0.1:0").await.unwrap();
        let mut writer = mapper.register(create_spec(1, 50)).unwrap().writer(0).unwrap();
        generate_random_records(0, 50_000, 100)
            .iter()
            .for_each(|(key, value)| writer.write(key, value).unwrap());
        mapper.tracker().register(writer.commit().unwrap().status).await.unwrap();

        let builder = ShuffleManager::builder(directory.path().join("reducer"));
        let reducer = builder.tracker(mapper.tracker().clone()).build().unwrap();
        let shuffle = reducer.register(create_spec(1, 50).order(ByteOrder)).unwrap();
        let count_records = |partition| {
            let reader = shuffle.reader(partition..=partition).unwrap();
            reader.try_fold(0, async |count, batch| Ok(count + batch.len()))
        };
        let record_counts = futures::future::try_join_all((0..50).map(count_records)).await.unwrap();
        assert_eq!(record_counts.iter().sum::<usize>(), 50_000);
    });
}

#[test]
fn sorting_does_not_block_the_polling_thread() {
    let (start_sender, start_receiver) = mpsc::channel();
    let (resume_sender, resume_receiver) = mpsc::channel::<()>();
    let resume_receiver = Mutex::new(resume_receiver);
    let executor = Executor::default();
    let shuffle = executor.register(create_spec(1, 1).order(move |left: &[u8], right: &[u8]| {
        let _ = start_sender.send(());
        let _ = resume_receiver.lock().recv();
        left.cmp(right)
    }));
    let _ = executor.write_map(&shuffle, 0, &generate_random_records(0, 10, 10));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut reader = shuffle.reader(..).unwrap();
    // The comparator waits for a future that runs on the thread that polls the reader.
    let (batch, ()) = runtime.block_on(futures::future::join(reader.next_batch(), async move {
        eventually("sorting starts", || start_receiver.try_recv().is_ok()).await;
        drop(resume_sender);
    }));
    assert_eq!(batch.unwrap().unwrap().len(), 10);
}

#[test]
fn next_batch_blocking_sorts_on_the_calling_thread() {
    let thread_ids = Arc::new(Mutex::new(HashSet::new()));
    let comparator_thread_ids = thread_ids.clone();
    let executor = Executor::default();
    let shuffle = executor.register(create_spec(1, 1).order(move |left: &[u8], right: &[u8]| {
        comparator_thread_ids.lock().insert(thread::current().id());
        left.cmp(right)
    }));
    let input = generate_random_records(0, 10, 10);
    let _ = executor.write_map(&shuffle, 0, &input);
    assert_eq!(read_sorted_records(&shuffle).unwrap(), input);
    assert_eq!(*thread_ids.lock(), HashSet::from([thread::current().id()]));
}

#[test]
fn cancelled_polls_mixed_with_blocking_calls_lose_no_batch() {
    let executor = Executor::default();
    let shuffle = executor.register(create_spec(1, 4));
    let input = generate_random_records(0, 50_000, 100);
    let _ = executor.write_map(&shuffle, 0, &input);
    let mut reader = shuffle.reader(..).unwrap();
    let mut keys = Vec::new();
    let mut random = fastrand::Rng::with_seed(6);
    loop {
        let result = match random.u8(..3) {
            0 => {
                let Some(result) = reader.next_batch().now_or_never() else { continue };
                result
            }
            1 => RUNTIME.block_on(reader.next_batch()),
            _ => reader.next_batch_blocking(),
        };
        let Some(batch) = result.unwrap() else { break };
        keys.extend(batch.iter().map(|(key, _)| key.to_vec()));
    }
    assert!(into_sorted(keys).iter().eq(input.iter().map(|(key, _)| key)));
}

#[test]
fn a_reader_dropped_at_any_point_frees_its_memory_and_spills() {
    let executor = Executor::new(ShuffleConfig::default(), 1 << 20);
    let shuffle = executor.register(create_spec(1, 2).order(ByteOrder));
    let _ = executor.write_map(&shuffle, 0, &generate_random_records(0, 100_000, 100));
    RUNTIME.block_on(async {
        for timeout in [0, 1, 2, 5, 10, 20, 50, 60_000].map(Duration::from_millis) {
            let mut reader = shuffle.reader(..).unwrap();
            if let Ok(batch) = tokio::time::timeout(timeout, reader.next_batch()).await {
                assert!(batch.unwrap().is_some());
                assert!(reader.metrics().memory.spills > 5);
            }
            drop(reader);
            eventually("memory and spills are freed", || {
                executor.pool.reserved() == 0 && executor.list_temporary_files().is_empty()
            })
            .await;
        }
    });
}

#[test]
fn a_reader_that_cannot_spill_fails_and_frees_its_resources() {
    let executor = Executor::new(ShuffleConfig::default(), 1 << 20);
    let shuffle = executor.register(create_spec(1, 2).order(ByteOrder));
    let _ = executor.write_map(&shuffle, 0, &generate_random_records(0, 50_000, 100));
    let _full_disk = BadDisk::full(executor.directory.path(), 2 << 20);
    let mut reader = shuffle.reader(..).unwrap();
    assert!(matches!(reader.next_batch_blocking(), Err(ShuffleError::Disk(_))));
    assert!(executor.list_temporary_files().is_empty());
    assert_eq!(executor.pool.reserved(), 0);
}
