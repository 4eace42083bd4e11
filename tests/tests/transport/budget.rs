//! The server's memory budget, as its monitor reports it. `transfer_memory` measures the real heap.

use std::time::Duration;

use bytes::Bytes;
use croupier_faults::leaks::eventually;
use croupier_faults::{BadDisk, MockPeer};
use croupier_tests::outputs::{generate_random_bytes, read_buffer};
use croupier_transport::protocol::{Frame, Header, Message};
use croupier_transport::{
    MemoryCharge, Reply, RpcHandler, TransportClient, TransportConfig, TransportContext, TransportServer,
};
use futures::StreamExt;
use futures::future::join_all;

use crate::service::{Service, create_file};

const MIB: usize = 1 << 20;
const LIMIT: usize = 16 * MIB;
/// An `idle_timeout` with which no connection is closed as stalled during a test.
const LONG_TIMEOUT: Duration = Duration::from_secs(3600);

/// Takes the request `app NAME` as the application's name, and `generate` as a request for a large response.
/// Retains the length of a request that starts with `retain`.
struct Handler {
    charge: MemoryCharge,
    retained_len: usize,
}

impl RpcHandler for Handler {
    fn receive(&mut self, request: Bytes) -> Reply<Bytes> {
        if let Some(name) = request.strip_prefix(b"app ") {
            self.charge.set_application(str::from_utf8(name).unwrap());
        } else if request.starts_with(b"retain") {
            self.retained_len += request.len();
            self.charge.resize(self.retained_len);
        } else if request == "generate" {
            return Reply::ok(vec![0; 16 * MIB]);
        }
        Reply::ok("done")
    }
}

struct Fixture {
    context: TransportContext,
    server: TransportServer,
}

impl Fixture {
    async fn start(idle_timeout: Duration) -> Self {
        let context = TransportContext::new(TransportConfig {
            server_memory_limit: LIMIT,
            idle_timeout,
            ..Default::default()
        });
        let create_handler =
            |client: &TransportClient| Handler { charge: client.memory_charge(), retained_len: 0 };
        let server = context.server().bind("127.0.0.1:0", create_handler).await.unwrap();
        Self { context, server }
    }

    async fn connect(&self, app: &str) -> TransportClient {
        let client =
            TransportContext::default().client_factory().connect(&self.server.peer_addr()).await.unwrap();
        client.send_rpc(format!("app {app}")).await.unwrap();
        client
    }

    async fn connect_mock(&self, app: &str) -> MockPeer {
        let mut peer = MockPeer::connect(self.server.local_addr()).await;
        peer.send(Message::RpcRequest { request_id: 0 }, format!("app {app}")).await;
        peer.receive().await.unwrap();
        peer
    }

    /// Opens `count` connections of `app`, and sends `bytes` on each.
    async fn send_on_each(&self, app: &str, count: usize, bytes: &[u8]) -> Vec<MockPeer> {
        let mut peers = join_all((0..count).map(|_| self.connect_mock(app))).await;
        for peer in &mut peers {
            assert!(peer.send_bytes(bytes).await);
        }
        peers
    }

    async fn wait_for_waiters(&self, count: u64) {
        eventually("connections wait for memory", || self.context.metrics().memory_waits >= count).await;
    }

    fn get_memory_used(&self) -> usize {
        self.server.monitor().memory_used()
    }
}

fn encode_rpc_header(body_len: usize) -> Vec<u8> {
    let mut wire = Vec::new();
    Header { message: Message::RpcRequest { request_id: 1 }, body_len: body_len as u64 }.encode(&mut wire);
    wire
}

#[tokio::test]
async fn incomplete_frames_take_only_their_applications_share() {
    let long_header = Frame::new(Message::StreamRequest { stream_id: "x".repeat(MIB / 2) }, "").to_vec();
    for incomplete_frame in [&encode_rpc_header(MIB)[..], &long_header[..20_000]] {
        let fixture = Fixture::start(LONG_TIMEOUT).await;
        let peers = fixture.send_on_each("stalled", 40, incomplete_frame).await;
        fixture.wait_for_waiters(34).await;
        assert!((MIB..=LIMIT / 2).contains(&fixture.get_memory_used()));

        assert_eq!(fixture.connect("other").await.send_rpc(vec![0; MIB / 2]).await.unwrap(), "done");
        assert_eq!(fixture.connect("stalled").await.send_rpc(vec![0; 100_000]).await.unwrap(), "done");
        assert_eq!(fixture.context.metrics().connections_failed, 0);
        drop(peers);
        eventually("the memory is released", || fixture.get_memory_used() == 0).await;
    }
}

