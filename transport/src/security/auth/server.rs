//! The server side of authentication.

use std::collections::HashSet;
use std::{fmt, mem};

use futures::future::BoxFuture;
use parking_lot::Mutex;

use super::entropy::Entropy;
use super::exchange::{self, AuthMessage, Engine, Salt};
use super::mechanism::{KeyExchange, Mechanism};
use super::sasl::{self, Challenge, SaslError};
use crate::bootstrap::{Bootstrap, Handshake};
use crate::error::Cause;
use crate::peer_text::PeerText;
use crate::security::cipher::Role;
use crate::security::secret::{Secret, SecretSource};

/// A server detects replays of at least this many of the latest key exchanges, and stores at most twice as many.
const REPLAY_CACHE_LEN: usize = 14_000;

/// A server bootstrap that accepts only peers with an application's secret. The connection's
/// [`identity`](crate::TransportClient::identity) is then that application.
///
/// ```
/// use bytes::Bytes;
/// use croupier_transport::security::{AuthClient, AuthServer, KeyExchange, Mechanism, Secret};
/// use croupier_transport::{Reply, RpcHandler, TransportContext};
///
/// struct WhoAmI(String);
///
/// impl RpcHandler for WhoAmI {
///     fn receive(&mut self, _: Bytes) -> Reply<Bytes> {
///         Reply::ok(self.0.clone())
///     }
/// }
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let gcm = Mechanism::KeyExchange(KeyExchange::default());
/// let secrets = |app_id: &str| (app_id == "etl").then(|| Secret::new("open-sesame"));
/// let context = TransportContext::default();
/// let server = context.server().bootstrap(AuthServer::new(secrets, gcm));
/// let server = server.bind("127.0.0.1:0", |peer| WhoAmI(peer.identity().unwrap().to_owned())).await?;
///
/// let factory = context.client_factory().bootstrap(AuthClient::new("etl", Secret::new("open-sesame"), gcm));
/// assert_eq!(factory.client(&server.peer_addr()).await?.send_rpc("").await?, "etl");
/// # Ok(())
/// # }
/// ```
pub struct AuthServer {
    secrets: Box<dyn SecretSource>,
    mechanism: Mechanism,
    replay_cache: Mutex<ReplayCache>,
    entropy: Entropy,
}

impl AuthServer {
    /// Authenticates peers by `mechanism`. `secrets` is one [`Secret`] for all applications, or a closure
    /// that looks up each application's.
    pub fn new(secrets: impl SecretSource, mechanism: Mechanism) -> Self {
        Self {
            secrets: Box::new(secrets),
            mechanism,
            replay_cache: Mutex::default(),
            entropy: Entropy::default(),
        }
    }

    /// Uses `bytes` for the private key, salt and nonce, or for SASL's nonce. For tests only.
    #[cfg(feature = "fault-injection")]
    #[doc(hidden)]
    pub fn with_fixed_entropy(self, bytes: Vec<u8>) -> Self {
        Self { entropy: Entropy { fixed: Some(bytes) }, ..self }
    }

    async fn authenticate(&self, mut handshake: Handshake) -> Result<Handshake, Cause> {
        let mut request = handshake.next_call().await?;
        if self.mechanism == Mechanism::Sasl && request.first() == Some(&exchange::TAG) {
            // The client may fall back to SASL on the same connection.
            handshake
                .refuse("this server offers only SASL, not the key exchange (spark.network.crypto.enabled)")
                .await?;
            request = handshake.next_call().await?;
        }
        let reason = match (request.first(), self.mechanism) {
            (Some(&exchange::TAG), Mechanism::KeyExchange(settings)) => {
                return self.run_key_exchange(handshake, &request, settings).await;
            }
            (Some(&sasl::TAG), Mechanism::KeyExchange(KeyExchange { sasl_fallback: false, .. })) => {
                "this server requires encryption (spark.network.crypto.enabled), and does not allow unencrypted SASL \
                 (spark.network.crypto.saslFallback)"
            }
            (Some(&sasl::TAG), _) => return self.run_sasl(handshake, &request).await,
            _ => {
                "this server requires authentication (spark.authenticate), and the client did not authenticate"
            }
        };
        Err(handshake.reject(reason).await)
    }

    async fn run_sasl(&self, mut handshake: Handshake, request: &[u8]) -> Result<Handshake, Cause> {
        let (app_id, _) = sasl::decode_request(request)?;
        let challenge = Challenge::new(self.entropy.generate_bytes()?);
        handshake.answer(challenge.to_token()).await?;
        let request = handshake.next_call().await?;
        let (_, response) = sasl::decode_request(&request)?;
        let secret = self.find_secret(app_id).ok_or(SaslError::WrongSecret);
        match secret.and_then(|secret| challenge.verify(response, &secret)) {
            Ok(proof) => handshake.answer(proof).await?,
            Err(error) => return Err(handshake.reject(&report_failure(app_id, error)).await),
        }
        handshake.set_identity(app_id);
        Ok(handshake)
    }

    async fn run_key_exchange(
        &self,
        mut handshake: Handshake,
        request: &[u8],
        settings: KeyExchange,
    ) -> Result<Handshake, Cause> {
        let message = AuthMessage::decode(request)?;
        let app_id = message.app_id;
        let secret = self.find_secret(app_id);
        let client_key = secret.as_ref().and_then(|secret| message.decrypt_public_key(secret, &[]));
        let (Some(secret), Some(client_key)) = (secret, client_key) else {
            return Err(handshake.reject(&report_failure(app_id, "wrong secret")).await);
        };
        // A replay does not reveal the session key, but it would occupy an authenticated connection.
        if !self.replay_cache.lock().insert(message.salt) {
            return Err(handshake.reject(&report_failure(app_id, "the key exchange was replayed")).await);
        }
        let engine = Engine::new(app_id, &secret, request, &self.entropy)?;
        handshake.answer(engine.message.clone()).await?;
        handshake.set_identity(app_id);
        engine.start_encryption(handshake, Role::Server, settings, request, &client_key).await
    }

    /// Callers report `None` as a wrong secret, so that a peer cannot enumerate application ids.
    fn find_secret(&self, app_id: &str) -> Option<Secret> {
        self.secrets.secret(app_id).filter(|secret| !secret.expose().is_empty())
    }
}

/// Logs that a peer failed to authenticate as `app_id`, and returns the text of the response.
fn report_failure(app_id: &str, reason: impl fmt::Display) -> String {
    tracing::warn!(app = %PeerText(app_id), %reason, "authentication failed");
    format!("authentication failed for application {}: {reason}", PeerText(app_id))
}

impl Bootstrap for AuthServer {
    fn run(&self, handshake: Handshake) -> BoxFuture<'_, Result<Handshake, Cause>> {
        Box::pin(self.authenticate(handshake))
    }

    fn authenticates(&self) -> bool {
        true
    }
}

impl fmt::Debug for AuthServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AuthServer").field("mechanism", &self.mechanism).finish_non_exhaustive()
    }
}

/// The salts of the latest key exchanges, in two generations.
#[derive(Default)]
struct ReplayCache {
    current: HashSet<Salt>,
    previous: HashSet<Salt>,
}

impl ReplayCache {
    /// Records `salt`, and returns whether it is new.
    fn insert(&mut self, salt: Salt) -> bool {
        if self.current.len() == REPLAY_CACHE_LEN {
            self.previous = mem::take(&mut self.current);
        }
        !self.previous.contains(&salt) && self.current.insert(salt)
    }
}
