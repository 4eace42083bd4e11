//! The schema and key columns of an Arrow shuffle.

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{ArrowError, SchemaRef};

use super::gather::gather_rows;
use super::hash::check_key_type;
use super::ipc::{END_OF_STREAM, check_schema};
use super::layout::Layout;
use crate::dependency::{Envelope, hash_schema};
use crate::error::{Result, ShuffleError};

pub(crate) struct Columns {
    schema: SchemaRef,
    pub(crate) schema_hash: u32,
    pub(super) key_indexes: Vec<usize>,
    /// A reader accepts blocks of both layouts.
    pub(super) packed_layout: Arc<Layout>,
    pub(super) ipc_layout: Arc<Layout>,
}

impl Columns {
    /// Checks that IPC can represent `schema`, resolves `key_names` in it, and checks that their types can be
    /// hashed.
    pub(crate) fn new(schema: SchemaRef, key_names: &[&str]) -> Result<Self, ArrowError> {
        check_schema(&schema)?;
        let key_indexes: Vec<_> =
            key_names.iter().map(|name| schema.index_of(name)).collect::<Result<_, _>>()?;
        key_indexes.iter().try_for_each(|&index| check_key_type(schema.field(index).data_type()))?;
        let ipc_layout = Arc::new(Layout::create_ipc(schema.clone())?);
        let schema_hash = hash_schema(&ipc_layout.unpacked.message);
        let packed_layout = Arc::new(Layout::create_packed(schema.clone())?);
        Ok(Self { schema, schema_hash, key_indexes, packed_layout, ipc_layout })
    }

    /// Returns the messages that make a block's batches a complete IPC stream.
    pub(super) fn create_ipc_envelope(&self) -> Envelope {
        Envelope { header: self.ipc_layout.unpacked.message.to_vec(), trailer: END_OF_STREAM.to_vec() }
    }

    /// Rejects a `batch` whose columns cannot be converted to the schema. A field may be non-nullable, or
    /// have less metadata, at any depth.
    pub(super) fn check_batch(&self, batch: &RecordBatch) -> Result<()> {
        let expected = self.schema.fields();
        let actual = batch.schema_ref().fields();
        if !expected.contains(actual) {
            return Err(ShuffleError::Invalid(format!(
                "expected a batch with fields {expected:?}, got {actual:?}"
            )));
        }
        for (field, column) in expected.iter().zip(batch.columns()) {
            if column.data_type() != field.data_type() {
                gather_rows(field, &[column], &[])
                    .map_err(|error| ShuffleError::Invalid(format!("column {:?}: {error}", field.name())))?;
            }
        }
        Ok(())
    }
}
