//! Arrow IPC messages, separated from the schema message that starts their stream.

use std::panic::{AssertUnwindSafe, catch_unwind};

use arrow_array::RecordBatch;
use arrow_buffer::Buffer;
use arrow_ipc::MetadataVersion;
use arrow_ipc::reader::{StreamDecoder, StreamReader};
use arrow_ipc::writer::{IpcWriteOptions, StreamEncoder};
use arrow_schema::{ArrowError, DataType, Schema, SchemaRef};

use super::batches::BATCH_ROWS;

/// The last message of an IPC stream: a continuation marker and a length of zero.
pub(super) const END_OF_STREAM: [u8; 8] = [0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0];

/// A schema and its IPC message.
pub(super) struct IpcSchema {
    pub(super) schema: SchemaRef,
    pub(super) message: Buffer,
    /// Whether `schema` has a dictionary at any depth.
    has_dictionaries: bool,
}

impl IpcSchema {
    pub(super) fn new(schema: SchemaRef) -> Result<Self, ArrowError> {
        let mut message = concat_buffers(&create_stream_encoder(&schema)?.finish()?);
        message.truncate(message.len() - END_OF_STREAM.len());
        let has_dictionaries = schema.fields().iter().any(|field| contains_dictionary(field.data_type()));
        Ok(Self { schema, message: message.into(), has_dictionaries })
    }

    /// Consumes `input` up to the end of the next batch of `decoder`'s stream, which must have these types.
    /// Returns `None` if `input` is exhausted first.
    pub(super) fn decode_next_batch(
        &self,
        decoder: &mut StreamDecoder,
        input: &mut Buffer,
    ) -> Result<Option<RecordBatch>, ArrowError> {
        // Arrow's decoder panics on some malformed messages, which reach it if checksums are disabled.
        let result = catch_unwind(AssertUnwindSafe(|| decoder.decode(input)));
        match result.map_err(|_| ArrowError::IpcError("a message is malformed".into()))?? {
            Some(batch) if !iter_types(batch.schema_ref()).eq(iter_types(&self.schema)) => {
                Err(ArrowError::IpcError("the stream was written with other column types".into()))
            }
            // The message's length does not limit the number of rows that have no buffers.
            Some(batch) if batch.num_rows() > BATCH_ROWS => Err(ArrowError::IpcError(format!(
                "a batch has {} rows, maximum {BATCH_ROWS}",
                batch.num_rows()
            ))),
            batch => Ok(batch),
        }
    }

    /// Decodes `messages` from [`IpcEncoder::encode_batch`] of a batch with `row_count` rows.
    pub(super) fn decode_messages(
        &self,
        mut messages: Buffer,
        row_count: usize,
    ) -> Result<RecordBatch, ArrowError> {
        let mut decoder = StreamDecoder::new();
        self.decode_next_batch(&mut decoder, &mut self.message.clone())?;
        let batch = self.decode_next_batch(&mut decoder, &mut messages)?;
        batch
            .filter(|batch| batch.num_rows() == row_count && messages.is_empty())
            .ok_or_else(|| ArrowError::IpcError(format!("expected one batch of {row_count} rows")))
    }
}

/// Encodes batches so that each can be decoded without the others.
pub(super) struct IpcEncoder<'a> {
    schema: &'a IpcSchema,
    /// An encoder that has already emitted the schema, and no dictionary.
    stream_encoder: Option<StreamEncoder>,
}

impl<'a> IpcEncoder<'a> {
    pub(super) fn new(schema: &'a IpcSchema) -> Self {
        Self { schema, stream_encoder: None }
    }

    /// Returns the messages of `batch` and its dictionaries, without the schema message.
    pub(super) fn encode_batch(&mut self, batch: &RecordBatch) -> Result<Vec<Buffer>, ArrowError> {
        if let Some(stream_encoder) = &mut self.stream_encoder {
            return stream_encoder.encode(batch);
        }
        let mut stream_encoder = create_stream_encoder(&self.schema.schema)?;
        let mut buffers = stream_encoder.encode(batch)?;
        let mut skip_len = self.schema.message.len();
        for buffer in &mut buffers {
            let len = skip_len.min(buffer.len());
            buffer.advance(len);
            skip_len -= len;
        }
        // An encoder omits dictionaries that it has emitted before, even if they went to another partition.
        self.stream_encoder = (!self.schema.has_dictionaries).then_some(stream_encoder);
        Ok(buffers)
    }
}

/// Checks that an empty batch is read back with the same `schema`.
pub(super) fn check_schema(schema: &SchemaRef) -> Result<(), ArrowError> {
    // Arrow panics on some invalid types, such as `Time32(Nanosecond)`.
    let actual = catch_unwind(AssertUnwindSafe(|| round_trip_schema(schema)))
        .map_err(|_| ArrowError::SchemaError(format!("invalid type in {schema}")))??;
    if actual != *schema {
        return Err(ArrowError::SchemaError(format!("IPC would change {schema:?} to {actual:?}")));
    }
    Ok(())
}

fn iter_types(schema: &Schema) -> impl Iterator<Item = &DataType> {
    schema.fields().iter().map(|field| field.data_type())
}

fn round_trip_schema(schema: &SchemaRef) -> Result<SchemaRef, ArrowError> {
    let stream =
        concat_buffers(&create_stream_encoder(schema)?.encode(&RecordBatch::new_empty(schema.clone()))?);
    let mut reader = StreamReader::try_new(&stream[..], None)?;
    reader.next().transpose()?;
    Ok(reader.schema())
}

fn create_stream_encoder(schema: &Schema) -> Result<StreamEncoder, ArrowError> {
    StreamEncoder::try_new_with_options(schema, IpcWriteOptions::try_new(8, false, MetadataVersion::V5)?)
}

fn concat_buffers(buffers: &[Buffer]) -> Vec<u8> {
    buffers.iter().flat_map(|buffer| buffer.as_slice()).copied().collect()
}

fn contains_dictionary(data_type: &DataType) -> bool {
    use DataType::*;
    match data_type {
        Dictionary(..) => true,
        List(child)
        | LargeList(child)
        | ListView(child)
        | LargeListView(child)
        | FixedSizeList(child, _)
        | Map(child, _)
        | RunEndEncoded(_, child) => contains_dictionary(child.data_type()),
        Struct(members) => members.iter().any(|member| contains_dictionary(member.data_type())),
        Union(members, _) => members.iter().any(|(_, member)| contains_dictionary(member.data_type())),
        _ => false,
    }
}
