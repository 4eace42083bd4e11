//! The result of Spark's corruption diagnosis.

use std::fmt;

/// A server's diagnosis of a block that a reader found corrupt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CorruptionCause {
    /// The stored bytes no longer match the checksum that was written with them.
    Disk = 0,
    /// The stored bytes are intact, and the reader received different bytes.
    Network = 1,
    /// There is no checksum to compare with, or the comparison failed.
    Unknown = 2,
    /// The reader received the bytes that were written. Check the writer, and the reader's codec and key.
    ChecksumsAgree = 3,
    /// The server does not support the reader's checksum algorithm.
    UnknownAlgorithm = 4,
}

impl CorruptionCause {
    pub(crate) const ALL: [Self; 5] =
        [Self::Disk, Self::Network, Self::Unknown, Self::ChecksumsAgree, Self::UnknownAlgorithm];

    /// The name in metrics and logs.
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Disk => "disk",
            Self::Network => "network",
            Self::Unknown => "unknown",
            Self::ChecksumsAgree => "checksums_agree",
            Self::UnknownAlgorithm => "unknown_algorithm",
        }
    }

    pub(crate) fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|cause| *cause as u8 == code)
    }
}

impl fmt::Display for CorruptionCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Disk => "the block was corrupted on disk",
            Self::Network => "the block was corrupted on the network",
            Self::Unknown => "the cause is unknown",
            Self::ChecksumsAgree => "the block matches its stored checksum, so check the codec and the key",
            Self::UnknownAlgorithm => "the server does not support the checksum algorithm",
        })
    }
}
