//! What survives `kill -9`, and that no interleaving of faults makes a bitmap disagree with the data.

use std::fs;

use croupier_faults::{Fault, Harm, Proxy};
use futures::future::join_all;

use crate::support::*;

#[tokio::test]
async fn finalized_and_removed_merges_survive_and_unfinalized_ones_start_again() {
    let node = Node::new();
    let mut service = node.launch(150).start();
    let client = node.register_app(&service.peer_addr(), "app").await;
    client.with_merge(1, 0).push_all([0, 1], 0).await;
    client.with_merge(1, 0).push_all([0], 1).await;
    wait_until("the open merge to be written", || node.list_merged_files().len() == 2).await;
    client.with_merge(2, 0).remove().await.unwrap();
    client.with_merge(3, 0).finalize().await;
    client.push_all(0..5, 0).await;
    let statuses = client.finalize().await;

    service.restart();
    let client = Client::connect(&service.peer_addr(), "app").await;
    client.verify_partitions(&statuses).await;
    for shuffle_id in [0, 2, 3] {
        assert_eq!(client.with_merge(shuffle_id, 0).push(9, 0, 10).await.unwrap(), TOO_LATE);
    }
    let reopened = client.with_merge(1, 0);
    reopened.push_all([1, 2], 0).await;
    let statuses = reopened.finalize().await;
    assert_eq!(statuses, Statuses::from([(0, (vec![1, 2], 200))]));
    reopened.verify_partitions(&statuses).await;
    node.wait_for_partitions(&["app_0_0_0", "app_1_0_0"]).await;
}

#[tokio::test]
async fn finalized_files_never_change_even_if_the_stored_state_is_corrupt() {
    let node = Node::new();
    let mut service = node.launch(150).start();
    let client = node.register_app(&service.peer_addr(), "app").await;
    client.push_all(0..5, 0).await;
    let statuses = client.finalize().await;
    service.kill();
    fs::write(node.root.join("croupier-state/merges/app.state"), "corrupt").unwrap();

    service.restart();
    service.wait_for_log("ignoring an invalid state file of merges");
    let client = node.register_app(&service.peer_addr(), "app").await;
    client.push(9, 0, 10).await.unwrap();
    assert_rejected(client.send_finalize().await, "stale shuffle finalize request");
    client.verify_partitions(&statuses).await;
}

#[tokio::test]
async fn a_state_file_of_the_release_without_merging_opens() {
    let node = Node::new();
    fs::write(node.root.join("executors.log"), include_bytes!("../service/state-v1.log")).unwrap();
    let service = node.launch(100).option("--state-dir", &node.root).start();
    service.wait_for_log("merged_count=3");
}

#[tokio::test(flavor = "multi_thread")]
async fn bitmaps_match_the_data_despite_cut_connections_duplicates_and_kills() {
    let node = Node::new();
    // With little memory, blocks are written while others are being pushed.
    let mut service = node.launch(100_000).option("--memory", "8m").start();
    node.register_app(&service.peer_addr(), "app").await;
    let mut rng = fastrand::Rng::with_seed(19);
    let mut finalized_merges = Vec::new();
    for shuffle_id in 0..6 {
        for wave_index in 0..3 {
            let seed = rng.u64(..);
            let cut_connection = move |index| {
                vec![Fault::to_server(fastrand::Rng::with_seed(seed ^ index).u64(..2 << 20), Harm::Cut)]
            };
            let proxy = Proxy::start(service.peer_addr(), cut_connection).await;
            let clients =
                join_all((0..6).map(async |_| Client::connect(&proxy.peer_addr(), "app").await)).await;
            let mappers: Vec<_> = clients
                .iter()
                .map(|client| tokio::spawn(push_randomly(client.with_merge(shuffle_id, 0), rng.fork())))
                .collect();
            tokio::time::sleep(std::time::Duration::from_millis(rng.u64(..20))).await;
            if wave_index == 2 {
                let driver = Client::connect(&service.peer_addr(), "app").await.with_merge(shuffle_id, 0);
                driver.push_all([1000], 0).await;
                finalized_merges.push((shuffle_id, driver.finalize().await));
            }
            if rng.bool() {
                service.restart();
            }
            join_all(mappers).await.into_iter().for_each(Result::unwrap);
        }
    }

    let reducer = Client::connect(&service.peer_addr(), "app").await;
    for (shuffle_id, statuses) in &finalized_merges {
        reducer.with_merge(*shuffle_id, 0).verify_partitions(statuses).await;
    }
    let block_count: usize =
        finalized_merges.iter().flat_map(|(_, statuses)| statuses.values()).map(|(maps, _)| maps.len()).sum();
    assert!(block_count > 100, "only {block_count} blocks were checked");
}

/// Returns when the connection ends. Copies of a block differ in length.
async fn push_randomly(client: Client, mut rng: fastrand::Rng) {
    while client.push(rng.u32(..100), rng.i32(0..4), rng.usize(8..60_000)).await.is_ok() {}
}
