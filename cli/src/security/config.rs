//! Selects the authentication mechanism and the encryption of servers and clients.

use anyhow::{Result, bail};
use croupier_blockstore::BlockClient;
use croupier_transport::security::{
    AuthClient, AuthServer, Cipher, EngineVersion, KeyExchange, Mechanism, Secret, SecretSource,
};
use croupier_transport::{ClientFactory, ServerBuilder, TransportContext};

use super::keys::{
    AUTHENTICATE, CIPHER, CLIENT_SASL_ENCRYPTION, CRYPTO_ENABLED, ENGINE_VERSION, SASL_FALLBACK,
    SERVER_SASL_ENCRYPTION, TLS_ENABLED,
};
use super::secret::load_secret;
use super::tls::TlsSettings;
use super::validation::{filter_enabled, parse_choice, reject_unknown_keys};
use crate::settings::Settings;

/// The authentication and encryption that the settings require of each connection.
#[derive(Clone, Debug)]
pub struct Security {
    secret: Option<Secret>,
    /// `None` without a secret, and with TLS, which replaces the key exchange.
    key_exchange: Option<KeyExchange>,
    is_crypto_enabled: bool,
    tls: Option<TlsSettings>,
}

impl Security {
    /// Validates `settings`, and loads the secret from them or from the environment.
    ///
    /// # Errors
    ///
    /// Returns an error if an active setting is invalid or unknown, if the secret is missing, or if
    /// encryption is requested that cannot be provided.
    pub fn from_settings(settings: &Settings) -> Result<Self> {
        reject_unknown_keys(settings)?;
        let secret = load_secret(settings)?;
        let tls = TlsSettings::from_settings(settings)?;
        let crypto_enabled = filter_enabled(settings.resolve(CRYPTO_ENABLED)?)?;
        let is_crypto_enabled = crypto_enabled.is_some();
        let key_exchange = match (&secret, &tls, crypto_enabled) {
            (None, None, Some(setting)) => {
                bail!("{setting} encrypts nothing without {AUTHENTICATE}=true and a secret")
            }
            (Some(_), None, _) => Some(parse_key_exchange(settings, is_crypto_enabled)?),
            (Some(_), Some(_), Some(setting)) if settings.parse_bool(SASL_FALLBACK)? == Some(false) => {
                tracing::warn!(
                    "TLS replaces the key exchange, so Spark clients with {setting} and {SASL_FALLBACK}=false \
                     cannot connect: remove both settings from them"
                );
                None
            }
            _ => None,
        };
        let security = Self { secret, key_exchange, is_crypto_enabled, tls };
        security.check_sasl_encryption(settings)?;
        Ok(security)
    }

    /// The secret, if authentication is enabled.
    pub fn secret(&self) -> Option<&Secret> {
        self.secret.as_ref()
    }

    /// Returns whether a server accepts only peers with the secret or a trusted certificate.
    pub fn authenticates(&self) -> bool {
        self.secret.is_some() || self.tls.as_ref().is_some_and(TlsSettings::verifies_clients)
    }

    /// Adds the bootstraps to `server`.
    ///
    /// # Errors
    ///
    /// Returns an error if a certificate or a key is missing or unusable.
    pub fn configure_server(&self, server: ServerBuilder) -> Result<ServerBuilder> {
        self.configure_server_with_secrets(server, |_: &str| None)
    }

    /// Like [`Self::configure_server`], but an application that has a secret in `app_secrets` must use that one.
    pub(crate) fn configure_server_with_secrets(
        &self,
        mut server: ServerBuilder,
        app_secrets: impl SecretSource,
    ) -> Result<ServerBuilder> {
        if let Some(tls) = &self.tls {
            server = server.bootstrap(tls.create_server()?);
        }
        let Some(secret) = &self.secret else { return Ok(server) };
        if self.is_crypto_enabled && !self.is_always_encrypted() {
            tracing::warn!(
                "clients that do not request encryption are served without it: set {SASL_FALLBACK}=false"
            );
        }
        // Like Spark's, the server accepts the key exchange whether or not `spark.network.crypto.enabled` is set.
        let mechanism = self.key_exchange.map_or(Mechanism::Sasl, Mechanism::KeyExchange);
        let shared_secret = secret.clone();
        let secrets = move |app: &str| app_secrets.secret(app).or_else(|| Some(shared_secret.clone()));
        Ok(server.bootstrap(AuthServer::new(secrets, mechanism)))
    }

