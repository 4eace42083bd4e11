//! `spark.ssl.rpc.*`, which inherits from `spark.ssl.*` while that is enabled.

use anyhow::{Context, Result, bail};
use croupier_transport::security::{
    Identity, Secret, TlsClient, TlsError, TlsPolicy, TlsServer, TlsVersion, Trust,
};

use super::keys::{TLS_ENABLED, TLS_PREFIX};
use super::validation::{filter_enabled, parse_choice};
use crate::settings::{Setting, Settings};

const SETUP_FAILED: &str = "cannot set up TLS from spark.ssl.rpc.*";

/// The settings of enabled TLS. Files are read only when a server or a client is created.
#[derive(Clone, Debug)]
pub(super) struct TlsSettings {
    settings: Settings,
    inherits_defaults: bool,
    /// `needClientAuth`, if it is true.
    need_client_auth: Option<Setting>,
}

impl TlsSettings {
    /// Returns `None` if TLS is disabled.
    pub(super) fn from_settings(settings: &Settings) -> Result<Option<Self>> {
        // This is the only option that is never inherited: `spark.ssl.enabled` by itself is for Spark's web UI.
        if settings.parse_bool(TLS_ENABLED)? != Some(true) {
            return Ok(None);
        }
        let inherits_defaults = settings.parse_bool("spark.ssl.enabled")? == Some(true);
        let mut tls = Self { settings: settings.clone(), inherits_defaults, need_client_auth: None };
        tls.need_client_auth = filter_enabled(tls.resolve_option("needClientAuth")?)?;
        Ok(Some(tls))
    }

    pub(super) fn verifies_clients(&self) -> bool {
        self.need_client_auth.is_some()
    }

    pub(super) fn create_server(&self) -> Result<TlsServer> {
        let identity = self.load_identity()?.context(
            "spark.ssl.rpc.enabled needs spark.ssl.rpc.keyStore, or .certChain and .privateKey \
             (they are inherited from spark.ssl.* only with spark.ssl.enabled=true)",
        )?;
        TlsServer::new(identity, self.load_client_trust()?, &self.parse_policy()?).context(SETUP_FAILED)
    }

    pub(super) fn create_client(&self) -> Result<TlsClient> {
        let client = TlsClient::new(self.load_server_trust()?, self.load_identity()?, &self.parse_policy()?)
            .context(SETUP_FAILED)?;
        Ok(match self.resolve_option("serverName")? {
            Some(name) => client.server_name(name.value()),
            None => client,
        })
    }

    /// Loads the certificates against which a server verifies clients, if it does.
    fn load_client_trust(&self) -> Result<Option<Trust>> {
        let Some(need_client_auth) = &self.need_client_auth else { return Ok(None) };
        // Only here does a long-running process use the trust store, and could keep trusting a removed CA.
        if let Some(setting) = filter_enabled(self.resolve_option("trustStoreReloadingEnabled")?)? {
            bail!("{setting} is not supported with {need_client_auth}: restart to load a new trust store");
        }
        let trust = self.load_trust_store()?;
        trust.map(Some).with_context(|| format!("{need_client_auth} needs {TLS_PREFIX}trustStore"))
    }

    /// Without a trust store Spark trusts any server. croupier trusts only the client's own certificates.
    fn load_server_trust(&self) -> Result<Trust> {
        if let Some(trust) = self.load_trust_store()? {
            return Ok(trust);
        }
        if let Some(chain) = self.resolve_option("certChain")? {
            return load_file(&chain, None, |path, _| Trust::from_pem(path));
        }
        let store = self.resolve_option("keyStore")?.context(
            "spark.ssl.rpc.enabled needs spark.ssl.rpc.trustStore or .certChain, to verify the server",
        )?;
        let password = self.resolve_password("keyStorePassword", "KEY_STORE")?;
        load_file(&store, password, |path, password| Trust::from_pkcs12(path, password))
    }

