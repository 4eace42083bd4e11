//! Signals, descriptors and logs.

use std::fs;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;

use bytes::Bytes;
use croupier_blockstore::ExecutorId;
use croupier_blockstore::message::BlockMessage;
use croupier_tests::outputs::{assert_block, create_block_id};
use croupier_tests::service::{Service, Signal, wait_until};
use croupier_transport::TransportContext;
use futures::StreamExt;
use futures::future::join_all;
use serde_json::Value;

use crate::support::{App, Node, assert_contains, assert_rejected};

const GIB: u64 = 1 << 30;

/// Requests a block of 1 GiB and reads only the response header, like a stalled client.
async fn start_stalled_read(node: &Node, service: &Service) -> TcpStream {
    let outputs = node.write_executor("a");
    outputs.write_sparse(9, &[GIB]);
    App::new(service, "app").register("1", &outputs.dirs).await.unwrap();
    let mut stream = TcpStream::connect(("127.0.0.1", service.port())).unwrap();
    let mut send_frame = |kind: u8, fields: &[&[u8]], reply: &mut [u8]| {
        let len = 9 + fields.concat().len() as u64;
        stream.write_all(&[&len.to_be_bytes()[..], &[kind], &fields.concat()].concat()).unwrap();
        stream.read_exact(reply).unwrap();
    };
    let block_ids = vec![create_block_id(9, 0).to_string()];
    let open = BlockMessage::OpenBlocks { executor: ExecutorId::new("app", "1"), block_ids }.encode();
    let mut handle = [0; 34];
    let mut header = [0; 21];
    send_frame(3, &[&[0; 8], &(open.len() as u32).to_be_bytes(), &open], &mut handle);
    send_frame(0, &[&handle[22..30], &[0; 4]], &mut header);
    assert_eq!(header[..8], (21 + GIB).to_be_bytes());
    stream
}

#[tokio::test]
async fn sigterm_closes_the_port_and_drains_a_slow_read() {
    let node = Node::new();
    let mut service = node.launch().option("--drain-timeout", "1h").start();
    let mut reader = start_stalled_read(&node, &service).await;
    let idle = TcpStream::connect(("127.0.0.1", service.port())).unwrap();

    service.send_signal(Signal::TERM);
    wait_until("the port to close", || TcpStream::connect(("127.0.0.1", service.port())).err());
    assert_eq!(service.get_page("/healthz"), (503, "draining\n".into()));
    assert_eq!(
        io::copy(&mut io::BufReader::with_capacity(1 << 20, &mut reader), &mut io::sink()).unwrap(),
        GIB
    );
    drop((reader, idle));
    assert_eq!(service.wait_for_exit().code(), Some(0));
}

#[tokio::test]
async fn by_default_a_stalled_transfer_is_aborted_after_five_seconds_with_exit_status_zero() {
    let node = Node::new();
    let mut service = node.launch().start();
    let _reader = start_stalled_read(&node, &service).await;
    assert_eq!(service.stop().code(), Some(0));
    assert_contains(&service.read_log(), "outlasted --drain-timeout timeout=5s");
}

#[tokio::test]
async fn a_second_signal_aborts_the_drain_with_exit_status_one() {
    let node = Node::new();
    let mut service = node.launch().option("--drain-timeout", "1h").start();
    let _reader = start_stalled_read(&node, &service).await;
    service.send_signal(Signal::TERM);
    service.wait_for_log("draining");
    service.send_signal(Signal::INT);
    assert_eq!(service.wait_for_exit().code(), Some(1));
    assert_contains(&service.read_log(), "by a second signal");
}

#[test]
fn systemd_is_notified_of_startup_and_shutdown_and_sighup_is_ignored() {
    let node = Node::new();
    let systemd = UnixDatagram::bind(node.root_parent.join("notify")).unwrap();
    let mut service = node.launch().env("NOTIFY_SOCKET", node.root_parent.join("notify")).start();
    service.send_signal(Signal::HUP);
    assert_eq!(service.get_page("/healthz").0, 200);
    assert!(service.stop().success());
    systemd.set_nonblocking(true).unwrap();
    for expected in ["READY=1", "STOPPING=1"] {
        let mut message = [0; 64];
        let len = systemd.recv(&mut message).unwrap();
        assert_eq!(&message[..len], expected.as_bytes());
    }
}

