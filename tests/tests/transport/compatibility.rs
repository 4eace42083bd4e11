//! Peers without the protocol extensions. A mock decodes only Spark's frames, so it would fail on any other.

use std::time::Duration;

use croupier_faults::{MockPeer, MockServer};
use croupier_tests::calls::{CallServer, call_method};
use croupier_tests::outputs::{generate_random_bytes, read_buffer};
use croupier_transport::protocol::{Frame, Message};
use croupier_transport::{Cause, Code, Request, TransportConfig, TransportContext};
use futures::future::try_join_all;

use crate::service::Service;

fn create_config(protocol_extensions: bool) -> TransportConfig {
    TransportConfig { protocol_extensions, ..Default::default() }
}

#[tokio::test]
async fn a_server_sends_only_sparks_frames_to_a_client_that_offers_no_extensions() {
    let content = generate_random_bytes(0, 5 << 20);
    let server = CallServer::start_with(create_config(true), content.clone().into(), |builder| builder).await;
    let mut peer = MockPeer::connect(server.server.local_addr()).await;
    for request_id in [1, i64::MAX, i64::MIN, -1] {
        peer.send(Message::RpcRequest { request_id }, content.clone()).await;
        assert!(
            peer.receive().await == Some(Frame::new(Message::RpcResponse { request_id }, content.clone()))
        );
        peer.send(Message::RpcRequest { request_id }, "panic").await;
        let error = "the handler panicked".to_owned();
        assert_eq!(peer.receive().await.unwrap().message, Message::RpcFailure { request_id, error });
    }
    // Spark matches these responses by position.
    for name in ["wait", "file"] {
        peer.send(Message::StreamRequest { stream_id: name.to_owned() }, "").await;
    }
    server.handler.wait_for_active_count(1).await;
    server.handler.0.permits.add_permits(1);
    assert_eq!(peer.receive().await.unwrap().body, "wait");
    assert!(peer.receive().await.unwrap().body == content);
}

#[tokio::test]
async fn a_client_sends_only_sparks_frames_to_a_server_that_accepts_no_extensions() {
    let server = MockServer::start().await;
    let client = TransportContext::default().client_factory().connect(&server.peer_addr()).await.unwrap();
    let mut peer = server.accept().await;
    let send_requests = async {
        let timed_client = client.with_timeout(Duration::from_millis(200));
        assert_eq!(timed_client.send_rpc("cancelled").await.unwrap_err().code(), Code::DeadlineExceeded);
        assert!(matches!(
            client.send_call(Request::new("echo", "")).await.unwrap_err().cause,
            Cause::Unsupported
        ));
        timed_client.fetch_stream("cancelled").await.unwrap_err();
        timed_client.upload("cancelled", vec![0; 5 << 20].into()).await.unwrap_err();
        client.send_one_way("last").await.unwrap();
    };
    let receive_requests = async {
        assert!(matches!(peer.receive().await.unwrap().message, Message::RpcRequest { .. }));
        assert!(matches!(peer.receive().await.unwrap().message, Message::StreamRequest { .. }));
        assert_eq!(peer.receive().await.unwrap().body.len(), 5 << 20);
        assert_eq!(peer.receive().await.unwrap().body, "last");
    };
    tokio::join!(send_requests, receive_requests);
}

#[tokio::test]
async fn sparks_requests_work_whichever_end_lacks_the_extensions() {
    let content = generate_random_bytes(0, 5 << 20);
    for (has_server, has_client) in [(false, true), (true, false), (false, false)] {
        let service =
            Service::start_at("127.0.0.1:0", create_config(has_server), vec![content.clone().into()]).await;
        let factory = TransportContext::new(create_config(has_client)).client_factory();
        let connect = async || factory.connect(&service.server.peer_addr()).await.unwrap();
        // Each is the first request of its connection.
        assert!(read_buffer(&connect().await.fetch_stream("0").await.unwrap()) == content);
        assert!(connect().await.upload("disk", content.clone().into()).await.unwrap() == content);
        assert!(connect().await.send_rpc(content.clone()).await.unwrap() == content);
        assert_eq!(call_method(&connect().await, "echo", "").await.unwrap_err().code(), Code::Unimplemented);
        let client = connect().await;
        assert_eq!(try_join_all((0..2000).map(|_| client.send_rpc("many"))).await.unwrap().len(), 2000);
        assert_eq!(service.context.metrics().connections_failed, 0);
    }
}

#[tokio::test]
async fn a_client_that_starts_with_an_rpc_sends_no_probe() {
    let service = Service::start_at("127.0.0.1:0", create_config(false), vec!["body".into()]).await;
    let client =
        TransportContext::default().client_factory().connect(&service.server.peer_addr()).await.unwrap();
    client.send_rpc("open").await.unwrap();
    client.fetch_stream("0").await.unwrap();
    assert_eq!(service.context.metrics().requests_refused, 0);
}
