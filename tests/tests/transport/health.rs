//! The health check of a server.

use std::num::NonZero;
use std::time::Duration;

use bytes::Bytes;
use croupier_faults::MockPeer;
use croupier_transport::{
    Bootstrap, Cause, EventLoops, Handshake, Reply, RpcHandler, ServerHealthError, ServerMonitor,
    TransportConfig, TransportContext,
};
use futures::FutureExt;
use futures::future::BoxFuture;

use crate::service::Service;

const LONG_TIMEOUT: Duration = Duration::from_secs(60);
const SHORT_TIMEOUT: Duration = Duration::from_millis(20);

struct Echo;

impl RpcHandler for Echo {
    fn receive(&mut self, request: Bytes) -> Reply<Bytes> {
        Reply::ok(request)
    }
}

/// A bootstrap that waits for one RPC.
#[derive(Debug)]
struct AwaitRpc;

impl Bootstrap for AwaitRpc {
    fn run(&self, mut handshake: Handshake) -> BoxFuture<'_, Result<Handshake, Cause>> {
        async move { handshake.next_call().await.map(|_| handshake) }.boxed()
    }
}

async fn wait_for_health(
    monitor: &ServerMonitor,
    is_expected: impl Fn(Result<(), ServerHealthError>) -> bool,
) {
    let poll_health = async {
        while !is_expected(monitor.check_health(SHORT_TIMEOUT).await) {
            tokio::time::sleep(SHORT_TIMEOUT).await;
        }
    };
    tokio::time::timeout(LONG_TIMEOUT, poll_health).await.expect("the server reaches the expected health");
}

#[tokio::test]
async fn a_blocked_event_loop_is_reported_until_it_resumes() {
    let event_loops = EventLoops::start(NonZero::new(2).unwrap()).unwrap();
    let builder = TransportContext::default().server().event_loops(event_loops.clone());
    let server = builder.bind("127.0.0.1:0", |_| Echo).await.unwrap();
    let monitor = server.monitor();
    monitor.check_health(LONG_TIMEOUT).await.unwrap();

    let (resume, blocker) = std::sync::mpsc::channel::<()>();
    event_loops.handles()[1].spawn(async move { blocker.recv() });
    for _ in 0..2 {
        assert!(matches!(monitor.check_health(SHORT_TIMEOUT).await, Err(ServerHealthError::Unresponsive(_))));
    }
    drop(resume);
    monitor.check_health(LONG_TIMEOUT).await.unwrap();

    assert!(server.shutdown(LONG_TIMEOUT).await);
    assert!(matches!(monitor.check_health(LONG_TIMEOUT).await, Err(ServerHealthError::Stopped)));
}

#[tokio::test]
async fn the_connection_limit_is_reported_until_a_connection_closes() {
    let config = TransportConfig { max_connections: 1, ..Default::default() };
    let service = Service::start_at("127.0.0.1:0", config, vec![]).await;
    let monitor = service.server.monitor();
    let client = service.connect().await;
    wait_for_health(&monitor, |health| matches!(health, Err(ServerHealthError::ConnectionLimit(1)))).await;
    drop(client);
    wait_for_health(&monitor, |health| health.is_ok()).await;
}

#[tokio::test]
async fn the_handshake_limit_is_reported_until_a_handshake_ends() {
    let context = TransportContext::new(TransportConfig { max_connections: 4, ..Default::default() });
    let server = context.server().bootstrap(AwaitRpc).bind("127.0.0.1:0", |_| Echo).await.unwrap();
    let monitor = server.monitor();
    let peer = MockPeer::connect(server.local_addr()).await;
    wait_for_health(&monitor, |health| matches!(health, Err(ServerHealthError::HandshakeLimit(1)))).await;
    drop(peer);
    wait_for_health(&monitor, |health| health.is_ok()).await;
}

/// Shutting down a listening socket makes `accept` fail with `EINVAL`.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_failing_accept_is_reported() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let service = Service::start_on(listener.try_clone().unwrap()).await.unwrap();
    let socket = std::net::TcpStream::from(std::os::fd::OwnedFd::from(listener));
    socket.shutdown(std::net::Shutdown::Read).unwrap();
    let is_expected = |health| matches!(health, Err(ServerHealthError::AcceptFailed(_)));
    wait_for_health(&service.server.monitor(), is_expected).await;
}
