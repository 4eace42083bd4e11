use bytes::{Buf, Bytes, BytesMut};

use super::error::DecodeError;
use super::message::Message;

/// The maximum length of one frame's fields, which is enough for a long Java stack trace.
pub const MAX_FIELDS_LEN: usize = 1 << 20;

/// The largest body that Spark accepts inside a frame. A larger one must be sent as a stream.
pub const MAX_FRAME_BODY_LEN: u64 = i32::MAX as u64 - 32;

/// The length and the type byte.
pub(super) const PREFIX_LEN: usize = 9;

/// Spark's server sends a chunk of any size in one frame, so only an implausible length is rejected.
pub(super) const MAX_FRAME_LEN: i64 = 1 << 44;

/// The part of a frame that precedes its body.
///
/// Headers are decoded separately so that the body's actual length can determine its destination.
///
/// ```
/// use croupier_transport::protocol::{Header, Message};
///
/// let header = Header { message: Message::RpcRequest { request_id: 7 }, body_len: 5 };
/// let mut wire = Vec::new();
/// header.encode(&mut wire);
///
/// assert_eq!(Header::decode(&wire[..20]), Ok(None));
/// assert_eq!(Header::decode(&wire), Ok(Some((header, 21))));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    /// The type and its fields.
    pub message: Message,
    /// The length of the body that follows.
    pub body_len: u64,
}

impl Header {
    /// Appends the header to `output`.
    pub fn encode(&self, output: &mut Vec<u8>) {
        let start = output.len();
        output.extend_from_slice(&[0; 8]);
        self.message.encode(self.body_len, output);
        let framed_body_len = if self.message.is_body_framed() { self.body_len } else { 0 };
        let frame_len = (output.len() - start) as u64 + framed_body_len;
        output[start..start + 8].copy_from_slice(&frame_len.to_be_bytes());
    }

    /// Decodes the header at the start of `input`. Returns it with its length, or `None` if more bytes are needed.
    ///
    /// # Errors
    /// If the length, the type or a field is invalid, or the fields exceed [`MAX_FIELDS_LEN`].
    #[inline]
    pub fn decode(input: &[u8]) -> Result<Option<(Self, usize)>, DecodeError> {
        let Some((length, rest)) = input.split_first_chunk() else { return Ok(None) };
        let length = i64::from_be_bytes(*length);
        if !(PREFIX_LEN as i64..=MAX_FRAME_LEN).contains(&length) {
            return Err(DecodeError::FrameLength(length));
        }
        let Some((&message_type, rest)) = rest.split_first() else { return Ok(None) };
        let content_len = length as u64 - PREFIX_LEN as u64;
        let fields_len = Message::get_fixed_fields_len(message_type)?.map_or(content_len, |len| len as u64);
        DecodeError::check_limit("header length", fields_len, MAX_FIELDS_LEN)?;
        let framed_body_len = content_len.checked_sub(fields_len).ok_or(DecodeError::Truncated)?;
        let Some(fields) = rest.get(..fields_len as usize) else { return Ok(None) };
        let (message, body_len) = Message::decode(message_type, fields, framed_body_len)?;
        Ok(Some((Self { message, body_len }, PREFIX_LEN + fields.len())))
    }
}

/// A message with its entire body in memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// The type and its fields.
    pub message: Message,
    /// Empty for the types that have none.
    pub body: Bytes,
}

impl Frame {
    /// Creates a frame of `message` and `body`.
    pub fn new(message: Message, body: impl Into<Bytes>) -> Self {
        Self { message, body: body.into() }
    }

    /// The encoded frame.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut wire = Vec::new();
        Header { message: self.message.clone(), body_len: self.body.len() as u64 }.encode(&mut wire);
        wire.extend_from_slice(&self.body);
        wire
    }
}

/// A [`tokio_util::codec`] for complete frames in memory.
#[derive(Clone, Debug)]
pub struct FrameCodec {
    max_body_len: usize,
}

impl FrameCodec {
    /// Creates a codec that rejects a body longer than `max_body_len` as soon as its header has arrived.
    pub fn new(max_body_len: usize) -> Self {
        Self { max_body_len }
    }

    /// Removes the first frame from `input`. Returns `None` if it is incomplete.
    pub(crate) fn decode_frame(&self, input: &mut BytesMut) -> Result<Option<Frame>, DecodeError> {
        let Some((header, header_len)) = Header::decode(input)? else { return Ok(None) };
        DecodeError::check_limit("body length", header.body_len, self.max_body_len)?;
        let body_len = header.body_len as usize;
        if input.len() - header_len < body_len {
            return Ok(None);
        }
        input.advance(header_len);
        Ok(Some(Frame::new(header.message, input.split_to(body_len))))
    }
}