    /// As in Spark, PEM files take precedence over a key store.
    fn load_identity(&self) -> Result<Option<Identity>> {
        if let Some(chain) = self.resolve_option("certChain")?
            && let Some(key) = self.resolve_option("privateKey")?
        {
            let password = self.resolve_password("privateKeyPassword", "PRIVATE_KEY")?;
            let secret = password.as_ref().map(|password| Secret::new(password.value()));
            let identity = Identity::from_pem(chain.value(), key.value(), secret.as_ref());
            let password_note = describe_password(password.as_ref());
            return identity
                .map(Some)
                .with_context(|| format!("cannot use {chain} and {key}{password_note}"));
        }
        let Some(store) = self.resolve_option("keyStore")? else { return Ok(None) };
        let password = self.resolve_password("keyStorePassword", "KEY_STORE")?;
        if let Some(key_password) = self.resolve_password("keyPassword", "KEY")?
            && key_password.value() != password.as_ref().map_or("", Setting::value)
        {
            bail!(
                "{key_password} differs from keyStorePassword, and a store with two passwords is not supported"
            );
        }
        load_file(&store, password, |path, password| Identity::from_pkcs12(path, password)).map(Some)
    }

    fn load_trust_store(&self) -> Result<Option<Trust>> {
        let Some(store) = self.resolve_option("trustStore")? else { return Ok(None) };
        // Spark's RPC ignores the type, so any value other than croupier's own `PEM` has no effect.
        let store_type = self.resolve_option("trustStoreType")?;
        if store_type.is_some_and(|store_type| store_type.value().eq_ignore_ascii_case("PEM")) {
            return load_file(&store, None, |path, _| Trust::from_pem(path)).map(Some);
        }
        let password = self.resolve_password("trustStorePassword", "TRUST_STORE")?;
        load_file(&store, password, |path, password| Trust::from_pkcs12(path, password)).map(Some)
    }

    fn parse_policy(&self) -> Result<TlsPolicy> {
        let mut policy = TlsPolicy::default();
        if let Some(protocol) = self.resolve_option("protocol")? {
            let versions =
                [("TLSv1.3", Some(TlsVersion::V1_3)), ("TLSv1.2", Some(TlsVersion::V1_2)), ("TLS", None)];
            policy.version = protocol.parse(|text| parse_choice(text, versions))?;
        }
        if let Some(algorithms) = self.resolve_option("enabledAlgorithms")? {
            let names = algorithms.value().split(',').map(str::trim);
            policy.cipher_suites = names.filter(|name| !name.is_empty()).map(str::to_owned).collect();
        }
        Ok(policy)
    }

    /// Tries the RPC option `name`, then `_SPARK_SSL_RPC_{variable_infix}_PASSWORD`, then the inherited option.
    fn resolve_password(&self, name: &str, variable_infix: &str) -> Result<Option<Setting>> {
        if self.settings.get(&format!("{TLS_PREFIX}{name}")).is_none()
            && let Some(variable) =
                Setting::from_environment(&format!("_SPARK_SSL_RPC_{variable_infix}_PASSWORD"))?
            && !variable.value().trim().is_empty()
        {
            return Ok(Some(variable));
        }
        self.resolve_option(name)
    }

    /// Returns `spark.ssl.rpc.{name}`, or else the inherited `spark.ssl.{name}`.
    fn resolve_option(&self, name: &str) -> Result<Option<Setting>> {
        match self.settings.resolve(&format!("{TLS_PREFIX}{name}"))? {
            None if self.inherits_defaults => self.settings.resolve(&format!("spark.ssl.{name}")),
            setting => Ok(setting),
        }
    }
}

/// Calls `load` with the values of `path` and `password`, and names both settings in an error.
fn load_file<T>(
    path: &Setting,
    password: Option<Setting>,
    load: impl FnOnce(&str, &Secret) -> Result<T, TlsError>,
) -> Result<T> {
    let secret = Secret::new(password.as_ref().map_or("", Setting::value));
    load(path.value(), &secret)
        .with_context(|| format!("cannot use {path}{}", describe_password(password.as_ref())))
}

/// Returns the end of an error message that names the source of `password`, if there is one.
fn describe_password(password: Option<&Setting>) -> String {
    password.map(|password| format!(" with {password}")).unwrap_or_default()
}
