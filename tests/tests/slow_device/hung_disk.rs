//! A hung disk delays only the blocks that must be read from it.

use std::path::Path;
use std::time::Duration;

use croupier_blockstore::{LocalBlocks, OutputCache};
use croupier_shuffle::fetch::{FetchConfig, FetchContext};
use croupier_slow_device::evict_page_cache;
use croupier_tests::outputs::create_block_id;
use croupier_transport::EventLoops;

use crate::support::{Application, Dataset, EXECUTOR, Node, join_fetches, list_blocks, run_with_timeout};

/// It has far more files than the 128 requests that the device's queue holds. Readahead blocks once that is full.
const BLOCKED: Dataset = Dataset { name: "blocked", map_count: 4000, partition_count: 8, block_len: 16 };
const CACHED: Dataset = Dataset { name: "cached", map_count: 2, partition_count: 8, block_len: 100_000 };
const HEALTHY: Dataset = Dataset { name: "healthy", map_count: 2, partition_count: 8, block_len: 1000 };
const CONNECTION_COUNT: u64 = 100;

#[tokio::test(flavor = "multi_thread")]
async fn healthy_disk_is_served_and_healthz_fails_while_data_reads_hang() {
    let node = Node::create(&[BLOCKED]).await;
    // This loads every directory entry and inode, so only reads of file content reach the device.
    evict_page_cache(node.device.path()).unwrap();
    assert_hang_is_isolated_and_reported(&node).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn healthy_disk_is_served_and_healthz_fails_while_path_lookups_hang() {
    assert_hang_is_isolated_and_reported(&Node::create(&[BLOCKED]).await).await;
}

async fn assert_hang_is_isolated_and_reported(node: &Node) {
    let healthy_root = node.healthy_root.path();
    HEALTHY.write_files(healthy_root);
    let service = node.start_service();
    let blocked = Application::register(&service, node.device.path(), BLOCKED).await;
    let healthy = Application::register(&service, healthy_root, HEALTHY).await;
    assert_eq!(service.get_page("/healthz").0, 200);

    node.device.reset_counters().unwrap();
    let hang = node.device.hang().unwrap();
    let fetches = blocked.start_load(CONNECTION_COUNT).await;
    node.wait_for_reads(1).await;
    run_with_timeout("/healthz to return 503", async {
        let mut is_reported = false;
        while !is_reported {
            tokio::time::sleep(Duration::from_millis(250)).await;
            is_reported = service.get_page("/healthz").0 == 503;
            // The first fetch reads the healthy disk, and the second finds the block in the page cache.
            evict_page_cache(&healthy_root.join(HEALTHY.name)).unwrap();
            healthy.verify_block(create_block_id(0, 0)).await;
            healthy.verify_block(create_block_id(0, 0)).await;
        }
    })
    .await;
    for path in ["/livez", "/apps"] {
        assert_eq!(service.get_page(path).0, 200, "{path}");
    }
    let get_disk_metric =
        |name: &str, root: &Path| service.get_metric(&format!("croupier_disk_{name}{{disk={root:?}}}"));
    assert_eq!(get_disk_metric("healthy", healthy_root), 1.0);
    assert!(get_disk_metric("queue_depth", node.device.path()) >= 1.0);
    assert!(fetches.iter().all(|fetch| !fetch.is_finished()), "a fetch ended while its disk was hung");

    drop(hang);
    join_fetches(fetches).await;
    run_with_timeout("/healthz to return 200", async {
        while service.get_page("/healthz").0 != 200 {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn cached_block_of_a_hung_disk_is_served() {
    let node = Node::create(&[BLOCKED, CACHED]).await;
    evict_page_cache(node.device.path()).unwrap();
    let service = node.start_service();
    let blocked = Application::register(&service, node.device.path(), BLOCKED).await;
    let cached = Application::register(&service, node.device.path(), CACHED).await;
    cached.verify_block(create_block_id(0, 0)).await;

    node.device.reset_counters().unwrap();
    let hang = node.device.hang().unwrap();
    let fetches = blocked.start_load(CONNECTION_COUNT).await;
    node.wait_for_reads(1).await;
    cached.verify_block(create_block_id(0, 0)).await;

    drop(hang);
    join_fetches(fetches).await;
}

/// The readers share one event loop, so a single blocking call on it would stop the reader of the healthy disk.
#[tokio::test]
async fn local_reads_of_a_hung_disk_do_not_block_the_runtime() {
    let node = Node::create(&[BLOCKED]).await;
    evict_page_cache(node.device.path()).unwrap();
    HEALTHY.write_files(node.healthy_root.path());
    evict_page_cache(node.healthy_root.path()).unwrap();
    let event_loops = EventLoops::start(1.try_into().unwrap()).unwrap();
    let runtime = &event_loops.handles()[0];
    let cache = OutputCache::default();
    let create_context = |dataset: Dataset, root| {
        let blocks = LocalBlocks::open(&dataset.get_dirs(root), &cache).unwrap();
        FetchContext::new(FetchConfig::default(), runtime.clone()).local(EXECUTOR, blocks)
    };
    let blocked = create_context(BLOCKED, node.device.path());
    let healthy = create_context(HEALTHY, node.healthy_root.path());

    node.device.reset_counters().unwrap();
    let hang = node.device.hang().unwrap();
    let maps_per_reader = 10;
    let start_reader = |first_map| {
        let ids = list_blocks(first_map..first_map + maps_per_reader, 0);
        runtime.spawn(BLOCKED.verify_local_blocks(blocked.clone(), ids))
    };
    let readers: Vec<_> =
        (0..BLOCKED.map_count).step_by(maps_per_reader as usize).map(start_reader).collect();
    node.wait_for_reads(1).await;
    let ids = list_blocks(0..HEALTHY.map_count, 0);
    join_fetches(vec![runtime.spawn(HEALTHY.verify_local_blocks(healthy, ids))]).await;
    assert!(readers.iter().all(|reader| !reader.is_finished()), "a read ended while its disk was hung");

    drop(hang);
    join_fetches(readers).await;
}
