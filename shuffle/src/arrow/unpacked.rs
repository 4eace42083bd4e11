//! Buffered columns that are not packed. They stay arrays, from which each partition's rows are gathered.

use std::ops::Range;

use arrow_array::{Array, RecordBatch};
use arrow_schema::{ArrowError, SchemaRef};

use super::batches::{BATCH_ROWS, coalesce_batches, copy_array, create_batch};
use super::gather::gather_rows;
use super::packed::Footprint;
use super::size::RetainedSize;

/// Each batch has a fixed overhead, so consecutive batches below this number of rows are coalesced.
const SMALL_BATCH_ROWS: usize = BATCH_ROWS / 8;
const MAX_SMALL_BATCH_COUNT: usize = 64;
/// The approximate limit on the size of a gathered batch.
const MAX_GATHERED_SIZE: usize = 1 << 20;

/// The index of a batch, and the index of a row in that batch.
type RowSource = (u32, u32);

/// Rows in insertion order: those of `large`, then those of `small`.
pub(super) struct UnpackedBuffer {
    schema: SchemaRef,
    large: BatchList,
    /// The latest batches, if they are small.
    small: BatchList,
    row_count: usize,
}

#[derive(Default)]
struct BatchList {
    batches: Vec<RecordBatch>,
    size: RetainedSize,
}

impl BatchList {
    fn push(&mut self, batch: RecordBatch) {
        batch.columns().iter().for_each(|column| self.size.add_array(column));
        self.batches.push(batch);
    }
}

impl UnpackedBuffer {
    pub(super) fn new(schema: SchemaRef) -> Self {
        Self { schema, large: BatchList::default(), small: BatchList::default(), row_count: 0 }
    }

    /// Appends `rows` of `columns`.
    ///
    /// They are copied. That gives them the schema's exact type, and drops data that they share with other
    /// arrays, whose size is not always visible: a buffer from FFI or from a reader hides its allocation.
    pub(super) fn append<'a>(
        &mut self,
        columns: impl Iterator<Item = &'a dyn Array>,
        rows: Range<usize>,
    ) -> Result<(), ArrowError> {
        let copies = self.schema.fields().iter().zip(columns);
        let copies = copies.map(|(field, column)| copy_array(field, &column.slice(rows.start, rows.len())));
        let batch = create_batch(self.schema.clone(), copies.collect::<Result<_, _>>()?, rows.len())?;
        self.row_count += rows.len();
        if rows.len() < SMALL_BATCH_ROWS {
            self.small.push(batch);
        } else {
            self.coalesce_small_batches();
            self.large.push(batch);
        }
        if self.small.batches.len() == MAX_SMALL_BATCH_COUNT {
            self.coalesce_small_batches();
        }
        Ok(())
    }

    /// Returns the size of the arrays.
    pub(super) fn data_size(&self) -> usize {
        self.large.size.byte_count() + self.small.size.byte_count()
    }

    pub(super) fn add_footprint(&self, footprint: &mut Footprint) {
        footprint.buffered += self.data_size();
        footprint.add_sorted(self.row_count * size_of::<RowSource>());
    }

    /// Returns the rows, each at its index in `ranks`.
    pub(super) fn sort(mut self, ranks: &[u32]) -> SortedUnpacked {
        self.coalesce_small_batches();
        let row_size = self.data_size() / self.row_count.max(1);
        let batches = self.large.batches;
        let list_rows = |(batch_index, batch): (u32, &RecordBatch)| {
            (0..batch.num_rows() as u32).map(move |row| (batch_index, row))
        };
        let mut sources = vec![(0, 0); ranks.len()];
        (0..)
            .zip(&batches)
            .flat_map(list_rows)
            .zip(ranks)
            .for_each(|(source, &rank)| sources[rank as usize] = source);
        let max_batch_rows = (MAX_GATHERED_SIZE / row_size.max(1)).max(1);
        SortedUnpacked { schema: self.schema, batches, sources, max_batch_rows }
    }

    /// Batches of large values stay separate. A copy would need as much memory again, and save little.
    fn coalesce_small_batches(&mut self) {
        let small = std::mem::take(&mut self.small);
        let is_large = small.size.byte_count() > 2 * MAX_GATHERED_SIZE;
        let batches = if is_large { small.batches } else { coalesce_batches(&small.batches) };
        batches.into_iter().for_each(|batch| self.large.push(batch));
    }
}

/// Rows in partition order.
pub(super) struct SortedUnpacked {
    schema: SchemaRef,
    /// Unsorted. As a single batch, their offsets or keys could overflow.
    batches: Vec<RecordBatch>,
    sources: Vec<RowSource>,
    /// The number of average rows that fit [`MAX_GATHERED_SIZE`].
    pub(super) max_batch_rows: usize,
}

impl SortedUnpacked {
    /// Returns `rows` as a batch. Fails like [`gather_rows`].
    pub(super) fn gather_batch(&self, rows: Range<usize>) -> Result<RecordBatch, ArrowError> {
        let sources: Vec<_> =
            self.sources[rows].iter().map(|&(batch, row)| (batch as usize, row as usize)).collect();
        let columns = self.schema.fields().iter().enumerate().map(|(index, field)| {
            let arrays: Vec<_> = self.batches.iter().map(|batch| batch.column(index).as_ref()).collect();
            gather_rows(field, &arrays, &sources)
        });
        create_batch(self.schema.clone(), columns.collect::<Result<_, _>>()?, sources.len())
    }
}
