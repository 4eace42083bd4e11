//! Missing blocks, and failures of the network and the disk.

use std::io::ErrorKind;
use std::time::Duration;

use croupier_blockstore::message::BlockMessage;
use croupier_faults::leaks::assert_none_under;
use croupier_faults::{BadDisk, Fault, Harm, MockServer, Proxy};
use croupier_shuffle::fetch::{FetchBudget, FetchConfig, FetchErrorKind, Location, Remedy};
use croupier_tests::outputs::{Outputs, assert_block, create_block_id};
use croupier_transport::protocol::Message;
use croupier_transport::{Cause, TransportConfig};
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};

use crate::{create_config_with_temp_dir, create_context, create_context_with_transport, list_requests};

#[tokio::test]
async fn an_empty_reply_for_a_non_empty_block_is_an_error_that_names_the_block() {
    let server = MockServer::start().await;
    let mut fetcher =
        create_context(FetchConfig::default()).fetch(list_requests(&server.peer_addr(), 1, &[0, 500]));
    let serve_empty_chunk = async {
        let mut peer = server.accept().await;
        let (request_id, _) = peer.receive_rpc().await;
        let handle = BlockMessage::StreamHandle { stream_id: 3, num_chunks: 1 };
        peer.send(Message::RpcResponse { request_id }, handle.encode()).await;
        let Message::ChunkFetchRequest { chunk } = peer.receive().await.unwrap().message else {
            panic!("expected a ChunkFetchRequest")
        };
        peer.send(Message::ChunkFetchSuccess { chunk }, "").await;
        peer
    };
    let error = tokio::join!(fetcher.try_next(), serve_empty_chunk).0.unwrap_err();
    assert!(matches!(error.kind, FetchErrorKind::Empty { size_hint: 500 }));
    assert!(error.to_string().contains("shuffle_0_0_1"), "{error}");
    assert!(fetcher.next().await.is_none());
}

#[tokio::test]
async fn a_missing_output_reruns_the_map() {
    let outputs = Outputs::new(3, &[10]);
    let server = outputs.serve().await;
    let config = FetchConfig::default();
    let context = create_context(config.clone()).local("local", outputs.open_blocks());
    for location in [Location::new("remote", server.peer.clone()), Location::new("local", None)] {
        let blocks = vec![(location.clone(), list_requests(&server.peer, 4, &[10]).remove(0).1)];
        let error = context.fetch(blocks).try_collect::<Vec<_>>().await.unwrap_err();
        assert_eq!(
            (error.block, &error.location, error.remedy()),
            (create_block_id(3, 0), &location, Remedy::RunMapAgain)
        );
        assert_eq!(config.budget.used(), 0);
    }
}

#[tokio::test]
async fn fetches_from_a_dead_peer_fail_together_without_blocking_other_peers() {
    let dead_peer = MockServer::start().await;
    let outputs = Outputs::new(30, &[10_000]);
    let proxy = Proxy::start(dead_peer.peer_addr(), |_| Vec::new()).await;
    let server = outputs.serve().await;
    let transport = TransportConfig {
        idle_timeout: Duration::from_millis(500),
        connections_per_peer: 1,
        ..Default::default()
    };
    // Requests to the dead peer reserve the entire budget.
    let context = create_context_with_transport(
        transport,
        FetchConfig { budget: FetchBudget::new(100_000), ..Default::default() },
    );
    let dead_peer_fetches = join_all(
        (0..100)
            .map(async |_| context.fetch(list_requests(&proxy.peer_addr(), 1, &[10_000])).try_next().await),
    );
    let mut dead_peer_fetches = std::pin::pin!(dead_peer_fetches);
    tokio::select! {
        biased;
        _ = &mut dead_peer_fetches => panic!("the live peer was blocked by the dead peer"),
        count = context.fetch(list_requests(&server.peer, 30, &[10_000])).map(Result::unwrap).count() => assert_eq!(count, 30),
    }
    for error in dead_peer_fetches.await.into_iter().map(Result::unwrap_err) {
        assert!(
            matches!(error.kind, FetchErrorKind::Transfer(Cause::TimedOut(_)))
                && error.remedy() == Remedy::Retry
        );
        assert!(
            error
                .to_string()
                .contains(&format!("shuffle_0_0_0 from executor remote at {}", proxy.peer_addr()))
        );
    }
    assert_eq!(proxy.connections(), 4, "all 100 fetches share one round of retries");
}

#[tokio::test]
async fn lost_and_stalled_connections_are_retried_without_duplicate_blocks() {
    let outputs = Outputs::new(40, &[30_000]);
    let server = outputs.serve().await;
    let select_fault =
        |connection| if connection == 1 { Harm::Stall(Duration::from_secs(3600)) } else { Harm::Cut };
    let proxy = Proxy::start(server.peer.clone(), move |connection| {
        vec![Fault::to_client(250_000, select_fault(connection))]
    })
    .await;
    let transport = TransportConfig {
        idle_timeout: Duration::from_millis(500),
        connections_per_peer: 1,
        ..Default::default()
    };
    let config = FetchConfig::default();
    let mut fetcher = create_context_with_transport(transport, config.clone()).fetch(list_requests(
        &proxy.peer_addr(),
        40,
        &[30_000],
    ));
    let mut ids = Vec::new();
    while let Some(fetched) = fetcher.try_next().await.unwrap() {
        assert_block(fetched.id(), fetched.buffer(), 30_000);
        ids.push(fetched.id());
    }
    ids.sort();
    assert!(ids.into_iter().eq((0..40).map(|map| create_block_id(map, 0))));
    assert!(fetcher.metrics().retries >= 4 && config.budget.used() == 0);
}

#[tokio::test]
async fn a_full_disk_is_a_typed_error_and_fetching_works_once_space_is_available() {
    let outputs = Outputs::new(1, &[4 << 20]);
    let temp_dir = tempfile::tempdir().unwrap();
    let server = outputs.serve().await;
    let context = create_context(FetchConfig {
        max_block_in_memory: 1000,
        ..create_config_with_temp_dir(temp_dir.path())
    });
    let disk = BadDisk::full(temp_dir.path(), 2 << 20);
    let error = context.fetch(list_requests(&server.peer, 1, &[4 << 20])).try_next().await.unwrap_err();
    assert!(
        matches!(&error.kind, FetchErrorKind::Transfer(Cause::Disk { error, .. }) if error.kind() == ErrorKind::StorageFull)
    );
    assert_eq!(error.remedy(), Remedy::Retry);
    assert_none_under(temp_dir.path()).await;
    drop(disk);
    let fetched =
        context.fetch(list_requests(&server.peer, 1, &[4 << 20])).try_next().await.unwrap().unwrap();
    assert_block(create_block_id(0, 0), fetched.buffer(), 4 << 20);
}
