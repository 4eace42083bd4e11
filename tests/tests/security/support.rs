//! An echo server, client factories, a mock peer and log capture.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use croupier_blockstore::files::LocalDirs;
use croupier_blockstore::{BlockClient, RetryPolicy};
use croupier_tests::service::{Launch, Service};
use croupier_transport::protocol::ChunkId;
use croupier_transport::security::{
    AuthClient, AuthServer, Cipher, EngineVersion, KeyExchange, Mechanism, Secret,
};
use croupier_transport::{
    Bootstrap, Cause, ClientFactory, ManagedBuffer, PeerAddr, Reply, RpcHandler, ServerBuilder,
    StreamManager, TransportContext, TransportError, TransportServer,
};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::{TcpListener, TcpStream};
use tracing::subscriber::DefaultGuard;

pub(crate) const SECRET: &str = "correct-horse-battery";
pub(crate) const GCM: Mechanism = create_key_exchange(EngineVersion::V2, Cipher::Gcm);
pub(crate) const CTR: Mechanism = create_key_exchange(EngineVersion::V2, Cipher::Ctr);
pub(crate) const KEY_EXCHANGES: [Mechanism; 4] = [
    GCM,
    CTR,
    create_key_exchange(EngineVersion::V1, Cipher::Gcm),
    create_key_exchange(EngineVersion::V1, Cipher::Ctr),
];
pub(crate) const GCM_WITH_FALLBACK: Mechanism = Mechanism::KeyExchange(KeyExchange {
    version: EngineVersion::V2,
    cipher: Cipher::Gcm,
    sasl_fallback: true,
});

pub(crate) const fn create_key_exchange(version: EngineVersion, cipher: Cipher) -> Mechanism {
    Mechanism::KeyExchange(KeyExchange { version, cipher, sasl_fallback: false })
}

pub(crate) fn create_auth_server(mechanism: Mechanism) -> ServerBuilder {
    TransportContext::default().server().bootstrap(AuthServer::new(Secret::new(SECRET), mechanism))
}

pub(crate) fn create_auth_client(mechanism: Mechanism) -> AuthClient {
    AuthClient::new("app", Secret::new(SECRET), mechanism)
}

pub(crate) fn create_factory(bootstrap: impl Bootstrap) -> ClientFactory {
    TransportContext::default().client_factory().bootstrap(bootstrap)
}

/// Generates `len` pseudorandom bytes, seeded with `len`.
pub(crate) fn generate_random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

/// Responds to an empty RPC with the connection's identity, and echoes any other. The chunk with index N
/// is [`generate_random_bytes`] of length N.
struct Echo(String);

impl RpcHandler for Echo {
    fn receive(&mut self, request: Bytes) -> Reply<Bytes> {
        if request.is_empty() { Reply::ok(self.0.clone()) } else { Reply::ok(request) }
    }

    fn stream_manager(&mut self) -> Option<&mut dyn StreamManager> {
        Some(self)
    }
}

impl StreamManager for Echo {
    fn chunk(&mut self, chunk: ChunkId) -> Reply<ManagedBuffer> {
        Reply::ok(Bytes::from(generate_random_bytes(chunk.index as usize)))
    }
}

pub(crate) async fn start_echo_server(server: ServerBuilder) -> TransportServer {
    server.bind("127.0.0.1:0", |peer| Echo(peer.identity().unwrap_or("anonymous").to_owned())).await.unwrap()
}

/// Returns the identity that the server assigns to a new connection.
pub(crate) async fn get_identity(factory: &ClientFactory, peer: &PeerAddr) -> Result<Bytes, TransportError> {
    factory.connect(peer).await?.send_rpc("").await
}

#[track_caller]
pub(crate) fn assert_error_contains<T: std::fmt::Debug>(result: Result<T, impl ToString>, expected: &str) {
    let error = result.map_err(|error| error.to_string()).expect_err(expected);
    assert!(error.contains(expected), "{error:?} does not contain {expected:?}");
    assert!(!error.contains(SECRET));
}

/// Asserts that `result` is a handshake failure, which is never retried, whose message contains `expected`.
#[track_caller]
pub(crate) fn assert_handshake_failure<T: std::fmt::Debug>(
    result: Result<T, TransportError>,
    expected: &str,
) {
    let error = result.expect_err(expected);
    assert!(matches!(error.cause, Cause::Handshake(_)) && !error.cause.is_transient(), "{error:?}");
    assert_error_contains(Err::<(), _>(error), expected);
}

