//! Bounds on what a slow consumer lets accumulate, and progress while memory is scarce.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use croupier_faults::leaks::eventually;
use croupier_tests::calls::{CallServer, ITEM_LEN, call_method};
use croupier_tests::outputs::{generate_random_bytes, read_buffer};
use croupier_transport::{Body, ManagedBuffer, Placement, Request, TransportClient, TransportConfig};
use futures::future::{join_all, try_join_all};
use futures::{StreamExt, stream};

use crate::service::{GIB, MIB, Service, create_sparse_file, get_sent_bytes};

/// Waits until `get_value` is unchanged over many round trips of `client`, and returns it.
async fn wait_until_stable(client: &TransportClient, get_value: impl Fn() -> u64) -> u64 {
    loop {
        let value = get_value();
        for _ in 0..20 {
            client.send_rpc("").await.unwrap();
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        if get_value() == value {
            return value;
        }
    }
}

#[tokio::test]
async fn replies_that_are_not_polled_pause_their_fetch_and_no_other() {
    let directory = tempfile::tempdir().unwrap();
    let service = Service::start(vec![create_sparse_file(&directory, MIB); 1024]).await;
    let client = service.connect().await;
    let chunks = client.fetch_chunks(1, 0..1024, |_, _| Placement::Memory).await;
    let streams = client.fetch_streams(vec!["0".to_owned(); 1024], |_, _| Placement::Memory).await;
    assert!(wait_until_stable(&client, || get_sent_bytes(&service.context)).await <= 128 * MIB);
    assert_eq!(client.fetch_stream("0").await.unwrap().len(), MIB);
    let lengths = streams.chain(chunks).map(|(_, body)| body.unwrap().as_bytes().unwrap().len() as u64);
    assert_eq!(lengths.collect::<Vec<_>>().await.iter().sum::<u64>(), 2 * GIB);
}

#[tokio::test]
async fn replies_from_a_server_that_cannot_pause_wait_on_disk() {
    let directory = tempfile::tempdir().unwrap();
    let contents: Vec<_> = (0..40).map(|seed| generate_random_bytes(seed, MIB as usize / 4)).collect();
    let config = TransportConfig {
        protocol_extensions: false,
        max_unread_len: MIB as usize,
        temp_dir: directory.path().into(),
        ..Default::default()
    };
    let service =
        Service::start_at("127.0.0.1:0", config, contents.iter().cloned().map(Into::into).collect()).await;
    let replies = service.connect().await.fetch_chunks(1, 0..40, |_, _| Placement::Memory).await;
    eventually("all but six are on disk", || {
        service.context.metrics().bytes_received_to_disk == 34 * MIB / 4
    })
    .await;
    let is_equal = replies.map(|(position, body)| *body.unwrap().as_bytes().unwrap() == contents[position]);
    assert_eq!(is_equal.collect::<Vec<_>>().await, [true; 40]);
}

#[tokio::test]
async fn a_response_body_is_produced_only_as_fast_as_it_is_read() {
    let server = CallServer::start().await;
    let client = server.connect().await;
    let mut body = client.send_call(Request::new("generate", "")).await.unwrap().body;
    let get_generated_len = || server.handler.0.generated_len.load(SeqCst);
    assert!(wait_until_stable(&client, get_generated_len).await <= 2 * MIB);
    assert_eq!(body.by_ref().take(1000).count().await, 1000);
    assert!(wait_until_stable(&client, get_generated_len).await <= 1000 * ITEM_LEN as u64 + 4 * MIB);
}

#[tokio::test]
async fn request_bodies_that_are_not_read_take_little_of_the_budget() {
    let server = CallServer::start().await;
    let client = server.connect().await;
    let create_body = || Body::from_stream(stream::repeat_with(|| Ok(vec![0; 1000])));
    let measure = async {
        server.handler.wait_for_active_count(200).await;
        wait_until_stable(&client, || server.server.monitor().memory_used() as u64).await
    };
    tokio::select! {
        _ = join_all((0..200).map(|_| call_method(&client, "wait", create_body()))) => panic!("a call completed"),
        used = measure => assert!((4 * MIB..8 * MIB).contains(&used), "{used}"),
    }
    eventually("the memory is released", || server.server.monitor().memory_used() < 64 << 10).await;
}

#[tokio::test]
async fn many_responses_can_be_opened_before_any_is_read() {
    let server = CallServer::start().await;
    let client = server.connect().await;
    let open = |index| {
        client.send_call(if index % 2 == 0 {
            Request::new("generate", "")
        } else {
            Request::new("echo", vec![0; 3 << 20])
        })
    };
    for mut response in try_join_all((0..100).map(open)).await.unwrap() {
        response.body.next().await.unwrap().unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_requests_of_all_sizes_complete_within_a_small_budget() {
    for server_memory_limit in [4 << 20, 16 << 20] {
        let config = TransportConfig { server_memory_limit, ..Default::default() };
        let server = CallServer::start_with(config, ManagedBuffer::default(), |builder| builder).await;
        let clients = [server.connect().await, server.connect().await];
        join_all((0..24).zip(clients.iter().cycle()).map(async |(seed, client)| {
            let mut random = fastrand::Rng::with_seed(seed);
            for _ in 0..4 {
                let max_len = random.choice([100, 100_000, 1 << 20, 6 << 20]).unwrap();
                let content = generate_random_bytes(seed, random.usize(..max_len));
                let response = match random.u8(..3) {
                    0 => call_method(client, "echo", content.clone()).await.unwrap(),
                    _ => client.send_rpc(content.clone()).await.unwrap(),
                };
                assert!(read_buffer(&response.into()) == content);
            }
        }))
        .await;
        assert_eq!(server.context.metrics().connections_failed, 0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_streams_complete_within_a_small_budget() {
    let config = TransportConfig { server_memory_limit: 16 << 20, ..Default::default() };
    let server = CallServer::start_with(config, ManagedBuffer::default(), |builder| builder).await;
    let client = server.connect().await;
    join_all((0..32).map(async |index| {
        let item_len = [1000, 100_000, 1 << 20][index % 3];
        let body = Body::from_stream(stream::repeat_with(move || Ok(vec![0; item_len])).take(8));
        let method = ["length", "echo"][index % 2];
        let response = call_method(&client, method, body).await.unwrap();
        assert!(response.len() == 8 * item_len || response == (8 * item_len).to_string());
    }))
    .await;
    assert_eq!(server.context.metrics().connections_failed, 0);
}
