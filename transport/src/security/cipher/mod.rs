//! The ciphers that follow the key exchange. `ctr` and `gcm` transform bytes, and `stream` does the I/O.

pub(super) mod ctr;
pub(super) mod gcm;
mod kdf;
mod role;
mod segment;
mod stream;
mod transform;

pub(super) use kdf::Kdf;
pub(super) use role::Role;
pub(super) use stream::EncryptedStream;
