//! The stored form of a sequence of integers: a base, and each value's offset from it in a fixed width.

use std::ops::Range;

use bitpacking::{BitPacker, BitPacker1x};

use super::chunk::{ChunkCursor, ChunkWriter, Result, Section, create_error};

const BLOCK_LEN: usize = BitPacker1x::BLOCK_LEN;
/// Wider offsets use whole bytes, and keep their low bits. They are often floats or hashes with few distinct
/// values, which the codec can only find if they are aligned.
const MAX_PACKED_WIDTH: u32 = 24;

/// Writes the integers `base + offset` for each of `offsets`. Writes nothing if there are none.
pub(super) fn write_integers<T: Copy + Ord + Into<u64>>(chunk: &mut ChunkWriter, base: i64, offsets: &[T]) {
    let Some(&first) = offsets.first() else { return };
    let (min, max) = fold_bounds(first, offsets.iter().copied());
    let min_value = base.wrapping_add_unsigned(min);
    let max_value = base.wrapping_add_unsigned(max);
    let bit_width = count_bits(max_value.abs_diff(min_value));
    if bit_width <= MAX_PACKED_WIDTH {
        write_header(chunk, min_value, bit_width);
        pack_bits(chunk.section_mut(Section::Packed), offsets, min, bit_width as usize);
        return;
    }
    let aligned_base = min_value >> MAX_PACKED_WIDTH << MAX_PACKED_WIDTH;
    let byte_width = count_bits(max_value.abs_diff(aligned_base)).div_ceil(8);
    write_header(chunk, aligned_base, 8 * byte_width);
    let delta = base.wrapping_sub(aligned_base).cast_unsigned();
    pack_bytes(chunk.section_mut(Section::Wide), offsets, delta, byte_width as usize);
}

/// Writes a sequence in which every integer is `value`.
pub(super) fn write_constant(chunk: &mut ChunkWriter, value: i64) {
    write_header(chunk, value, 0);
}

fn count_bits(value: u64) -> u32 {
    u64::BITS - value.leading_zeros()
}

fn write_header(chunk: &mut ChunkWriter, base: i64, bit_width: u32) {
    chunk.write_varint(bit_width.into());
    chunk.write_varint(encode_zigzag(base));
}

/// Maps values near zero, of either sign, to small numbers.
#[inline]
pub(super) fn encode_zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)).cast_unsigned()
}

/// Returns the minimum and the maximum of `initial` and `values`.
#[inline]
pub(super) fn fold_bounds<T: Copy + Ord + Into<U>, U>(initial: T, values: impl Iterator<Item = T>) -> (U, U) {
    let (min, max) = values.fold((initial, initial), |(min, max), next| (min.min(next), max.max(next)));
    (min.into(), max.into())
}

fn pack_bits<T: Copy + Into<u64>>(output: &mut Vec<u8>, offsets: &[T], min: u64, bit_width: usize) {
    if bit_width == 0 {
        return;
    }
    let start = output.len();
    let packed_block_len = BLOCK_LEN * bit_width / 8;
    output.resize(start + offsets.len().div_ceil(BLOCK_LEN) * packed_block_len, 0);
    for (offsets, packed) in offsets.chunks(BLOCK_LEN).zip(output[start..].chunks_exact_mut(packed_block_len))
    {
        let mut block = [0; BLOCK_LEN];
        for (slot, &offset) in block.iter_mut().zip(offsets) {
            *slot = (offset.into() as u32).wrapping_sub(min as u32);
        }
        BitPacker1x.compress(&block, packed, bit_width as u8);
    }
    // `BitPacker1x` concatenates the bits in order, so the padding of the last block can be dropped.
    output.truncate(start + (offsets.len() * bit_width).div_ceil(8));
}