/// Reads a frame or a GCM message. Each starts with a length that includes the length field.
pub(crate) async fn read_length_prefixed(stream: &mut (impl AsyncRead + Unpin)) -> Vec<u8> {
    let len = stream.read_u64().await.unwrap();
    let mut message = len.to_be_bytes().to_vec();
    message.resize(len as usize, 0);
    stream.read_exact(&mut message[8..]).await.unwrap();
    message
}

/// Listens on a new address, and runs `script` on its first connection.
pub(crate) async fn start_mock_peer<F: Future<Output: Send> + Send + 'static>(
    script: impl FnOnce(TcpStream) -> F + Send + 'static,
) -> (PeerAddr, tokio::task::JoinHandle<F::Output>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().into();
    (address, tokio::spawn(async move { script(listener.accept().await.unwrap().0).await }))
}

/// Captures this thread's log events at every level.
pub(crate) struct Logs {
    text: LogBuffer,
    _guard: DefaultGuard,
}

#[derive(Clone, Default)]
struct LogBuffer(Arc<Mutex<Vec<u8>>>);

impl Write for LogBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Logs {
    pub(crate) fn capture() -> Self {
        let text = LogBuffer::default();
        // With only one subscriber, `tracing` may disable a call site globally because another thread has none.
        static SECOND_SUBSCRIBER: std::sync::LazyLock<tracing::Dispatch> =
            std::sync::LazyLock::new(|| tracing_subscriber::fmt().with_writer(io::sink).finish().into());
        std::sync::LazyLock::force(&SECOND_SUBSCRIBER);
        let sink = text.clone();
        let subscriber =
            tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).with_writer(move || sink.clone());
        Self { text, _guard: tracing::subscriber::set_default(subscriber.finish()) }
    }

    /// Waits for a line that contains `expected`, then clears the captured lines.
    pub(crate) async fn wait_for_line(&self, expected: &str) {
        let text = || String::from_utf8(self.text.0.lock().clone()).unwrap();
        for _ in 0..4000 {
            if text().contains(expected) {
                assert!(!text().contains(SECRET));
                return self.text.0.lock().clear();
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        panic!("no log line contains {expected:?}:\n{}", text());
    }
}

pub(crate) const AUTHENTICATE: &str = "spark.authenticate=true";
pub(crate) const INLINE_SECRET: &str = "spark.authenticate.secret=SECRET";
pub(crate) const ENCRYPT: &str = "spark.network.crypto.enabled=true";
pub(crate) const TLS: &str = "spark.ssl.rpc.enabled=true";
pub(crate) const SECRET_VARIABLE: &str = "SPARK_AUTHENTICATE_SECRET";

/// Replaces `=SECRET` in `setting` with the secret, and `TLS/` with the directory of the test certificates.
fn replace_placeholders(setting: &str) -> String {
    setting
        .replace("=SECRET", &format!("={SECRET}"))
        .replace("TLS/", croupier_tests::get_tls_path("").to_str().unwrap())
}

/// Configures `croupier serve` with `root`, and with each of `settings` as a `--conf`.
pub(crate) fn configure_service(root: &Path, settings: &[&str]) -> Launch {
    let launch = Launch::new(env!("CARGO_BIN_EXE_croupier-under-test"))
        .option("--root", root)
        .option("--log-level", "debug");
    settings.iter().fold(launch, |launch, setting| launch.option("--conf", replace_placeholders(setting)))
}

/// Creates a client factory from `settings`, as the commands do.
pub(crate) fn configure_client(settings: &[&str]) -> ClientFactory {
    let conf = settings.iter().copied().map(replace_placeholders).collect();
    let settings = croupier::settings::SettingsArgs { conf, properties_file: None }.load().unwrap();
    let security = croupier::security::Security::from_settings(&settings).unwrap();
    let debug_output = format!("{security:?}");
    assert!(!debug_output.contains(SECRET) && !debug_output.contains("changeit"), "{debug_output}");
    security.configure_client(TransportContext::default().client_factory(), "app").unwrap()
}

/// Registers an executor with the directory `root`, without retries.
pub(crate) async fn register_executor(
    factory: ClientFactory,
    service: &Service,
    root: &TempDir,
) -> Result<(), TransportError> {
    let dirs = LocalDirs::new([root.path()], 64).unwrap();
    let client = BlockClient::new(factory, "app").retry(RetryPolicy { max_retries: 0, ..Default::default() });
    client.register_executor(&service.peer_addr(), "1", &dirs).await
}
