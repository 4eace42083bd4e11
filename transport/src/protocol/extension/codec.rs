//! The encoding of extension frames.

use std::time::Duration;

use bytes::{BufMut, Bytes};

use super::limits::{
    MAX_CALL_HEAD_LEN, MAX_FETCH_COUNT, MAX_ITEM_LEN, MAX_METADATA_COUNT, MAX_STREAM_NAME_COUNT,
};
use super::message::{CallBody, ExtensionMessage};
use crate::protocol::error::DecodeError;
use crate::protocol::fields::{FieldReader, PutFields};
use crate::protocol::frame::{Header, MAX_FIELDS_LEN, PREFIX_LEN};
use crate::protocol::message::Message;

// Spark rejects a negative type byte, so it will never assign these.
const HELLO: u8 = 0x80;
const PING: u8 = 0x81;
const PONG: u8 = 0x82;
const CANCEL: u8 = 0x83;
const PAUSE: u8 = 0x84;
const RESUME: u8 = 0x85;
const FETCH_CHUNKS: u8 = 0x86;
const FETCH_STREAMS: u8 = 0x87;
const CALL: u8 = 0x88;
const CALL_RESPONSE: u8 = 0x89;
const FAILURE: u8 = 0x8a;
const BEGIN_REQUEST: u8 = 0x8b;
const BEGIN_RESPONSE: u8 = 0x8c;
const DATA: u8 = 0x8d;
const END: u8 = 0x8e;
const CREDIT: u8 = 0x8f;
const STOP: u8 = 0x90;

/// The length of a `Data` frame without its body.
pub(crate) const DATA_HEADER_LEN: usize = PREFIX_LEN + 12;
/// Covers the fixed fields of a call, and the length prefixes of its metadata.
const MAX_CALL_FIELDS_LEN: usize = MAX_CALL_HEAD_LEN + 8 * MAX_METADATA_COUNT + 64;

/// What the type byte of a frame shows, before the frame is decoded.
#[derive(Clone, Copy)]
pub(crate) struct FrameKind {
    pub(crate) is_extension: bool,
    pub(crate) is_request: bool,
}

impl FrameKind {
    /// Returns the kind of the frame at the start of `input`, or `None` if more bytes are needed.
    #[inline]
    pub(crate) fn peek(input: &[u8]) -> Option<Self> {
        let message_type = *input.get(PREFIX_LEN - 1)?;
        Some(Self {
            is_extension: (HELLO..=STOP).contains(&message_type),
            is_request: Message::is_request_type(message_type)
                || matches!(message_type, FETCH_CHUNKS | FETCH_STREAMS | CALL | BEGIN_REQUEST),
        })
    }
}

impl ExtensionMessage {
    /// Appends the frame, without its body, to `output`.
    pub fn encode(&self, output: &mut Vec<u8>) {
        let start = output.len();
        output.extend_from_slice(&[0; PREFIX_LEN]);
        output[start + PREFIX_LEN - 1] = self.encode_fields(output);
        let frame_len = (output.len() - start) as u64;
        output[start..start + 8].copy_from_slice(&frame_len.to_be_bytes());
    }

    /// Decodes the frame at the start of `input`. Returns it with its length, or `None` if more bytes are needed.
    ///
    /// # Errors
    /// If the length, the type or a field is invalid, or exceeds its limit.
    #[inline]
    pub fn decode(input: &[u8]) -> Result<Option<(Self, usize)>, DecodeError> {
        let Some(([length @ .., message_type], rest)) = input.split_first_chunk::<PREFIX_LEN>() else {
            return Ok(None);
        };
        let length = i64::from_be_bytes(*length);
        let fields_len = u64::try_from(length).ok().and_then(|length| length.checked_sub(PREFIX_LEN as u64));
        let fields_len = fields_len.filter(|&len| len <= MAX_FIELDS_LEN as u64);
        let fields_len = fields_len.ok_or(DecodeError::FrameLength(length))? as usize;
        if matches!(*message_type, CALL | CALL_RESPONSE) {
            DecodeError::check_limit("call header length", fields_len as u64, MAX_CALL_FIELDS_LEN)?;
        }
        let Some(fields) = rest.get(..fields_len) else { return Ok(None) };
        let mut fields = FieldReader::new(fields);
        let message = Self::decode_fields(*message_type, &mut fields)?;
        if *message_type != HELLO {
            fields.finish()?;
        }
        Ok(Some((message, PREFIX_LEN + fields_len)))
    }

