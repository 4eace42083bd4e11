//! Bounded reads of compressed input, shared by the formats.

use std::io::{self, BufRead, Read};

use crate::error::corrupt;

/// The maximum length that a block's header may declare. lz4-java has the same limit.
const MAX_BLOCK_LEN: usize = 32 << 20;

/// A reader of compressed bytes.
pub(super) struct BlockInput<'a> {
    pub(super) reader: &'a mut dyn BufRead,
    /// Assembles bytes that are not contiguous in the buffer of `reader`.
    pub(super) scratch: &'a mut Vec<u8>,
}

impl BlockInput<'_> {
    pub(super) fn read_array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        self.read_slice(N, |bytes| bytes.try_into().map_err(corrupt))
    }

    /// Passes the next `len` bytes to `parse`. Memory grows with the bytes actually read, not with `len`.
    pub(super) fn read_slice<T>(
        &mut self,
        len: usize,
        parse: impl FnOnce(&[u8]) -> io::Result<T>,
    ) -> io::Result<T> {
        let Self { reader, scratch } = self;
        if let Some(bytes) = reader.fill_buf()?.get(..len) {
            let result = parse(bytes);
            reader.consume(len);
            return result;
        }
        scratch.clear();
        if reader.take(len as u64).read_to_end(scratch)? < len {
            return Err(create_truncation_error());
        }
        parse(scratch)
    }
}

/// Returns `len`, a length from a block's header, if it is within the limit.
pub(super) fn check_block_len(len: usize) -> io::Result<usize> {
    if len > MAX_BLOCK_LEN {
        return Err(corrupt(format!(
            "a compressed block declares {len} bytes, over the limit of {MAX_BLOCK_LEN}"
        )));
    }
    Ok(len)
}

/// Appends `len` zero bytes to `output`, and returns them.
pub(super) fn append_zeros(output: &mut Vec<u8>, len: usize) -> &mut [u8] {
    let start = output.len();
    output.resize(start + len, 0);
    &mut output[start..]
}

pub(super) fn create_truncation_error() -> io::Error {
    corrupt("the compressed stream is truncated")
}
