//! Registrations and connections across restarts of the process.

use std::fs;
use std::net::TcpListener;
use std::time::Duration;

use croupier_blockstore::RetryPolicy;
use croupier_blockstore::message::BlockMessage;
use croupier_tests::outputs::create_block_id;
use croupier_transport::TransportContext;
use futures::future::join_all;

use crate::support::{App, Node, assert_contains, assert_rejected, create_launch};

#[tokio::test]
async fn every_acknowledged_registration_survives_an_immediate_kill() {
    let node = Node::new();
    let mut service = node.launch().start();
    let outputs = node.write_executor("a");
    let app = App::new(&service, "app");
    for round in 0..5 {
        let names: Vec<_> = (0..20).map(|number| format!("{round}-{number}")).collect();
        join_all(names.iter().map(async |name| app.register(name, &outputs.dirs).await.unwrap())).await;
        service.restart();
        join_all(names.iter().map(|name| app.verify_blocks(name))).await;
    }
    assert_eq!(service.get_metric("croupier_executors"), 100.0);
    assert_eq!(service.get_metric("croupier_registrations_total"), 0.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fetch_that_begins_while_the_service_is_down_succeeds_by_retrying() {
    let node = Node::new();
    let mut service = node.launch().start();
    let outputs = node.write_executor("a");
    let mut app = App::new(&service, "app");
    app.register("1", &outputs.dirs).await.unwrap();
    service.kill();
    app.client = app.client.retry(RetryPolicy { max_retries: 1000, wait: Duration::from_millis(20) });
    let fetch = tokio::spawn(async move { app.verify_blocks("1").await });
    tokio::time::sleep(Duration::from_millis(50)).await;
    service.restart();
    fetch.await.unwrap();
}

#[tokio::test]
async fn with_an_inherited_listener_a_request_during_a_restart_needs_no_retry() {
    let node = Node::new();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let mut service = node.launch().listener(listener).start();
    assert_eq!(service.port(), port);
    let dirs = node.write_executor("a").dirs;
    App::new(&service, "app").register("1", &dirs).await.unwrap();
    assert!(service.stop().success());

    let connection =
        TransportContext::default().client_factory().connect(&service.peer_addr()).await.unwrap();
    let request = BlockMessage::GetLocalDirsForExecutors { app_id: "app".into(), exec_ids: vec!["1".into()] };
    let restart = async {
        tokio::task::yield_now().await;
        service.restart();
    };
    let (response, ()) = tokio::join!(connection.send_rpc(request.encode()), restart);
    let Ok(BlockMessage::LocalDirsForExecutors { all_dirs, .. }) = BlockMessage::decode(&response.unwrap())
    else {
        panic!("expected LocalDirsForExecutors");
    };
    assert_eq!(all_dirs, [dirs.dirs()[0].to_str().unwrap()]);
}

#[test]
fn an_inherited_listener_beyond_loopback_requires_authentication() {
    let failure =
        Node::new().launch().listener(TcpListener::bind("0.0.0.0:0").unwrap()).expect_startup_failure();
    assert_eq!(failure.code, Some(2));
    assert_contains(&failure.log, "--no-auth");
}

#[test]
fn an_inherited_descriptor_that_is_not_a_socket_stops_startup() {
    let failure =
        Node::new().launch().env("LISTEN_FDS", "1").env("LISTEN_FDS_FIRST_FD", "0").expect_startup_failure();
    assert_contains(&failure.log, "cannot use the socket that LISTEN_FDS passes");
}

#[tokio::test]
async fn two_services_cannot_share_a_state_directory() {
    let node = Node::new();
    let other = Node::new();
    let state = node.root_parent.join("state");
    let service = node.launch().option("--state-dir", &state).start();
    let failure = other.launch().option("--state-dir", &state).expect_startup_failure();
    assert_eq!(failure.code, Some(1));
    assert_contains(&failure.log, &format!("{state:?} is in use by another service"));
    App::new(&service, "app").register("1", &node.create_dirs("a")).await.unwrap();
    assert!(!node.state_file().exists());
}

#[tokio::test]
async fn a_restart_without_a_root_rejects_its_files_and_keeps_their_registrations() {
    let node = Node::new();
    let second = Node::new();
    let both = node.launch().option("--root", &second.root);
    let service = both.start();
    let outputs = second.write_executor("a");
    App::new(&service, "app").register("1", &outputs.dirs).await.unwrap();
    drop(service);

    let mut service = node.launch().start();
    assert_rejected(App::new(&service, "app").fetch("1", create_block_id(0, 0)).await, "outside-the-roots");
    service.wait_for_log("outside the roots");
    assert!(service.stop().success());
    let reordered = second.launch().option("--root", &node.root);
    App::new(&reordered.start(), "app").verify_blocks("1").await;
}

#[tokio::test]
async fn a_corrupt_record_is_reported_and_the_other_executors_are_served() {
    let node = Node::new();
    let mut service = node.launch().start();
    let outputs = node.write_executor("a");
    let app = App::new(&service, "app");
    for executor in ["before", "victim", "after"] {
        app.register(executor, &outputs.dirs).await.unwrap();
    }
    service.kill();
    let mut bytes = fs::read(node.state_file()).unwrap();
    let offset = bytes.array_windows().position(|name| name == b"victim").unwrap();
    bytes[offset] ^= 1;
    fs::write(node.state_file(), &bytes).unwrap();

    service.restart();
    assert_contains(&service.wait_for_log("the state file has corrupt records"), "ERROR");
    assert!(service.get_metric("croupier_state_damaged_bytes") > 0.0);
    assert_eq!(fs::read(node.state_file().with_added_extension("damaged")).unwrap(), bytes);
    app.verify_blocks("before").await;
    app.verify_blocks("after").await;
    assert_rejected(app.fetch("victim", create_block_id(0, 0)).await, "Executor is not registered");
}

#[test]
fn a_state_file_with_no_valid_record_stops_startup_and_is_unchanged() {
    let node = Node::new();
    drop(node.launch().start());
    for contents in [&b""[..], b"not a state file", &[0; 4096]] {
        fs::write(node.state_file(), contents).unwrap();
        let failure = node.launch().expect_startup_failure();
        assert_eq!(failure.code, Some(1));
        assert_contains(&failure.log, &format!("{:?} is corrupt and has no valid record", node.state_file()));
        assert_eq!(fs::read(node.state_file()).unwrap(), contents);
    }
}

#[test]
fn an_invalid_state_directory_or_only_root_stops_startup() {
    let node = Node::new();
    let file = node.root_parent.join("file");
    fs::write(&file, "").unwrap();
    assert_contains(
        &node.launch().option("--state-dir", &file).expect_startup_failure().log,
        "cannot use the state directory",
    );
    for root in [file, node.root_parent.join("missing")] {
        assert_contains(
            &create_launch().option("--root", &root).expect_startup_failure().log,
            &format!("cannot use the root {root:?}"),
        );
    }
}
