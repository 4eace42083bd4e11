//! Each application's usage and activity, and its removal during a transfer.

use std::fs;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::time::{Duration, SystemTime};

use croupier_blockstore::ExecutorId;
use croupier_blockstore::files::{LocalDirs, MapOutputWriter};
use croupier_blockstore::message::BlockMessage;
use croupier_tests::outputs::{Outputs, create_block_id};
use croupier_tests::service::{Service, wait_until};
use croupier_transport::TransportContext;
use croupier_transport::protocol::{ChunkId, Header, Message};
use futures::future::join_all;
use serde_json::{Value, json};

use crate::support::{App, MAP_COUNT, Node, PARTITION_LENGTHS, assert_contains};

/// More than the socket buffers hold.
pub(crate) const LARGE_BLOCK_LEN: u64 = 64 << 20;

fn get_app(service: &Service, id: &str) -> Value {
    let apps: Vec<Value> = serde_json::from_str(&service.get_page("/apps").1).unwrap();
    apps.into_iter().find(|app| app["id"] == id).unwrap()
}

/// A slow scan is reused, so a change may take a moment to appear.
fn wait_for_field(service: &Service, id: &str, field: &str, expected: impl Into<Value>) -> Value {
    let expected = expected.into();
    wait_until(&format!("{field} to be {expected}"), || {
        Some(get_app(service, id)).filter(|app| app[field] == expected)
    })
}

fn sum_file_lengths(directory: &Path) -> u64 {
    let get_len = |entry: fs::DirEntry| match entry.metadata().unwrap() {
        metadata if metadata.is_dir() => sum_file_lengths(&entry.path()),
        metadata => metadata.len(),
    };
    fs::read_dir(directory).unwrap().map(Result::unwrap).map(get_len).sum()
}

pub(crate) fn send_frame(stream: &mut TcpStream, message: Message, body: &[u8]) {
    let mut frame = Vec::new();
    Header { message, body_len: body.len() as u64 }.encode(&mut frame);
    stream.write_all(&[&frame, body].concat()).unwrap();
}

/// Opens a stream for the first block of executor 1 of `app`. Returns the connection and the block's chunk.
pub(crate) fn open_stream(service: &Service) -> (TcpStream, ChunkId) {
    let mut stream = TcpStream::connect(("127.0.0.1", service.port())).unwrap();
    let request = BlockMessage::OpenBlocks {
        executor: ExecutorId::new("app", "1"),
        block_ids: vec!["shuffle_0_0_0".into()],
    };
    send_frame(&mut stream, Message::RpcRequest { request_id: 1 }, &request.encode());
    // A header of 21 bytes, then the handle.
    let mut response = [0; 34];
    stream.read_exact(&mut response).unwrap();
    let Ok(BlockMessage::StreamHandle { stream_id, .. }) = BlockMessage::decode(&response[21..]) else {
        panic!("expected a stream handle in {response:?}")
    };
    (stream, ChunkId { stream: stream_id, index: 0 })
}

#[tokio::test]
async fn apps_reports_usage_on_each_root_and_activity() {
    let (first, second) = (Node::new(), Node::new());
    let service = first.launch().option("--root", &second.root).start();
    let mut outputs = Outputs::new(0, &[]);
    outputs.dirs = LocalDirs::new([first.root.join("a"), second.root.join("a")], 64).unwrap();
    (0..MAP_COUNT).for_each(|map| outputs.write_map(map, &PARTITION_LENGTHS));
    assert!(MapOutputWriter::create(&outputs.dirs, 5, 9, 1, None).unwrap().commit().unwrap().won);
    let [first_bytes, second_bytes] = [&first, &second].map(|node| sum_file_lengths(&node.root.join("a")));
    // Neither a link to another tenant's files nor a second executor with the same directories adds bytes.
    let other = first.write_executor("b");
    let link_path = outputs.dirs.path("shuffle_0_0_0.index").with_file_name("shuffle_7_0_0.data");
    std::os::unix::fs::symlink(other.dirs.path("shuffle_0_0_0.data"), link_path).unwrap();
    let start_time = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();

    let app = App::new(&service, "app");
    for executor in ["1", "2"] {
        app.register(executor, &outputs.dirs).await.unwrap();
    }
    App::new(&service, "other").register("1", &other.dirs).await.unwrap();
    app.verify_blocks("1").await;
    app.fetch_rejected_block("1", create_block_id(99, 0)).await;

    let entry = wait_for_field(&service, "app", "transfers", 0);
    let by_root =
        json!({first.root.to_str().unwrap(): first_bytes, second.root.to_str().unwrap(): second_bytes});
    assert_eq!(entry["disk_bytes_by_root"], by_root);
    assert_eq!(entry["disk_bytes"], first_bytes + second_bytes);
    assert_eq!(entry["shuffles"], 2);
    assert_eq!(entry["blocks_served"], 3 * MAP_COUNT);
    assert_eq!(entry["failed_requests"], 1);
    assert!(entry["connections"].as_u64().unwrap() >= 1);
    assert!(entry["last_access"].as_u64().unwrap() >= start_time);
    assert!(entry["measured_at"].as_u64().unwrap() >= start_time);
    let other_entry =
        wait_for_field(&service, "other", "disk_bytes", sum_file_lengths(&first.root.join("b")));
    assert_eq!(other_entry["blocks_served"], 0);

    drop(app);
    tokio::task::spawn_blocking(move || wait_for_field(&service, "app", "connections", 0)).await.unwrap();
}

