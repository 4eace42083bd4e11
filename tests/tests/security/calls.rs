//! The protocol extensions under each security mode.

use croupier_tests::calls::{CallServer, assert_extensions_work};
use croupier_transport::security::{AuthServer, Mechanism, Secret};
use croupier_transport::{ClientFactory, ManagedBuffer, ServerBuilder, TransportConfig};

use crate::support::{KEY_EXCHANGES, SECRET, create_auth_client, create_factory, generate_random_bytes};
use crate::tls::{create_client, create_server, load_identity, load_trust};

async fn assert_mode_works(configure: impl FnOnce(ServerBuilder) -> ServerBuilder, factory: ClientFactory) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, generate_random_bytes(9_000_001)).unwrap();
    let server =
        CallServer::start_with(TransportConfig::default(), ManagedBuffer::open(&file).unwrap(), configure)
            .await;
    assert_extensions_work(&factory.connect(&server.server.peer_addr()).await.unwrap(), &server.handler)
        .await;
}

#[tokio::test]
async fn calls_streams_and_cancellation_work_with_each_authentication_mechanism() {
    for mechanism in KEY_EXCHANGES.into_iter().chain([Mechanism::Sasl]) {
        let configure =
            |builder: ServerBuilder| builder.bootstrap(AuthServer::new(Secret::new(SECRET), mechanism));
        assert_mode_works(configure, create_factory(create_auth_client(mechanism))).await;
    }
}

#[tokio::test]
async fn calls_streams_and_cancellation_work_with_tls_and_with_sasl_inside_it() {
    let add_tls = |builder: ServerBuilder| builder.bootstrap(create_server(load_identity("node")));
    let factory = create_factory(create_client(load_trust("ca")));
    assert_mode_works(add_tls, factory.clone()).await;
    let add_both =
        |builder| add_tls(builder).bootstrap(AuthServer::new(Secret::new(SECRET), Mechanism::Sasl));
    assert_mode_works(add_both, factory.bootstrap(create_auth_client(Mechanism::Sasl))).await;
}
