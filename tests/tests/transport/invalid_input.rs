//! Malformed and oversized frames from a peer.

use croupier_faults::leaks::eventually;
use croupier_faults::{MockPeer, MockServer};
use croupier_transport::protocol::{Header, Message};
use croupier_transport::{Cause, TransportContext};

use crate::log::Log;
use crate::service::{Service, create_chunk_id};

fn encode_header(message: Message, body_len: u64) -> Vec<u8> {
    let mut wire = Vec::new();
    Header { message, body_len }.encode(&mut wire);
    wire
}

#[tokio::test]
async fn invalid_bytes_close_only_their_connection_and_log_the_cause_once() {
    let log = Log::default();
    let _guards = log.capture(tracing::Level::INFO);
    let service = Service::start(vec![]).await;
    let healthy = service.connect().await;
    let cases: [(&[u8], &str); 8] = [
        (b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", "speaks HTTP"),
        (b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03", "speaks TLS"),
        (&(-1_i64).to_be_bytes(), "invalid frame length -1"),
        (&0x6a1f_93c2_0b7e_55d4_i64.to_be_bytes(), "encryption settings differ"),
        (b"\0\0\0\0\0\0\0\x09\x63", "unknown message type 99"),
        (b"\0\0\0\0\x7f\0\0\0\x06", "over the limit"),
        (&encode_header(Message::RpcRequest { request_id: 1 }, 1 << 30), "over the limit of 33554432"),
        (
            &encode_header(Message::ChunkFetchSuccess { chunk: create_chunk_id(0) }, 1 << 40),
            "chunk 0 of stream 1, which is not pending",
        ),
    ];
    for (bytes, cause) in cases {
        let mut peer = MockPeer::connect(service.server.local_addr()).await;
        peer.send_bytes(bytes).await;
        assert_eq!(peer.receive().await, None);
        let lines = log.take_text();
        assert!(
            lines.lines().count() == 1 && lines.contains(cause) && lines.contains("127.0.0.1"),
            "{cause}: {lines}"
        );
        assert_eq!(healthy.send_rpc("alive").await.unwrap(), "alive");
    }
}

#[tokio::test]
async fn random_bytes_never_stop_a_server() {
    let service = Service::start(vec!["body".into()]).await;
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..500 {
        let mut peer = MockPeer::connect(service.server.local_addr()).await;
        for _ in 0..4 {
            let len = random.usize(..30);
            let fields: Vec<_> = (0..len).map(|_| [0, 0, 0, 1, random.u8(..)][random.usize(..5)]).collect();
            peer.send_bytes(&[&(len as u64 + 9).to_be_bytes()[..], &[random.u8(..13)], &fields].concat())
                .await;
        }
    }
    assert_eq!(service.connect().await.send_rpc("alive").await.unwrap(), "alive");
    eventually("every connection has ended", || service.context.metrics().connections_active == 0).await;
}

#[tokio::test]
async fn a_client_discards_a_response_that_exceeds_its_limit() {
    let server = MockServer::start().await;
    let client = TransportContext::default().client_factory().connect(&server.peer_addr()).await.unwrap();
    let mut peer = server.accept().await;
    let send_response_header = async {
        let (request_id, _) = peer.receive_rpc().await;
        peer.send_bytes(&encode_header(Message::RpcResponse { request_id }, 1 << 40)).await
    };
    let (response, _) = tokio::join!(client.send_rpc("small"), send_response_header);
    assert!(matches!(response.unwrap_err().cause, Cause::TooLarge(len) if len == 1 << 40));
}
