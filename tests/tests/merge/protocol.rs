//! The responses and the files that Spark's clients expect.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use croupier_blockstore::ExecutorId;
use croupier_blockstore::message::BlockMessage;
use croupier_tests::vectors::{decode_hex, get_path, load_cases};
use croupier_transport::protocol::{Frame, Message};
use futures::future::join_all;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::support::*;

const UNKNOWN_APP: &str = "application app is not registered or NM was restarted.";
const STALE_FINALIZE: &str = "stale shuffle finalize request as shuffle blocks of a higher shuffleMergeId for the shuffle is already being pushed";

#[tokio::test]
async fn recorded_pushes_give_sparks_files_and_statuses() {
    for case in load_cases("merged.json") {
        let stem = case["stem"].as_str().unwrap();
        let fields: Vec<_> = stem.strip_prefix("merged/shuffleMerged_").unwrap().rsplitn(4, '_').collect();
        let [reduce_id, merge_id, shuffle_id] = [0, 1, 2].map(|index| fields[index].parse().unwrap());
        let node = Node::new();
        let service = node.launch(case["minChunkSize"].as_u64().unwrap()).start();
        let client =
            node.register_app(&service.peer_addr(), fields[3]).await.with_merge(shuffle_id, merge_id);
        for push in case["pushes"].as_array().unwrap() {
            let map_index = push["mapIndex"].as_u64().unwrap() as u32;
            assert_eq!(
                client.push_bytes(map_index, reduce_id, decode_hex(&push["block"])).await.unwrap(),
                SUCCESS
            );
        }

        let statuses = client.send_finalize().await.unwrap();
        assert_eq!(statuses, decode_hex(&case["mergeStatuses"]));
        for extension in ["data", "index", "meta"] {
            let path = node.get_path(&client, reduce_id, extension);
            assert_eq!(fs::read(&path).unwrap(), fs::read(get_path(&format!("{stem}.{extension}"))).unwrap());
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o733, 0o600);
        }
        assert_eq!(serde_json::json!(client.read_meta(reduce_id).await.unwrap()), case["chunkMapIndexes"]);
    }
}

#[tokio::test]
async fn concurrent_pushes_to_one_partition_are_all_merged_and_sent_with_sendfile() {
    let node = Node::new();
    let service = node.launch(1 << 20).start();
    let driver = node.register_app(&service.peer_addr(), "app").await;
    join_all((0..16).map(async |mapper| {
        let client = Client::connect(&service.peer_addr(), "app").await;
        for map_index in (mapper..128).step_by(16) {
            assert_eq!(client.push(map_index, 5, 256 << 10).await.unwrap(), SUCCESS);
        }
    }))
    .await;

    let statuses = driver.finalize().await;
    assert_eq!(statuses, Statuses::from([(5, ((0..128).collect(), 32 << 20))]));
    driver.verify_partitions(&statuses).await;
    assert_eq!(service.get_metric("croupier_sendfile_bytes_total"), f64::from(32 << 20));
    assert_eq!(service.get_metric("croupier_merge_blocks_total"), 128.0);
}