fn pack_bytes<T: Copy + Into<u64>>(output: &mut Vec<u8>, offsets: &[T], delta: u64, byte_width: usize) {
    let start = output.len();
    let end = start + offsets.len() * byte_width;
    // Each store has eight bytes, of which the next overwrites the excess.
    output.resize(end + size_of::<u64>(), 0);
    let packed = &mut output[start..];
    for (index, &offset) in offsets.iter().enumerate() {
        let bytes = offset.into().wrapping_add(delta).to_le_bytes();
        packed[index * byte_width..][..bytes.len()].copy_from_slice(&bytes);
    }
    output.truncate(end);
}

/// A stored sequence of integers, of which any range can be decoded.
#[derive(Default)]
pub(super) struct PackedIntegers<'a> {
    base: i64,
    bit_width: usize,
    bytes: &'a [u8],
}

impl<'a> PackedIntegers<'a> {
    /// Reads a sequence of `count` integers from `cursor`.
    pub(super) fn read(cursor: &mut ChunkCursor<'a>, count: usize) -> Result<Self> {
        if count == 0 {
            return Ok(Self::default());
        }
        let bit_width = cursor.read_varint()?;
        let section = match bit_width {
            _ if bit_width <= MAX_PACKED_WIDTH.into() => Section::Packed,
            32 | 40 | 48 | 56 | 64 => Section::Wide,
            _ => return Err(create_error(format!("a column has integers of {bit_width} bits"))),
        };
        let zigzag = cursor.read_varint()?;
        let base = (zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed();
        let bytes = cursor.read_bytes(section, count.saturating_mul(bit_width as usize).div_ceil(8))?;
        Ok(Self { base, bit_width: bit_width as usize, bytes })
    }

    pub(super) fn is_all_zero(&self) -> bool {
        self.base == 0 && self.bit_width == 0
    }

    /// Appends the integers in `range` to `output`, through `convert`.
    #[inline]
    pub(super) fn decode_range<T: Clone>(
        &self,
        range: Range<usize>,
        output: &mut Vec<T>,
        convert: impl Fn(i64) -> T,
    ) {
        let Self { base, bit_width, bytes } = *self;
        if bit_width == 0 {
            output.resize(output.len() + range.len(), convert(base));
        } else if bit_width <= MAX_PACKED_WIDTH as usize {
            let mut block = [0; BLOCK_LEN];
            for block_index in range.start / BLOCK_LEN..range.end.div_ceil(BLOCK_LEN) {
                self.unpack_block(block_index, &mut block);
                let block_start = block_index * BLOCK_LEN;
                let offsets =
                    &block[range.start.saturating_sub(block_start)..BLOCK_LEN.min(range.end - block_start)];
                output.extend(offsets.iter().map(|&offset| convert(base.wrapping_add(offset.into()))));
            }
        } else {
            let mask = u64::MAX >> (64 - bit_width);
            let read_offset =
                |index| u64::from_le_bytes(pad_prefix(&bytes[index * (bit_width / 8)..])) & mask;
            output.extend(range.map(|index| convert(base.wrapping_add_unsigned(read_offset(index)))));
        }
    }

    fn unpack_block(&self, block_index: usize, block: &mut [u32; BLOCK_LEN]) {
        let packed_block_len = BLOCK_LEN * self.bit_width / 8;
        let packed = &self.bytes[block_index * packed_block_len..];
        if packed.len() >= packed_block_len {
            BitPacker1x.decompress(packed, block, self.bit_width as u8);
        } else {
            BitPacker1x.decompress(&pad_prefix::<{ 4 * BLOCK_LEN }>(packed), block, self.bit_width as u8);
        }
    }
}

/// Returns the first `N` of `bytes`, padded with zeros if there are fewer.
#[inline]
pub(super) fn pad_prefix<const N: usize>(bytes: &[u8]) -> [u8; N] {
    bytes.first_chunk().copied().unwrap_or_else(|| {
        let mut padded = [0; N];
        padded[..bytes.len()].copy_from_slice(bytes);
        padded
    })
}
