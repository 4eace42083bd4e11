//! How records are delimited in a byte stream.

use std::io;

use crate::error::{Result, ShuffleError, corrupt};
use crate::varint;

/// The maximum combined length of a key and its value. Spark stores a row's length as an `i32`.
const MAX_RECORD_LEN: usize = i32::MAX as usize;
/// The maximum length of a record header: two varints of ten bytes.
const MAX_HEADER_LEN: usize = 20;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Record<'a> {
    pub(crate) key: &'a [u8],
    pub(crate) value: &'a [u8],
}

impl Record<'_> {
    /// Returns the combined length of the key and the value.
    #[inline]
    pub(crate) fn payload_len(self) -> usize {
        self.key.len() + self.value.len()
    }

    /// Rejects a record that is too long for a reader to accept.
    #[inline]
    pub(crate) fn check_len(self) -> Result<()> {
        let len = self.payload_len();
        if len > MAX_RECORD_LEN {
            return Err(ShuffleError::Invalid(format!(
                "a key and its value or combiner have {len} bytes, maximum {MAX_RECORD_LEN}"
            )));
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Framing {
    /// The key length and the value length as varints, then the key and the value.
    Pairs,
    /// The key length as a big-endian `u32`, then the key. There is no value.
    Rows,
    /// The key only, with no delimiter.
    None,
}

impl Framing {
    /// Returns the length of `record` including its header.
    #[inline]
    pub(crate) fn framed_len(self, Record { key, value }: Record<'_>) -> usize {
        match self {
            Self::Pairs => {
                varint::encoded_len(key.len() as u64)
                    + varint::encoded_len(value.len() as u64)
                    + key.len()
                    + value.len()
            }
            Self::Rows => 4 + key.len(),
            Self::None => key.len(),
        }
    }

    /// Appends the header of a record to `output`.
    #[inline]
    pub(crate) fn write_header(self, output: &mut Vec<u8>, Record { key, value }: Record<'_>) {
        match self {
            Self::Pairs if key.len() | value.len() < 0x80 => {
                output.extend_from_slice(&[key.len() as u8, value.len() as u8]);
            }
            Self::Pairs => {
                varint::write_u64(output, key.len() as u64);
                varint::write_u64(output, value.len() as u64);
            }
            Self::Rows => output.extend_from_slice(&(key.len() as u32).to_be_bytes()),
            Self::None => {}
        }
    }

    /// Appends `record` and its header to `output`.
    #[inline]
    pub(crate) fn write_record(self, output: &mut Vec<u8>, record: Record<'_>) {
        self.write_header(output, record);
        output.extend_from_slice(record.key);
        output.extend_from_slice(record.value);
    }

    /// Consumes the first record of `input`. Returns `None` and consumes nothing if it is incomplete.
    #[inline]
    pub(crate) fn read_record<'a>(self, input: &mut &'a [u8]) -> Option<Record<'a>> {
        let (key_len, value_len, remaining) = self.parse_header(input)?;
        let (key, remaining) = remaining.split_at_checked(usize::try_from(key_len).ok()?)?;
        let (value, remaining) = remaining.split_at_checked(usize::try_from(value_len).ok()?)?;
        *input = remaining;
        Some(Record { key, value })
    }

    /// Returns the number of complete records at the start of `bytes`, and their total length. Fails if the
    /// remaining bytes cannot be the start of a valid record.
    pub(crate) fn count_records(self, bytes: &[u8]) -> io::Result<(usize, usize)> {
        if self == Self::None {
            return Ok((0, bytes.len()));
        }
        let mut remaining = bytes;
        let record_count = std::iter::from_fn(|| self.read_record(&mut remaining)).count();
        let is_valid_prefix = match self.parse_header(remaining) {
            Some((key_len, value_len, _)) => key_len.saturating_add(value_len) <= MAX_RECORD_LEN as u64,
            None => remaining.len() < MAX_HEADER_LEN,
        };
        if !is_valid_prefix {
            return Err(corrupt(format!("a record header has an invalid length, maximum {MAX_RECORD_LEN}")));
        }
        Ok((record_count, bytes.len() - remaining.len()))
    }

    /// Returns the key length, the value length and the bytes after the header.
    #[inline]
    fn parse_header(self, mut input: &[u8]) -> Option<(u64, u64, &[u8])> {
        match (self, input) {
            (Self::Pairs, &[key_len @ ..0x80, value_len @ ..0x80, ref remaining @ ..]) => {
                Some((key_len.into(), value_len.into(), remaining))
            }
            (Self::Pairs, _) => Some((varint::read_u64(&mut input)?, varint::read_u64(&mut input)?, input)),
            (Self::Rows, _) => {
                let (key_len, remaining) = input.split_first_chunk()?;
                Some((u32::from_be_bytes(*key_len).into(), 0, remaining))
            }
            (Self::None, _) => None,
        }
    }
}
