//! Each request that Spark sends to its service.

use std::fs;
use std::os::unix::fs::FileExt;

use croupier_blockstore::files::{ChecksumAlgorithm, FileName, LocalDirs};
use croupier_blockstore::message::BlockMessage;
use croupier_blockstore::{BlockId, BlockServer, CorruptionCause, ExecutorId, ExecutorRegistry, OutputCache};
use croupier_tests::outputs::{Outputs, create_block_id, generate_block_bytes, read_buffer};
use croupier_transport::TransportContext;

use crate::support::{App, MAP_COUNT, Node, PARTITION_LENGTHS, assert_rejected, create_launch};

#[tokio::test]
async fn an_executor_is_served_only_once_it_has_registered() {
    let node = Node::new();
    let service = node.launch().start();
    let outputs = node.write_executor("a");
    let app = App::new(&service, "app");
    assert_rejected(
        app.fetch("1", create_block_id(0, 0)).await,
        "Executor is not registered (appId=app, execId=1)",
    );
    app.register("1", &outputs.dirs).await.unwrap();
    app.verify_blocks("1").await;

    let range = app.fetch("1", BlockId::ShuffleBatch { shuffle: 0, map: 1, start: 0, end: 3 }).await.unwrap();
    assert!(
        read_buffer(&range)
            == [
                generate_block_bytes(create_block_id(1, 0), PARTITION_LENGTHS[0]),
                generate_block_bytes(create_block_id(1, 2), PARTITION_LENGTHS[2])
            ]
            .concat()
    );
    assert_rejected(
        App::new(&service, "other").fetch("1", create_block_id(0, 0)).await,
        "Executor is not registered",
    );
}

#[tokio::test]
async fn an_executor_may_span_several_roots_and_change_its_directories() {
    let first = Node::new();
    let second = Node::new();
    let service = create_launch().args(["--root".as_ref(), &*first.root, &*second.root]).start();
    let app = App::new(&service, "app");
    app.register("1", &first.create_dirs("empty")).await.unwrap();
    assert_rejected(app.fetch("1", create_block_id(0, 0)).await, "No such file");

    let mut outputs = Outputs::new(0, &[]);
    outputs.dirs = LocalDirs::new([first.root.join("a"), second.root.join("a")], 7).unwrap();
    (0..MAP_COUNT).for_each(|map| outputs.write_map(map, &PARTITION_LENGTHS));
    app.register("1", &outputs.dirs).await.unwrap();
    app.verify_blocks("1").await;
    assert_eq!(app.client.local_dirs(&app.peer, &["1"]).await.unwrap()["1"], outputs.dirs.dirs());
    assert_rejected(app.client.local_dirs(&app.peer, &["1", "2"]).await, "(appId=app, execId=2)");
}

#[tokio::test]
async fn registering_again_caches_no_index_twice() {
    let node = Node::new();
    let cache = OutputCache::default();
    let registry = ExecutorRegistry::open(node.config(), &cache).unwrap();
    let outputs = node.write_executor("a");
    let context = TransportContext::default();
    let server = BlockServer::new(registry).bind(context.server(), "127.0.0.1:0").await.unwrap();
    let app = App::with_peer(server.peer_addr(), "app");
    let fetch_and_get_cache_size = async || {
        app.register("1", &outputs.dirs).await.unwrap();
        app.verify_blocks("1").await;
        cache.index_bytes()
    };
    let first = fetch_and_get_cache_size().await;
    assert!(first > 0);
    assert_eq!(fetch_and_get_cache_size().await, first);
}

#[tokio::test]
async fn a_cached_block_is_served_and_removed_with_no_setting_as_spark_does() {
    let node = Node::new();
    let service = node.launch().start();
    let dirs = node.create_dirs("a");
    let id = BlockId::Rdd { rdd: 3, partition: 4 };
    let name = FileName::Rdd { rdd: 3, partition: 4 };
    fs::create_dir_all(dirs.path(name).parent().unwrap()).unwrap();
    fs::write(dirs.path(name), "cached").unwrap();
    let app = App::new(&service, "app");
    app.register("1", &dirs).await.unwrap();
    assert_eq!(read_buffer(&app.fetch("1", id).await.unwrap()), b"cached");
    assert_eq!(app.client.remove_blocks(&app.peer, "1", &[name, name]).await.unwrap(), 1);
    assert_rejected(app.fetch("1", id).await, "rdd_3_4");
}

#[tokio::test]
async fn diagnosis_distinguishes_disk_from_network_corruption() {
    let node = Node::new();
    let service = node.launch().start();
    let outputs = node.write_executor("a");
    let app = App::new(&service, "app");
    app.register("1", &outputs.dirs).await.unwrap();
    let adler = ChecksumAlgorithm::Adler32;
    let bytes = generate_block_bytes(create_block_id(0, 0), PARTITION_LENGTHS[0]);
    let diagnose = async |checksum| {
        app.client.diagnose(&app.peer, "1", create_block_id(0, 0), adler, checksum).await.unwrap()
    };
    assert_eq!(diagnose(adler.checksum(&bytes)).await, CorruptionCause::ChecksumsAgree);
    assert_eq!(diagnose(0).await, CorruptionCause::Network);
    outputs.open_data_file(0).write_all_at(&[!bytes[0]], 0).unwrap();
    assert_eq!(diagnose(0).await, CorruptionCause::Disk);
}

#[tokio::test]
async fn merge_requests_get_sparks_error_and_an_executor_configured_for_merge_registers() {
    let node = Node::new();
    let service = node.launch().start();
    let outputs = node.write_executor("a");
    let connection =
        TransportContext::default().client_factory().connect(&service.peer_addr()).await.unwrap();
    let register = BlockMessage::RegisterExecutor {
        executor: ExecutorId::new("app", "1"),
        local_dirs: vec![outputs.dirs.dirs()[0].to_str().unwrap().to_owned()],
        sub_dirs: 64,
        shuffle_manager: r#"org.apache.spark.shuffle.sort.SortShuffleManager:{"mergeDir":"merge_manager"}"#
            .into(),
    };
    connection.send_rpc(register.encode()).await.unwrap();
    let finalize = BlockMessage::FinalizeShuffleMerge {
        app_id: "app".into(),
        attempt_id: 0,
        shuffle_id: 0,
        merge_id: 0,
    };
    assert_rejected(connection.send_rpc(finalize.encode()).await, "Cannot handle shuffle block merge");
    App::new(&service, "app").verify_blocks("1").await;
}

#[tokio::test]
async fn a_registration_over_a_limit_is_rejected_with_that_limit() {
    let node = Node::new();
    let service = node.launch().start();
    let dirs = node.create_dirs("a");
    let app = App::new(&service, "app");
    assert_rejected(app.register(&"x".repeat(1025), &dirs).await, "an id is over the limit of 1024");
    let repeat_directory = |count| LocalDirs::new(vec![&dirs.dirs()[0]; count], 64).unwrap();
    assert_rejected(app.register("1", &repeat_directory(257)).await, "directories is over the limit of 256");
    let long = LocalDirs::new([node.root.join("x".repeat(5000))], 64).unwrap();
    assert_rejected(app.register("1", &long).await, "path is over the limit of 4096");
    app.register(&"x".repeat(1024), &repeat_directory(256)).await.unwrap();
}
