//! The format of lz4-java's `LZ4BlockOutputStream`, which is not the LZ4 frame format.

use std::io;

use lz4_flex::block::{CompressTable, compress_into_with_table, decompress_into};
use twox_hash::XxHash32;

use super::input::{BlockInput, append_zeros};
use crate::error::corrupt;

pub(super) const MAGIC: &[u8] = b"LZ4Block";
pub(super) const END_MARK: &[u8] = b"LZ4Block\x15\0\0\0\0\0\0\0\0\0\0\0\0";

/// The magic bytes, a token, the body's length, the uncompressed length and a checksum.
const HEADER_LEN: usize = 21;
const METHOD_RAW: u8 = 0x10;
const METHOD_COMPRESSED: u8 = 0x20;
/// The low bits of the token: a block holds up to `1024 << BLOCK_SIZE_LEVEL` bytes.
const BLOCK_SIZE_LEVEL: u8 = 5;

/// Writes `input` to `output` as one block, and returns the length of the block.
pub(super) fn compress_block(
    input: &[u8],
    output: &mut [u8],
    table: &mut CompressTable,
) -> io::Result<usize> {
    let body_len =
        compress_into_with_table(input, &mut output[HEADER_LEN..], table).map_err(io::Error::other)?;
    if body_len >= input.len() {
        return Ok(store_block(input, output));
    }
    Ok(write_header(input, output, METHOD_COMPRESSED, body_len))
}

/// Writes `input` to `output` as one uncompressed block, and returns the length of the block.
pub(super) fn store_block(input: &[u8], output: &mut [u8]) -> usize {
    output[HEADER_LEN..][..input.len()].copy_from_slice(input);
    write_header(input, output, METHOD_RAW, input.len())
}

/// Completes the `block` of `input`, whose body has `body_len` bytes. Returns the length of the block.
fn write_header(input: &[u8], block: &mut [u8], method: u8, body_len: usize) -> usize {
    block[..8].copy_from_slice(MAGIC);
    block[8] = method | BLOCK_SIZE_LEVEL;
    let fields = [body_len as u32, input.len() as u32, compute_checksum(input)];
    block[9..HEADER_LEN].copy_from_slice(fields.map(u32::to_le_bytes).as_flattened());
    HEADER_LEN + body_len
}

/// Appends the next block of `input` to `output`. Returns `false` if it is the end mark of a stream.
pub(super) fn decompress_block(input: &mut BlockInput<'_>, output: &mut Vec<u8>) -> io::Result<bool> {
    let header = input.read_array::<HEADER_LEN>()?;
    if !header.starts_with(MAGIC) {
        return Err(corrupt("an lz4 block does not start with \"LZ4Block\""));
    }
    let method = header[8] & 0xf0;
    let max_len = 1024usize << (header[8] & 0x0f);
    let read_field = |index: usize| u32::from_le_bytes(header[9..].as_chunks().0[index]);
    let body_len = read_field(0) as usize;
    let len = read_field(1) as usize;
    let expected_checksum = read_field(2);
    let is_consistent = match method {
        METHOD_RAW => body_len == len && (len > 0 || expected_checksum == 0),
        METHOD_COMPRESSED => len > 0 && body_len <= len + len / 255 + 16 && len / 255 <= body_len,
        _ => false,
    };
    if !is_consistent || len > max_len {
        return Err(corrupt("an lz4 block has an invalid header"));
    }
    if len == 0 {
        return Ok(false);
    }
    input.read_slice(body_len, |body| {
        let start = output.len();
        if method == METHOD_RAW {
            output.extend_from_slice(body);
        } else if decompress_into(body, append_zeros(output, len)).ok() != Some(len) {
            return Err(corrupt("an lz4 block does not decompress to the length in its header"));
        }
        if compute_checksum(&output[start..]) != expected_checksum {
            return Err(corrupt("an lz4 block does not match its checksum"));
        }
        Ok(true)
    })
}

fn compute_checksum(bytes: &[u8]) -> u32 {
    XxHash32::oneshot(0x9747_b28c, bytes) & 0x0fff_ffff
}
