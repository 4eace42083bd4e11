//! Spark's compressed stream formats.
//!
//! Every stream consists of a header, independently compressed blocks, and a trailer. So blocks can be
//! buffered in memory or in spills, and concatenated into a partition later without being decompressed.

mod compressor;
mod decompressor;
mod encryption;
mod history;
mod input;
mod kind;
mod lz4;
mod lzf;
mod snappy;
mod zstd;

pub(crate) use compressor::Compressor;
pub use decompressor::Decoder;
pub(crate) use decompressor::Decompressor;
pub use encryption::IoKey;
pub(crate) use encryption::Keystream;
pub(crate) use history::CompressionHistory;
pub use kind::{Codec, ParseCodecError};
