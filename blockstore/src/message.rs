//! The bodies of the RPCs between Spark and a shuffle service.
//!
//! ```
//! use croupier_blockstore::message::BlockMessage;
//!
//! let handle = BlockMessage::StreamHandle { stream_id: 7, num_chunks: 2 };
//! assert_eq!(BlockMessage::decode(&handle.encode()), Ok(handle));
//! ```

use std::ops::Range;

use bytes::{BufMut, Bytes};
use croupier_transport::protocol::{DecodeError, FieldReader, PutFields};
pub use roaring::RoaringBitmap;

use crate::corruption::CorruptionCause;
use crate::executor_id::ExecutorId;

/// The maximum number of ids, or other elements, in one array of a message.
pub const MAX_IDS: usize = 1 << 20;

/// The stream ids of a server that supports [`BlockMessage::cancel_stream`]: the first 2^41 that start
/// with the bytes `CR`.
///
/// Spark 4.3 counts up from a random 63-bit id, so one of its servers in 2^22 is in this range. That server
/// logs the message as unexpected, and still frees the stream when its chunks are requested.
pub(crate) const CANCELLABLE_STREAM_IDS: Range<i64> = 0x4352 << 48..(0x4352 << 48) + (1 << 41);

/// A type that has a representation in Spark's encoding.
trait Field: Sized {
    fn encode_field(&self, out: &mut Vec<u8>);
    fn decode_field(fields: &mut FieldReader<'_>) -> Result<Self, DecodeError>;
}

macro_rules! impl_fields {
    ($($type:ty: |$value:ident, $out:ident| $encode:expr, |$fields:ident| $decode:expr;)*) => {$(
        impl Field for $type {
            fn encode_field(&self, $out: &mut Vec<u8>) {
                let $value = self;
                $encode
            }

            fn decode_field($fields: &mut FieldReader<'_>) -> Result<Self, DecodeError> {
                $decode
            }
        }
    )*};
}

impl_fields! {
    u8: |byte, out| out.put_u8(*byte), |fields| fields.u8();
    bool: |flag, out| out.put_u8((*flag).into()), |fields| Ok(fields.u8()? != 0);
    i32: |number, out| out.put_i32(*number), |fields| fields.i32();
    i64: |number, out| out.put_i64(*number), |fields| fields.i64();
    String: |text, out| out.put_str(text), |fields| fields.string();
    Bytes: |bytes, out| out.put_counted(bytes), |fields| fields.bytes().map(Bytes::copy_from_slice);
    ExecutorId:
        |id, out| [&id.app, &id.executor].into_iter().for_each(|name| out.put_str(name)),
        |fields| Ok(ExecutorId::new(fields.str()?, fields.str()?));
    CorruptionCause:
        |cause, out| out.put_u8(*cause as u8),
        |fields| CorruptionCause::from_code(fields.u8()?).ok_or(DecodeError::Invalid("unknown corruption cause code"));
    RoaringBitmap:
        |bitmap, out| bitmap.serialize_into(out).expect("writing to memory cannot fail"),
        |fields| decode_bitmap(fields);
}

fn decode_bitmap(fields: &mut FieldReader<'_>) -> Result<RoaringBitmap, DecodeError> {
    let mut remaining = fields.rest();
    let bitmap = RoaringBitmap::deserialize_from(&mut remaining)
        .or(Err(DecodeError::Invalid("invalid Roaring bitmap")))?;
    fields.take(fields.rest().len() - remaining.len())?;
    Ok(bitmap)
}

impl<T: Field> Field for Vec<T> {
    fn encode_field(&self, out: &mut Vec<u8>) {
        out.put_array(self, |out, item| item.encode_field(out));
    }

