//! TLS, with certificates made by OpenSSL and keytool.

use std::sync::Arc;

use bytes::Bytes;
use croupier_tests::tls_file;
use croupier_transport::security::rustls::pki_types::pem::PemObject;
use croupier_transport::security::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use croupier_transport::security::rustls::{self, ClientConfig, RootCertStore, ServerConfig};
use croupier_transport::security::{
    AuthServer, Identity, Mechanism, Secret, TlsClient, TlsPolicy, TlsServer, TlsVersion, Trust,
};
use croupier_transport::{Bootstrap, TransportContext, TransportError};

use crate::support::*;

fn password() -> Secret {
    Secret::new("changeit")
}

fn pem(name: &str) -> Identity {
    Identity::from_pem(tls_file(&format!("{name}.pem")), tls_file(&format!("{name}.key")), None).unwrap()
}

fn trust(name: &str) -> Trust {
    Trust::from_pem(tls_file(&format!("{name}.pem"))).unwrap()
}

fn server(identity: Identity) -> TlsServer {
    TlsServer::new(identity, None, &TlsPolicy::default()).unwrap()
}

fn client(trust: Trust) -> TlsClient {
    TlsClient::new(trust, None, &TlsPolicy::default()).unwrap()
}

async fn echo(server: TlsServer, client: TlsClient) -> Result<(), TransportError> {
    let server = serve(TransportContext::default().server().bootstrap(server)).await;
    let body = Bytes::from(noise(1_000_000));
    let connection = factory(client).connect(&server.peer_addr()).await?;
    connection.send_rpc("short, so that a refusal is read").await?;
    assert!(connection.send_rpc(body.clone()).await? == body);
    Ok(())
}

#[tokio::test]
async fn keys_load_from_pem_files_and_pkcs12_stores() {
    let store = Trust::from_pkcs12(tls_file("trust.p12"), &password()).unwrap();
    for identity in [
        pem("node"),
        Identity::from_pem(tls_file("node.pem"), tls_file("node-encrypted.key"), Some(&password())).unwrap(),
        Identity::from_pkcs12(tls_file("node.p12"), &password()).unwrap(),
        Identity::from_pkcs12(tls_file("keytool.p12"), &password()).unwrap(),
    ] {
        echo(server(identity), client(store.clone())).await.unwrap();
    }
}

#[tokio::test]
async fn a_pem_file_saved_on_windows_with_its_key_inside_loads() {
    let read = |name| std::fs::read_to_string(tls_file(name)).unwrap();
    for key in ["node.key", "node-encrypted.key"] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("\u{feff}{}\n{}", read("node.pem"), read(key)).replace('\n', "\r\n"))
            .unwrap();
        echo(server(Identity::from_pem(&file, &file, Some(&password())).unwrap()), client(trust("ca")))
            .await
            .unwrap();
    }
}

#[test]
fn unusable_files_are_named_with_the_reason() {
    let (wrong, chain) = (Secret::new(SECRET), tls_file("node.pem"));
    assert_names(Trust::from_pem(tls_file("absent.pem")), "absent.pem: No such file");
    assert_names(Trust::from_pem(tls_file("node.key")), "node.key: it holds no certificate");
    assert_names(Trust::from_pkcs12(tls_file("trust.p12"), &wrong), "trust.p12: wrong password");
    assert_names(Trust::from_pkcs12(tls_file("trust.jks"), &password()), "keytool -importkeystore");
    assert_names(Identity::from_pkcs12(tls_file("trust.p12"), &password()), "no private key");
    assert_names(Identity::from_pem(&chain, &chain, None), "no private key");
    assert_names(Identity::from_pem(&chain, tls_file("node-encrypted.key"), None), "no password");
    assert_names(Identity::from_pem(&chain, tls_file("node-encrypted.key"), Some(&wrong)), "wrong password");
    let strangers = Identity::from_pem(&chain, tls_file("elsewhere.key"), None).unwrap();
    assert_names(TlsServer::new(strangers, None, &TlsPolicy::default()), "KeyMismatch");
}

#[tokio::test]
async fn a_server_needs_a_trusted_issuer_and_the_right_name() {
    assert_names(echo(server(pem("node")), client(trust("self-signed"))).await, "UnknownIssuer");
    assert_names(echo(server(pem("self-signed")), client(trust("ca"))).await, "invalid peer certificate");
    assert_names(echo(server(pem("elsewhere")), client(trust("ca"))).await, "not valid for name");
    echo(server(pem("elsewhere")), client(trust("ca")).server_name("shuffle.example")).await.unwrap();
}