#[tokio::test]
async fn duplicate_late_and_stale_pushes_get_their_codes_and_are_counted() {
    let node = Node::new();
    let service = node.launch(150).start();
    let first = node.register_app(&service.peer_addr(), "app").await;
    let second = first.with_merge(0, 1);
    first.push_all([0], 0).await;
    second.push_all([1, 2], 0).await;
    assert_eq!(second.push_bytes(1, 0, vec![7; 10]).await.unwrap(), SUCCESS);
    assert_eq!(second.push_bytes(3, 0, Vec::new()).await.unwrap(), SUCCESS);
    assert_eq!(first.push(4, 0, 20).await.unwrap(), STALE);
    assert_rejected(first.send_finalize().await, STALE_FINALIZE);
    assert_rejected(second.read_meta(0).await, "it has not been finalized");

    let statuses = second.finalize().await;
    assert_eq!(statuses, Statuses::from([(0, (vec![1, 2], 200))]));
    assert_eq!(second.push(5, 0, 40).await.unwrap(), TOO_LATE);
    assert_rejected(second.send_finalize().await, STALE_FINALIZE);
    assert_rejected(first.read_meta(0).await, "stale shuffle block fetch request");
    assert_rejected(first.fetch_chunks(vec![0], vec![vec![0]]).await, "stale shuffle block fetch request");
    second.verify_partitions(&statuses).await;
    for reason in ["duplicate", "late", "stale"] {
        assert_eq!(
            service.get_metric(&format!(r#"croupier_merge_ignored_blocks_total{{reason="{reason}"}}"#)),
            1.0
        );
    }
    assert_eq!(service.get_metric("croupier_merge_ignored_bytes_total"), 70.0);
}

#[tokio::test]
async fn finalizing_an_unknown_shuffle_or_a_higher_merge_id_closes_it() {
    let node = Node::new();
    let service = node.launch(150).start();
    let client = node.register_app(&service.peer_addr(), "app").await;
    client.push_all([0], 0).await;
    for merge in [client.with_merge(1, 0), client.with_merge(0, 1)] {
        assert_eq!(merge.finalize().await, Statuses::new());
        assert_eq!(merge.push(0, 0, 10).await.unwrap(), TOO_LATE);
        assert_rejected(merge.read_meta(0).await, "No such file");
    }
}

/// Spark merges the remainder of a second copy as the whole block if the first copy's connection fails.
#[tokio::test]
async fn a_partly_received_block_leaves_no_trace_and_does_not_delay_finalizing() {
    let node = Node::new();
    let service = node.launch(1 << 20).start();
    let client = node.register_app(&service.peer_addr(), "app").await;
    let send_half = async |map_index| {
        let message = Message::UploadStream { request_id: 1, meta: client.encode_push(map_index, 0) };
        let frame = Frame::new(message, create_block(map_index, 0, 100_000)).to_vec();
        let mut stream = TcpStream::connect(("127.0.0.1", service.port())).await.unwrap();
        stream.write_all(&frame[..50_000]).await.unwrap();
        (stream, frame[50_000..].to_vec())
    };
    let (cut_stream, _) = send_half(0).await;
    let (mut duplicate_stream, duplicate_rest) = send_half(0).await;
    let (mut late_stream, late_rest) = send_half(1).await;
    drop(cut_stream);
    duplicate_stream.write_all(&duplicate_rest).await.unwrap();
    duplicate_stream.readable().await.unwrap();

    let statuses = client.finalize().await;
    assert_eq!(statuses, Statuses::from([(0, (vec![0], 100_000))]));
    late_stream.write_all(&late_rest).await.unwrap();
    late_stream.readable().await.unwrap();
    assert_eq!(service.get_metric(r#"croupier_merge_ignored_blocks_total{reason="late"}"#), 1.0);
    client.verify_partitions(&statuses).await;
}

#[tokio::test]
async fn chunks_are_served_in_the_order_requested_by_either_message() {
    let node = Node::new();
    let service = node.launch(100).start();
    let client = node.register_app(&service.peer_addr(), "app").await.with_merge(3, 2);
    client.push_all([10, 11], 7).await;
    client.push_all([12], 4).await;
    client.finalize().await;

    let expected = [create_block(11, 7, 100), create_block(10, 7, 100), create_block(12, 4, 100)];
    assert_eq!(client.fetch_chunks(vec![7, 4], vec![vec![1, 0], vec![0]]).await.unwrap(), expected);
    let open_blocks = |names: &[&str]| {
        let block_ids = names.iter().map(|&name| name.to_owned()).collect();
        client.fetch_stream(BlockMessage::OpenBlocks { executor: ExecutorId::new("app", "1"), block_ids })
    };
    let names = ["shuffleChunk_3_2_7_1", "shuffleChunk_3_2_7_0", "shuffleChunk_3_2_4_0"];
    assert_eq!(open_blocks(&names).await.unwrap(), expected);
    assert_rejected(open_blocks(&[names[0], "shuffle_3_2_7"]).await, "is not named like shuffleChunk_");
    assert_rejected(
        client.fetch_chunks(vec![7], vec![vec![2]]).await,
        "there is no chunk 2: it has 2 chunks",
    );
    assert_rejected(client.fetch_chunks(vec![7, 4], vec![vec![0]]).await, "one list of non-negative ids");
    assert_rejected(client.fetch_chunks(vec![-7], vec![vec![0]]).await, "reduceId is negative");
    assert_rejected(client.push(0, -1, 10).await, "reduceId is negative");
}

#[tokio::test]
async fn the_first_registration_fixes_the_merge_directories() {
    let node = Node::new();
    let service = node.launch(100).start();
    let client = node.register_app(&service.peer_addr(), "app").await;
    client.register(&node.root.join("other")).await;
    let all_dirs =
        ["other/blockmgr-app", "app/merge_manager"].map(|path| node.root.join(path).display().to_string());
    let exec_ids = ["1", "shuffle-push-merger"];
    let expected = BlockMessage::LocalDirsForExecutors {
        exec_ids: exec_ids.map(str::to_owned).into(),
        dirs_per_executor: vec![1, 1],
        all_dirs: all_dirs.into(),
    };
    assert_eq!(client.get_merge_dirs(&exec_ids).await.unwrap(), expected);
}

#[tokio::test]
async fn a_higher_attempt_replaces_the_state_and_the_directories() {
    let node = Node::new();
    let service = node.launch(100).start();
    let first = Client { attempt_id: 1, ..Client::connect(&service.peer_addr(), "app").await };
    let second = Client { attempt_id: 2, ..first.clone() };
    first.register(&node.root).await;
    first.push_all([0], 0).await;
    first.finalize().await;

    second.register(&node.root).await;
    assert_eq!(first.push(1, 0, 10).await.unwrap(), OLD_ATTEMPT);
    assert_rejected(first.send_finalize().await, "attempt 1, but attempt 2 is registered");
    assert_rejected(first.remove().await, "attempt 1, but attempt 2 is registered");
    second.push_all([5], 0).await;
    let statuses = second.finalize().await;
    assert_eq!(statuses, Statuses::from([(0, (vec![5], 100))]));
    assert!(!node.root.join("merge_manager_1").exists());
    first.register(&node.root).await;
    second.verify_partitions(&statuses).await;
}

#[tokio::test]
async fn an_application_without_a_merge_directory_cannot_use_any_merge_request() {
    let node = Node::new();
    let service = node.launch(100).start();
    let client = Client::connect(&service.peer_addr(), "app").await;
    for json in ["", "{", "[1]"] {
        client.register_with(&node.root.join("app/blockmgr-1"), json).await.unwrap();
    }
    assert_rejected(client.push(0, 0, 10).await, UNKNOWN_APP);
    assert_rejected(client.send_finalize().await, UNKNOWN_APP);
    assert_rejected(client.remove().await, UNKNOWN_APP);
    assert_rejected(client.read_meta(0).await, UNKNOWN_APP);
    assert_rejected(client.fetch_chunks(vec![0], vec![vec![0]]).await, UNKNOWN_APP);
    assert_rejected(client.get_merge_dirs(&["shuffle-push-merger"]).await, UNKNOWN_APP);
}

#[tokio::test]
async fn merging_is_off_unless_sparks_setting_names_its_resolver() {
    const UNSUPPORTED: &str = "Cannot handle shuffle block merge";
    let node = Node::new();
    let misspelled = "spark.shuffle.push.server.mergedShuffleFileManagerImpl=RemoteBlockPushResolver";
    let failure = node.launch_without_merging().option("--conf", misspelled).expect_startup_failure();
    assert!(failure.log.contains("expected org.apache.spark.network.shuffle.RemoteBlockPushResolver"));

    let service = node.launch_without_merging().start();
    let client = node.register_app(&service.peer_addr(), "app").await;
    assert_rejected(client.push(0, 0, 10).await, UNSUPPORTED);
    assert_rejected(client.send_finalize().await, UNSUPPORTED);
    assert_rejected(client.read_meta(0).await, UNSUPPORTED);
    assert_rejected(client.fetch_chunks(vec![0], vec![vec![0]]).await, UNSUPPORTED);
    assert_rejected(client.get_merge_dirs(&["shuffle-push-merger"]).await, UNSUPPORTED);
}
