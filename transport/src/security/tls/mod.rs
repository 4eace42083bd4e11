//! TLS from the first byte of a connection, implemented with rustls.

mod client;
mod credentials;
mod error;
mod policy;
mod server;
mod verify;

pub use client::TlsClient;
pub use credentials::{Identity, Trust};
pub use error::TlsError;
pub use policy::{TlsPolicy, TlsVersion};
pub use server::TlsServer;
