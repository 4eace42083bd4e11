//! Decompression of blocks and of complete streams.

use std::io::{self, BufRead, Read};
use std::{fmt, mem};

use super::input::{BlockInput, create_truncation_error};
use super::kind::Codec;
use super::zstd::FrameDecoder;
use super::{lz4, lzf, snappy};

impl Codec {
    /// Returns a reader that decompresses `compressed`, which holds any number of concatenated streams.
    ///
    /// Its memory is bounded whatever the input declares: a block may have at most 32 MiB, and a zstd
    /// window at most 128 MiB, which is that of level 22. Corruption that the format can detect is reported
    /// as [`io::ErrorKind::InvalidData`].
    pub fn decoder<R: BufRead>(self, compressed: R) -> Decoder<R> {
        Decoder { compressed, decompressor: Decompressor::new(self), block: io::Cursor::default() }
    }
}

/// The reader that [`Codec::decoder`] returns.
pub struct Decoder<R> {
    compressed: R,
    decompressor: Decompressor,
    block: io::Cursor<Vec<u8>>,
}

impl<R: BufRead> Read for Decoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.block.fill_buf()?.is_empty() {
            self.block.set_position(0);
            self.block.get_mut().clear();
            if !self.decompressor.next_block(&mut self.compressed, self.block.get_mut())? {
                return self.decompressor.finish().map(|()| 0);
            }
        }
        self.block.read(buffer)
    }
}

impl<R> fmt::Debug for Decoder<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decoder").field("codec", &self.decompressor.codec).finish_non_exhaustive()
    }
}

/// Decompresses one block at a time, reusing its state.
pub(crate) struct Decompressor {
    codec: Codec,
    zstd: FrameDecoder,
    /// Holds a block that is not contiguous in the reader's buffer.
    scratch: Vec<u8>,
    /// Whether the input would be truncated if it ended here.
    is_inside_stream: bool,
}

impl Decompressor {
    pub(crate) fn new(codec: Codec) -> Self {
        Self { codec, zstd: FrameDecoder::default(), scratch: Vec::new(), is_inside_stream: false }
    }

    /// Appends the next block of `reader`, which may be empty, to `output`. Returns `false` at the end of
    /// `reader`.
    pub(crate) fn next_block(&mut self, reader: &mut dyn BufRead, output: &mut Vec<u8>) -> io::Result<bool> {
        if reader.fill_buf()?.is_empty() && !self.zstd.has_buffered_output() {
            return Ok(false);
        }
        let mut input = BlockInput { reader, scratch: &mut self.scratch };
        match self.codec {
            Codec::Lz4 => self.is_inside_stream = lz4::decompress_block(&mut input, output)?,
            Codec::Zstd => self.is_inside_stream = self.zstd.decompress_chunk(input.reader, output)?,
            Codec::Snappy => snappy::decompress_block(&mut input, output)?,
            Codec::Lzf => lzf::decompress_block(&mut input, output)?,
            Codec::None => {
                let available = input.reader.fill_buf()?;
                let len = available.len().min(self.codec.block_size());
                output.extend_from_slice(&available[..len]);
                input.reader.consume(len);
            }
        }
        Ok(true)
    }

    /// Checks that the input ended at the end of a stream, and prepares for another input.
    pub(crate) fn finish(&mut self) -> io::Result<()> {
        if mem::take(&mut self.is_inside_stream) { Err(create_truncation_error()) } else { Ok(()) }
    }
}