    /// Adds the bootstraps to `factory`, for a client of the application `app_id`.
    ///
    /// # Errors
    ///
    /// Returns an error if a certificate or a key is missing or unusable.
    pub fn configure_client(&self, mut factory: ClientFactory, app_id: &str) -> Result<ClientFactory> {
        if let Some(tls) = &self.tls {
            factory = factory.bootstrap(tls.create_client()?);
        }
        let Some(secret) = &self.secret else { return Ok(factory) };
        let key_exchange = self.key_exchange.filter(|_| self.is_crypto_enabled);
        let mechanism = key_exchange.map_or(Mechanism::Sasl, Mechanism::KeyExchange);
        Ok(factory.bootstrap(AuthClient::new(app_id, secret.clone(), mechanism)))
    }

    fn is_always_encrypted(&self) -> bool {
        let has_no_fallback = self.key_exchange.is_some_and(|exchange| !exchange.sasl_fallback);
        self.tls.is_some() || (self.is_crypto_enabled && has_no_fallback)
    }

    /// SASL encryption is not implemented, so a request for it is an error wherever SASL could run unencrypted.
    fn check_sasl_encryption(&self, settings: &Settings) -> Result<()> {
        for key in [CLIENT_SASL_ENCRYPTION, SERVER_SASL_ENCRYPTION] {
            let Some(setting) = filter_enabled(settings.resolve(key)?)? else { continue };
            if settings.parse_bool(AUTHENTICATE)? == Some(false) {
                tracing::warn!("{setting} is ignored, because {AUTHENTICATE} is false");
            } else if !self.is_always_encrypted() {
                bail!(
                    "{setting} requests SASL's own 3DES or RC4 encryption, which is not supported: use \
                     {CRYPTO_ENABLED}=true without {SASL_FALLBACK}, or {TLS_ENABLED}=true"
                );
            } else if key == CLIENT_SASL_ENCRYPTION && self.tls.is_some() && self.secret.is_some() {
                tracing::warn!(
                    "TLS replaces SASL encryption, so Spark clients with {setting} cannot connect: remove it from them"
                );
            }
        }
        Ok(())
    }
}

// Defined here so that `settings` does not depend on `security`.
impl Settings {
    /// Creates a client of the application `app_id` in `context`, which authenticates, encrypts and retries
    /// as configured.
    ///
    /// # Errors
    ///
    /// Returns an error if a security or retry setting is invalid, or a certificate or a key is unusable.
    pub fn create_block_client(&self, context: &TransportContext, app_id: &str) -> Result<BlockClient> {
        let factory = Security::from_settings(self)?.configure_client(context.client_factory(), app_id)?;
        Ok(BlockClient::new(factory, app_id).retry(self.retry_policy()?))
    }
}

/// Uses Spark's defaults, except that requesting encryption disables the fallback to unencrypted SASL.
fn parse_key_exchange(settings: &Settings, is_crypto_enabled: bool) -> Result<KeyExchange> {
    let versions = [("1", EngineVersion::V1), ("2", EngineVersion::V2)];
    let ciphers = [("AES/GCM/NoPadding", Cipher::Gcm), ("AES/CTR/NoPadding", Cipher::Ctr)];
    Ok(KeyExchange {
        version: settings
            .parse(ENGINE_VERSION, |text| parse_choice(text, versions))?
            .unwrap_or(EngineVersion::V1),
        cipher: settings.parse(CIPHER, |text| parse_choice(text, ciphers))?.unwrap_or(Cipher::Ctr),
        sasl_fallback: settings.parse_bool(SASL_FALLBACK)?.unwrap_or(!is_crypto_enabled),
    })
}
