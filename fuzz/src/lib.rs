//! The checks of the fuzz targets. `cargo test` replays inputs through the same code.

pub(crate) mod scripted_peer;

pub mod ciphers;
pub mod codecs;
pub mod connections;
pub mod extensions;
pub mod files;
pub mod frames;
pub mod handshakes;
pub mod merges;
pub mod messages;
