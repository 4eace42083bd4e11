//! Copying and concatenation of record batches, which the writer and the reader share.

use arrow_array::{Array, ArrayRef, RecordBatch, RecordBatchOptions};
use arrow_schema::{ArrowError, DataType, Field, SchemaRef};
use arrow_select::concat::concat;

use super::gather::gather_all_rows;

/// The target number of rows in a batch.
pub(super) const BATCH_ROWS: usize = 8192;

/// Creates a batch, which may have no columns.
pub(super) fn create_batch(
    schema: SchemaRef,
    columns: Vec<ArrayRef>,
    row_count: usize,
) -> Result<RecordBatch, ArrowError> {
    RecordBatch::try_new_with_options(
        schema,
        columns,
        &RecordBatchOptions::new().with_row_count(Some(row_count)),
    )
}

/// Concatenates `batches`, which have one schema. The result is several batches if the rows do not fit one,
/// for example because dictionary keys would overflow.
pub(super) fn coalesce_batches(batches: &[RecordBatch]) -> Vec<RecordBatch> {
    if batches.len() <= 1 {
        return batches.to_vec();
    }
    match concat_batches(batches) {
        Ok(batch) => vec![batch],
        Err(_) => batches.chunks(batches.len().div_ceil(2)).flat_map(coalesce_batches).collect(),
    }
}

/// Copies the rows of `array` to a new array of the type of `field`.
pub(super) fn copy_array(field: &Field, array: &dyn Array) -> Result<ArrayRef, ArrowError> {
    // `concat` does not copy a single array.
    concat_arrays(field, &[array, &array.slice(0, 0)])
}

fn concat_batches(batches: &[RecordBatch]) -> Result<RecordBatch, ArrowError> {
    let schema = batches[0].schema();
    let concat_column = |index: usize| {
        let arrays: Vec<_> = batches.iter().map(|batch| batch.column(index).as_ref()).collect();
        concat_arrays(schema.field(index), &arrays)
    };
    let columns = (0..schema.fields().len()).map(concat_column).collect::<Result<_, _>>()?;
    create_batch(schema, columns, batches.iter().map(RecordBatch::num_rows).sum())
}

/// Concatenates `arrays`, which have one type, into an array of the type of `field`.
fn concat_arrays(field: &Field, arrays: &[&dyn Array]) -> Result<ArrayRef, ArrowError> {
    if is_contiguous(field.data_type()) && arrays[0].data_type() == field.data_type() {
        concat(arrays)
    } else {
        gather_all_rows(field, arrays)
    }
}

/// Whether consecutive rows of `data_type` are consecutive in all its buffers, so that `concat` copies only
/// those.
fn is_contiguous(data_type: &DataType) -> bool {
    use DataType::*;
    match data_type {
        List(child) | LargeList(child) | FixedSizeList(child, _) | Map(child, _) => {
            is_contiguous(child.data_type())
        }
        Struct(members) => members.iter().all(|member| is_contiguous(member.data_type())),
        Utf8View | BinaryView | ListView(_) | LargeListView(_) | Union(..) | Dictionary(..)
        | RunEndEncoded(..) => false,
        _ => true,
    }
}
