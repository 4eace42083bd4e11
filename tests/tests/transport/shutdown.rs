//! Graceful shutdown, and listeners that are shared between servers.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::time::Duration;

use croupier_faults::leaks::eventually;
use croupier_faults::{Fault, Harm, MockPeer, Proxy};
use croupier_tests::outputs::{generate_random_bytes, read_buffer};
use croupier_transport::protocol::{Frame, Message};
use croupier_transport::{Cause, TransportContext};

use crate::service::{Service, create_chunk_id};

#[tokio::test]
async fn a_drain_finishes_transfers_and_responds_to_new_rpcs() {
    let service = Service::start(vec![generate_random_bytes(0, 32 << 20).into()]).await;
    let peer = service.server.peer_addr();
    let factory = service.context.client_factory();
    let proxy = Proxy::once(peer.clone(), Fault::to_client(1000, Harm::Stall(Duration::from_secs(1)))).await;
    let slow_client = factory.connect(&proxy.peer_addr()).await.unwrap();
    let idle_client = service.connect().await;
    idle_client.send_rpc("accepted").await.unwrap();
    let drain = async {
        eventually("the transfer has begun", || proxy.strikes() == 1).await;
        let send_late_requests = async {
            eventually("the idle connection closes", || !idle_client.is_active()).await;
            assert!(matches!(factory.connect(&peer).await.unwrap_err().cause, Cause::Connect(_)));
            assert_eq!(slow_client.send_rpc("new work").await.unwrap(), "new work");
        };
        tokio::join!(service.server.shutdown(Duration::from_secs(600)), send_late_requests).0
    };
    let (body, is_drained) = tokio::join!(slow_client.fetch_chunk(create_chunk_id(0)), drain);
    assert!(is_drained && read_buffer(&body.unwrap()) == generate_random_bytes(0, 32 << 20));
}

#[tokio::test]
async fn work_that_outlasts_the_grace_period_is_aborted() {
    let service = Service::start(vec![]).await;
    let client = service.connect().await;
    let drain = async {
        eventually("the RPC has arrived", || service.state.received.lock().len() == 1).await;
        service.server.shutdown(Duration::from_millis(20)).await
    };
    let (response, is_drained) = tokio::join!(client.send_rpc("wait"), drain);
    assert!(!is_drained && response.unwrap_err().cause.is_transient());
}

#[tokio::test]
async fn a_drain_waits_for_a_first_request_and_for_the_rest_of_a_partial_one() {
    let request = Frame::new(Message::RpcRequest { request_id: 1 }, "hello").to_vec();
    for sent_len in [0, 5, request.len() - 1] {
        let service = Service::start(vec![]).await;
        let mut peer = MockPeer::connect(service.server.local_addr()).await;
        peer.send_bytes(&request[..sent_len]).await;
        eventually("the server accepts", || service.context.metrics().connections_active == 1).await;
        let finish_request = async {
            tokio::time::sleep(Duration::from_millis(150)).await;
            peer.send_bytes(&request[sent_len..]).await;
            assert_eq!(peer.receive().await.unwrap().body, "hello");
            assert_eq!(peer.receive().await, None);
            drop(peer);
        };
        assert!(tokio::join!(service.server.shutdown(Duration::from_secs(600)), finish_request).0);
    }
}

#[tokio::test]
async fn a_shared_listener_queues_connections_between_servers() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let peer = listener.local_addr().unwrap().into();
    let factory = TransportContext::default().client_factory();
    for _ in 0..3 {
        let client = factory.connect(&peer).await.unwrap();
        let (response, service) =
            tokio::join!(client.send_rpc("queued"), Service::start_on(listener.try_clone().unwrap()));
        assert_eq!(response.unwrap(), "queued");
        assert!(service.unwrap().server.shutdown(Duration::from_secs(600)).await);
    }
}

#[tokio::test]
async fn a_listener_beyond_loopback_requires_authentication() {
    let result = Service::start_on(TcpListener::bind("0.0.0.0:0").unwrap()).await;
    assert_eq!(result.err().unwrap().kind(), ErrorKind::PermissionDenied);
}
