//! Makes decoded batches report their own size.
//!
//! All buffers of a decoded batch are slices of one allocation, and Arrow reports the capacity of that
//! allocation for each of them. A consumer with a memory budget would count it many times.

use arrow_array::{Array, RecordBatch, make_array};
use arrow_buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow_data::ArrayData;
use arrow_schema::ArrowError;
use bytes::Bytes;

use super::batches::create_batch;
use super::size::visit_buffers;

/// A batch that is this many times smaller than the allocation that it retains is copied out of it.
const MAX_RETENTION_FACTOR: usize = 16;
/// Arrow rounds allocations up to a multiple of this size.
const ALLOCATION_GRANULARITY: usize = 64;

/// Returns `batch` with buffers whose capacity is about their length.
pub(super) fn trim_batch(batch: RecordBatch) -> Result<RecordBatch, ArrowError> {
    let columns: Vec<_> = batch.columns().iter().map(Array::to_data).collect();
    let mut used_size = 0;
    columns.iter().for_each(|column| visit_buffers(column, &mut |buffer| used_size += buffer.len()));
    let trim_buffer = |buffer: &Buffer| {
        if !is_oversized(buffer) {
            buffer.clone()
        } else if buffer.is_empty() || used_size * MAX_RETENTION_FACTOR < buffer.capacity() {
            Buffer::from(buffer.as_slice())
        } else {
            Bytes::from_owner(BufferOwner(buffer.clone())).into()
        }
    };
    let columns = columns.into_iter().map(|column| trim_data(column, &trim_buffer).map(make_array));
    create_batch(batch.schema(), columns.collect::<Result<_, _>>()?, batch.num_rows())
}

fn is_oversized(buffer: &Buffer) -> bool {
    buffer.capacity() > buffer.len() + buffer.len() / 4 + ALLOCATION_GRANULARITY
}

fn trim_data(data: ArrayData, trim_buffer: &impl Fn(&Buffer) -> Buffer) -> Result<ArrayData, ArrowError> {
    // Building an array validates it again, so that is skipped where nothing would change.
    let mut has_oversized = false;
    visit_buffers(&data, &mut |buffer| has_oversized |= is_oversized(buffer));
    if !has_oversized {
        return Ok(data);
    }
    let buffers = data.buffers().iter().map(trim_buffer).collect();
    let trim_nulls = |nulls: &NullBuffer| {
        BooleanBuffer::new(trim_buffer(nulls.buffer()), nulls.offset(), nulls.len()).into()
    };
    let nulls = data.nulls().map(trim_nulls);
    let children = data.child_data().iter().map(|child| trim_data(child.clone(), trim_buffer));
    let children = children.collect::<Result<_, _>>()?;
    data.into_builder().buffers(buffers).nulls(nulls).child_data(children).build()
}

/// Keeps an allocation alive for a `Bytes`, from which Arrow creates a buffer whose capacity is its length.
struct BufferOwner(Buffer);

impl AsRef<[u8]> for BufferOwner {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
