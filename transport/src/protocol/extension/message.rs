use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;

use crate::protocol::frame::Header;
use crate::protocol::message::Message;

/// The type and fields of an extension frame, without its body.
///
/// ```
/// use croupier_transport::protocol::extension::ExtensionMessage;
///
/// let message = ExtensionMessage::Cancel { request_id: 7 };
/// let mut wire = Vec::new();
/// message.encode(&mut wire);
/// assert_eq!(ExtensionMessage::decode(&wire), Ok(Some((message, 17))));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum ExtensionMessage {
    /// Accepts the extensions. The sender keeps reading while fewer than `max_requests` requests, of fewer than
    /// `max_request_bytes` in all, await its response. Later versions may append fields.
    Hello { max_requests: u32, max_request_bytes: u64 },
    /// Requests a `Pong`.
    Ping,
    /// Responds to a `Ping`. Its receiver ignores it, so it also serves as padding.
    Pong,
    /// The caller no longer waits for `request_id`. Each of its responses is still sent, as a failure.
    Cancel { request_id: i64 },
    /// No further chunk or stream of the fetch `request_id` is to be started until `Resume`.
    Pause { request_id: i64 },
    /// Ends a `Pause`.
    Resume { request_id: i64 },
    /// Requests the chunks `indexes` of `stream`. The responses are those of `ChunkFetchRequest`.
    FetchChunks { request_id: i64, stream: i64, indexes: Range<i32> },
    /// Requests the streams `names`. The responses, in any order, are the chunks from `first_index` of the stream
    /// `request_id`.
    FetchStreams { request_id: i64, first_index: i32, names: Vec<String> },
    /// Calls `method`. The response is `CallResponse` or an `RpcFailure`.
    Call {
        request_id: i64,
        timeout: Option<Duration>,
        method: String,
        metadata: Vec<(String, Bytes)>,
        body: CallBody,
    },
    /// The successful response to a `Call`.
    CallResponse { request_id: i64, metadata: Vec<(String, Bytes)>, body: CallBody },
    /// `message`, an `RpcFailure` or a `ChunkFetchFailure`, with the status `code`.
    Failure { code: u8, message: Message },
    /// `header`, an `RpcRequest` or an `UploadStream`, whose body is the sized transfer `transfer_id`.
    BeginRequest { transfer_id: u64, header: Header },
    /// `header`, of a successful response, whose body is the sized transfer `transfer_id`.
    BeginResponse { transfer_id: u64, header: Header },
    /// The next `len` bytes of a transfer follow.
    Data { transfer_id: u64, len: u32 },
    /// Ends a transfer: successfully if `code` is 0, and otherwise with that status and `text`.
    End { transfer_id: u64, code: u8, text: String },
    /// Allows the sender of a transfer to send `len` more bytes.
    Credit { transfer_id: u64, len: u64 },
    /// The receiver discards the rest of a transfer, so its sender is to drop it.
    Stop { transfer_id: u64 },
}

/// How the body of a call or of its response is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum CallBody {
    /// `len` bytes follow the frame.
    Inline { len: u32 },
    /// The transfer `transfer_id`, of `len` bytes.
    Sized { transfer_id: u64, len: u64 },
    /// The transfer `transfer_id`, of unknown length.
    Stream { transfer_id: u64 },
}

impl ExtensionMessage {
    /// The length of the body that follows the frame.
    pub fn body_len(&self) -> u32 {
        match self {
            Self::Data { len, .. }
            | Self::Call { body: CallBody::Inline { len }, .. }
            | Self::CallResponse { body: CallBody::Inline { len }, .. } => *len,
            _ => 0,
        }
    }
}
