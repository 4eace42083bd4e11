//! The list of codecs, with the name and the framing of each.

use std::fmt;
use std::str::FromStr;

use super::{lz4, lzf, snappy, zstd};

/// A value of `spark.io.compression.codec`.
///
/// ```
/// use std::io::Read;
/// use croupier_shuffle::Codec;
///
/// let compressed = Codec::Snappy.compress(b"some bytes")?;
/// let mut decompressed = Vec::new();
/// Codec::Snappy.decoder(&compressed[..]).read_to_end(&mut decompressed)?;
/// assert_eq!(decompressed, b"some bytes");
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Codec {
    /// lz4-java's block stream. The fastest codec.
    #[default]
    Lz4,
    /// Zstandard frames. The codec with the smallest output.
    Zstd,
    /// snappy-java's stream.
    Snappy,
    /// LZF chunks.
    Lzf,
    /// No compression.
    None,
}

/// The error for a string that does not name a [`Codec`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a codec: expected lz4, zstd, snappy, lzf or none")]
pub struct ParseCodecError(String);

impl Codec {
    /// Every codec.
    pub const ALL: [Self; 5] = [Self::Lz4, Self::Zstd, Self::Snappy, Self::Lzf, Self::None];

    /// Returns Spark's short name for the codec.
    pub fn name(self) -> &'static str {
        match self {
            Self::Lz4 => "lz4",
            Self::Zstd => "zstd",
            Self::Snappy => "snappy",
            Self::Lzf => "lzf",
            Self::None => "none",
        }
    }

    /// Returns the codec whose magic bytes `compressed` starts with, if there is one.
    pub fn detect(compressed: &[u8]) -> Option<Self> {
        [
            (Self::Lz4, lz4::MAGIC),
            (Self::Zstd, zstd::MAGIC),
            (Self::Snappy, snappy::MAGIC),
            (Self::Lzf, lzf::MAGIC),
        ]
        .into_iter()
        .find_map(|(codec, magic)| compressed.starts_with(magic).then_some(codec))
    }

    /// The maximum number of uncompressed bytes in a block that this crate writes.
    pub(crate) fn block_size(self) -> usize {
        if self == Self::Zstd { 64 << 10 } else { 32 << 10 }
    }

    pub(crate) fn header(self) -> &'static [u8] {
        if self == Self::Snappy { snappy::HEADER } else { &[] }
    }

    pub(crate) fn trailer(self) -> &'static [u8] {
        if self == Self::Lz4 { lz4::END_MARK } else { &[] }
    }

    /// The approximate memory use in bytes of one compressor and one decompressor together.
    pub(crate) fn state_size(self) -> usize {
        if self == Self::Zstd { 1 << 20 } else { 128 << 10 }
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Codec {
    type Err = ParseCodecError;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let codec = Self::ALL.into_iter().find(|codec| codec.name().eq_ignore_ascii_case(name.trim()));
        codec.ok_or_else(|| ParseCodecError(name.to_owned()))
    }
}
