//! The retries of a block client.

use std::time::Duration;

use croupier_blockstore::{BlockClient, RetryPolicy, Transfer};
use croupier_faults::{Direction, Fault, Harm, Proxy};
use croupier_tests::outputs::{Outputs, assert_block, create_block_id, create_client};
use croupier_transport::{PeerAddr, TransportConfig, TransportContext};
use futures::future::join_all;
use futures::{StreamExt, stream};

use crate::create_single_connection_context;

const LENGTHS: [usize; 3] = [9, 0, 14];

/// Fetches ids with interleaved maps, checks that each is yielded once, and returns the retry count.
async fn fetch_interleaved(peer: &PeerAddr, transfer: Transfer) -> u32 {
    let partitions = [(1, 2), (0, 0), (1, 0), (1, 1), (0, 2), (2, 0), (0, 1)];
    let ids = partitions.map(|(map, reduce)| create_block_id(map, reduce));
    let mut fetch =
        create_client(&create_single_connection_context()).fetch(peer, "0", ids.to_vec()).transfer(transfer);
    let mut yield_counts = [0; 7];
    while let Some((index, body)) = fetch.next().await {
        assert_block(ids[index], &body.unwrap(), LENGTHS[partitions[index].1 as usize]);
        yield_counts[index] += 1;
    }
    assert_eq!(yield_counts, [1; 7]);
    fetch.retries()
}

#[tokio::test]
async fn each_block_is_yielded_once_after_a_disconnect_at_any_offset() {
    let outputs = Outputs::new(3, &LENGTHS);
    let server = outputs.serve().await;
    for transfer in [Transfer::Chunks, Transfer::Streams] {
        for direction in [Direction::ToServer, Direction::ToClient] {
            for offset in 0.. {
                let proxy =
                    Proxy::once(server.peer.clone(), Fault { direction, at: offset, harm: Harm::Cut }).await;
                let retries = fetch_interleaved(&proxy.peer_addr(), transfer).await;
                assert_eq!(u64::from(retries), proxy.strikes());
                if retries == 0 {
                    assert!(offset > 200, "the offset is past the end of the exchange");
                    break;
                }
            }
        }
    }
}

#[tokio::test]
async fn only_missing_blocks_are_requested_again_and_progress_resets_the_retry_count() {
    let outputs = Outputs::new(50, &[1000]);
    let server = outputs.serve().await;
    let proxy = Proxy::start(server.peer.clone(), |_| vec![Fault::to_client(5500, Harm::Cut)]).await;
    let fetch = create_client(&create_single_connection_context()).fetch(
        &proxy.peer_addr(),
        "0",
        (0..50).map(|map| create_block_id(map, 0)).collect(),
    );
    assert_eq!(
        fetch
            .map(|(map, body)| assert_block(create_block_id(map as u64, 0), &body.unwrap(), 1000))
            .count()
            .await,
        50
    );
    assert_eq!(proxy.connections(), 10);
}

#[tokio::test]
async fn a_peer_that_always_fails_gets_a_bounded_number_of_attempts() {
    let outputs = Outputs::new(1, &[1000]);
    let server = outputs.serve().await;
    let proxy = Proxy::start(server.peer.clone(), |_| vec![Fault::to_client(100, Harm::Cut)]).await;
    let results: Vec<_> = create_client(&create_single_connection_context())
        .fetch(&proxy.peer_addr(), "0", vec![create_block_id(0, 0)])
        .collect()
        .await;
    assert!(
        matches!(&results[..], [(0, Err(error))] if error.cause.is_transient() && error.peer == proxy.peer_addr())
    );
    assert_eq!(proxy.connections(), 1 + 1 + 3);
}

#[tokio::test]
async fn fetches_that_race_with_the_idle_timeout_of_the_server_succeed() {
    let outputs = Outputs::new(1, &[10]);
    let server = outputs
        .serve_with(TransportConfig { idle_timeout: Duration::from_millis(200), ..Default::default() })
        .await;
    join_all((0..100).map(async |index| {
        // This client does not know the server's idle timeout.
        let client = create_client(&create_single_connection_context());
        for _ in 0..5 {
            let (_, body) =
                client.fetch(&server.peer, "0", vec![create_block_id(0, 0)]).next().await.unwrap();
            assert_block(create_block_id(0, 0), &body.unwrap(), 10);
            tokio::time::sleep(Duration::from_micros(200_000 + 500 * index)).await;
        }
    }))
    .await;
    assert!(server.context.metrics().connections_opened > 100, "some connections were closed as idle");
}

#[tokio::test]
async fn a_hundred_thousand_fetches_use_only_pooled_connections() {
    let outputs = Outputs::new(1, &[10]);
    let servers = [outputs.serve().await, outputs.serve().await];
    let context = TransportContext::default();
    let client = BlockClient::new(context.client_factory(), "app").retry(RetryPolicy::default());
    let fetches = stream::iter(0..100_000).map(|index| {
        client.fetch(&servers[index / 3 % 2].peer, "0", vec![create_block_id(0, 0)]).into_future()
    });
    let fetched =
        fetches.buffer_unordered(64).map(|(first, _)| assert_eq!(first.unwrap().1.unwrap().len(), 10));
    assert_eq!(fetched.count().await, 100_000);
    assert_eq!(context.metrics().connections_opened, 2 * context.config().connections_per_peer as u64);
}
