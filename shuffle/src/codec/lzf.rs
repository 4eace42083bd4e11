//! The chunk format of Ning's `LZFOutputStream`.

use std::io;

use super::input::BlockInput;
use crate::error::corrupt;

pub(super) const MAGIC: &[u8] = b"ZV";

const TYPE_RAW: u8 = 0;
const TYPE_COMPRESSED: u8 = 1;
/// The magic bytes, the type and the body's length.
const RAW_HEADER_LEN: usize = 5;
/// A compressed chunk also has its uncompressed length.
const COMPRESSED_HEADER_LEN: usize = 7;

const MAX_LITERAL_RUN_LEN: usize = 32;
const MAX_MATCH_DISTANCE: usize = 8192;
const MAX_MATCH_LEN: usize = 264;

/// Writes `input` to `output` as one chunk, and returns the length of the chunk.
pub(super) fn compress_block(input: &[u8], output: &mut [u8]) -> usize {
    let [input_high, input_low] = (input.len() as u16).to_be_bytes();
    let body_len = compress_body(input, &mut output[COMPRESSED_HEADER_LEN..]);
    if COMPRESSED_HEADER_LEN + body_len >= RAW_HEADER_LEN + input.len() {
        output[..RAW_HEADER_LEN].copy_from_slice(&[b'Z', b'V', TYPE_RAW, input_high, input_low]);
        output[RAW_HEADER_LEN..][..input.len()].copy_from_slice(input);
        return RAW_HEADER_LEN + input.len();
    }
    let [body_high, body_low] = (body_len as u16).to_be_bytes();
    let header = [b'Z', b'V', TYPE_COMPRESSED, body_high, body_low, input_high, input_low];
    output[..COMPRESSED_HEADER_LEN].copy_from_slice(&header);
    COMPRESSED_HEADER_LEN + body_len
}

/// Replaces the `lzf` crate's compressor, which initializes a 512 KiB table on each call, and can index
/// past its output when the input barely compresses.
fn compress_body(input: &[u8], output: &mut [u8]) -> usize {
    let mut output_len = 0;
    let mut emit_sequence = |literals: &[u8], back_reference: &[u8]| {
        for run in literals.chunks(MAX_LITERAL_RUN_LEN) {
            output[output_len] = run.len() as u8 - 1;
            output[output_len + 1..][..run.len()].copy_from_slice(run);
            output_len += 1 + run.len();
        }
        output[output_len..][..back_reference.len()].copy_from_slice(back_reference);
        output_len += back_reference.len();
    };
    let mut last_offset_by_hash = [0u16; 1 << 13];
    let mut literal_start = 0;
    let mut offset = 1;
    // As in liblzf, no match extends into the last two bytes.
    let searchable = &input[..input.len().saturating_sub(2)];
    while let Some(&[a, b, c]) = searchable.get(offset..offset + 3) {
        let hash = (u32::from_le_bytes([a, b, c, 0]).wrapping_mul(0x9e37_79b1) >> 19) as usize;
        let candidate = usize::from(std::mem::replace(&mut last_offset_by_hash[hash], offset as u16));
        if offset - candidate > MAX_MATCH_DISTANCE || searchable[candidate..candidate + 3] != [a, b, c] {
            offset += 1;
            continue;
        }
        let byte_pairs = searchable[offset..].iter().zip(&searchable[candidate..]).take(MAX_MATCH_LEN);
        let match_len = byte_pairs.take_while(|(current, earlier)| current == earlier).count();
        let [high, low] = ((offset - candidate - 1) as u16).to_be_bytes();
        let literals = &input[literal_start..offset];
        match match_len - 2 {
            short_len @ ..7 => emit_sequence(literals, &[(short_len as u8) << 5 | high, low]),
            long_len => emit_sequence(literals, &[7 << 5 | high, (long_len - 7) as u8, low]),
        }
        offset += match_len;
        literal_start = offset;
    }
    emit_sequence(&input[literal_start..], &[]);
    output_len
}

/// Appends the next chunk of `input` to `output`.
pub(super) fn decompress_block(input: &mut BlockInput<'_>, output: &mut Vec<u8>) -> io::Result<()> {
    let [b'Z', b'V', chunk_type @ (TYPE_RAW | TYPE_COMPRESSED), high, low] = input.read_array()? else {
        return Err(corrupt("an lzf chunk does not start with \"ZV\" and a known type"));
    };
    let body_len = u16::from_be_bytes([high, low]).into();
    if chunk_type == TYPE_RAW {
        return input.read_slice(body_len, |body| {
            output.extend_from_slice(body);
            Ok(())
        });
    }
    let expected_len = u16::from_be_bytes(input.read_array()?).into();
    input.read_slice(body_len, |body| match lzf::decompress(body, expected_len) {
        Ok(block) if block.len() == expected_len => {
            output.extend_from_slice(&block);
            Ok(())
        }
        _ => Err(corrupt("an lzf chunk does not decompress to the length in its header")),
    })
}
