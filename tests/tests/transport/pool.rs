//! The connection pool, and the connection limit of a server.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use croupier_faults::MockServer;
use croupier_faults::leaks::eventually;
use croupier_transport::{Bootstrap, Cause, Handshake, TransportConfig, TransportContext};
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};

use crate::service::Service;

#[derive(Debug, Default)]
struct CountingBootstrap(Arc<AtomicU32>);

impl Bootstrap for CountingBootstrap {
    fn run(&self, mut handshake: Handshake) -> BoxFuture<'_, Result<Handshake, Cause>> {
        self.0.fetch_add(1, Ordering::Relaxed);
        async move { handshake.call("hello").await.map(|_| handshake) }.boxed()
    }
}

#[tokio::test]
async fn callers_share_one_attempt_to_reach_an_unresponsive_peer() {
    let server = MockServer::start().await;
    let bootstrap = CountingBootstrap::default();
    let attempts = bootstrap.0.clone();
    let config = TransportConfig { connect_timeout: Duration::from_secs(2), ..Default::default() };
    let factory = TransportContext::new(config).client_factory().bootstrap(bootstrap);
    let peer = server.peer_addr();
    for result in join_all((0..100).map(|_| factory.client(&peer))).await {
        assert!(matches!(result.unwrap_err().cause, Cause::TimedOut(_)));
    }
    assert_eq!(attempts.load(Ordering::Relaxed), 1);
}

#[tokio::test]
async fn a_broken_connection_is_replaced_and_a_dropped_pool_closes() {
    let service = Service::start(vec![]).await;
    let factory = service.context.client_factory().bootstrap(CountingBootstrap::default());
    let peer = service.server.peer_addr();
    for _ in 0..5 {
        factory.client(&peer).await.unwrap().send_rpc("disconnect").await.unwrap_err();
        assert_eq!(factory.client(&peer).await.unwrap().send_rpc("hi").await.unwrap(), "hi");
    }
    drop(factory);
    eventually("the connections close", || service.context.metrics().connections_active == 0).await;
}

#[tokio::test]
async fn clients_over_the_connection_limit_wait_to_be_accepted() {
    let config = TransportConfig { max_connections: 2, ..Default::default() };
    let service = Service::start_at("127.0.0.1:0", config, vec![]).await;
    let factory = TransportContext::default().client_factory();
    join_all((0..20).map(async |_| {
        let client = factory.connect(&service.server.peer_addr()).await.unwrap();
        assert_eq!(client.send_rpc("hi").await.unwrap(), "hi");
        assert!(service.context.metrics().connections_active <= 2);
    }))
    .await;
}
