//! A disk that is missing or hung affects only its own files.

use std::fs;
use std::os::unix::fs::symlink;
use std::time::Duration;

use croupier_blockstore::files::{FileName, LocalDirs};
use croupier_blockstore::{BlockServer, BlockSource, ExecutorId};
use croupier_faults::BadDisk;
use croupier_faults::leaks::eventually;
use croupier_tests::outputs::{Outputs, create_block_id};
use croupier_transport::TransportContext;
use croupier_transport::disk::fault::Operation;
use futures::future::{join, join_all};

use crate::support::{
    App, BlockedDisk, MAP_COUNT, Node, PARTITION_LENGTHS, assert_contains, create_launch, get_health_error,
    list_executors, open_with_roots, register_executor,
};

const SPREAD_MAP_COUNT: u64 = 40;

/// The runtime has one thread, so a single blocking disk access would hang the test.
#[tokio::test]
async fn two_hundred_fetchers_on_a_stuck_disk_delay_neither_registrations_nor_other_disks() {
    let stuck = Node::new();
    let healthy = Node::new();
    let registry = open_with_roots([&stuck, &healthy]);
    let blocks = BlockServer::new(registry.clone());
    let server = blocks.bind(TransportContext::default().server(), "127.0.0.1:0").await.unwrap();
    let app = App::with_peer(server.peer_addr(), "app");
    app.register("stuck", &stuck.write_executor("a").dirs).await.unwrap();
    let on_stuck_disk = stuck.create_dirs("b");
    let on_healthy_disk = healthy.write_executor("a").dirs;

    let disk = BadDisk::stuck(&stuck.root);
    let peer = server.peer_addr();
    let create_client = move |_| App::with_peer(peer.clone(), "app");
    let fetchers =
        (0..200).map(create_client).map(|app| tokio::spawn(async move { app.verify_blocks("stuck").await }));
    let fetchers: Vec<_> = fetchers.collect();
    eventually("every fetcher waits", || blocks.metrics().opens.count == 200 && disk.hits() == MAP_COUNT)
        .await;

    // Every read of this disk needs a worker thread, like those of the stuck disk.
    let _cold = BadDisk::slow(&healthy.root, Duration::ZERO);
    let new_app = App::with_peer(server.peer_addr(), "new");
    new_app.register("1", &on_stuck_disk).await.unwrap();
    new_app.register("2", &on_healthy_disk).await.unwrap();
    new_app.verify_blocks("2").await;
    assert_eq!(disk.hits(), MAP_COUNT, "the stuck disk holds one thread for each map output");
    assert!(fetchers.iter().all(|fetcher| !fetcher.is_finished()));

    drop(disk);
    join_all(fetchers).await.into_iter().for_each(Result::unwrap);
}

/// Writes map outputs that are spread over the directory `name` in the root of each of `nodes`.
fn write_spread_outputs(nodes: &[Node; 2], name: &str) -> LocalDirs {
    let mut outputs = Outputs::new(0, &[]);
    outputs.dirs = LocalDirs::new(nodes.each_ref().map(|node| node.root.join(name)), 64).unwrap();
    (0..SPREAD_MAP_COUNT).for_each(|map| outputs.write_map(map, &PARTITION_LENGTHS));
    outputs.dirs
}

/// Asserts that exactly the maps with no file in directory `missing_index` of `dirs` can be fetched.
async fn assert_served_maps(app: &App, executor: &str, dirs: &LocalDirs, missing_index: Option<usize>) {
    let mut served_count = 0;
    for map in 0..SPREAD_MAP_COUNT {
        let names = [FileName::Data { shuffle: 0, map }, FileName::Index { shuffle: 0, map }];
        let is_available = names.iter().all(|name| Some(dirs.locate(name).0) != missing_index);
        assert_eq!(app.fetch(executor, create_block_id(map, 0)).await.is_ok(), is_available, "map {map}");
        served_count += u64::from(is_available);
    }
    assert!(served_count > 0, "no map has both files on the available disk");
}

#[tokio::test]
async fn any_disk_may_be_missing_at_startup_and_is_used_when_it_returns() {
    for (missing_index, uses_root_flag) in [(0, false), (1, false), (0, true), (1, true)] {
        let nodes = [Node::new(), Node::new()];
        let [first_root, second_root] = nodes.each_ref().map(|node| node.root.to_str().unwrap());
        let launch = if uses_root_flag {
            create_launch().args(["--root", first_root, second_root])
        } else {
            create_launch().env("SPARK_LOCAL_DIRS", format!("{first_root},{second_root}"))
        };
        let mut service = launch.start();
        let app = App::new(&service, "app");
        let old_dirs = write_spread_outputs(&nodes, "old");
        let new_dirs = write_spread_outputs(&nodes, "new");
        app.register("old", &old_dirs).await.unwrap();
        service.kill();

        let missing = &nodes[missing_index];
        let detached = missing.root_parent.join("detached");
        fs::rename(&missing.root, &detached).unwrap();
        fs::write(&missing.root, "").unwrap();
        service.restart();
        let app = App::new(&service, "app");
        app.register("new", &new_dirs).await.unwrap();
        assert_served_maps(&app, "old", &old_dirs, Some(missing_index)).await;
        assert_served_maps(&app, "new", &new_dirs, Some(missing_index)).await;
        let (status, reason) = service.get_page("/healthz");
        assert_eq!(status, 503);
        assert_contains(&reason, missing.root.to_str().unwrap());

        fs::remove_file(&missing.root).unwrap();
        fs::rename(&detached, &missing.root).unwrap();
        assert_served_maps(&app, "old", &old_dirs, None).await;
        assert_served_maps(&app, "new", &new_dirs, None).await;
        assert_eq!(service.get_page("/healthz").0, 200);
    }
}

#[tokio::test]
async fn a_root_that_is_a_dangling_link_at_startup_is_resolved_later() {
    let nodes = [Node::new(), Node::new()];
    let target = nodes[1].root_parent.join("target");
    fs::rename(&nodes[1].root, &target).unwrap();
    symlink(&target, &nodes[1].root).unwrap();
    let dirs = nodes[1].write_executor("a").dirs;
    register_executor(&open_with_roots(nodes.each_ref()), "1", &dirs).await.unwrap();

    fs::rename(&target, nodes[1].root_parent.join("detached")).unwrap();
    let registry = open_with_roots(nodes.each_ref());
    let fetch = || registry.executor(&ExecutorId::new("app", "1")).unwrap().block(create_block_id(0, 0));
    assert!(fetch().await.is_err());
    fs::rename(nodes[1].root_parent.join("detached"), &target).unwrap();
    registry.sweep().await.unwrap();
    fetch().await.unwrap();
}

#[tokio::test]
async fn a_hung_disk_blocks_neither_startup_nor_an_executor_with_a_directory_on_it() {
    let nodes = [Node::new(), Node::new()];
    let dirs = write_spread_outputs(&nodes, "a");
    let hung = BlockedDisk::new(&nodes[0].root, |operation, _| operation != Operation::TryRead);
    let registry = open_with_roots(nodes.each_ref());
    register_executor(&registry, "1", &dirs).await.unwrap();
    let (error, _) = join(get_health_error(&registry), registry.sweep()).await;
    assert_contains(&error, "did not respond");
    assert_eq!(list_executors(&registry), ["app/1"]);

    drop(hung);
    registry.check_health().await.unwrap();
    let blocks = registry.executor(&ExecutorId::new("app", "1")).unwrap();
    for map in 0..SPREAD_MAP_COUNT {
        blocks.block(create_block_id(map, 0)).await.unwrap();
    }
}
