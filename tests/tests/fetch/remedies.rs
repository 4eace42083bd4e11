//! The remedy for errors that are caused by configuration, and their distinction from missing outputs.

use bytes::Bytes;
use croupier_blockstore::message::BlockMessage;
use croupier_blockstore::{BlockClient, BlockServer, CorruptionCause, RetryPolicy};
use croupier_faults::MockServer;
use croupier_faults::leaks::files_under;
use croupier_shuffle::fetch::{FetchConfig, FetchContext, FetchError, FetchErrorKind, Location, Remedy};
use croupier_shuffle::{ShuffleError, ShuffleManager, ShuffleSpec};
use croupier_tests::get_tls_path;
use croupier_tests::outputs::Outputs;
use croupier_transport::security::{
    AuthClient, AuthServer, Cipher, EngineVersion, Identity, KeyExchange, Mechanism, Secret, TlsClient,
    TlsPolicy, TlsServer, Trust,
};
use croupier_transport::{Bootstrap, Cause, ClientFactory, PeerAddr, Reply, RpcHandler, TransportContext};
use futures::TryStreamExt;
use tokio::runtime::Handle;

use crate::{create_context, list_requests};

const MECHANISMS: [Mechanism; 2] = [
    Mechanism::Sasl,
    Mechanism::KeyExchange(KeyExchange {
        version: EngineVersion::V2,
        cipher: Cipher::Gcm,
        sasl_fallback: false,
    }),
];

fn create_factory() -> ClientFactory {
    TransportContext::default().client_factory()
}

/// Fetches map 0 from `peer` as the application `app`, and returns the error.
async fn expect_fetch_error(peer: &PeerAddr, factory: ClientFactory) -> FetchError {
    let retry_policy = RetryPolicy { wait: std::time::Duration::from_millis(1), ..Default::default() };
    let client = BlockClient::new(factory, "app").retry(retry_policy);
    let context = FetchContext::new(FetchConfig::default(), Handle::current()).client(client);
    context.fetch(list_requests(peer, 1, &[10])).try_next().await.unwrap_err()
}

/// Checks that an intact output behind `server_bootstrap` gives [`Remedy::FailJob`] to `factory`.
async fn assert_fails_job(server_bootstrap: impl Bootstrap, factory: ClientFactory) -> FetchErrorKind {
    let outputs = Outputs::new(1, &[10]);
    let builder = TransportContext::default().server().bootstrap(server_bootstrap);
    let server = BlockServer::new(outputs.open_blocks()).bind(builder, "127.0.0.1:0").await.unwrap();
    let error = expect_fetch_error(&server.peer_addr(), factory).await;
    assert_eq!(error.remedy(), Remedy::FailJob, "{error}");
    error.kind
}

fn load_identity(name: &str) -> Identity {
    Identity::from_pem(get_tls_path(&format!("{name}.pem")), get_tls_path(&format!("{name}.key")), None)
        .unwrap()
}

fn load_trust(name: &str) -> Trust {
    Trust::from_pem(get_tls_path(&format!("{name}.pem"))).unwrap()
}

fn create_tls_factory(identity: Option<Identity>) -> ClientFactory {
    create_factory().bootstrap(TlsClient::new(load_trust("ca"), identity, &TlsPolicy::default()).unwrap())
}

#[tokio::test]
async fn a_wrong_secret_fails_the_job() {
    for mechanism in MECHANISMS {
        let factory = create_factory().bootstrap(AuthClient::new("app", Secret::new("wrong"), mechanism));
        let kind = assert_fails_job(AuthServer::new(Secret::new("secret"), mechanism), factory).await;
        assert!(matches!(kind, FetchErrorKind::Transfer(Cause::Handshake(_))), "{kind}");
    }
}

#[tokio::test]
async fn an_unauthorized_or_unauthenticated_client_fails_the_job() {
    for mechanism in MECHANISMS {
        let other_app = AuthClient::new("other-app", Secret::new("secret"), mechanism);
        for factory in [create_factory().bootstrap(other_app), create_factory()] {
            let kind = assert_fails_job(AuthServer::new(Secret::new("secret"), mechanism), factory).await;
            assert!(matches!(kind, FetchErrorKind::Rejected(Cause::Refused(_))), "{kind}");
        }
    }
}

