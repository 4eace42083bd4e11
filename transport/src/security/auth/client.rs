//! The client side of authentication.

use std::fmt;

use futures::future::BoxFuture;

use super::entropy::Entropy;
use super::exchange::{AuthMessage, Engine};
use super::mechanism::{KeyExchange, Mechanism};
use super::sasl::{self, Response, SaslError};
use crate::bootstrap::{Bootstrap, Handshake};
use crate::error::Cause;
use crate::security::cipher::Role;
use crate::security::secret::Secret;

const SERVER_AUTH_FAILED: &str = "the server does not have the secret, or its response was replayed";

/// A client bootstrap that authenticates with a shared secret, and verifies that the server has it too.
///
/// See [`AuthServer`](super::AuthServer) for an example.
#[derive(Clone)]
pub struct AuthClient {
    app_id: String,
    secret: Secret,
    mechanism: Mechanism,
    entropy: Entropy,
}

impl AuthClient {
    /// Authenticates each connection as the application `app_id`, with `secret`, by `mechanism`.
    pub fn new(app_id: impl Into<String>, secret: Secret, mechanism: Mechanism) -> Self {
        Self { app_id: app_id.into(), secret, mechanism, entropy: Entropy::default() }
    }

    /// Uses `bytes` for the private key, salt and nonce, or for SASL's nonce. For tests only.
    #[cfg(feature = "fault-injection")]
    #[doc(hidden)]
    pub fn with_fixed_entropy(self, bytes: Vec<u8>) -> Self {
        Self { entropy: Entropy { fixed: Some(bytes) }, ..self }
    }

    async fn run_sasl(&self, mut handshake: Handshake) -> Result<Handshake, Cause> {
        let to_cause = |error| match error {
            SaslError::WrongSecret => Cause::Handshake(SERVER_AUTH_FAILED.to_owned()),
            error => Cause::Handshake(error.to_string()),
        };
        let challenge = handshake.call(sasl::encode_request(&self.app_id, "")).await?;
        let response =
            Response::new(&challenge, &self.secret, self.entropy.generate_bytes()?).map_err(to_cause)?;
        let reply = handshake.call(sasl::encode_request(&self.app_id, &response.token)).await?;
        response.verify(&reply).map_err(to_cause)?;
        Ok(handshake)
    }

    async fn run_key_exchange(
        &self,
        mut handshake: Handshake,
        settings: KeyExchange,
    ) -> Result<Handshake, Cause> {
        let engine = Engine::new(&self.app_id, &self.secret, &[], &self.entropy)?;
        let reply = match handshake.call(engine.message.clone()).await {
            Err(rejection @ Cause::Refused(_)) if settings.sasl_fallback => {
                // After a wrong secret the server closes the connection, so SASL fails with a transient
                // error. Report the rejection, which has the real cause.
                let handshake = self
                    .run_sasl(handshake)
                    .await
                    .map_err(|cause| if cause.is_transient() { rejection } else { cause })?;
                tracing::warn!(peer = %handshake.peer(), "fell back to SASL: this connection is not encrypted");
                return Ok(handshake);
            }
            reply => reply?,
        };
        let message = AuthMessage::decode(&reply)?;
        let server_key = message
            .decrypt_public_key(&self.secret, &engine.message)
            .filter(|_| message.app_id == self.app_id)
            .ok_or_else(|| Cause::Handshake(SERVER_AUTH_FAILED.to_owned()))?;
        engine.start_encryption(handshake, Role::Client, settings, &reply, &server_key).await
    }
}

impl Bootstrap for AuthClient {
    fn run(&self, handshake: Handshake) -> BoxFuture<'_, Result<Handshake, Cause>> {
        Box::pin(async move {
            let result = match self.mechanism {
                Mechanism::Sasl => self.run_sasl(handshake).await,
                Mechanism::KeyExchange(settings) => self.run_key_exchange(handshake, settings).await,
            };
            result.map_err(|cause| match cause {
                // Spark's own error messages do not name the settings to check.
                Cause::Refused(_) => Cause::Handshake(format!(
                    "{cause} (both sides need spark.authenticate and the same secret)"
                )),
                cause => cause,
            })
        })
    }
}

impl fmt::Debug for AuthClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AuthClient")
            .field("app_id", &self.app_id)
            .field("mechanism", &self.mechanism)
            .finish_non_exhaustive()
    }
}
