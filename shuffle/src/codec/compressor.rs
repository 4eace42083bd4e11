//! Compression of blocks and of complete streams.

use std::io;

use super::history::CompressionHistory;
use super::kind::Codec;
use super::{lz4, lzf, snappy};

impl Codec {
    /// Compresses `input` as one complete stream.
    ///
    /// # Errors
    ///
    /// Fails if the compressor cannot allocate its state.
    pub fn compress(self, input: &[u8]) -> io::Result<Vec<u8>> {
        Ok([self.header(), &Compressor::compress_blocks(self, input)?, self.trailer()].concat())
    }
}

/// Compresses one block at a time, reusing its state.
pub(crate) struct Compressor {
    state: CompressorState,
    output: Vec<u8>,
}

enum CompressorState {
    Lz4(Box<lz4_flex::block::CompressTable>),
    Zstd(zstd::bulk::Compressor<'static>),
    Snappy(Box<snap::raw::Encoder>),
    Lzf,
    None,
}

impl Compressor {
    pub(crate) fn new(codec: Codec, zstd_level: i32) -> io::Result<Self> {
        let state = match codec {
            Codec::Lz4 => CompressorState::Lz4(Box::default()),
            Codec::Zstd => CompressorState::Zstd(zstd::bulk::Compressor::new(zstd_level)?),
            Codec::Snappy => CompressorState::Snappy(Box::new(snap::raw::Encoder::new())),
            Codec::Lzf => CompressorState::Lzf,
            Codec::None => CompressorState::None,
        };
        Ok(Self { state, output: Vec::new() })
    }

    /// Compresses `input`, of any length, into blocks with no stream header or trailer.
    pub(crate) fn compress_blocks(codec: Codec, input: &[u8]) -> io::Result<Vec<u8>> {
        let mut compressor = Self::new(codec, 1)?;
        let mut blocks = Vec::new();
        for block in input.chunks(codec.block_size()) {
            blocks.extend_from_slice(compressor.compress(block)?);
        }
        Ok(blocks)
    }

    /// Compresses `input`, which has from 1 to [`Codec::block_size`] bytes, as one block.
    pub(crate) fn compress<'a>(&'a mut self, input: &'a [u8]) -> io::Result<&'a [u8]> {
        let output = reserve_output(&mut self.output, input.len());
        let len = match &mut self.state {
            CompressorState::Lz4(table) => lz4::compress_block(input, output, table)?,
            CompressorState::Zstd(context) => context.compress_to_buffer(input, output)?,
            CompressorState::Snappy(encoder) => snappy::compress_block(input, output, encoder)?,
            CompressorState::Lzf => lzf::compress_block(input, output),
            CompressorState::None => return Ok(input),
        };
        Ok(&self.output[..len])
    }

    /// Like [`Self::compress`], but lz4 and zstd store `input` uncompressed if `history` predicts no gain.
    pub(crate) fn compress_or_store<'a>(
        &'a mut self,
        input: &'a [u8],
        history: &mut CompressionHistory,
    ) -> io::Result<&'a [u8]> {
        let store_block = match self.state {
            CompressorState::Lz4(_) => lz4::store_block,
            CompressorState::Zstd(_) => super::zstd::store_block,
            _ => return self.compress(input),
        };
        if history.skip_block() {
            let len = store_block(input, reserve_output(&mut self.output, input.len()));
            return Ok(&self.output[..len]);
        }
        let block = self.compress(input)?;
        history.record_attempt(input.len(), block.len());
        Ok(block)
    }
}

/// Returns `output` with enough bytes for a block of `input_len` bytes in any format.
fn reserve_output(output: &mut Vec<u8>, input_len: usize) -> &mut [u8] {
    // Snappy's worst case is the largest, with an expansion of one sixth.
    let max_output_len = input_len + input_len / 4 + 128;
    if output.len() < max_output_len {
        *output = vec![0; max_output_len];
    }
    output
}
