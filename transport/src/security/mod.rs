//! Spark-compatible authentication and encryption, as [`Bootstrap`](crate::Bootstrap)s.
//!
//! | Feature | Bootstraps | Provides |
//! | --- | --- | --- |
//! | `auth` | `AuthServer`, `AuthClient` | Authentication with a shared secret, by SASL or by a key exchange that also encrypts |
//! | `tls` | `TlsServer`, `TlsClient` | TLS, with optional client certificates |
//!
//! To use both, add TLS first and authenticate by SASL inside it.
//!
//! A wrong secret or a rejected certificate is a [`Cause::Handshake`](crate::Cause::Handshake), which is
//! not transient.

#[cfg(feature = "aes-ctr")]
#[doc(hidden)]
pub mod aes_ctr;
#[cfg(feature = "auth")]
mod auth;
#[cfg(feature = "auth")]
mod cipher;
#[cfg(any(feature = "auth", feature = "tls"))]
mod secret;
#[cfg(feature = "tls")]
mod tls;

#[cfg(feature = "auth")]
pub use auth::{AuthClient, AuthServer, Cipher, EngineVersion, KeyExchange, Mechanism};
#[cfg(any(feature = "auth", feature = "tls"))]
pub use secret::{Secret, SecretSource};
#[cfg(feature = "tls")]
pub use tls::{Identity, TlsClient, TlsError, TlsPolicy, TlsServer, TlsVersion, Trust};
/// The rustls version whose configurations `from_config` accepts.
#[cfg(feature = "tls")]
pub use tokio_rustls::rustls;
