//! The choice of authentication mechanism, and its settings.

/// How a peer proves that it has the secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    /// SASL DIGEST-MD5, Spark's default. Nothing is encrypted, so files are still sent with `sendfile`.
    Sasl,
    /// Spark's X25519 exchange, which encrypts the rest of the connection. `spark.network.crypto.enabled`.
    KeyExchange(KeyExchange),
}

/// Settings of the key exchange. Version and cipher are not negotiated: both sides must agree.
///
/// The defaults are the most secure options, whereas Spark defaults to the oldest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KeyExchange {
    /// `spark.network.crypto.authEngineVersion`. Defaults to 2; Spark defaults to 1.
    pub version: EngineVersion,
    /// `spark.network.crypto.cipher`. Defaults to GCM; Spark defaults to CTR.
    pub cipher: Cipher,
    /// Whether a peer that does not use the key exchange may use SASL, **unencrypted**.
    /// `spark.network.crypto.saslFallback`. Defaults to false; Spark defaults to true.
    pub sasl_fallback: bool,
}

/// How the session key is derived from the key exchange.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EngineVersion {
    /// The raw X25519 output, as a 256-bit key.
    V1,
    /// A 128-bit key, derived by HKDF.
    #[default]
    V2,
}

/// The cipher that encrypts the connection after the key exchange.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Cipher {
    /// `AES/CTR/NoPadding`. Provides confidentiality, but does not detect tampering.
    Ctr,
    /// `AES/GCM/NoPadding`. Detects tampering, and closes the connection.
    #[default]
    Gcm,
}
