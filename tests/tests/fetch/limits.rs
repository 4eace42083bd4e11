//! The memory limits of a fetcher, and its behaviour when it is paused or dropped.

use std::collections::BTreeSet;

use croupier_blockstore::BlockId;
use croupier_faults::leaks::{assert_none_under, eventually, open_files_under};
use croupier_shuffle::fetch::{FetchBudget, FetchConfig, FetchedBlock, Location};
use croupier_tests::outputs::{Outputs, assert_block, create_block_id, generate_block_bytes, read_buffer};
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};

use crate::{create_config_with_temp_dir, create_context, list_requests};

/// Checks that there are `expected_count` distinct blocks, each with the right bytes.
fn assert_blocks(blocks: &[FetchedBlock], lengths: &[usize], expected_count: usize) {
    for fetched in blocks {
        let BlockId::Shuffle { reduce, .. } = fetched.id() else { panic!("{} is a range", fetched.id()) };
        assert_block(fetched.id(), fetched.buffer(), lengths[reduce as usize]);
    }
    let distinct: BTreeSet<_> = blocks.iter().map(|fetched| (fetched.location(), fetched.id())).collect();
    assert_eq!((blocks.len(), distinct.len()), (expected_count, expected_count));
}

#[tokio::test]
async fn local_blocks_are_read_directly_remote_blocks_are_fetched_and_empty_blocks_are_skipped() {
    let lengths = [10, 0, 100_000];
    let outputs = Outputs::new(20, &lengths);
    let server = outputs.serve().await;
    let mut blocks = list_requests(&server.peer, 20, &lengths);
    blocks.push((Location::new("local", server.peer.clone()), blocks[0].1.clone()));
    let mut fetcher =
        create_context(FetchConfig::default()).local("local", outputs.open_blocks()).fetch(blocks);
    tokio::task::yield_now().await;
    assert_eq!(server.context.metrics().connections_opened, 0, "the fetcher has not been polled");

    assert_blocks(&fetcher.by_ref().try_collect::<Vec<_>>().await.unwrap(), &lengths, 80);
    let metrics = fetcher.metrics();
    assert_eq!((metrics.local_blocks, metrics.remote_blocks, metrics.bytes_to_disk), (40, 40, 0));
    assert_eq!((metrics.local_bytes, metrics.remote_bytes), (2_000_200, 2_000_200));
    assert_eq!(server.blocks.metrics().chunks, 40);
}

#[test]
fn a_thread_outside_the_runtime_can_poll_a_fetcher() {
    let outputs = Outputs::new(20, &[10]);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (server, context) =
        runtime.block_on(async { (outputs.serve().await, create_context(FetchConfig::default())) });
    let mut blocks = list_requests(&server.peer, 20, &[10]);
    blocks.push((Location::new("local", None), blocks[0].1.clone()));
    let _uncached_disk = croupier_faults::BadDisk::slow(outputs.path(), std::time::Duration::ZERO);
    let context = context.local("local", outputs.open_blocks());
    assert_blocks(
        &futures::executor::block_on(context.fetch(blocks).try_collect::<Vec<_>>()).unwrap(),
        &[10],
        40,
    );

    drop(runtime);
    let result = futures::executor::block_on(context.fetch(list_requests(&server.peer, 1, &[10])).try_next());
    assert!(result.unwrap_err().to_string().contains("the runtime has shut down"));
}

#[tokio::test]
async fn adjacent_partitions_are_merged_up_to_the_request_size() {
    let lengths = [0, 300, 0, 500, 900, 50];
    let outputs = Outputs::new(1, &lengths);
    let server = outputs.serve().await;
    let context = create_context(FetchConfig { max_bytes_in_flight: 5000, ..Default::default() });
    let fetcher = context.fetch_ranges(list_requests(&server.peer, 1, &lengths));
    let mut ranges: Vec<_> = fetcher
        .map_ok(|range| (range.id().to_string(), read_buffer(range.buffer())))
        .try_collect()
        .await
        .unwrap();
    ranges.sort();
    let concat_partitions = |reduces: [u32; 2]| {
        reduces
            .map(|reduce| generate_block_bytes(create_block_id(0, reduce), lengths[reduce as usize]))
            .concat()
    };
    assert_eq!(
        ranges,
        [
            ("shuffle_0_0_1_4".to_owned(), concat_partitions([1, 3])),
            ("shuffle_0_0_4_6".to_owned(), concat_partitions([4, 5]))
        ]
    );
}

