use bytes::BufMut;

use super::error::DecodeError;

/// Reads Spark's big-endian fields. Short or malformed input is an error, never a panic.
///
/// ```
/// use croupier_transport::protocol::{FieldReader, PutFields};
///
/// let mut message = Vec::new();
/// message.put_array(&["a", "b"], |out, name| out.put_str(name));
///
/// let mut fields = FieldReader::new(&message);
/// assert_eq!(fields.array(10, FieldReader::str)?, ["a", "b"]);
/// fields.finish()?;
/// # Ok::<(), croupier_transport::protocol::DecodeError>(())
/// ```
#[derive(Clone, Debug)]
pub struct FieldReader<'a> {
    rest: &'a [u8],
}

impl<'a> FieldReader<'a> {
    /// Creates a reader at the start of `bytes`.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }

    /// Reads one byte.
    ///
    /// # Errors
    /// If the input is truncated.
    #[inline]
    pub fn u8(&mut self) -> Result<u8, DecodeError> {
        self.read_array().map(u8::from_be_bytes)
    }

    /// Reads a Java `int`.
    ///
    /// # Errors
    /// If the input is truncated.
    #[inline]
    pub fn i32(&mut self) -> Result<i32, DecodeError> {
        self.read_array().map(i32::from_be_bytes)
    }

    /// Reads a Java `long`.
    ///
    /// # Errors
    /// If the input is truncated.
    #[inline]
    pub fn i64(&mut self) -> Result<i64, DecodeError> {
        self.read_array().map(i64::from_be_bytes)
    }

    /// Reads a non-negative Java `int`.
    ///
    /// # Errors
    /// If the input is truncated, or the value is negative.
    #[inline]
    pub fn u31(&mut self) -> Result<u32, DecodeError> {
        self.i32()?.try_into().or(Err(NEGATIVE_VALUE))
    }

    /// Reads a non-negative Java `long`.
    ///
    /// # Errors
    /// If the input is truncated, or the value is negative.
    #[inline]
    pub fn u63(&mut self) -> Result<u64, DecodeError> {
        self.i64()?.try_into().or(Err(NEGATIVE_VALUE))
    }

    /// Reads a length and that many bytes.
    ///
    /// # Errors
    /// If the input is truncated, or the length is negative.
    pub fn bytes(&mut self) -> Result<&'a [u8], DecodeError> {
        let len = self.u31()?;
        self.take(len as usize)
    }

    /// Reads a length and that many bytes of UTF-8.
    ///
    /// # Errors
    /// If the input is truncated, the length is negative, or the bytes are not UTF-8.
    pub fn str(&mut self) -> Result<&'a str, DecodeError> {
        str::from_utf8(self.bytes()?).or(Err(DecodeError::Invalid("a string is not UTF-8")))
    }

    /// Like [`str`](Self::str), but returns an owned string.
    ///
    /// # Errors
    /// As `str`.
    pub fn string(&mut self) -> Result<String, DecodeError> {
        self.str().map(str::to_owned)
    }

    /// Reads a count, then calls `read_item` that many times.
    ///
    /// # Errors
    /// If the input is truncated, the count is negative or exceeds `limit`, or `read_item` fails.
    pub fn array<T>(
        &mut self,
        limit: usize,
        mut read_item: impl FnMut(&mut Self) -> Result<T, DecodeError>,
    ) -> Result<Vec<T>, DecodeError> {
        let count = self.u31()?;
        DecodeError::check_limit("array length", count.into(), limit)?;
        // `count` is untrusted, so reserve no more than the length of the input.
        let mut items = Vec::with_capacity((count as usize).min(self.rest.len() / size_of::<T>().max(1)));
        for _ in 0..count {
            items.push(read_item(self)?);
        }
        Ok(items)
    }

    /// Reads the next `len` bytes.
    ///
    /// # Errors
    /// If the input is truncated.
    pub fn take(&mut self, len: usize) -> Result<&'a [u8], DecodeError> {
        self.rest.split_off(..len).ok_or(DecodeError::Truncated)
    }

    /// The bytes that have not been read.
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// Checks that every byte has been read.
    ///
    /// # Errors
    /// [`DecodeError::Trailing`] if bytes remain.
    pub fn finish(self) -> Result<(), DecodeError> {
        if self.rest.is_empty() { Ok(()) } else { Err(DecodeError::Trailing(self.rest.len())) }
    }

    #[inline]
    fn read_array<const N: usize>(&mut self) -> Result<[u8; N], DecodeError> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(DecodeError::Truncated)?;
        self.rest = rest;
        Ok(*bytes)
    }
}

const NEGATIVE_VALUE: DecodeError = DecodeError::Invalid("a length or an id is negative");

/// Writes the length-prefixed fields that [`FieldReader`] reads. Write numbers with [`BufMut`].
pub trait PutFields: BufMut + Sized {
    /// Writes the length of `bytes`, then `bytes`.
    fn put_counted(&mut self, bytes: &[u8]) {
        self.put_u32(bytes.len() as u32);
        self.put_slice(bytes);
    }

    /// Writes the length of `text` in bytes, then `text`.
    fn put_str(&mut self, text: &str) {
        self.put_counted(text.as_bytes());
    }

    /// Writes the count of `items`, then calls `put_item` for each.
    fn put_array<T>(&mut self, items: &[T], mut put_item: impl FnMut(&mut Self, &T)) {
        self.put_u32(items.len() as u32);
        items.iter().for_each(|item| put_item(self, item));
    }
}

impl<B: BufMut> PutFields for B {}
