//! Authentication with a shared secret, in the first RPCs of a connection.

mod client;
mod entropy;
mod exchange;
mod mechanism;
mod sasl;
mod server;

pub use client::AuthClient;
pub use mechanism::{Cipher, EngineVersion, KeyExchange, Mechanism};
pub use server::AuthServer;
