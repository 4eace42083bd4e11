//! One application's backlog on a disk does not delay another application's requests.

use croupier_blockstore::files::FileName;
use croupier_slow_device::{Timing, evict_page_cache};
use croupier_tests::outputs::create_block_id;

use crate::support::{Application, Dataset, EXECUTOR, HARD_DISK, Node, join_fetches, run_with_timeout};

/// Fetching it takes 8,000 device reads: an index and a data file for each map.
const BUSY: Dataset = Dataset { name: "busy", map_count: 4000, partition_count: 8, block_len: 16 };
const LIGHT: Dataset = Dataset { name: "light", map_count: 10, partition_count: 8, block_len: 16 };
const CONNECTION_COUNT: u64 = 50;
/// A request takes a few disk jobs in sequence, and each may wait for the reads that the device already has.
const MAX_READS_PER_REQUEST: u64 = 64;

/// Runs `request`, and asserts that the device served few reads in the meantime.
async fn assert_bypasses_backlog(node: &Node, description: &str, request: impl Future<Output = ()>) {
    node.device.reset_counters().unwrap();
    run_with_timeout(description, request).await;
    let read_count = node.device.get_counters().unwrap().reads;
    println!("{description}: {read_count} device reads");
    assert!(read_count <= MAX_READS_PER_REQUEST, "{description} waited for {read_count} device reads");
}

#[tokio::test(flavor = "multi_thread")]
async fn fetch_and_removal_bypass_the_backlog_of_another_application() {
    let node = Node::create(&[BUSY, LIGHT]).await;
    evict_page_cache(node.device.path()).unwrap();
    let service = node.start_service();
    let busy = Application::register(&service, node.device.path(), BUSY).await;
    let light = Application::register(&service, node.device.path(), LIGHT).await;

    node.device.set_timing(HARD_DISK).unwrap();
    let fetches = busy.start_load(CONNECTION_COUNT).await;
    // This gives the service time to queue the requests of the last connection.
    node.device.reset_counters().unwrap();
    node.wait_for_reads(50).await;

    assert_bypasses_backlog(&node, "one cold block", light.verify_block(create_block_id(1, 0))).await;
    let files = [FileName::Data { shuffle: 0, map: 5 }, FileName::Index { shuffle: 0, map: 5 }];
    assert_bypasses_backlog(&node, "RemoveBlocks", async {
        assert_eq!(light.client.remove_blocks(&light.peer, EXECUTOR, &files).await.unwrap(), 2);
    })
    .await;
    assert!(fetches.iter().any(|fetch| !fetch.is_finished()), "the backlog ended before the requests did");

    node.device.set_timing(Timing::default()).unwrap();
    join_fetches(fetches).await;
}
