//! An application can access only its own merges, beneath the roots.

use std::fs;
use std::os::unix::fs::symlink;

use croupier_transport::TransportContext;
use croupier_transport::security::{AuthClient, Mechanism, Secret};

use crate::support::*;

#[tokio::test]
async fn an_authenticated_connection_cannot_access_the_merges_of_another_application() {
    const UNAUTHORIZED: &str = "Client for other not authorized for application app.";
    let node = Node::new();
    let launch = node.launch(100).option("--conf", "spark.authenticate=true");
    let service = launch.env("SPARK_AUTHENTICATE_SECRET", "secret").start();
    let connect_as = async |identity| {
        let authentication = AuthClient::new(identity, Secret::new("secret"), Mechanism::Sasl);
        let factory = TransportContext::default().client_factory().bootstrap(authentication);
        Client::connect_through(&factory, &service.peer_addr(), "app").await
    };
    let owner = connect_as("app").await;
    let other = connect_as("other").await;
    owner.register(&node.root.join("app")).await;
    owner.push_all([0], 0).await;

    assert_rejected(other.push(1, 0, 10).await, UNAUTHORIZED);
    assert_rejected(other.send_finalize().await, UNAUTHORIZED);
    assert_rejected(other.remove().await, UNAUTHORIZED);
    let statuses = owner.finalize().await;
    assert_eq!(statuses, Statuses::from([(0, (vec![0], 100))]));
    assert_rejected(other.read_meta(0).await, UNAUTHORIZED);
    assert_rejected(other.fetch_chunks(vec![0], vec![vec![0]]).await, UNAUTHORIZED);
    assert_rejected(other.get_merge_dirs(&["shuffle-push-merger"]).await, UNAUTHORIZED);
    owner.verify_partitions(&statuses).await;
}

#[tokio::test]
async fn a_registration_with_an_invalid_merge_directory_or_attempt_is_rejected() {
    let node = Node::new();
    let service = node.launch(100).start();
    let client = Client::connect(&service.peer_addr(), "app").await;
    let local_dir = node.root.join("app/blockmgr-1");
    for name in ["null", "7", r#""""#, r#"".""#, r#""..""#, r#""a/b""#, r#""a\\b""#, r#""a\u0000""#] {
        assert_rejected(
            client.register_with(&local_dir, &format!(r#"{{"mergeDir":{name}}}"#)).await,
            "mergeDir must be",
        );
    }
    assert_rejected(
        client.register_with(&local_dir, r#"{"mergeDir":"a","attemptId":"x"}"#).await,
        "attemptId must be",
    );
    assert_rejected(client.register_with(&local_dir, &" ".repeat(5000)).await, "is 5000, maximum 4096");
    assert_eq!(service.get_metric("croupier_executors"), 0.0);
}

#[tokio::test]
async fn an_application_whose_merge_directory_is_not_its_own_runs_without_merging() {
    let node = Node::new();
    let outside = tempfile::tempdir().unwrap();
    symlink(outside.path(), node.root.join("link")).unwrap();
    fs::create_dir(node.root.join("valid")).unwrap();
    let service = node.launch(100).start();
    let owner = Client::connect(&service.peer_addr(), "owner").await;
    owner.register_with(&node.root.join("blockmgr-owner"), "").await.unwrap();

    let cases = [("a", "link"), ("b", "croupier-state"), ("c", "blockmgr-owner"), ("../d", "valid")];
    for (index, (app, name)) in cases.into_iter().enumerate() {
        let client = Client::connect(&service.peer_addr(), app).await;
        let json = format!(r#"{{"mergeDir":"{name}"}}"#);
        client.register_with(&node.root.join(format!("blockmgr-{index}")), &json).await.unwrap();
        assert_rejected(client.push(0, 0, 10).await, "is not registered");
    }
    service.wait_for_log("is not beneath any root");
}

#[tokio::test]
async fn links_in_a_merge_directory_are_not_written_or_read() {
    let node = Node::new();
    let outside = tempfile::tempdir().unwrap();
    let target = outside.path().join("target");
    fs::write(&target, [7; 100]).unwrap();
    let service = node.launch(100).start();
    let client = node.register_app(&service.peer_addr(), "app").await;
    let replace_data = |reduce_id, link: fn(&_, &_) -> std::io::Result<()>| {
        let path = node.get_path(&client, reduce_id, "data");
        fs::remove_file(&path).unwrap();
        link(&target, &path).unwrap();
    };
    for reduce_id in 0..3 {
        client.push_all([0], reduce_id).await;
    }
    wait_until("the writes to complete", || service.get_metric("croupier_merge_blocks_total") == 3.0).await;
    replace_data(0, |target, path| symlink(target, path));
    replace_data(1, |target, path| fs::hard_link(target, path));
    symlink(&target, node.get_path(&client, 3, "data")).unwrap();
    for reduce_id in 0..4 {
        client.push_all([1], reduce_id).await;
    }

    assert_eq!(client.finalize().await.keys().collect::<Vec<_>>(), [&2]);
    replace_data(2, |target, path| symlink(target, path));
    assert_rejected(client.fetch_chunks(vec![2], vec![vec![0]]).await, "symbolic links");
    client.remove().await.unwrap();
    node.wait_for_partitions(&[]).await;
    assert_eq!(fs::read(&target).unwrap(), [7; 100]);
}
