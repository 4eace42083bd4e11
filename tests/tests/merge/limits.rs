//! The limits on descriptors, memory and block length.

use futures::StreamExt;
use rustix::fs::{StatVfs, statvfs};

use crate::support::*;

#[tokio::test]
async fn one_hundred_thousand_partitions_are_open_under_1024_descriptors() {
    const PARTITION_COUNT: i32 = 100_000;
    // On a disk that is mounted with `discard`, deleting the 300,000 files can take minutes.
    let has_space = |shm: StatVfs| shm.f_bavail * shm.f_frsize > 4 << 30 && shm.f_favail > 1 << 20;
    let is_shm_usable = statvfs("/dev/shm").is_ok_and(has_space);
    let node = if is_shm_usable { Node::create_in("/dev/shm".as_ref()) } else { Node::new() };
    // The machine that runs the tests may be busy.
    let launch = node.launch(100).option("--conf", "spark.shuffle.push.results.timeout=160s");
    let service = launch.ulimit("-n 1024").start();
    let client = node.register_app(&service.peer_addr(), "app").await;
    for map_index in 0..2 {
        let pushes =
            futures::stream::iter(0..PARTITION_COUNT).map(|reduce_id| client.push(map_index, reduce_id, 16));
        pushes.buffer_unordered(256).for_each(async |code| assert_eq!(code.unwrap(), SUCCESS)).await;
    }
    assert_eq!(service.get_metric("croupier_merge_open_partitions"), f64::from(PARTITION_COUNT));

    let statuses = client.finalize().await;
    assert_eq!(statuses.len(), PARTITION_COUNT as usize);
    assert!(statuses.values().all(|status| *status == (vec![0, 1], 32)));
    client.verify_partitions(&statuses.into_iter().step_by(97).collect()).await;
}

#[tokio::test]
async fn past_the_memory_limit_blocks_are_skipped_until_a_merge_is_finalized() {
    let node = Node::new();
    let service = node.launch(100).option("--memory", "1m").start();
    let client = node.register_app(&service.peer_addr(), "app").await;
    let mut partition_count = 0;
    while client.push(0, partition_count, 10).await.unwrap() != SKIPPED {
        partition_count += 1;
        assert!(partition_count < 1000, "partitions have no limit");
    }
    let other = node.register_app(&service.peer_addr(), "other").await;
    other.push_all([0], 0).await;

    assert_eq!(client.finalize().await.len(), partition_count as usize);
    client.with_merge(1, 0).push_all([0], 0).await;
}

#[tokio::test]
async fn a_block_over_the_length_limit_is_rejected_and_the_connection_continues() {
    let node = Node::new();
    let service = node.launch(100).start();
    let client = node.register_app(&service.peer_addr(), "app").await;
    assert_rejected(client.push(0, 0, (16 << 20) + 1).await, "is 16777217, maximum 16777216");
    assert_eq!(client.push(1, 0, 16 << 20).await.unwrap(), SUCCESS);
    assert_eq!(client.finalize().await, Statuses::from([(0, (vec![1], 16 << 20))]));
}
