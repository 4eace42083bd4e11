//! The format of snappy-java's `SnappyOutputStream`, which is not the Snappy framing format.

use std::io;

use snap::raw::{Decoder, Encoder, decompress_len};

use super::input::{BlockInput, append_zeros, check_block_len};
use crate::error::corrupt;

pub(super) const MAGIC: &[u8] = b"\x82SNAPPY\0";
/// The magic bytes, the version, and the minimum compatible version.
pub(super) const HEADER: &[u8] = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01";

/// The densest Snappy element copies 64 bytes and occupies 3.
const MAX_COMPRESSION_RATIO: usize = 22;

/// Writes `input` to `output` as one block, and returns the length of the block.
pub(super) fn compress_block(input: &[u8], output: &mut [u8], encoder: &mut Encoder) -> io::Result<usize> {
    let compressed_len = encoder.compress(input, &mut output[4..])?;
    output[..4].copy_from_slice(&(compressed_len as u32).to_be_bytes());
    Ok(4 + compressed_len)
}

/// Appends the next block of `input` to `output`, or skips a stream header.
pub(super) fn decompress_block(input: &mut BlockInput<'_>, output: &mut Vec<u8>) -> io::Result<()> {
    let prefix = input.read_array::<4>()?;
    if HEADER.starts_with(&prefix) {
        if input.read_array::<12>()? != HEADER[4..] {
            return Err(corrupt("a snappy stream has an unknown header"));
        }
        return Ok(());
    }
    input.read_slice(check_block_len(u32::from_be_bytes(prefix) as usize)?, |compressed| {
        let len = check_block_len(decompress_len(compressed).map_err(corrupt)?)?;
        if len / MAX_COMPRESSION_RATIO > compressed.len() {
            return Err(corrupt(format!(
                "a snappy block of {} bytes cannot expand to {len}",
                compressed.len()
            )));
        }
        Decoder::new().decompress(compressed, append_zeros(output, len)).map(drop).map_err(corrupt)
    })
}
