//! The names of Spark's security settings.

pub(super) const AUTHENTICATE: &str = "spark.authenticate";
pub(super) const SECRET: &str = "spark.authenticate.secret";
pub(super) const SECRET_FILE: &str = "spark.authenticate.secret.file";
pub(super) const CRYPTO_ENABLED: &str = "spark.network.crypto.enabled";
pub(super) const CIPHER: &str = "spark.network.crypto.cipher";
pub(super) const ENGINE_VERSION: &str = "spark.network.crypto.authEngineVersion";
pub(super) const SASL_FALLBACK: &str = "spark.network.crypto.saslFallback";
pub(super) const CLIENT_SASL_ENCRYPTION: &str = "spark.authenticate.enableSaslEncryption";
pub(super) const SERVER_SASL_ENCRYPTION: &str = "spark.network.sasl.serverAlwaysEncrypt";
pub(super) const TLS_ENABLED: &str = "spark.ssl.rpc.enabled";

/// The keys above, followed by keys that are safe to ignore.
const KNOWN_KEYS: &[&str] = &[
    AUTHENTICATE,
    SECRET,
    SECRET_FILE,
    CRYPTO_ENABLED,
    CIPHER,
    ENGINE_VERSION,
    SASL_FALLBACK,
    CLIENT_SASL_ENCRYPTION,
    SERVER_SASL_ENCRYPTION,
    // Only drivers and executors read these.
    "spark.authenticate.secretBitLength",
    "spark.authenticate.secret.driver.file",
    "spark.authenticate.secret.executor.file",
    // Tunes SASL encryption.
    "spark.network.sasl.maxEncryptedBlockSize",
    // Parameters of the key exchange that preceded X25519. Spark no longer reads them.
    "spark.network.crypto.ivLength",
    "spark.network.crypto.keyAlgorithm",
    "spark.network.crypto.keyFactoryAlgorithm",
    "spark.network.crypto.keyFactoryIterations",
    "spark.network.crypto.keyLength",
];
/// Options of Apache Commons Crypto, which do not affect the wire format.
const COMMONS_CRYPTO_PREFIX: &str = "spark.network.crypto.config.";

pub(super) const TLS_PREFIX: &str = "spark.ssl.rpc.";
const KNOWN_TLS_OPTIONS: &[&str] = &[
    "enabled",
    "certChain",
    "privateKey",
    "privateKeyPassword",
    "keyStore",
    "keyStorePassword",
    "keyPassword",
    "trustStore",
    "trustStorePassword",
    "trustStoreType",
    "trustStoreReloadingEnabled",
    "needClientAuth",
    "protocol",
    "enabledAlgorithms",
    // Specific to croupier.
    "serverName",
    // Spark's RPC ignores this too, and detects the type from the store's contents.
    "keyStoreType",
    // These configure components that croupier does not have.
    "openSslEnabled",
    "port",
    "trustStoreReloadIntervalMs",
];

/// Returns whether croupier implements the security setting `key`, or can safely ignore it.
pub(super) fn is_known_key(key: &str) -> bool {
    let key = key.to_ascii_lowercase();
    let contains = |names: &[&str], name: &str| names.iter().any(|known| known.eq_ignore_ascii_case(name));
    match key.strip_prefix(TLS_PREFIX) {
        Some(option) => contains(KNOWN_TLS_OPTIONS, option),
        None => contains(KNOWN_KEYS, &key) || key.starts_with(COMMONS_CRYPTO_PREFIX),
    }
}
