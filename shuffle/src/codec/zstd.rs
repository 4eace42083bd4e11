//! Standard Zstandard frames. Spark's frames have no length limit, so they are decoded incrementally.

use std::io::{self, BufRead};

use zstd::stream::raw::{DParameter, Decoder, InBuffer, Operation, OutBuffer};

use crate::error::corrupt;

pub(super) const MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";

/// An output with less than [`MIN_SPARE_LEN`] bytes of spare capacity grows by at least this much.
const CHUNK_LEN: usize = 64 << 10;
const MIN_SPARE_LEN: usize = 1 << 10;
/// The frame header descriptor of a single segment with a 4-byte content size, and no checksum.
const SINGLE_SEGMENT_DESCRIPTOR: u8 = 0b1010_0000;
/// A 128 MiB window. Spark compresses without knowing a stream's length, so at level 22 even a short frame
/// declares this. libzstd touches the window only as it decodes, so a short frame uses little of it.
const MAX_WINDOW_LOG: u32 = 27;

/// Writes `input`, of at most 128 KiB, to `output` as a frame of one raw block. Returns the length of the frame.
pub(super) fn store_block(input: &[u8], output: &mut [u8]) -> usize {
    let input_len = input.len() as u32;
    // The size, the block type 0, and the flag of the last block.
    let block_header = (input_len << 3 | 1).to_le_bytes();
    let mut len = 0;
    for part in [MAGIC, &[SINGLE_SEGMENT_DESCRIPTOR], &input_len.to_le_bytes(), &block_header[..3], input] {
        output[len..][..part.len()].copy_from_slice(part);
        len += part.len();
    }
    len
}

#[derive(Default)]
pub(super) struct FrameDecoder {
    /// Created on first use, so that other codecs do not allocate it.
    decoder: Option<Decoder<'static>>,
    has_buffered_output: bool,
}

impl FrameDecoder {
    /// Decodes bytes from `reader` into the spare capacity of `output`. Returns `false` at the end of a frame.
    pub(super) fn decompress_chunk(
        &mut self,
        reader: &mut dyn BufRead,
        output: &mut Vec<u8>,
    ) -> io::Result<bool> {
        let decoder = match &mut self.decoder {
            Some(decoder) => decoder,
            None => {
                let mut decoder = Decoder::new()?;
                decoder.set_parameter(DParameter::WindowLogMax(MAX_WINDOW_LOG))?;
                self.decoder.insert(decoder)
            }
        };
        let start = output.len();
        if output.capacity() - start < MIN_SPARE_LEN {
            output.reserve(CHUNK_LEN);
        }
        let mut in_buffer = InBuffer::around(reader.fill_buf()?);
        let mut out_buffer = OutBuffer::around_pos(output, start);
        let is_inside_frame = decoder.run(&mut in_buffer, &mut out_buffer).map_err(corrupt)? != 0;
        let consumed_len = in_buffer.pos();
        reader.consume(consumed_len);
        self.has_buffered_output = is_inside_frame && output.len() == output.capacity();
        Ok(is_inside_frame)
    }

    /// Whether the decoder may produce more output without further input.
    pub(super) fn has_buffered_output(&self) -> bool {
        self.has_buffered_output
    }
}
