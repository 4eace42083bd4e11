//! The server side of TLS.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use futures::future::BoxFuture;
use tokio::io::AsyncWriteExt;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::server::TlsStream;

use super::credentials::{Identity, Trust};
use super::error::{TlsError, is_plaintext_peer, to_handshake_failure};
use super::policy::TlsPolicy;
use super::verify::create_client_verifier;
use crate::bootstrap::{Bootstrap, Handshake};
use crate::error::Cause;
use crate::socket::ByteStream;

/// A TLS record with a fatal `decode_error` alert.
const DECODE_ERROR_ALERT: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 50];
/// How long a rejected client has to read the alert.
const ALERT_LINGER: Duration = Duration::from_secs(1);

/// A server bootstrap that wraps the connection in TLS. `spark.ssl.rpc.enabled`.
///
/// ```no_run
/// use croupier_transport::TransportContext;
/// use croupier_transport::security::{Identity, TlsClient, TlsPolicy, TlsServer, Trust};
///
/// let context = TransportContext::default();
/// let policy = TlsPolicy::default();
/// let identity = Identity::from_pem("chain.pem", "key.pem", None)?;
/// let server = context.server().bootstrap(TlsServer::new(identity, None, &policy)?);
///
/// let trust = Trust::from_pem("ca.pem")?;
/// let factory = context.client_factory().bootstrap(TlsClient::new(trust, None, &policy)?);
/// # Ok::<(), croupier_transport::security::TlsError>(())
/// ```
#[derive(Clone)]
pub struct TlsServer {
    acceptor: TlsAcceptor,
    verifies_clients: bool,
}

impl TlsServer {
    /// Creates a server that presents `identity` and negotiates within `policy`.
    ///
    /// With `client_trust`, it requires a client certificate that verifies against it
    /// (`spark.ssl.rpc.needClientAuth`). A certificate does not restrict a client to one application.
    ///
    /// # Errors
    ///
    /// Returns an error if the private key does not match the certificate, a trusted certificate is
    /// malformed, or `policy` allows no supported cipher suite.
    pub fn new(
        identity: Identity,
        client_trust: Option<Trust>,
        policy: &TlsPolicy,
    ) -> Result<Self, TlsError> {
        let provider = policy.create_provider()?;
        let builder = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(policy.versions())?;
        let verifies_clients = client_trust.is_some();
        let builder = match client_trust {
            Some(trust) => builder.with_client_cert_verifier(create_client_verifier(trust, provider)?),
            None => builder.with_no_client_auth(),
        };
        let config = builder.with_single_cert(identity.chain, identity.key)?;
        Ok(Self { verifies_clients, ..Self::from_config(config) })
    }

    /// Creates a server from a rustls `config`.
    ///
    /// rustls does not expose whether `config` verifies clients. So to listen beyond loopback, the server
    /// needs another bootstrap that authenticates, or `allow_unauthenticated`.
    pub fn from_config(config: impl Into<Arc<ServerConfig>>) -> Self {
        Self { acceptor: config.into().into(), verifies_clients: false }
    }

    async fn accept_stream(&self, stream: Box<dyn ByteStream>) -> io::Result<TlsStream<Box<dyn ByteStream>>> {
        let (error, stream) = match self.acceptor.accept(stream).into_fallible().await {
            Ok(stream) => return Ok(stream),
            Err(failure) => failure,
        };
        // The client is rejected whether or not it receives the alert.
        let _ =
            tokio::time::timeout(ALERT_LINGER, close_after_alert(stream, is_plaintext_peer(&error))).await;
        Err(error)
    }
}

impl Bootstrap for TlsServer {
    fn run(&self, handshake: Handshake) -> BoxFuture<'_, Result<Handshake, Cause>> {
        Box::pin(async move {
            let result = handshake.layer(|stream| self.accept_stream(stream)).await;
            result.map_err(|error| to_handshake_failure(&error).unwrap_or_else(|| error.into()))
        })
    }

    fn authenticates(&self) -> bool {
        self.verifies_clients
    }
}

impl fmt::Debug for TlsServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TlsServer").field("verifies_clients", &self.verifies_clients).finish_non_exhaustive()
    }
}

/// Discards input until the client closes `stream`. Closing with unread input would reset the connection,
/// and the client would report that transient error instead of the alert.
async fn close_after_alert(mut stream: Box<dyn ByteStream>, is_plaintext_peer: bool) -> io::Result<()> {
    if is_plaintext_peer {
        // One alert is a byte shorter than a frame's length field. After a second, the peer can detect TLS.
        stream.write_all(&DECODE_ERROR_ALERT).await?;
    }
    stream.shutdown().await?;
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop)
}
