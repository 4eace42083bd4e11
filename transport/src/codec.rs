//! [`FrameCodec`] as a [`tokio_util::codec`].
//!
//! The traits need an error type that also holds I/O errors. They are implemented here so that
//! `protocol` does not depend on [`Cause`].

use bytes::BytesMut;
use tokio_util::codec::{Decoder, Encoder};

use crate::error::Cause;
use crate::protocol::{Frame, FrameCodec};

impl Decoder for FrameCodec {
    type Item = Frame;
    type Error = Cause;

    fn decode(&mut self, input: &mut BytesMut) -> Result<Option<Frame>, Cause> {
        Ok(self.decode_frame(input)?)
    }
}

impl Encoder<Frame> for FrameCodec {
    type Error = Cause;

    fn encode(&mut self, frame: Frame, output: &mut BytesMut) -> Result<(), Cause> {
        output.extend_from_slice(&frame.to_vec());
        Ok(())
    }
}
