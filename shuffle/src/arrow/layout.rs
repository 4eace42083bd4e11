//! Which columns of a schema are packed, and which are stored as IPC messages.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{ArrowError, DataType, SchemaRef};

use super::batches::create_batch;
use super::ipc::IpcSchema;
use super::packed::{hash_field_types, is_packable, measure_rows};

/// The arrangement of the columns in a block.
pub(super) struct Layout {
    schema: SchemaRef,
    /// Identifies the types of `schema` in each chunk. `None` if a block is one IPC stream instead of chunks.
    pub(super) chunk_type_hash: Option<u32>,
    pub(super) packed_indexes: Vec<usize>,
    pub(super) unpacked_indexes: Vec<usize>,
    /// The schema of the columns at `unpacked_indexes`.
    pub(super) unpacked: IpcSchema,
}

impl Layout {
    /// Returns the layout of a plain IPC stream.
    pub(super) fn create_ipc(schema: SchemaRef) -> Result<Self, ArrowError> {
        Ok(Self {
            chunk_type_hash: None,
            packed_indexes: Vec::new(),
            unpacked_indexes: (0..schema.fields().len()).collect(),
            unpacked: IpcSchema::new(schema.clone())?,
            schema,
        })
    }

    /// Returns the layout of chunks, in which every column of a packable type is packed.
    pub(super) fn create_packed(schema: SchemaRef) -> Result<Self, ArrowError> {
        let (packed_indexes, unpacked_indexes): (Vec<_>, Vec<_>) =
            (0..schema.fields().len()).partition(|&index| is_packable(schema.field(index).data_type()));
        let unpacked = IpcSchema::new(Arc::new(schema.project(&unpacked_indexes)?))?;
        let chunk_type_hash = Some(hash_field_types(schema.fields()));
        Ok(Self { schema, chunk_type_hash, packed_indexes, unpacked_indexes, unpacked })
    }

    /// Whether rows are stored with IPC messages.
    pub(super) fn has_ipc_messages(&self) -> bool {
        self.chunk_type_hash.is_none() || !self.unpacked_indexes.is_empty()
    }

    pub(super) fn iter_packed_types(&self) -> impl Iterator<Item = &DataType> {
        self.packed_indexes.iter().map(|&index| self.schema.field(index).data_type())
    }

    /// Returns an upper bound of the decoded size of `rows` in the packed columns of `batch`.
    pub(super) fn measure_packed_rows(&self, batch: &RecordBatch, rows: &Range<usize>) -> usize {
        let sizes = self.packed_indexes.iter().map(|&index| measure_rows(batch.column(index), rows.clone()));
        sizes.fold(0, usize::saturating_add)
    }

    /// Returns a batch with the shuffle's schema, of `packed_columns` and the columns of `unpacked_batch`.
    pub(super) fn merge_columns(
        &self,
        packed_columns: Vec<ArrayRef>,
        unpacked_batch: RecordBatch,
    ) -> Result<RecordBatch, ArrowError> {
        let (_, unpacked_columns, row_count) = unpacked_batch.into_parts();
        let mut columns = packed_columns;
        for (&index, column) in self.unpacked_indexes.iter().zip(unpacked_columns) {
            columns.insert(index, column);
        }
        create_batch(self.schema.clone(), columns, row_count)
    }
}