    /// Writes the fields, and returns the type byte.
    fn encode_fields(&self, output: &mut Vec<u8>) -> u8 {
        match self {
            Self::Hello { max_requests, max_request_bytes } => {
                output.put_u32(*max_requests);
                output.put_u64(*max_request_bytes);
                HELLO
            }
            Self::Ping => PING,
            Self::Pong => PONG,
            Self::Cancel { request_id } => {
                output.put_i64(*request_id);
                CANCEL
            }
            Self::Pause { request_id } => {
                output.put_i64(*request_id);
                PAUSE
            }
            Self::Resume { request_id } => {
                output.put_i64(*request_id);
                RESUME
            }
            Self::FetchChunks { request_id, stream, indexes } => {
                output.put_i64(*request_id);
                output.put_i64(*stream);
                output.put_i32(indexes.start);
                output.put_i32(indexes.end);
                FETCH_CHUNKS
            }
            Self::FetchStreams { request_id, first_index, names } => {
                output.put_i64(*request_id);
                output.put_i32(*first_index);
                output.put_array(names, |output, name| output.put_str(name));
                FETCH_STREAMS
            }
            Self::Call { request_id, timeout, method, metadata, body } => {
                output.put_i64(*request_id);
                let to_micros = |timeout: Duration| timeout.as_micros().try_into().unwrap_or(i64::MAX);
                output.put_i64(timeout.map_or(-1, to_micros));
                output.put_str(method);
                put_call_content(output, metadata, *body);
                CALL
            }
            Self::CallResponse { request_id, metadata, body } => {
                output.put_i64(*request_id);
                put_call_content(output, metadata, *body);
                CALL_RESPONSE
            }
            Self::Failure { code, message } => {
                output.push(*code);
                Header { message: message.clone(), body_len: 0 }.encode(output);
                FAILURE
            }
            Self::BeginRequest { transfer_id, header } => {
                output.put_u64(*transfer_id);
                header.encode(output);
                BEGIN_REQUEST
            }
            Self::BeginResponse { transfer_id, header } => {
                output.put_u64(*transfer_id);
                header.encode(output);
                BEGIN_RESPONSE
            }
            Self::Data { transfer_id, len } => {
                output.extend_from_slice(&transfer_id.to_be_bytes());
                output.extend_from_slice(&len.to_be_bytes());
                DATA
            }
            Self::End { transfer_id, code, text } => {
                output.put_u64(*transfer_id);
                output.push(*code);
                output.put_str(text);
                END
            }
            Self::Credit { transfer_id, len } => {
                output.put_u64(*transfer_id);
                output.put_u64(*len);
                CREDIT
            }
            Self::Stop { transfer_id } => {
                output.put_u64(*transfer_id);
                STOP
            }
        }
    }

