//! The client side of TLS.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::{fmt, io};

use futures::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::ClientConfig;
use tokio_rustls::rustls::pki_types::ServerName;

use super::credentials::{Identity, Trust};
use super::error::{TlsError, is_handshake_alert, to_handshake_failure};
use super::policy::TlsPolicy;
use super::verify::create_server_verifier;
use crate::bootstrap::{Bootstrap, Handshake};
use crate::error::Cause;
use crate::peer_text::PeerText;
use crate::socket::ByteStream;

/// A client bootstrap that wraps the connection in TLS. See [`TlsServer`](super::TlsServer) for an example.
#[derive(Clone)]
pub struct TlsClient {
    connector: TlsConnector,
    server_name: Option<String>,
}

impl TlsClient {
    /// Creates a client that verifies servers against `trust` and negotiates within `policy`. It presents
    /// `identity` to a server that requests a client certificate.
    ///
    /// # Errors
    ///
    /// Returns an error if the private key does not match the certificate, a trusted certificate is
    /// malformed, or `policy` allows no supported cipher suite.
    pub fn new(trust: Trust, identity: Option<Identity>, policy: &TlsPolicy) -> Result<Self, TlsError> {
        let provider = policy.create_provider()?;
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(policy.versions())?
            .dangerous()
            .with_custom_certificate_verifier(create_server_verifier(trust, provider)?);
        Ok(Self::from_config(match identity {
            Some(identity) => builder.with_client_auth_cert(identity.chain, identity.key)?,
            None => builder.with_no_client_auth(),
        }))
    }

    /// Creates a client from a rustls `config`.
    pub fn from_config(config: impl Into<Arc<ClientConfig>>) -> Self {
        Self { connector: config.into().into(), server_name: None }
    }

    /// Verifies every server's certificate against `name` instead of the host that is connected to.
    #[must_use]
    pub fn server_name(self, name: impl Into<String>) -> Self {
        Self { server_name: Some(name.into()), ..self }
    }
}

impl Bootstrap for TlsClient {
    fn run(&self, handshake: Handshake) -> BoxFuture<'_, Result<Handshake, Cause>> {
        Box::pin(async move {
            let name = self.server_name.as_deref().unwrap_or(handshake.peer().host());
            let name = ServerName::try_from(name.to_owned()).map_err(|_| {
                Cause::Handshake(format!("{} is not a valid TLS server name", PeerText(name)))
            })?;
            let connect = async |stream| self.connector.connect(name, stream).await.map(ClientStream);
            handshake.layer(connect).await.map_err(|error| {
                // A server that is restarting also closes the connection, so that error stays transient.
                let hint = "it ended during the TLS handshake; check spark.ssl.rpc.enabled on the server";
                to_handshake_failure(&error)
                    .unwrap_or_else(|| io::Error::other(format!("{hint} ({error})")).into())
            })
        })
    }
}

impl fmt::Debug for TlsClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TlsClient").field("server_name", &self.server_name).finish_non_exhaustive()
    }
}

/// Reports a rejected client certificate as a [`Cause::Handshake`].
///
/// In TLS 1.3 the client's handshake completes before the server has verified that certificate, so the
/// rejection arrives as an error of the first read.
struct ClientStream(TlsStream<Box<dyn ByteStream>>);

impl AsyncRead for ClientStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer).map_err(|error| match to_handshake_failure(&error) {
            Some(cause) if is_handshake_alert(&error) => io::Error::other(cause),
            _ => error,
        })
    }
}

impl AsyncWrite for ClientStream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
