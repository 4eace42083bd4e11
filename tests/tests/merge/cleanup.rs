//! No merged file outlives its shuffle or its application.

use std::fs;

use crate::support::*;

#[tokio::test]
async fn removal_deletes_only_that_shuffle_and_closes_it() {
    let node = Node::new();
    let service = node.launch(100).start();
    let client = node.register_app(&service.peer_addr(), "app").await;
    let [kept, finalized, open] = [1, 10, 11].map(|shuffle_id| client.with_merge(shuffle_id, 2));
    for merge in [&kept, &finalized, &open] {
        merge.push_all([0], 0).await;
    }
    kept.finalize().await;
    finalized.finalize().await;
    assert_rejected(client.with_merge(1, 1).remove().await, "the shuffle has a higher shuffleMergeId");

    client.connection.send_one_way(client.with_merge(10, -1).encode_remove()).await.unwrap();
    open.remove().await.unwrap();
    node.wait_for_partitions(&["app_1_2_0"]).await;
    for merge in [&finalized, &open] {
        assert_eq!(merge.push(1, 0, 10).await.unwrap(), TOO_LATE);
        assert_rejected(merge.read_meta(0).await, "it has been removed");
    }
    assert_eq!(service.get_metric("croupier_merge_open_partitions"), 0.0);
}

#[tokio::test]
async fn removing_an_unknown_shuffle_closes_it_only_if_the_merge_id_is_given() {
    let node = Node::new();
    let service = node.launch(100).start();
    let client = node.register_app(&service.peer_addr(), "app").await;
    client.with_merge(0, -1).remove().await.unwrap();
    client.with_merge(1, 0).remove().await.unwrap();
    assert_eq!(client.push(0, 0, 10).await.unwrap(), SUCCESS);
    assert_eq!(client.with_merge(1, 0).push(0, 0, 10).await.unwrap(), TOO_LATE);
}

/// Spark leaks the files in both cases.
#[tokio::test]
async fn finalized_files_are_deleted_after_a_restart_by_a_higher_merge_id_and_by_removal() {
    let node = Node::new();
    let mut service = node.launch(100).start();
    let client = node.register_app(&service.peer_addr(), "app").await;
    for shuffle_id in [0, 1] {
        client.with_merge(shuffle_id, 0).push_all([0], 0).await;
        client.with_merge(shuffle_id, 0).finalize().await;
    }
    service.restart();

    let client = Client::connect(&service.peer_addr(), "app").await;
    client.with_merge(0, 1).push_all([0], 3).await;
    client.with_merge(0, 1).finalize().await;
    node.wait_for_partitions(&["app_0_1_3", "app_1_0_0"]).await;
    client.with_merge(1, -1).remove().await.unwrap();
    node.wait_for_partitions(&["app_0_1_3"]).await;
}

/// On a Kubernetes hostPath, applications share the merge directory. One id here is a prefix of the other.
#[tokio::test]
async fn removing_an_application_deletes_only_its_files_in_a_shared_directory() {
    let node = Node::new();
    let service = node.launch(100).start();
    let ended = Client::connect(&service.peer_addr(), "app").await;
    let running = Client::connect(&service.peer_addr(), "app_0").await;
    for client in [&ended, &running] {
        client.register(&node.root).await;
        client.push_all([0], 0).await;
    }
    ended.finalize().await;
    ended.with_merge(1, 0).push_all([0], 0).await;
    let statuses = running.finalize().await;

    assert_eq!(service.send_http_request("DELETE", "/apps/app", &[]).0, 200);
    assert_eq!(node.list_merged_files(), ["app_0_0_0_0.data", "app_0_0_0_0.index", "app_0_0_0_0.meta"]);
    assert!(!node.root.join("croupier-state/merges/app.state").exists());
    assert_rejected(ended.push(0, 0, 10).await, "is not registered");
    running.verify_partitions(&statuses).await;

    ended.register(&node.root).await;
    ended.push_all([9], 0).await;
    assert_eq!(ended.finalize().await, Statuses::from([(0, (vec![9], 100))]));
}

#[tokio::test]
async fn files_are_deleted_when_the_application_ended_while_the_service_was_down() {
    let node = Node::new();
    let mut service = node.launch(100).start();
    let client = node.register_app(&service.peer_addr(), "app").await;
    client.push_all([0], 0).await;
    client.finalize().await;
    service.kill();
    fs::remove_dir(node.root.join("app/blockmgr-app")).unwrap();

    service.restart();
    node.wait_for_partitions(&[]).await;
    wait_until("the state to be deleted", || !node.root.join("croupier-state/merges/app.state").exists())
        .await;
    assert_eq!(service.get_metric("croupier_merge_apps"), 0.0);
}