    #[inline]
    fn decode_fields(message_type: u8, fields: &mut FieldReader<'_>) -> Result<Self, DecodeError> {
        Ok(match message_type {
            HELLO => Self::Hello { max_requests: fields.u31()?, max_request_bytes: fields.u63()? },
            PING => Self::Ping,
            PONG => Self::Pong,
            CANCEL => Self::Cancel { request_id: fields.i64()? },
            PAUSE => Self::Pause { request_id: fields.i64()? },
            RESUME => Self::Resume { request_id: fields.i64()? },
            FETCH_CHUNKS => {
                let request_id = fields.i64()?;
                let stream = fields.i64()?;
                let indexes = fields.i32()?..fields.i32()?;
                DecodeError::check_limit("chunk count", indexes.len() as u64, MAX_FETCH_COUNT)?;
                Self::FetchChunks { request_id, stream, indexes }
            }
            FETCH_STREAMS => {
                let request_id = fields.i64()?;
                let first_index = fields.u31()?;
                DecodeError::check_limit("stream index", first_index.into(), MAX_FETCH_COUNT)?;
                let names = fields.array(MAX_STREAM_NAME_COUNT, FieldReader::string)?;
                Self::FetchStreams { request_id, first_index: first_index.cast_signed(), names }
            }
            CALL => Self::Call {
                request_id: fields.i64()?,
                timeout: fields.i64()?.try_into().ok().map(Duration::from_micros),
                method: fields.string()?,
                metadata: read_metadata(fields)?,
                body: read_call_body(fields)?,
            },
            CALL_RESPONSE => Self::CallResponse {
                request_id: fields.i64()?,
                metadata: read_metadata(fields)?,
                body: read_call_body(fields)?,
            },
            FAILURE => {
                let code = fields.u8()?;
                let header = read_header(fields, |message| {
                    matches!(message, Message::RpcFailure { .. } | Message::ChunkFetchFailure { .. })
                })?;
                Self::Failure { code, message: header.message }
            }
            BEGIN_REQUEST => Self::BeginRequest {
                transfer_id: fields.u63()?,
                header: read_header(fields, |message| {
                    matches!(message, Message::RpcRequest { .. } | Message::UploadStream { .. })
                })?,
            },
            BEGIN_RESPONSE => Self::BeginResponse {
                transfer_id: fields.u63()?,
                header: read_header(fields, |message| {
                    use Message::{ChunkFetchSuccess, MergedBlockMetaSuccess, RpcResponse};
                    matches!(
                        message,
                        RpcResponse { .. } | ChunkFetchSuccess { .. } | MergedBlockMetaSuccess { .. }
                    )
                })?,
            },
            DATA => Self::Data { transfer_id: fields.u63()?, len: read_item_len(fields)? },
            END => Self::End { transfer_id: fields.u63()?, code: fields.u8()?, text: fields.string()? },
            CREDIT => Self::Credit { transfer_id: fields.u63()?, len: fields.u63()? },
            STOP => Self::Stop { transfer_id: fields.u63()? },
            _ => return Err(DecodeError::UnknownType(message_type)),
        })
    }
}

fn put_call_content(output: &mut Vec<u8>, metadata: &[(String, Bytes)], body: CallBody) {
    output.put_array(metadata, |output, (key, value)| {
        output.put_str(key);
        output.put_counted(value);
    });
    match body {
        CallBody::Inline { len } => {
            output.push(0);
            output.put_u32(len);
        }
        CallBody::Sized { transfer_id, len } => {
            output.push(1);
            output.put_u64(transfer_id);
            output.put_u64(len);
        }
        CallBody::Stream { transfer_id } => {
            output.push(2);
            output.put_u64(transfer_id);
        }
    }
}

fn read_metadata(fields: &mut FieldReader<'_>) -> Result<Vec<(String, Bytes)>, DecodeError> {
    fields.array(MAX_METADATA_COUNT, |fields| Ok((fields.string()?, Bytes::copy_from_slice(fields.bytes()?))))
}

fn read_call_body(fields: &mut FieldReader<'_>) -> Result<CallBody, DecodeError> {
    match fields.u8()? {
        0 => Ok(CallBody::Inline { len: read_item_len(fields)? }),
        1 => Ok(CallBody::Sized { transfer_id: fields.u63()?, len: fields.u63()? }),
        2 => Ok(CallBody::Stream { transfer_id: fields.u63()? }),
        _ => Err(DecodeError::Invalid("unknown kind of call body")),
    }
}

#[inline]
fn read_item_len(fields: &mut FieldReader<'_>) -> Result<u32, DecodeError> {
    let len = fields.u31()?;
    DecodeError::check_limit("item length", len.into(), MAX_ITEM_LEN)?;
    Ok(len)
}

/// Reads a header of Spark's, whose message must satisfy `is_allowed`.
fn read_header(
    fields: &mut FieldReader<'_>,
    is_allowed: fn(&Message) -> bool,
) -> Result<Header, DecodeError> {
    let (header, len) = Header::decode(fields.rest())?.ok_or(DecodeError::Truncated)?;
    fields.take(len)?;
    if !is_allowed(&header.message) {
        return Err(DecodeError::Invalid("an extension frame contains a header of the wrong type"));
    }
    Ok(header)
}