#[tokio::test]
async fn a_rejected_server_certificate_fails_the_job() {
    for name in ["self-signed", "elsewhere", "expired"] {
        let server = TlsServer::new(load_identity(name), None, &TlsPolicy::default()).unwrap();
        assert_fails_job(server, create_tls_factory(None)).await;
    }
}

#[tokio::test]
async fn a_rejected_client_certificate_fails_the_job() {
    for identity in [None, Some(load_identity("self-signed"))] {
        let server = TlsServer::new(load_identity("node"), Some(load_trust("ca")), &TlsPolicy::default());
        assert_fails_job(server.unwrap(), create_tls_factory(identity)).await;
    }
}

#[tokio::test]
async fn a_client_without_tls_fails_the_job() {
    let server = TlsServer::new(load_identity("node"), None, &TlsPolicy::default()).unwrap();
    assert_fails_job(server, create_factory()).await;
}

#[tokio::test]
async fn a_server_of_another_protocol_fails_the_job() {
    let server = MockServer::start().await;
    let reply_with_http = async {
        loop {
            let mut peer = server.accept().await;
            peer.receive().await;
            peer.send_bytes(b"HTTP/1.1 400 Bad Request\r\n\r\n").await;
        }
    };
    let peer = server.peer_addr();
    tokio::select! {
        error = expect_fetch_error(&peer, create_factory()) => assert_eq!(error.remedy(), Remedy::FailJob, "{error}"),
        () = reply_with_http => {}
    }
}

#[tokio::test]
async fn a_location_without_a_server_fails_the_job() {
    let mut requests = list_requests(&MockServer::start().await.peer_addr(), 1, &[10]);
    requests[0].0 = Location::new("other", None);
    let error = create_context(FetchConfig::default()).fetch(requests).try_next().await.unwrap_err();
    assert!(matches!(error.kind, FetchErrorKind::Unreachable));
    assert_eq!(error.remedy(), Remedy::FailJob);
}

#[tokio::test]
async fn a_missing_output_that_fails_the_opening_rpc_reruns_the_map() {
    /// Like a Spark executor, it opens the files when it opens the stream. It has none.
    struct EagerHandler;

    impl RpcHandler for EagerHandler {
        fn receive(&mut self, request: Bytes) -> Reply<Bytes> {
            match BlockMessage::decode(&request).unwrap() {
                BlockMessage::FetchShuffleBlocks { map_ids, .. } if map_ids.is_empty() => {
                    Reply::ok(BlockMessage::StreamHandle { stream_id: 1, num_chunks: 0 }.encode())
                }
                _ => Reply::refuse("java.nio.file.NoSuchFileException"),
            }
        }
    }

    let server = TransportContext::default().server().bind("127.0.0.1:0", |_| EagerHandler).await.unwrap();
    let error = expect_fetch_error(&server.peer_addr(), create_factory()).await;
    assert_eq!(error.remedy(), Remedy::RunMapAgain, "{error}");
}

#[tokio::test]
async fn an_intact_output_that_differs_from_its_status_reruns_the_map() {
    let directory = tempfile::tempdir().unwrap();
    let manager = ShuffleManager::new(directory.path()).unwrap();
    let shuffle = manager.register(ShuffleSpec::opaque(0, 1, 1)).unwrap();
    let run_map = |bytes: &[u8]| {
        files_under(directory.path()).iter().for_each(|path| std::fs::remove_file(path).unwrap());
        let mut writer = shuffle.writer_with_id(0, 0).unwrap();
        writer.write_to(0, bytes).unwrap();
        writer.commit().unwrap().status
    };
    manager.tracker().register(run_map(b"first")).await.unwrap();
    for bytes in [&b"other"[..], b"longer"] {
        run_map(bytes);
        let Err(ShuffleError::Fetch(error)) = shuffle.reader(0..1).unwrap().next_batch().await else {
            panic!("expected a fetch error")
        };
        assert!(
            matches!(error.kind, FetchErrorKind::Corrupt { cause: CorruptionCause::ChecksumsAgree, .. }),
            "{error}"
        );
        assert_eq!(error.remedy(), Remedy::RunMapAgain);
    }
}