    fn decode_field(fields: &mut FieldReader<'_>) -> Result<Self, DecodeError> {
        fields.array(MAX_IDS, T::decode_field)
    }
}

macro_rules! define_messages {
    ($($(#[$doc:meta])* $code:literal $name:ident { $($field:ident: $type:ty),* })*) => {
        /// A type byte followed by the fields in the order listed. Names are Spark's, and integers are
        /// signed, as in Java.
        #[derive(Clone, Debug, PartialEq)]
        #[expect(missing_docs, reason = "each field is the Spark field of the same name")]
        pub enum BlockMessage {
            $($(#[$doc])* $name { $($field: $type),* },)*
        }

        impl BlockMessage {
            /// Encodes the message in Spark's wire format.
            pub fn encode(&self) -> Bytes {
                let mut out = Vec::new();
                match self {
                    $(Self::$name { $($field),* } => {
                        out.put_u8($code);
                        $($field.encode_field(&mut out);)*
                    })*
                }
                out.into()
            }

            /// Decodes `bytes`, which must contain exactly one message.
            ///
            /// # Errors
            ///
            /// Fails if the type is unknown, a field is truncated or invalid, or bytes remain.
            pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
                let mut fields = FieldReader::new(bytes);
                let message = match fields.u8()? {
                    $($code => Self::$name { $($field: Field::decode_field(&mut fields)?),* },)*
                    unknown => return Err(DecodeError::UnknownType(unknown)),
                };
                fields.finish()?;
                Ok(message)
            }

            /// Returns the name of the message type.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$name { .. } => stringify!($name),)*
                }
            }
        }
    };
}

define_messages! {
    /// Opens a stream with a chunk for each named block.
    0 OpenBlocks { executor: ExecutorId, block_ids: Vec<String> }
    /// Stores a block on an executor.
    1 UploadBlock { executor: ExecutorId, block_id: String, metadata: Bytes, data: Bytes }
    /// Registers the directories in which an executor stores its files.
    2 RegisterExecutor { executor: ExecutorId, local_dirs: Vec<String>, sub_dirs: i32, shuffle_manager: String }
    /// The response to a message that opens a stream.
    3 StreamHandle { stream_id: i64, num_chunks: i32 }
    /// Describes an upload to an executor.
    6 UploadBlockStream { block_id: String, metadata: Bytes }
    /// Deletes files by name.
    7 RemoveBlocks { executor: ExecutorId, block_ids: Vec<String> }
    /// The response to `RemoveBlocks`.
    8 BlocksRemoved { count: i32 }
    /// Opens a stream with a chunk for each partition of each map, or, with `batch`, for each map's `[start, end]`.
    9 FetchShuffleBlocks { executor: ExecutorId, shuffle_id: i32, map_ids: Vec<i64>, reduce_ids: Vec<Vec<i32>>, batch: bool }
    /// Requests the directories of executors.
    10 GetLocalDirsForExecutors { app_id: String, exec_ids: Vec<String> }
    /// The response to `GetLocalDirsForExecutors`, with all the directories in one list.
    11 LocalDirsForExecutors { exec_ids: Vec<String>, dirs_per_executor: Vec<i32>, all_dirs: Vec<String> }
    /// Describes an upload for push-based merge.
    12 PushBlockStream { app_id: String, attempt_id: i32, shuffle_id: i32, merge_id: i32, map_index: i32, reduce_id: i32, index: i32 }
    /// Ends a push-based merge.
    13 FinalizeShuffleMerge { app_id: String, attempt_id: i32, shuffle_id: i32, merge_id: i32 }
    /// The response to `FinalizeShuffleMerge`.
    14 MergeStatuses { shuffle_id: i32, merge_id: i32, bitmaps: Vec<RoaringBitmap>, reduce_ids: Vec<i32>, sizes: Vec<i64> }
    /// Opens a stream of merged chunks.
    15 FetchShuffleBlockChunks { executor: ExecutorId, shuffle_id: i32, merge_id: i32, reduce_ids: Vec<i32>, chunk_ids: Vec<Vec<i32>> }
    /// Requests the cause of a block's corruption, given the checksum of the received bytes.
    16 DiagnoseCorruption { executor: ExecutorId, shuffle_id: i32, map_id: i64, reduce_id: i32, checksum: i64, algorithm: String }
    /// The response to `DiagnoseCorruption`.
    17 CorruptionCause { cause: CorruptionCause }
    /// The response to `PushBlockStream`.
    18 BlockPushReturnCode { code: u8, block_id: String }
    /// Deletes merged files.
    19 RemoveShuffleMerge { app_id: String, attempt_id: i32, shuffle_id: i32, merge_id: i32 }
}

impl BlockMessage {
    /// Creates the one-way message that frees stream `stream_id`: its handle, with no chunks left.
    /// Only for ids in [`CANCELLABLE_STREAM_IDS`].
    pub(crate) fn cancel_stream(stream_id: i64) -> Self {
        Self::StreamHandle { stream_id, num_chunks: 0 }
    }
}

/// The fields with which every request that changes a merge begins.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MergeTarget<'a> {
    pub(crate) app: &'a str,
    pub(crate) attempt_id: i32,
    pub(crate) shuffle_id: i32,
    pub(crate) merge_id: i32,
}

/// A [`BlockMessage::PushBlockStream`] that borrows its bytes, because one is decoded for every pushed block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PushHeader<'a> {
    pub(crate) target: MergeTarget<'a>,
    pub(crate) map_index: i32,
    pub(crate) reduce_id: i32,
}

impl<'a> PushHeader<'a> {
    const MESSAGE_TYPE: u8 = 12;

    pub(crate) fn decode(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        let mut fields = FieldReader::new(bytes);
        if fields.u8()? != Self::MESSAGE_TYPE {
            return Err(DecodeError::Invalid("the only upload that this server accepts is PushBlockStream"));
        }
        let target = MergeTarget {
            app: fields.str()?,
            attempt_id: fields.i32()?,
            shuffle_id: fields.i32()?,
            merge_id: fields.i32()?,
        };
        let header = Self { target, map_index: fields.i32()?, reduce_id: fields.i32()? };
        let _unused_index = fields.i32()?;
        fields.finish().map(|()| header)
    }
}