#[tokio::test]
async fn only_the_oversized_block_goes_to_disk_regardless_of_its_hint() {
    let lengths = [1000, 3 << 20, 1000];
    let temp_dir = tempfile::tempdir().unwrap();
    let outputs = Outputs::new(1, &lengths);
    let server = outputs.serve().await;
    let over_threshold =
        FetchConfig { max_block_in_memory: 1 << 20, ..create_config_with_temp_dir(temp_dir.path()) };
    let over_limit =
        FetchConfig { max_bytes_in_flight: 1 << 20, ..create_config_with_temp_dir(temp_dir.path()) };
    for (config, hints) in
        [(over_threshold.clone(), lengths), (over_threshold, [1000; 3]), (over_limit, [1000; 3])]
    {
        let blocks: Vec<_> =
            create_context(config).fetch(list_requests(&server.peer, 1, &hints)).try_collect().await.unwrap();
        assert_blocks(&blocks, &lengths, 3);
        let on_disk = blocks.iter().filter(|fetched| fetched.buffer().as_bytes().is_none());
        assert!(on_disk.map(FetchedBlock::id).eq([create_block_id(0, 1)]));
        assert_eq!(open_files_under(temp_dir.path()), 1);
        drop(blocks);
        assert_none_under(temp_dir.path()).await;
    }
}

#[tokio::test]
async fn a_block_over_the_byte_limit_is_fetched_exclusively_into_memory() {
    let outputs = Outputs::new(5, &[2 << 20, 1000]);
    let server = outputs.serve().await;
    let config = FetchConfig { max_bytes_in_flight: 1 << 20, ..Default::default() };
    let mut fetcher = create_context(config.clone()).fetch(list_requests(&server.peer, 5, &[2 << 20, 1000]));
    assert_eq!(fetcher.by_ref().map(Result::unwrap).count().await, 10);
    assert_eq!(fetcher.metrics().blocks_to_disk, 0);
    assert!(config.budget.peak() < (2 << 20) + 1000);
}

#[tokio::test]
async fn a_consumer_that_retains_every_block_receives_later_blocks_on_disk() {
    let outputs = Outputs::new(200, &[50_000]);
    let temp_dir = tempfile::tempdir().unwrap();
    let server = outputs.serve().await;
    let config = FetchConfig { max_bytes_in_flight: 1 << 20, ..create_config_with_temp_dir(temp_dir.path()) };
    let blocks: Vec<_> = create_context(config.clone())
        .fetch(list_requests(&server.peer, 200, &[50_000]))
        .try_collect()
        .await
        .unwrap();
    assert_blocks(&blocks, &[50_000], 200);
    assert!(config.budget.peak() <= 1 << 20);
    drop(blocks);
    assert_eq!(config.budget.used(), 0);
    assert_none_under(temp_dir.path()).await;
}

#[tokio::test]
async fn paused_and_dropped_fetchers_do_not_block_others_on_the_same_connection() {
    let outputs = Outputs::new(100, &[100_000]);
    let server = outputs.serve().await;
    let budget = FetchBudget::new(3 << 20);
    let context = create_context(FetchConfig {
        max_bytes_in_flight: 2 << 20,
        budget: budget.clone(),
        ..Default::default()
    });
    let create_fetcher = || context.fetch(list_requests(&server.peer, 100, &[100_000]));
    let mut paused = create_fetcher();
    let mut dropped = create_fetcher();
    assert!(paused.try_next().await.unwrap().is_some() && dropped.try_next().await.unwrap().is_some());
    let assert_fetched = |fetched: FetchedBlock| assert_block(fetched.id(), fetched.buffer(), 100_000);
    let other_fetches =
        join_all((0..6).map(|_| create_fetcher().map(|fetched| assert_fetched(fetched.unwrap())).count()));
    let (counts, ()) = tokio::join!(other_fetches, async move { drop(dropped) });
    assert_eq!(counts, [100; 6]);
    assert!((1..=2 << 20).contains(&budget.used()), "only the paused fetcher holds memory");

    assert_eq!(paused.map(|fetched| assert_fetched(fetched.unwrap())).count().await, 99);
    assert_eq!((budget.used(), server.context.metrics().connections_opened), (0, 1));
}

#[tokio::test]
async fn a_fetcher_dropped_at_any_point_frees_its_memory_files_and_streams() {
    let lengths = [20_000, 1_500_000];
    let temp_dir = tempfile::tempdir().unwrap();
    let outputs = Outputs::new(4, &lengths);
    let server = outputs.serve().await;
    let config = FetchConfig { max_block_in_memory: 1 << 20, ..create_config_with_temp_dir(temp_dir.path()) };
    let context = create_context(config.clone());
    for step in 0.. {
        let mut fetcher = context.fetch(list_requests(&server.peer, 4, &lengths));
        let mut is_finished = false;
        for _ in 0..step + step * step / 8 {
            is_finished |= matches!(futures::poll!(fetcher.next()), std::task::Poll::Ready(None));
            tokio::task::yield_now().await;
        }
        drop(fetcher);
        eventually("its memory is released", || config.budget.used() == 0).await;
        assert_none_under(temp_dir.path()).await;
        eventually("its streams are freed", || server.blocks.metrics().open_streams == 0).await;
        if is_finished {
            break;
        }
    }
}
