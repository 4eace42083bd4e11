//! Failing and hung disks, and files that something else has changed.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::time::Duration;

use croupier_blockstore::MergeConfig;
use croupier_faults::BadDisk;
use croupier_transport::disk::fault::Operation;
use futures::future::join_all;

use crate::support::*;

/// With this, a block of `BLOCK_LEN` bytes is written as soon as it is received.
const SMALL_MEMORY: usize = 1 << 20;
const BLOCK_LEN: usize = 100_000;

fn create_config() -> MergeConfig {
    MergeConfig { memory_limit: SMALL_MEMORY, max_write_errors: 1, ..MergeConfig::default() }
}

#[tokio::test]
async fn failed_writes_lose_only_their_blocks_and_then_close_the_partition() {
    let node = Node::new();
    let EmbeddedService { merger, server } = node.start_embedded(create_config()).await;
    let client = node.register_app(&server.peer_addr(), "app").await;
    let push_and_wait = async |map_index| {
        assert_eq!(client.push(map_index, 0, BLOCK_LEN).await.unwrap(), SUCCESS);
        wait_until("the write to complete", || merger.metrics().queued_blocks == 0).await;
    };
    let write_partly_and_fail = || {
        BadDisk::failing(&node.root.join("app"), ErrorKind::StorageFull, |operation, path| {
            matches!(operation, Operation::Write(_))
                && File::options().append(true).open(path).unwrap().write(b"part").is_ok()
        })
    };
    let disk = write_partly_and_fail();
    push_and_wait(0).await;
    drop(disk);
    push_and_wait(0).await;
    let disk = write_partly_and_fail();
    push_and_wait(1).await;
    drop(disk);

    let expected = "IOExceptions exceeded the threshold when merging shufflePush_0_0_2_0";
    assert_rejected(client.push(2, 0, BLOCK_LEN).await, expected);
    let statuses = client.finalize().await;
    assert_eq!(statuses, Statuses::from([(0, (vec![0], BLOCK_LEN as i64))]));
    assert_eq!(node.get_path(&client, 0, "data").metadata().unwrap().len(), BLOCK_LEN as u64);
    client.verify_partitions(&statuses).await;
    assert_eq!((merger.metrics().write_errors, merger.metrics().skipped_blocks), (2, 3));
}

#[tokio::test]
async fn a_partition_whose_files_are_incomplete_is_not_reported() {
    let node = Node::new();
    let EmbeddedService { merger, server } = node.start_embedded(create_config()).await;
    let client = node.register_app(&server.peer_addr(), "app").await;
    for reduce_id in 0..4 {
        client.push(0, reduce_id, BLOCK_LEN).await.unwrap();
    }
    wait_until("the writes to complete", || merger.metrics().queued_blocks == 0).await;
    File::create(node.get_path(&client, 2, "data")).unwrap();
    client.push_all([1], 2).await;
    let failing_paths = [node.get_path(&client, 0, "meta"), node.get_path(&client, 1, "index")];
    let _disk = BadDisk::failing(&node.root, ErrorKind::StorageFull, move |_, path| {
        failing_paths.iter().any(|failing| failing == path)
    });

    let statuses = client.finalize().await;
    assert_eq!(statuses.keys().collect::<Vec<_>>(), [&3]);
    client.verify_partitions(&statuses).await;
}

/// A power failure can do this, because merged files are not synced.
#[tokio::test]
async fn reads_of_short_files_fail() {
    let node = Node::new();
    let service = node.launch(100).start();
    let client = node.register_app(&service.peer_addr(), "app").await;
    for reduce_id in 0..3 {
        client.push_all([0, 1], reduce_id).await;
    }
    client.finalize().await;
    for (reduce_id, extension) in (0..).zip(["data", "meta", "index"]) {
        let path = node.get_path(&client, reduce_id, extension);
        let bytes = fs::read(&path).unwrap();
        fs::write(&path, &bytes[..bytes.len() - 8]).unwrap();
    }

    assert_rejected(
        client.fetch_chunks(vec![0], vec![vec![1]]).await,
        "it has 192 bytes, but chunk 1 ends at 200",
    );
    assert_rejected(client.read_meta(1).await, "one bitmap for each chunk");
    assert_rejected(client.read_meta(2).await, "one bitmap for each chunk");
}

#[tokio::test]
async fn pushes_wait_for_a_slow_disk_within_the_memory_limit_and_none_is_dropped() {
    let node = Node::new();
    let EmbeddedService { merger, server } = node.start_embedded(create_config()).await;
    let client = node.register_app(&server.peer_addr(), "app").await;
    let _disk = BadDisk::slow(&node.root.join("app"), Duration::from_millis(5));
    let pushes = (0..100).map(async |map_index| {
        assert_eq!(client.push(map_index, map_index as i32 % 3, BLOCK_LEN).await.unwrap(), SUCCESS);
        merger.metrics().queued_bytes
    });
    let peak_bytes = join_all(pushes).await.into_iter().max().unwrap();

    assert!(peak_bytes <= SMALL_MEMORY as u64 / 2, "{peak_bytes} bytes were queued");
    let statuses = client.finalize().await;
    assert_eq!(statuses.values().map(|(maps, _)| maps.len()).sum::<usize>(), 100);
    client.verify_partitions(&statuses).await;
}

#[tokio::test]
async fn a_hung_disk_makes_pushes_skip_and_finalizing_time_out_and_spares_other_applications() {
    let node = Node::new();
    let finalize_timeout = Duration::from_secs(3);
    let config =
        MergeConfig { stall_timeout: Duration::from_millis(100), finalize_timeout, ..create_config() };
    let EmbeddedService { merger, server } = node.start_embedded(config).await;
    let client = node.register_app(&server.peer_addr(), "app").await;
    client.push(0, 0, BLOCK_LEN).await.unwrap();
    wait_until("the write to complete", || merger.metrics().queued_blocks == 0).await;
    let disk = BadDisk::stuck(&node.root.join("app"));

    let mut map_index = 1;
    while client.push(map_index, 0, BLOCK_LEN).await.unwrap() != SKIPPED {
        map_index += 1;
        assert!(map_index < 5, "the queue has no limit");
    }
    assert!(
        server.monitor().memory_used() >= BLOCK_LEN / 2,
        "the queue is not charged to the server's budget"
    );
    let other = node.register_app(&server.peer_addr(), "other").await;
    other.push_all([0], 0).await;
    assert_eq!(other.finalize().await.len(), 1);
    assert_eq!(client.finalize().await, Statuses::new());

    drop(disk);
    wait_until("the queue to be released", || merger.metrics().queued_bytes == 0).await;
    assert_eq!(client.with_merge(1, 0).push(0, 0, BLOCK_LEN).await.unwrap(), SUCCESS);
}