#[tokio::test]
async fn a_certificate_that_is_itself_trusted_needs_no_name_but_must_be_current() {
    echo(server(pem("self-signed")), client(trust("self-signed"))).await.unwrap();
    assert_names(echo(server(pem("expired")), client(trust("expired"))).await, "expired");
}

#[tokio::test]
async fn a_server_that_asks_for_certificates_admits_only_trusted_ones() {
    let policy = TlsPolicy::default();
    let strict = |trusted| TlsServer::new(pem("node"), Some(trust(trusted)), &policy).unwrap();
    let showing = |name: Option<&str>| TlsClient::new(trust("ca"), name.map(pem), &policy).unwrap();
    assert!(strict("ca").authenticates() && !server(pem("node")).authenticates());
    echo(strict("ca"), showing(Some("elsewhere"))).await.unwrap();
    echo(strict("self-signed"), showing(Some("self-signed"))).await.unwrap();
    let logs = Logs::capture();
    for (trusted, shown, cause) in [
        ("ca", None, "peer sent no certificates"),
        ("self-signed", Some("node"), "UnknownIssuer"),
        ("expired", Some("expired"), "expired"),
    ] {
        echo(strict(trusted), showing(shown)).await.unwrap_err();
        logs.expect(cause).await;
    }
}

#[tokio::test]
async fn a_policy_narrows_versions_and_suites() {
    let version = |version| TlsPolicy { version: Some(version), ..TlsPolicy::default() };
    let suite = |name: &str| TlsPolicy { cipher_suites: vec!["RC4".into(), name.into()], version: None };
    let meet = async |ours: TlsPolicy, theirs: TlsPolicy| {
        echo(
            TlsServer::new(pem("node"), None, &ours).unwrap(),
            TlsClient::new(trust("ca"), None, &theirs).unwrap(),
        )
        .await
    };
    meet(TlsPolicy::default(), version(TlsVersion::V1_2)).await.unwrap();
    meet(suite("TLS_AES_128_GCM_SHA256"), version(TlsVersion::V1_3)).await.unwrap();
    assert_names(meet(version(TlsVersion::V1_3), version(TlsVersion::V1_2)).await, "ProtocolVersion");
    assert_names(
        meet(suite("TLS_AES_128_GCM_SHA256"), suite("TLS_AES_256_GCM_SHA384")).await,
        "HandshakeFailure",
    );
    assert_names(TlsServer::new(pem("node"), None, &suite("DES")), "TLS_AES_256_GCM_SHA384");
}

#[tokio::test]
async fn tls_on_one_side_only_is_named_on_both() {
    let (logs, context) = (Logs::capture(), TransportContext::default());
    let plain = serve(context.server()).await;
    assert_names(identity(&factory(client(trust("ca"))), &plain.peer_addr()).await, "spark.ssl.rpc.enabled");
    logs.expect("spark.ssl.rpc.enabled").await;
    let wrapped = serve(context.server().bootstrap(server(pem("node")))).await;
    assert_names(identity(&context.client_factory(), &wrapped.peer_addr()).await, "spark.ssl.rpc.enabled");
    logs.expect("spark.ssl.rpc.enabled").await;
}

#[tokio::test]
async fn sasl_runs_inside_an_embedders_own_tls() {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let certificate = |name| CertificateDer::from_pem_file(tls_file(name)).unwrap();
    let server_config = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(
            vec![certificate("node.pem")],
            PrivateKeyDer::from_pem_file(tls_file("node.key")).unwrap(),
        )
        .unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(certificate("ca.pem")).unwrap();
    let client_config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();

    let server = TransportContext::default().server().bootstrap(TlsServer::from_config(server_config));
    let server = serve(server.bootstrap(AuthServer::new(Secret::new(SECRET), Mechanism::Sasl))).await;
    let factory = factory(TlsClient::from_config(client_config));
    assert_names(identity(&factory, &server.peer_addr()).await, "spark.authenticate");
    assert_eq!(
        identity(&factory.bootstrap(login(Mechanism::Sasl)), &server.peer_addr()).await.unwrap(),
        "app"
    );
}
