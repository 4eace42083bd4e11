//! The constructor and the options of Arrow shuffles.

use std::any::Any;
use std::sync::Arc;

use arrow_schema::SchemaRef;

use super::ShuffleSpec;
use crate::arrow::{Arrow, ArrowEncoding, ArrowFactory, Columns, PIECE_SIZE};
use crate::dependency::Dependency;
use crate::error::ShuffleError;
use crate::partition::HashPartitioner;
use crate::records::Framing;

impl ShuffleSpec {
    /// Describes shuffle `shuffle_id` of record batches with `schema`, written by `map_count` maps. Rows are
    /// assigned to `partition_count` partitions by the columns named in `keys`, exactly as in Spark SQL.
    ///
    /// A key may have any type that contains no map or union.
    /// If `keys` is empty, the caller passes each row's partition to the writer.
    ///
    /// # Errors
    ///
    /// [`ShuffleError::Invalid`] if a key is not in `schema` or has an unsupported type, or if `schema` cannot
    /// be encoded.
    pub fn arrow(
        shuffle_id: u32,
        map_count: u32,
        partition_count: u32,
        schema: SchemaRef,
        keys: &[&str],
    ) -> Result<ShuffleSpec<Arrow>, ShuffleError> {
        let columns = Columns::new(schema, keys)
            .map_err(|error| ShuffleError::Invalid(format!("shuffle {shuffle_id}: {error}")))?;
        let dependency = Dependency {
            schema_hash: columns.schema_hash,
            piece_size: PIECE_SIZE,
            ..Dependency::new(shuffle_id, map_count, HashPartitioner::new(partition_count), Framing::None)
        };
        Ok(ShuffleSpec::new(dependency, ArrowFactory::new(columns)))
    }
}

impl ShuffleSpec<Arrow> {
    /// Sets the number of rows in each batch that a reader yields. The default is 8,192, and a `row_count` of 0
    /// means 1.
    ///
    /// A batch has fewer rows if it is the last, if it reaches 16 MiB, if the memory pool denies the reader
    /// more memory, or if the dictionaries of its rows cannot be merged.
    ///
    /// ```
    /// # use std::sync::Arc;
    /// # use arrow_schema::{DataType, Field, Schema};
    /// use croupier_shuffle::{ArrowEncoding, ShuffleSpec};
    ///
    /// let schema = Arc::new(Schema::new(vec![Field::new("id", DataType::Int64, false)]));
    /// let spec = ShuffleSpec::arrow(0, 8, 200, schema, &["id"])?.batch_rows(1024).encoding(ArrowEncoding::Ipc);
    /// # Ok::<(), croupier_shuffle::ShuffleError>(())
    /// ```
    pub fn batch_rows(self, row_count: usize) -> Self {
        self.update_factory(|factory| factory.batch_rows = row_count.max(1))
    }

    /// Makes writers store their blocks in `encoding`. The default is [`ArrowEncoding::Packed`].
    pub fn encoding(self, encoding: ArrowEncoding) -> Self {
        self.update_factory(|factory| factory.encoding = encoding)
    }

    fn update_factory(mut self, update: impl FnOnce(&mut ArrowFactory)) -> Self {
        let factory: &dyn Any = &*self.factory;
        let mut factory = factory.downcast_ref::<ArrowFactory>().expect("Arrow has no other factory").clone();
        update(&mut factory);
        self.dependency.envelope = factory.create_envelope();
        Self { factory: Arc::new(factory), ..self }
    }
}