#[test]
fn the_soft_descriptor_limit_is_raised_and_an_insufficient_one_is_reported() {
    let node = Node::new();
    let service = node.launch().ulimit("-n 1000 && ulimit -S -n 100").start();
    let limits = fs::read_to_string(format!("/proc/{}/limits", service.pid())).unwrap();
    let line = limits.lines().find(|line| line.starts_with("Max open files")).unwrap();
    assert_eq!(line.split_whitespace().nth(3), Some("1000"));
    assert_contains(
        &node.launch().ulimit("-n 32").expect_startup_failure().log,
        "the limit on open files is 32",
    );
}

#[tokio::test]
async fn clients_and_files_beyond_the_descriptor_limit_wait_without_failing() {
    const MAP_COUNT: u64 = 150;
    const LEN: usize = 20_000;
    let node = Node::new();
    let service = node.launch().ulimit("-n 64").start();
    let outputs = node.write_executor("a");
    (0..MAP_COUNT).for_each(|map| outputs.write_map(map, &[LEN]));
    App::new(&service, "app").register("1", &outputs.dirs).await.unwrap();
    join_all((0..80).map(async |_| {
        let App { client, peer } = App::new(&service, "app");
        let mut fetch = client.fetch(&peer, "1", (0..MAP_COUNT).map(|map| create_block_id(map, 0)).collect());
        while let Some((map, fetched)) = fetch.next().await {
            assert_block(create_block_id(map as u64, 0), &fetched.unwrap(), LEN);
        }
    }))
    .await;
    assert_eq!(service.get_metric("croupier_blocks_total"), 80.0 * MAP_COUNT as f64);
    assert_eq!(service.get_metric("croupier_failed_connections_total"), 0.0);
}

/// A file size limit fails writes like a full disk, including those of the log.
#[tokio::test]
async fn a_state_file_that_cannot_grow_fails_only_the_health_check() {
    let node = Node::new();
    let mut service = node.launch().ulimit("-f 1").start();
    let outputs = node.write_executor("a");
    let app = App::new(&service, "app");
    app.register("1", &outputs.dirs).await.unwrap();
    let long_id = "2".repeat(1024);
    app.register(&long_id, &outputs.dirs).await.unwrap();
    app.verify_blocks(&long_id).await;
    let (status, reason) = service.get_page("/healthz");
    assert_eq!(status, 503);
    assert_contains(&reason, "cannot write the state file");
    service.restart();
    app.verify_blocks("1").await;
    assert_eq!(service.get_metric("croupier_state_damaged_bytes"), 0.0);
}

#[tokio::test]
async fn invalid_requests_are_logged_as_json_with_a_rate_limit() {
    let node = Node::new();
    let mut service = node.launch().args(["--log-format", "json"]).start();
    let connection =
        TransportContext::default().client_factory().connect(&service.peer_addr()).await.unwrap();
    for result in join_all((0..5000).map(|_| connection.send_rpc(Bytes::from_static(b"\x63")))).await {
        assert_rejected(result, "unknown message type");
    }
    for _ in 0..200 {
        let mut stream = TcpStream::connect(("127.0.0.1", service.port())).unwrap();
        stream.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        let _ = stream.read(&mut [0]);
    }
    App::new(&service, "app").register("1", &node.create_dirs("a")).await.unwrap();
    assert!(service.stop().success());

    let lines: Vec<Value> = service.read_log().lines().map(|line| line.parse().unwrap()).collect();
    assert!(lines.len() < 200, "{} lines", lines.len());
    let filter_lines = |message: &'static str| lines.iter().filter(move |line| line["message"] == message);
    assert_eq!(filter_lines("registered an executor").count(), 1, "other call sites are not suppressed");
    let suppressed_counts =
        filter_lines("suppressed repeated log lines").map(|line| line["lines"].as_u64().unwrap());
    let logged_count =
        filter_lines("rejected a request").chain(filter_lines("closing the connection")).count() as u64;
    assert_eq!(suppressed_counts.sum::<u64>() + logged_count, 5200);
}
