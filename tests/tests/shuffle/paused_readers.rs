//! A reader that is not polled does not block other readers.

use std::time::Duration;

use croupier_faults::BadDisk;
use croupier_shuffle::fetch::{FetchBudget, FetchConfig};
use croupier_shuffle::{ByteOrder, PairBatch, Shuffle, ShuffleReader};
use croupier_tests::shuffles::{Executor, RUNTIME, generate_random_records};
use futures::future::join_all;
use futures::{FutureExt, TryStreamExt};

use crate::support::{build_executor, create_spec, serve_executor, serve_tracker};

/// Converts a deadlock into a failure.
const TIMEOUT: Duration = Duration::from_secs(120);

fn run_with_timeout<T>(future: impl Future<Output = T>) -> T {
    RUNTIME.block_on(async { tokio::time::timeout(TIMEOUT, future).await }).expect("a reader is blocked")
}

async fn pause_after_first_batch(mut reader: ShuffleReader<PairBatch>) -> ShuffleReader<PairBatch> {
    reader.next_batch().await.unwrap().unwrap();
    reader
}

async fn count_records(shuffle: &Shuffle) -> usize {
    let reader = shuffle.reader(..).unwrap();
    reader.try_fold(0, async |count, batch| Ok(count + batch.len())).await.unwrap()
}

#[test]
fn paused_readers_of_uncached_files_do_not_block_the_disk() {
    let executor = Executor::default();
    let shuffle = executor.register(create_spec(512, 1));
    for map_index in 0..512 {
        let _ = executor.write_map(&shuffle, map_index, &generate_random_records(0, 1, 5));
    }
    let slow_disk = BadDisk::slow(executor.directory.path(), Duration::from_millis(1));
    run_with_timeout(async {
        let readers = (0..127).map(|index| shuffle.reader_of_maps(.., 4 * index..4 * index + 4).unwrap());
        let _paused_readers = join_all(readers.map(pause_after_first_batch)).await;
        assert_eq!(count_records(&shuffle).await, 512);
    });
    assert!(slow_disk.hits() >= 512, "every output is read through the disk queue");
}

#[test]
fn paused_readers_do_not_exhaust_blocking_threads_memory_or_the_fetch_budget() {
    const MAP_COUNT: u32 = 8;
    const RECORDS_PER_MAP: u32 = 5000;
    let (tracker, _tracker_server) = serve_tracker();
    let (mapper, _server) = serve_executor(|builder| builder.tracker(tracker.clone()));
    let shuffle = mapper.register(create_spec(MAP_COUNT, 1));
    for map_index in 0..MAP_COUNT {
        let _ = mapper.write_map(
            &shuffle,
            map_index,
            &generate_random_records(map_index.into(), RECORDS_PER_MAP, 100),
        );
    }
    let runtime =
        tokio::runtime::Builder::new_multi_thread().max_blocking_threads(1).enable_all().build().unwrap();
    let fetch_config = FetchConfig { budget: FetchBudget::new(2 << 20), ..FetchConfig::default() };
    let reducer = build_executor(|builder| {
        builder.tracker(tracker).runtime(runtime.handle().clone()).memory(6 << 20).fetch_config(fetch_config)
    });
    for spec in [create_spec(MAP_COUNT, 1), create_spec(MAP_COUNT, 1).order(ByteOrder)] {
        let shuffle = reducer.register(spec);
        run_with_timeout(async {
            // These are paused while they wait for the tracker.
            let mut starting_readers: Vec<_> = (0..4).map(|_| shuffle.reader(..).unwrap()).collect();
            starting_readers.iter_mut().for_each(|reader| drop(reader.next_batch().now_or_never()));
            let _paused_readers =
                join_all((0..4).map(|_| pause_after_first_batch(shuffle.reader(..).unwrap()))).await;
            assert_eq!(count_records(&shuffle).await, (MAP_COUNT * RECORDS_PER_MAP) as usize);
        });
    }
}