#[tokio::test]
async fn requests_over_the_limit_wait_and_all_complete() {
    let fixture = Fixture::start(LONG_TIMEOUT).await;
    let blockers = fixture.send_on_each("0", 1, &encode_rpc_header(LIMIT)).await;
    eventually("the pool is exhausted", || fixture.get_memory_used() > LIMIT / 2).await;
    let send_requests = join_all((0..24).map(async |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let client = fixture.connect(&(seed % 3).to_string()).await;
        for max_len in [2 * MIB, 100_000, LIMIT + MIB] {
            assert_eq!(client.send_rpc(vec![0; random.usize(20_000..max_len)]).await.unwrap(), "done");
        }
    }));
    let unblock = async {
        fixture.wait_for_waiters(24).await;
        drop(blockers);
    };
    tokio::join!(send_requests, unblock);
    eventually("the memory is released", || fixture.get_memory_used() == 0).await;
}

#[tokio::test]
async fn stalled_connections_are_closed_for_a_waiter_whatever_names_they_use() {
    let fixture = Fixture::start(Duration::from_secs(12)).await;
    let mut peers = Vec::new();
    for index in 0..12 {
        peers.extend(fixture.send_on_each(&index.to_string(), 1, &encode_rpc_header(MIB)).await);
    }
    fixture.wait_for_waiters(1).await;
    // One byte at a time keeps the idle timeout from expiring.
    let send_slowly = async {
        loop {
            for peer in &mut peers {
                peer.send_bytes(&[0]).await;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    let client = fixture.connect("waiter").await;
    tokio::select! {
        response = client.send_rpc(vec![0; 2 * MIB]) => assert_eq!(response.unwrap(), "done"),
        () = send_slowly => {}
    }
    assert!(fixture.context.metrics().connections_failed > 0);
}

#[tokio::test]
async fn state_that_a_handler_retains_delays_only_its_own_application() {
    let fixture = Fixture::start(LONG_TIMEOUT).await;
    let client = fixture.connect("retaining").await;
    let request = Bytes::from("retain".repeat(100_000));
    let send_requests = async {
        loop {
            client.send_rpc(request.clone()).await.unwrap();
        }
    };
    tokio::select! {
        () = fixture.wait_for_waiters(1) => {}
        () = send_requests => {}
    }
    assert!((LIMIT / 4..=LIMIT / 2).contains(&fixture.get_memory_used()));
    assert_eq!(fixture.connect("other").await.send_rpc(request).await.unwrap(), "done");
}

#[tokio::test]
async fn unread_responses_pause_only_their_own_application() {
    let fixture = Fixture::start(LONG_TIMEOUT).await;
    let request = Frame::new(Message::RpcRequest { request_id: 1 }, "generate").to_vec();
    let peers = fixture.send_on_each("slow", 10, &request).await;
    fixture.wait_for_waiters(7).await;
    assert_eq!(fixture.connect("other").await.send_rpc("small").await.unwrap(), "done");
    for response in join_all(peers.into_iter().map(async |mut peer| peer.receive().await)).await {
        assert_eq!(response.unwrap().body.len(), 16 * MIB);
    }
    eventually("the memory is released", || fixture.get_memory_used() == 0).await;
}

#[tokio::test]
async fn the_smallest_buffers_send_the_same_bytes() {
    let directory = tempfile::tempdir().unwrap();
    let contents = [0, 1, 4096, 4097, 16 << 10, 40_000, 300_001].map(|len| generate_random_bytes(1, len));
    let bodies: Vec<_> = contents.iter().map(|bytes| create_file(&directory, bytes.len(), bytes)).collect();
    for (zero_copy, is_cold) in [(true, false), (true, true), (false, false), (false, true)] {
        let _disk = is_cold.then(|| BadDisk::slow(directory.path(), Duration::ZERO));
        let config = TransportConfig { server_memory_limit: 256 << 10, zero_copy, ..Default::default() };
        let service = Service::start_at("127.0.0.1:0", config, bodies.clone()).await;
        let replies = service.connect().await.fetch_chunks(1, 0..7, service.context.clone()).await;
        let is_equal = replies.map(|(position, body)| read_buffer(&body.unwrap()) == contents[position]);
        assert_eq!(is_equal.collect::<Vec<_>>().await, [true; 7]);
    }
}
