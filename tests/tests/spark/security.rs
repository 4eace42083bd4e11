//! Each mode of authentication and encryption against real Spark, with the same settings on both sides.

use std::fs;
use std::path::Path;

use croupier::security::Security;
use croupier::settings::SettingsArgs;
use croupier_blockstore::files::{FileName, Index, LocalDirs};
use croupier_blockstore::{BlockClient, BlockId, RetryPolicy, Transfer};
use croupier_tests::get_tls_path;
use croupier_tests::service::Service;
use croupier_tests::spark::{self, SparkServer};
use croupier_transport::{Cause, PeerAddr, TransportContext, TransportError};
use futures::StreamExt;
use tempfile::TempDir;

use crate::{JVM_LOCK, create_launch};

/// Its Base64 fills exactly two lines, a boundary case of SASL's password encoding.
const SECRET: &str = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTU0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTU";
const MAP_COUNT: u64 = 4;
const PARTITION_COUNT: u32 = 8;

#[derive(Clone)]
struct Mode {
    secret: Option<&'static str>,
    settings: Vec<String>,
}

impl Mode {
    fn sasl() -> Self {
        Self { secret: Some(SECRET), settings: Vec::new() }
    }

    fn key_exchange(version: u8, cipher: &str) -> Self {
        Self::sasl()
            .with("spark.network.crypto.enabled", true)
            .with("spark.network.crypto.authEngineVersion", version)
            .with("spark.network.crypto.cipher", format!("AES/{cipher}/NoPadding"))
            .with("spark.network.crypto.saslFallback", false)
    }

    fn tls(files: [(&str, &str); 2]) -> Self {
        let mode = Self { secret: None, settings: Vec::new() }
            .with("spark.ssl.rpc.enabled", true)
            .with("spark.ssl.rpc.keyStorePassword", "changeit")
            .with("spark.ssl.rpc.trustStorePassword", "changeit");
        files.iter().fold(mode, |mode, (key, file)| {
            mode.with(&format!("spark.ssl.rpc.{key}"), get_tls_path(file).display())
        })
    }

    fn with(mut self, key: &str, value: impl std::fmt::Display) -> Self {
        self.settings.push(format!("{key}={value}"));
        self
    }

    fn spark_options(&self) -> Vec<&str> {
        let secret = self.secret.into_iter().flat_map(|secret| ["--secret", secret]);
        secret.chain(self.settings.iter().flat_map(|setting| ["--conf", setting])).collect()
    }

    fn all_settings(&self) -> Vec<String> {
        let secret = self
            .secret
            .map(|secret| ["spark.authenticate=true".into(), format!("spark.authenticate.secret={secret}")]);
        secret.into_iter().flatten().chain(self.settings.clone()).collect()
    }

    fn start_service(&self, root: &Path) -> Service {
        self.all_settings()
            .iter()
            .fold(create_launch(root), |launch, setting| launch.option("--conf", setting))
            .start()
    }

    /// Fetches every block with croupier's client, as chunks and as streams, and compares it with the files.
    #[tokio::main(flavor = "current_thread")]
    async fn fetch(&self, dir: &Path, server: &PeerAddr) -> Result<(), TransportError> {
        let settings = SettingsArgs { conf: self.all_settings(), properties_file: None }.load().unwrap();
        let factory = Security::from_settings(&settings)
            .unwrap()
            .configure_client(TransportContext::default().client_factory(), "app");
        let client = BlockClient::new(factory.unwrap(), "app")
            .retry(RetryPolicy { max_retries: 0, ..Default::default() });
        let dirs = LocalDirs::new([dir], LocalDirs::DEFAULT_SUB_DIRS).unwrap();
        client.register_executor(server, "exec", &dirs).await?;
        for (map, transfer) in (0..MAP_COUNT).zip([Transfer::Chunks, Transfer::Streams].into_iter().cycle()) {
            let read = |name| fs::read(dirs.path(name)).unwrap();
            let index = Index::parse(&read(FileName::Index { shuffle: 0, map })).unwrap();
            let data = read(FileName::Data { shuffle: 0, map });
            let ids =
                (0..PARTITION_COUNT).map(|reduce| BlockId::Shuffle { shuffle: 0, map, reduce }).collect();
            let blocks: Vec<_> = client.fetch(server, "exec", ids).transfer(transfer).collect().await;
            assert_eq!(blocks.len(), PARTITION_COUNT as usize);
            for (reduce, block) in blocks {
                let range = index.range(reduce as u32, reduce as u32 + 1).unwrap();
                assert!(block?.into_bytes().await.unwrap() == data[range.start as usize..range.end as usize]);
            }
        }
        Ok(())
    }
}

/// Writes blocks that are smaller and larger than both the gathered-write limit and a GCM segment.
fn write_outputs() -> TempDir {
    let dir = TempDir::new().unwrap();
    let shape = format!("{MAP_COUNT},{PARTITION_COUNT},100000");
    spark::run_peer(["outputs", "--dir", dir.path().to_str().unwrap(), "--shape", &shape, "--spread", "1"]);
    dir
}

fn fetch_with_sparks_client(client: &Mode, server: &Mode) {
    let dir = write_outputs();
    let service = server.start_service(dir.path());
    // Requests over this size are fetched as streams.
    let options = [client.spark_options(), vec!["--to-disk-over", "400000"]].concat();
    let report = spark::fetch_blocks(dir.path(), service.port(), &options).unwrap();
    assert_eq!(report["verified_blocks"], MAP_COUNT * u64::from(PARTITION_COUNT));
}