#[tokio::test]
async fn merged_files_count_for_the_application_in_their_name() {
    let node = Node::new();
    let service = node.launch().start();
    let merge_directory = node.root.join("merge_manager_1/0a");
    fs::create_dir_all(&merge_directory).unwrap();
    for (id, len) in [("app", 100), ("app_1", 2000)] {
        fs::write(merge_directory.join(format!("shuffleMerged_{id}_1_0_3.data")), vec![0; len]).unwrap();
        for executor in ["1", "2"] {
            let dirs = node.create_dirs(&format!("blockmgr-{id}-{executor}"));
            App::new(&service, id).register(executor, &dirs).await.unwrap();
        }
    }
    wait_for_field(&service, "app", "disk_bytes", 100);
    wait_for_field(&service, "app_1", "disk_bytes", 2000);
}

#[tokio::test]
async fn removal_needs_force_until_the_last_byte_is_sent() {
    let node = Node::new();
    let service = node.launch().start();
    let outputs = node.write_executor("a");
    outputs.write_sparse(0, &[LARGE_BLOCK_LEN]);
    App::new(&service, "app").register("1", &outputs.dirs).await.unwrap();
    App::new(&service, "other").register("1", &node.create_dirs("b")).await.unwrap();
    let delete = |path: &str| service.send_http_request("DELETE", path, &[]);

    let (mut stream, chunk) = open_stream(&service);
    let (status, reason) = delete("/apps/app");
    assert_eq!(status, 409);
    assert_contains(&reason, "transfers in progress");
    assert_eq!(delete("/apps/other").0, 200);

    // The stream ends with its last request, but the response is still queued.
    send_frame(&mut stream, Message::ChunkFetchRequest { chunk }, &[]);
    stream.read_exact(&mut [0; 21]).unwrap();
    assert_eq!(service.get_metric("croupier_streams"), 0.0);
    assert_eq!(delete("/apps/app?force=false").0, 409);
    assert_eq!(delete("/apps/app?force=maybe").0, 400);

    let received_len = io::copy(&mut (&stream).take(LARGE_BLOCK_LEN), &mut io::sink()).unwrap();
    assert_eq!(received_len, LARGE_BLOCK_LEN);
    wait_for_field(&service, "app", "transfers", 0);
    assert_eq!(delete("/apps/app").0, 200, "an idle connection is not a transfer");
}

#[tokio::test]
async fn a_closed_connection_ends_its_transfers_and_force_ignores_them() {
    let node = Node::new();
    let service = node.launch().start();
    App::new(&service, "app").register("1", &node.write_executor("a").dirs).await.unwrap();
    let _open_stream = open_stream(&service);
    drop(open_stream(&service));
    assert_eq!(wait_for_field(&service, "app", "transfers", 1)["idle_seconds"], 0);
    assert_eq!(service.send_http_request("DELETE", "/apps/app?force=true", &[]).0, 200);
    assert_eq!(sum_file_lengths(&node.root.join("a")), 0);
}

#[tokio::test]
async fn live_data_gauge_follows_the_blocks_of_registered_applications() {
    let node = Node::new();
    let mut service = node.launch().start();
    let get_gauge = |service: &Service| service.get_metric("croupier_has_live_data");
    node.write_executor("unregistered");
    let mut outputs = Outputs::new(0, &[]);
    outputs.dirs = node.create_dirs("a");
    App::new(&service, "app").register("1", &outputs.dirs).await.unwrap();
    assert_eq!(get_gauge(&service), 0.0);
    outputs.write_map(0, &PARTITION_LENGTHS);
    assert_eq!(get_gauge(&service), 1.0);
    service.restart();
    assert_eq!(get_gauge(&service), 1.0);
    // The checksum file that remains is not a block.
    for name in ["shuffle_0_0_0.data", "shuffle_0_0_0.index"] {
        fs::remove_file(outputs.dirs.path(name)).unwrap();
    }
    assert_eq!(get_gauge(&service), 0.0);
    fs::rename(&node.root, node.root_parent.join("detached")).unwrap();
    assert_eq!(get_gauge(&service), 1.0, "a missing disk may still have blocks");
}

#[tokio::test]
async fn invented_ids_never_make_an_application_appear_idle() {
    let server = Outputs::new(1, &[10]).serve().await;
    let factory = TransportContext::default().client_factory();
    let active = factory.connect(&server.peer).await.unwrap();
    let flooding = factory.connect(&server.peer).await.unwrap();
    let open_blocks =
        |app: String, block_ids| BlockMessage::OpenBlocks { executor: ExecutorId::new(app, "1"), block_ids };
    active.send_rpc(open_blocks("active".into(), vec!["shuffle_0_0_0".into()]).encode()).await.unwrap();
    tokio::time::sleep(Duration::from_millis(20)).await;
    let flood_start = std::time::Instant::now();
    let requests =
        (0..20_000).map(|index| flooding.send_rpc(open_blocks(format!("app-{index}"), Vec::new()).encode()));
    join_all(requests).await.into_iter().for_each(|result| drop(result.unwrap()));

    assert_eq!(server.blocks.get_app_activity("active").transfers, 1);
    assert!(server.blocks.get_app_activity("app-0").idle_time <= flood_start.elapsed());
}
