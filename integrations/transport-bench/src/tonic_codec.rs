//! A gRPC codec without protobuf, so that tonic pays only for its transport.

use std::fs::File;
use std::mem::MaybeUninit;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use tonic::Status;
use tonic::codec::{BufferSettings, Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};

pub(crate) enum Payload {
    Memory(Bytes),
    /// A range of a file, which is read directly into the encode buffer.
    FileRange {
        file: Arc<File>,
        offset: u64,
        len: usize,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct RawCodec;

impl Codec for RawCodec {
    type Encode = Payload;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for RawCodec {
    type Item = Payload;
    type Error = Status;

    fn encode(&mut self, item: Payload, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        match item {
            Payload::Memory(bytes) => buffer.put_slice(&bytes),
            Payload::FileRange { file, offset, len } => append_file_range(buffer, &file, offset, len)?,
        }
        Ok(())
    }

    fn buffer_settings(&self) -> BufferSettings {
        create_buffer_settings()
    }
}

impl Decoder for RawCodec {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }

    fn buffer_settings(&self) -> BufferSettings {
        create_buffer_settings()
    }
}

fn create_buffer_settings() -> BufferSettings {
    BufferSettings::new(1 << 10, 256 << 10)
}

/// Appends up to `len` bytes of `file` at `offset` to `buffer`. The receiver detects a short read.
#[expect(unsafe_code, reason = "a safe read would cost tonic one more copy of every file byte")]
fn append_file_range(
    buffer: &mut EncodeBuf<'_>,
    file: &File,
    offset: u64,
    len: usize,
) -> std::io::Result<()> {
    buffer.reserve(len);
    // SAFETY: `pread` writes only initialized bytes to `spare`, and `advance_mut` covers exactly those.
    unsafe {
        let spare: &mut [MaybeUninit<u8>] = buffer.chunk_mut().as_uninit_slice_mut();
        let read_len = rustix::io::pread(file, &mut spare[..len], offset)?.0.len();
        buffer.advance_mut(read_len);
    }
    Ok(())
}
