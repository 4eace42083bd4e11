use bytes::{BufMut, Bytes};

use super::error::DecodeError;
use super::fields::{FieldReader, PutFields};

/// One chunk of a stream that a peer has opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ChunkId {
    /// The stream id that the peer assigned.
    pub stream: i64,
    /// The chunk's index in the stream, from 0.
    pub index: i32,
}

/// The type and fields of a frame, without its body. Names are Spark's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each field is Spark's of the same name")]
pub enum Message {
    /// Requests one chunk.
    ChunkFetchRequest { chunk: ChunkId },
    /// The body is the chunk.
    ChunkFetchSuccess { chunk: ChunkId },
    /// The chunk request failed.
    ChunkFetchFailure { chunk: ChunkId, error: String },
    /// The body is a request.
    RpcRequest { request_id: i64 },
    /// The body is the response to an RPC or an upload.
    RpcResponse { request_id: i64 },
    /// An RPC, an upload or a request for merged-block meta failed.
    RpcFailure { request_id: i64, error: String },
    /// Requests a body of any size. Responses arrive in request order.
    StreamRequest { stream_id: String },
    /// The body is the stream.
    StreamResponse { stream_id: String },
    /// The stream request failed.
    StreamFailure { stream_id: String, error: String },
    /// The body is a message that has no response.
    OneWayMessage,
    /// The body is an upload of any size, which `meta` describes.
    UploadStream { request_id: i64, meta: Bytes },
    /// Requests the map ids of each chunk of a push-merged block.
    MergedBlockMetaRequest { request_id: i64, app_id: String, shuffle_id: i32, merge_id: i32, reduce_id: i32 },
    /// The body is a bitmap for each chunk.
    MergedBlockMetaSuccess { request_id: i64, num_chunks: i32 },
}

impl Message {
    /// Whether `message_type` is that of a request.
    pub(super) fn is_request_type(message_type: u8) -> bool {
        matches!(message_type, 0 | 3 | 6 | 9 | 10 | 11)
    }

    /// Whether the frame's length includes the body.
    pub(super) fn is_body_framed(&self) -> bool {
        !matches!(self, Self::StreamResponse { .. } | Self::UploadStream { .. })
    }

    /// The length of the fields, for the types whose body fills the rest of the frame.
    pub(super) fn get_fixed_fields_len(message_type: u8) -> Result<Option<usize>, DecodeError> {
        match message_type {
            1 | 3 | 4 | 12 => Ok(Some(12)),
            9 => Ok(Some(4)),
            0..=12 => Ok(None),
            _ => Err(DecodeError::UnknownType(message_type)),
        }
    }

    /// Writes the type byte and the fields.
    pub(super) fn encode(&self, body_len: u64, output: &mut Vec<u8>) {
        fn put_chunk(output: &mut Vec<u8>, message_type: u8, chunk: &ChunkId) {
            put_id(output, message_type, chunk.stream);
            output.put_i32(chunk.index);
        }
        fn put_id(output: &mut Vec<u8>, message_type: u8, id: i64) {
            output.push(message_type);
            output.extend_from_slice(&id.to_be_bytes());
        }
        fn put_name(output: &mut Vec<u8>, message_type: u8, name: &str) {
            output.push(message_type);
            output.put_str(name);
        }
        match self {
            Self::ChunkFetchRequest { chunk } => put_chunk(output, 0, chunk),
            Self::ChunkFetchSuccess { chunk } => put_chunk(output, 1, chunk),
            Self::ChunkFetchFailure { chunk, error } => {
                put_chunk(output, 2, chunk);
                output.put_str(error);
            }
            Self::RpcRequest { request_id } => {
                put_id(output, 3, *request_id);
                output.put_u32(body_len as u32);
            }
            Self::RpcResponse { request_id } => {
                put_id(output, 4, *request_id);
                output.put_u32(body_len as u32);
            }
            Self::RpcFailure { request_id, error } => {
                put_id(output, 5, *request_id);
                output.put_str(error);
            }
            Self::StreamRequest { stream_id } => put_name(output, 6, stream_id),
            Self::StreamResponse { stream_id } => {
                put_name(output, 7, stream_id);
                output.put_u64(body_len);
            }
            Self::StreamFailure { stream_id, error } => {
                put_name(output, 8, stream_id);
                output.put_str(error);
            }
            Self::OneWayMessage => {
                output.push(9);
                output.put_u32(body_len as u32);
            }
            Self::UploadStream { request_id, meta } => {
                put_id(output, 10, *request_id);
                output.put_counted(meta);
                output.put_u64(body_len);
            }
            Self::MergedBlockMetaRequest { request_id, app_id, shuffle_id, merge_id, reduce_id } => {
                put_id(output, 11, *request_id);
                output.put_str(app_id);
                [shuffle_id, merge_id, reduce_id].into_iter().for_each(|id| output.put_i32(*id));
            }
            Self::MergedBlockMetaSuccess { request_id, num_chunks } => {
                put_id(output, 12, *request_id);
                output.put_i32(*num_chunks);
            }
        }
    }

    /// Decodes the fields in `input`, which `framed_body_len` more bytes of the frame follow. Returns the message
    /// and its body's length.
    #[inline]
    pub(super) fn decode(
        message_type: u8,
        input: &[u8],
        framed_body_len: u64,
    ) -> Result<(Self, u64), DecodeError> {
        let mut fields = FieldReader::new(input);
        let read_chunk_id =
            |fields: &mut FieldReader| Ok(ChunkId { stream: fields.i64()?, index: fields.i32()? });
        let message = match message_type {
            0 => Self::ChunkFetchRequest { chunk: read_chunk_id(&mut fields)? },
            1 => Self::ChunkFetchSuccess { chunk: read_chunk_id(&mut fields)? },
            2 => Self::ChunkFetchFailure { chunk: read_chunk_id(&mut fields)?, error: fields.string()? },
            3 => Self::RpcRequest { request_id: fields.i64()? },
            4 => Self::RpcResponse { request_id: fields.i64()? },
            5 => Self::RpcFailure { request_id: fields.i64()?, error: fields.string()? },
            6 => Self::StreamRequest { stream_id: fields.string()? },
            7 => Self::StreamResponse { stream_id: fields.string()? },
            8 => Self::StreamFailure { stream_id: fields.string()?, error: fields.string()? },
            9 => Self::OneWayMessage,
            10 => Self::UploadStream {
                request_id: fields.i64()?,
                meta: Bytes::copy_from_slice(fields.bytes()?),
            },
            11 => Self::MergedBlockMetaRequest {
                request_id: fields.i64()?,
                app_id: fields.string()?,
                shuffle_id: fields.i32()?,
                merge_id: fields.i32()?,
                reduce_id: fields.i32()?,
            },
            12 => Self::MergedBlockMetaSuccess { request_id: fields.i64()?, num_chunks: fields.i32()? },
            _ => return Err(DecodeError::UnknownType(message_type)),
        };
        if matches!(message_type, 3 | 4 | 9) {
            // A second copy of the body's length. Spark writes it and does not check it, so it may be wrong.
            fields.i32()?;
        }
        let body_len = if message.is_body_framed() { framed_body_len } else { fields.u63()? };
        fields.finish()?;
        Ok((message, body_len))
    }
}
