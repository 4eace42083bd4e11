//! Fixtures that several modules of this suite use.

use croupier_shuffle::{
    HashPartitioner, MapOutputTracker, ShuffleManagerBuilder, ShuffleSpec, TrackerHandler,
};
use croupier_tests::shuffles::{Executor, RUNTIME};
use croupier_transport::{RpcHandler, TransportConfig, TransportContext, TransportServer};

pub(crate) const POOL_SIZE: usize = 64 << 20;

/// Returns the spec of shuffle 0, with hash-partitioned pairs.
pub(crate) fn create_spec(map_count: u32, partition_count: u32) -> ShuffleSpec {
    ShuffleSpec::pairs(0, map_count, HashPartitioner::new(partition_count))
}

/// Builds an executor without a server.
pub(crate) fn build_executor(
    configure: impl FnOnce(ShuffleManagerBuilder) -> ShuffleManagerBuilder,
) -> Executor {
    Executor::with_builder(POOL_SIZE, |builder| configure(builder).build().unwrap())
}

/// Builds an executor that serves its blocks on loopback.
pub(crate) fn serve_executor(
    configure: impl FnOnce(ShuffleManagerBuilder) -> ShuffleManagerBuilder,
) -> (Executor, TransportServer) {
    let mut server = None;
    let executor = Executor::with_builder(POOL_SIZE, |builder| {
        let serve = configure(builder).serve(TransportContext::default().server(), "127.0.0.1:0");
        let (manager, bound_server) = RUNTIME.block_on(serve).unwrap();
        server = Some(bound_server);
        manager
    });
    (executor, server.unwrap())
}

/// Serves `handler` on loopback, and returns a remote tracker that is connected to it.
pub(crate) fn serve_handler(
    handler: impl RpcHandler + Clone + Sync,
    config: TransportConfig,
) -> (MapOutputTracker, TransportServer) {
    RUNTIME.block_on(async {
        let transport = TransportContext::new(config);
        let server = transport.server().bind("127.0.0.1:0", move |_| handler.clone()).await.unwrap();
        (MapOutputTracker::remote(transport.client_factory(), server.peer_addr()), server)
    })
}

pub(crate) fn create_tracker_handler() -> TrackerHandler {
    MapOutputTracker::new().handler().unwrap()
}

/// Serves an empty tracker, and returns a remote tracker that is connected to it.
pub(crate) fn serve_tracker() -> (MapOutputTracker, TransportServer) {
    serve_handler(create_tracker_handler(), TransportConfig::default())
}
