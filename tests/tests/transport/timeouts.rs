//! Idle and request timeouts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use croupier_faults::leaks::eventually;
use croupier_faults::{Fault, Harm, MockPeer, MockServer, Proxy};
use croupier_tests::outputs::{generate_random_bytes, read_buffer};
use croupier_transport::protocol::{Frame, Message};
use croupier_transport::{Cause, TransportConfig, TransportContext};
use futures::StreamExt;
use futures::future::join_all;

use crate::service::{Service, create_chunk_id};

fn create_config_with_idle_timeout(millis: u64) -> TransportConfig {
    TransportConfig { idle_timeout: Duration::from_millis(millis), ..Default::default() }
}

#[tokio::test]
async fn requests_sent_around_the_idle_timeout_all_succeed() {
    let service = Service::start_at("127.0.0.1:0", create_config_with_idle_timeout(1000), vec![]).await;
    let peer = service.server.peer_addr();
    join_all((0..200).map(async |index| {
        let factory = service.context.client_factory();
        for _ in 0..2 {
            assert_eq!(factory.client(&peer).await.unwrap().send_rpc("hi").await.unwrap(), "hi");
            tokio::time::sleep(Duration::from_millis(900 + 2 * index)).await;
        }
    }))
    .await;
    eventually("idle connections close", || service.context.metrics().connections_active == 0).await;
}

#[tokio::test]
async fn a_slow_transfer_outlasts_both_timeouts() {
    let config = TransportConfig {
        request_timeout: Duration::from_millis(800),
        ..create_config_with_idle_timeout(800)
    };
    let service = Service::start_at("127.0.0.1:0", config, vec![generate_random_bytes(0, 2500).into()]).await;
    let proxy = Proxy::once(service.server.peer_addr(), Fault::to_client(0, Harm::Throttle(1000))).await;
    let client = service.context.client_factory().connect(&proxy.peer_addr()).await.unwrap();
    assert_eq!(
        read_buffer(&client.fetch_chunk(create_chunk_id(0)).await.unwrap()),
        generate_random_bytes(0, 2500)
    );
}

#[tokio::test]
async fn a_server_keeps_sending_to_a_slow_reader() {
    let service = Service::start_at(
        "127.0.0.1:0",
        create_config_with_idle_timeout(1000),
        vec![vec![0; 24 << 20].into()],
    )
    .await;
    let proxy = Proxy::once(service.server.peer_addr(), Fault::to_client(0, Harm::Throttle(8 << 20))).await;
    let client = service.context.client_factory().connect(&proxy.peer_addr()).await.unwrap();
    assert_eq!(client.fetch_chunk(create_chunk_id(0)).await.unwrap().len(), 24 << 20);
}

#[tokio::test]
async fn an_unresponsive_server_times_out_while_requests_are_still_sent() {
    let server = MockServer::start().await;
    let client = TransportContext::new(create_config_with_idle_timeout(100))
        .client_factory()
        .connect(&server.peer_addr())
        .await
        .unwrap();
    let send_messages = async {
        while client.send_one_way("more").await.is_ok() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let (response, ()) = tokio::join!(client.send_rpc("anyone?"), send_messages);
    assert!(matches!(response.unwrap_err().cause, Cause::TimedOut(_)));
}

#[tokio::test]
async fn a_request_without_a_response_times_out_and_its_connection_stays_open() {
    // The second request must complete within this timeout, even on a loaded machine.
    let config = TransportConfig { request_timeout: Duration::from_secs(3), ..Default::default() };
    let service = Service::start(vec![]).await;
    let client =
        TransportContext::new(config).client_factory().connect(&service.server.peer_addr()).await.unwrap();
    assert!(matches!(client.send_rpc("wait").await.unwrap_err().cause, Cause::TimedOut(_)));
    service.state.permits.add_permits(1);
    assert_eq!(client.send_rpc("after the late response").await.unwrap(), "after the late response");
}

#[tokio::test]
async fn clients_that_stop_sending_or_reading_are_disconnected() {
    let service = Service::start_at(
        "127.0.0.1:0",
        create_config_with_idle_timeout(100),
        vec![vec![0; 64 << 20].into()],
    )
    .await;
    let mut peers = join_all([(); 3].map(|()| MockPeer::connect(service.server.local_addr()))).await;
    peers[1].send_bytes(&[0, 0, 0]).await;
    peers[2].send(Message::ChunkFetchRequest { chunk: create_chunk_id(0) }, "").await;
    let is_done = || {
        let metrics = service.context.metrics();
        metrics.connections_opened == 3 && metrics.connections_active == 0
    };
    eventually("all three are disconnected", is_done).await;
    assert!(service.context.metrics().bytes_copied < 64 << 20);
}

#[tokio::test]
async fn overlapping_chunk_ranges_each_yield_every_position_once() {
    for seed in 0..4 {
        let server = MockServer::start().await;
        let mut random = fastrand::Rng::with_seed(seed);
        let config = TransportConfig { request_timeout: Duration::from_secs(1), ..Default::default() };
        let context = TransportContext::new(config);
        let client = context.client_factory().connect(&server.peer_addr()).await.unwrap();
        let mut peer = server.accept().await;
        let mut ranges = Vec::new();
        let mut requested = BTreeSet::new();
        for _ in 0..5 {
            let first = random.i32(-100..200);
            let indexes = first..first + random.i32(1..150);
            let is_new: Vec<_> = indexes.clone().map(|index| requested.insert(index)).collect();
            ranges.push((first, is_new, client.fetch_chunks(1, indexes, context.clone()).await));
        }
        for _ in &requested {
            peer.receive().await.unwrap();
        }
        // Every seventh gets no response, and the other responses are in random order.
        let mut responded: Vec<_> = requested.into_iter().filter(|index| index % 7 != 0).collect();
        random.shuffle(&mut responded);
        let create_response = |&index| {
            Frame::new(Message::ChunkFetchSuccess { chunk: create_chunk_id(index) }, format!("{index}"))
        };
        peer.send_bytes(
            &responded.iter().flat_map(|index| create_response(index).to_vec()).collect::<Vec<_>>(),
        )
        .await;

        for (first, is_new, replies) in ranges {
            let replies: BTreeMap<_, _> = replies.collect().await;
            assert_eq!(replies.len(), is_new.len());
            for ((position, reply), index) in replies.into_iter().zip(first..) {
                match (is_new[position], reply.map_err(|error| error.cause)) {
                    (false, Err(Cause::Duplicate)) => {}
                    (true, Err(Cause::TimedOut(_))) if index % 7 == 0 => {}
                    (true, Ok(body)) => assert_eq!(read_buffer(&body), index.to_string().as_bytes()),
                    other => panic!("seed {seed}, chunk {index}: {other:?}"),
                }
            }
        }
    }
}