fn check_both_directions(mode: &Mode) {
    fetch_with_sparks_client(mode, mode);
    let dir = write_outputs();
    let server = SparkServer::start(&mode.spark_options());
    mode.fetch(dir.path(), &server.peer_addr()).unwrap();
    if mode.secret.is_some() {
        let wrong_secret = Mode { secret: Some("wrong"), ..mode.clone() };
        assert_secret_is_rejected(&wrong_secret, dir.path(), &server);
    }
}

fn assert_secret_is_rejected(client: &Mode, dir: &Path, server: &SparkServer) {
    let error = client.fetch(dir, &server.peer_addr()).unwrap_err();
    assert!(
        matches!(&error.cause, Cause::Handshake(message) if message.contains("the same secret")),
        "{error}"
    );
}

#[test]
fn sasl() {
    let _guard = JVM_LOCK.blocking_lock();
    check_both_directions(&Mode::sasl());
}

#[test]
fn key_exchange_1_with_ctr() {
    let _guard = JVM_LOCK.blocking_lock();
    check_both_directions(&Mode::key_exchange(1, "CTR"));
}

#[test]
fn key_exchange_2_with_ctr() {
    let _guard = JVM_LOCK.blocking_lock();
    check_both_directions(&Mode::key_exchange(2, "CTR"));
}

#[test]
fn key_exchange_1_with_gcm() {
    let _guard = JVM_LOCK.blocking_lock();
    check_both_directions(&Mode::key_exchange(1, "GCM"));
}

#[test]
fn key_exchange_2_with_gcm() {
    let _guard = JVM_LOCK.blocking_lock();
    check_both_directions(&Mode::key_exchange(2, "GCM"));
}

#[test]
fn sasl_client_of_a_server_that_falls_back() {
    let _guard = JVM_LOCK.blocking_lock();
    let server = Mode::key_exchange(2, "GCM").with("spark.network.crypto.saslFallback", true);
    fetch_with_sparks_client(&Mode::sasl(), &server);
    let spark = SparkServer::start(&server.spark_options());
    let dir = write_outputs();
    Mode::sasl().fetch(dir.path(), &spark.peer_addr()).unwrap();
    assert_secret_is_rejected(&Mode { secret: Some("wrong"), ..server }, dir.path(), &spark);
}

#[test]
fn tls_from_pem_files() {
    let _guard = JVM_LOCK.blocking_lock();
    let mode = Mode::tls([("certChain", "self-signed.pem"), ("privateKey", "self-signed.key")]);
    check_both_directions(&mode.with("spark.ssl.rpc.openSslEnabled", true));
}

/// Spark's client also requests the key exchange here, and falls back to SASL inside TLS.
#[test]
fn tls_from_stores_with_client_certificates_and_a_secret() {
    let _guard = JVM_LOCK.blocking_lock();
    let mode = Mode::tls([("keyStore", "keytool.p12"), ("trustStore", "trust.p12")])
        .with("spark.ssl.rpc.needClientAuth", true)
        .with("spark.network.crypto.enabled", true);
    check_both_directions(&Mode { secret: Some(SECRET), ..mode });
}

#[test]
fn sparks_client_receives_the_reason_for_its_rejection() {
    let _guard = JVM_LOCK.blocking_lock();
    let dir = write_outputs();
    let service = Mode::sasl().start_service(dir.path());
    for (options, cause) in [(&["--secret", "wrong"][..], "wrong secret"), (&[], "requires authentication")] {
        let output = spark::fetch_blocks(dir.path(), service.port(), options).unwrap_err();
        assert!(output.contains(cause), "{output}");
    }
}

#[test]
fn our_client_reports_a_cipher_that_differs_from_sparks() {
    let _guard = JVM_LOCK.blocking_lock();
    let dir = write_outputs();
    let server = SparkServer::start(&Mode::key_exchange(2, "GCM").spark_options());
    for mode in [Mode::key_exchange(1, "GCM"), Mode::key_exchange(2, "CTR")] {
        let error = mode.fetch(dir.path(), &server.peer_addr()).unwrap_err().to_string();
        assert!(error.contains("spark.network.crypto.cipher"), "{error}");
    }
}

/// Runs `reduce-by-key`, or the jobs that `CROUPIER_SPARK_JOBS` names, which may be `all`.
fn run_jobs(mode: &Mode) {
    let root = TempDir::new().unwrap();
    let service = mode.start_service(root.path());
    let port = service.port().to_string();
    let jobs = std::env::var("CROUPIER_SPARK_JOBS");
    let mut args = vec!["jobs", "--port", &port, "--local-dir", root.path().to_str().unwrap()];
    args.extend(mode.spark_options());
    match jobs.as_deref().unwrap_or("reduce-by-key") {
        "all" => {}
        jobs => args.extend(["--only", jobs]),
    }
    let results = spark::run_peer(args);
    println!("{}", serde_json::to_string(&results).unwrap());
    assert!(!results.is_empty() && service.get_page("/apps").1.contains("app-"));
}

#[test]
fn jobs_pass_with_sasl() {
    let _guard = JVM_LOCK.blocking_lock();
    run_jobs(&Mode::sasl());
}

#[test]
fn jobs_pass_with_gcm() {
    let _guard = JVM_LOCK.blocking_lock();
    run_jobs(&Mode::key_exchange(2, "GCM"));
}
