//! Checksums of partitions, and the file that lists them.

use std::fmt;
use std::io::{self, BufRead};
use std::str::FromStr;

use crc_fast::{CrcAlgorithm, Digest};
use simd_adler32::Adler32;

use crate::block_id::truncate_for_error;

/// A value of `spark.shuffle.checksum.algorithm`.
///
/// ```
/// use croupier_blockstore::files::ChecksumAlgorithm;
///
/// assert_eq!("crc32c".parse::<ChecksumAlgorithm>()?.checksum(b"123456789"), 0xe306_9283);
/// # Ok::<(), croupier_blockstore::files::ChecksumError>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ChecksumAlgorithm {
    /// `ADLER32`
    #[default]
    Adler32,
    /// `CRC32`
    Crc32,
    /// `CRC32C`
    Crc32c,
}

/// Why a name is not a [`ChecksumAlgorithm`], or bytes are not [`Checksums`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ChecksumError {
    /// No algorithm has this name.
    #[error("{0:?} is not a checksum algorithm: expected ADLER32, CRC32 or CRC32C")]
    UnknownAlgorithm(String),
    /// The file ends inside a checksum.
    #[error("a checksum file holds 8-byte values, but this one has {0} bytes")]
    Length(usize),
    /// This partition's value is out of range.
    #[error("the checksum of partition {0} does not fit in 32 bits")]
    Value(usize),
}

impl ChecksumAlgorithm {
    /// Every algorithm.
    pub const ALL: [Self; 3] = [Self::Adler32, Self::Crc32, Self::Crc32c];

    /// Spark's name for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Adler32 => "ADLER32",
            Self::Crc32 => "CRC32",
            Self::Crc32c => "CRC32C",
        }
    }

    /// Starts an incremental checksum.
    pub fn hasher(self) -> Checksummer {
        Checksummer(match self {
            Self::Adler32 => State::Adler(Adler32::new()),
            Self::Crc32 => State::Crc(Digest::new(CrcAlgorithm::Crc32IsoHdlc)),
            Self::Crc32c => State::Crc(Digest::new(CrcAlgorithm::Crc32Iscsi)),
        })
    }

    /// The checksum of `bytes`.
    pub fn checksum(self, bytes: &[u8]) -> u32 {
        let mut hasher = self.hasher();
        hasher.update(bytes);
        hasher.finish()
    }

    /// The checksum of all the bytes that `reader` yields.
    ///
    /// # Errors
    /// If `reader` fails.
    pub fn checksum_reader(self, mut reader: impl BufRead) -> io::Result<u32> {
        let mut hasher = self.hasher();
        while let chunk @ [_, ..] = reader.fill_buf()? {
            hasher.update(chunk);
            let len = chunk.len();
            reader.consume(len);
        }
        Ok(hasher.finish())
    }
}

impl fmt::Display for ChecksumAlgorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for ChecksumAlgorithm {
    type Err = ChecksumError;

    /// Ignores letter case, as Spark does.
    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let known = Self::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(name));
        known.ok_or_else(|| ChecksumError::UnknownAlgorithm(truncate_for_error(name)))
    }
}

/// An incremental checksum. It is also a sink for [`io::copy`].
#[derive(Clone)]
pub struct Checksummer(State);

#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "short-lived, and created once for each partition")]
enum State {
    Adler(Adler32),
    Crc(Digest),
}

impl Checksummer {
    /// Adds `bytes` to the input.
    pub fn update(&mut self, bytes: &[u8]) {
        match &mut self.0 {
            State::Adler(state) => state.write(bytes),
            State::Crc(state) => state.update(bytes),
        }
    }

    /// The checksum of the input so far.
    pub fn finish(&self) -> u32 {
        match &self.0 {
            State::Adler(state) => state.finish(),
            State::Crc(state) => state.finalize() as u32,
        }
    }

    /// Discards the input so far.
    pub fn reset(&mut self) {
        match &mut self.0 {
            State::Adler(state) => state.reset(),
            State::Crc(state) => state.reset(),
        }
    }
}

impl io::Write for Checksummer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Checksummer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Checksummer").field(&self.finish()).finish()
    }
}

/// The contents of a checksum file: one value for each partition's stored bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Checksums(pub Vec<u32>);

impl Checksums {
    /// Parses `bytes`: a checksum file, or any sequence of its 8-byte values.
    ///
    /// # Errors
    /// If the length is not a multiple of 8, or a value does not fit in 32 bits.
    pub fn parse(bytes: &[u8]) -> Result<Self, ChecksumError> {
        let (words, []) = bytes.as_chunks::<8>() else {
            return Err(ChecksumError::Length(bytes.len()));
        };
        let parse_value = |(partition, word): (usize, &[u8; 8])| {
            u32::try_from(u64::from_be_bytes(*word)).map_err(|_| ChecksumError::Value(partition))
        };
        words.iter().enumerate().map(parse_value).collect::<Result<_, _>>().map(Self)
    }

    /// The contents of the checksum file.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.iter().flat_map(|&value| u64::from(value).to_be_bytes()).collect()
    }
}
