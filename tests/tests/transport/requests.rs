//! RPCs, one-way messages and stream requests.

use bytes::Bytes;
use croupier_faults::leaks::eventually;
use croupier_tests::outputs::{generate_random_bytes, read_buffer};
use croupier_transport::{
    Cause, MergedBlock, PeerAddr, Reply, RpcHandler, TransportConfig, TransportContext,
};
use futures::future::try_join_all;
use futures::{FutureExt, StreamExt};

use crate::service::{Service, create_chunk_id};

#[tokio::test]
async fn concurrent_rpcs_of_any_size_get_their_own_responses() {
    let service = Service::start(vec![]).await;
    let client = service.connect().await;
    let requests: Vec<_> = (0..2000)
        .map(|index| generate_random_bytes(index, if index % 500 == 0 { 3 << 20 } else { index as usize }))
        .collect();
    let responses =
        try_join_all(requests.iter().map(|request| client.send_rpc(request.clone()))).await.unwrap();
    assert!(responses == requests);
}

#[tokio::test]
async fn ipv4_ipv6_and_host_names_connect() {
    for (listen, host) in [("127.0.0.1:0", "127.0.0.1"), ("[::1]:0", "::1"), ("localhost:0", "localhost")] {
        let service = Service::start_at(listen, TransportConfig::default(), vec![]).await;
        let peer = PeerAddr::new(host, service.server.local_addr().port());
        let client = service.context.client_factory().client(&peer).await.unwrap();
        assert_eq!(client.send_rpc("hi").await.unwrap(), "hi");
    }
}

#[tokio::test]
async fn a_slow_or_cancelled_rpc_affects_no_other() {
    let service = Service::start(vec![]).await;
    let client = service.connect().await;
    let mut kept = client.send_rpc("wait").boxed();
    let mut dropped = client.send_rpc("wait").boxed();
    assert!(futures::poll!(&mut kept).is_pending() && futures::poll!(&mut dropped).is_pending());
    assert_eq!(client.send_rpc("quick").await.unwrap(), "quick");
    drop(dropped);
    service.state.permits.add_permits(2);
    assert_eq!(kept.await.unwrap(), "wait");
    assert_eq!(client.send_rpc("after").await.unwrap(), "after");
}

#[tokio::test]
async fn stream_responses_are_in_request_order() {
    let service = Service::start(vec!["zero".into()]).await;
    let client = service.connect().await;
    let names = ["wait", "0", "missing"].map(str::to_owned).to_vec();
    let replies = client.fetch_streams(names, service.context.clone()).await;
    client.send_rpc("the streams have been requested").await.unwrap();
    service.state.permits.add_permits(1);
    let replies: Vec<_> =
        replies.map(|(position, body)| (position, body.ok().map(|body| read_buffer(&body)))).collect().await;
    assert_eq!(replies, [(0, Some(b"waited".to_vec())), (1, Some(b"zero".to_vec())), (2, None)]);
}

#[tokio::test]
async fn a_rejection_is_not_transient_and_the_connection_stays_open() {
    let service = Service::start(vec![]).await;
    let client = service.connect().await;
    let error = client.send_rpc("reject").await.unwrap_err();
    assert!(!error.cause.is_transient());
    assert_eq!(error.to_string(), format!("{}: refused: no", client.peer()));
    assert!(matches!(client.fetch_chunk(create_chunk_id(0)).await.unwrap_err().cause, Cause::Refused(_)));
    assert!(matches!(
        client.upload("other", generate_random_bytes(0, 1 << 20).into()).await.unwrap_err().cause,
        Cause::Refused(_)
    ));
    assert!(matches!(client.send_rpc(vec![0; 33 << 20]).await.unwrap_err().cause, Cause::TooLarge(_)));
    assert_eq!(client.send_rpc("alive").await.unwrap(), "alive");
}

#[tokio::test]
async fn a_handler_that_disconnects_causes_a_transient_error() {
    let service = Service::start(vec![]).await;
    let client = service.connect().await;
    assert!(client.send_rpc("disconnect").await.unwrap_err().cause.is_transient());
    assert!(!client.is_active());
    assert!(client.send_one_way("too late").await.is_err());
}

#[tokio::test]
async fn one_way_messages_arrive_in_order_though_the_client_is_dropped() {
    let service = Service::start(vec![]).await;
    let client = service.connect().await;
    let messages: Vec<_> = (0..3000).map(|index| index.to_string()).collect();
    for message in &messages {
        client.send_one_way(message.clone()).await.unwrap();
    }
    drop(client);
    eventually("both ends close", || service.context.metrics().connections_active == 0).await;
    assert_eq!(*service.state.received.lock(), messages);
}

#[tokio::test]
async fn a_server_can_call_its_client() {
    struct ClientHandler;
    impl RpcHandler for ClientHandler {
        fn receive(&mut self, request: Bytes) -> Reply<Bytes> {
            Reply::ok([&request[..], b" received"].concat())
        }
    }
    let service = Service::start(vec![]).await;
    let factory = TransportContext::default().client_factory().handler(|_| ClientHandler);
    let client = factory.client(&service.server.peer_addr()).await.unwrap();
    assert_eq!(client.send_rpc("call back").await.unwrap(), "ping received");
}

#[tokio::test]
async fn merged_block_meta_includes_the_chunk_count() {
    let service = Service::start(vec![]).await;
    let block = MergedBlock { app_id: "app".to_owned(), shuffle_id: 1, merge_id: 2, reduce_id: 3 };
    let meta = service.connect().await.merged_block_meta(block).await.unwrap();
    assert_eq!((meta.chunks, meta.bitmaps), (3, "app".into()));
}

#[tokio::test]
async fn calls_beyond_the_concurrency_limit_wait() {
    let config = TransportConfig { max_concurrent_calls: 32, ..Default::default() };
    let service = Service::start_at("127.0.0.1:0", config, vec![]).await;
    let client = service.connect().await;
    let calls = tokio::spawn(async move { try_join_all((0..5000).map(|_| client.send_rpc("wait"))).await });
    eventually("the handler is at capacity", || service.state.received.lock().len() == 32).await;
    assert_eq!(service.connect().await.send_rpc("another").await.unwrap(), "another");
    assert_eq!(service.state.received.lock().len(), 33);
    service.state.permits.add_permits(5000);
    assert_eq!(calls.await.unwrap().unwrap().len(), 5000);
}
