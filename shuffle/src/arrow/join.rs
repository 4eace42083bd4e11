//! Joins the chunks and IPC batches of any number of blocks into output batches.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{ArrowError, Field};

use super::batches::{coalesce_batches, copy_array, create_batch};
use super::layout::Layout;
use super::packed::{Chunk, decode_columns};
use super::size::{ARRAY_OVERHEAD, estimate_used_size};
use super::trim::trim_batch;

/// A batch ends early once it has this decoded size.
const MAX_BATCH_BYTES: usize = 16 << 20;

/// A chunk or an IPC batch, of which some rows have not been delivered.
pub(super) struct Fragment {
    layout: Arc<Layout>,
    /// `None` in an IPC stream.
    chunk: Option<Chunk>,
    /// `None` if the layout has no IPC messages.
    unpacked: Option<RecordBatch>,
    remaining_rows: Range<usize>,
    /// The size of all rows as arrays.
    decoded_size: usize,
    memory_size: usize,
}

impl Fragment {
    pub(super) fn from_chunk(layout: Arc<Layout>, mut chunk: Chunk) -> Result<Self, ArrowError> {
        let row_count = chunk.row_count;
        let decode_unpacked = || layout.unpacked.decode_messages(chunk.take_ipc_messages(), row_count);
        let unpacked = layout.has_ipc_messages().then(decode_unpacked).transpose()?;
        Ok(Self::new(layout, Some(chunk), unpacked, row_count))
    }

    pub(super) fn from_batch(layout: Arc<Layout>, batch: RecordBatch) -> Self {
        let row_count = batch.num_rows();
        Self::new(layout, None, Some(batch), row_count)
    }

    fn new(
        layout: Arc<Layout>,
        chunk: Option<Chunk>,
        unpacked: Option<RecordBatch>,
        row_count: usize,
    ) -> Self {
        let unpacked_columns = unpacked.iter().flat_map(RecordBatch::columns);
        let unpacked_size: usize = unpacked_columns.map(|column| estimate_used_size(column)).sum();
        let decoded_size = unpacked_size + chunk.as_ref().map_or(0, |chunk| chunk.decoded_size);
        let overhead = size_of::<Self>() + layout.unpacked_indexes.len() * ARRAY_OVERHEAD;
        let memory_size = overhead + unpacked_size + chunk.as_ref().map_or(0, Chunk::memory_size);
        Self { layout, chunk, unpacked, remaining_rows: 0..row_count, decoded_size, memory_size }
    }
}

pub(super) struct Joiner {
    batch_rows: usize,
    fragments: VecDeque<Fragment>,
    // Sums over `fragments`.
    row_count: usize,
    decoded_size: usize,
    memory_size: usize,
}

impl Joiner {
    /// Creates a joiner of batches with `batch_rows` rows.
    pub(super) fn new(batch_rows: usize) -> Self {
        Self { batch_rows, fragments: VecDeque::new(), row_count: 0, decoded_size: 0, memory_size: 0 }
    }

    pub(super) fn push(&mut self, fragment: Fragment) {
        if !fragment.remaining_rows.is_empty() {
            self.row_count += fragment.remaining_rows.len();
            self.decoded_size += fragment.decoded_size;
            self.memory_size += fragment.memory_size;
            self.fragments.push_back(fragment);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.fragments.is_empty()
    }

    /// Whether more fragments would not enlarge the next batch.
    pub(super) fn has_full_batch(&self) -> bool {
        self.row_count >= self.batch_rows || self.decoded_size >= MAX_BATCH_BYTES
    }

    /// Returns the size of the fragments as arrays.
    pub(super) fn decoded_size(&self) -> usize {
        self.decoded_size
    }

    /// Returns the memory that the fragments use.
    pub(super) fn memory_size(&self) -> usize {
        self.memory_size
    }

    /// Decodes the next batch, and appends it to `output`. It becomes several batches if its unpacked columns do
    /// not fit one.
    pub(super) fn emit_batch(&mut self, output: &mut VecDeque<RecordBatch>) -> Result<(), ArrowError> {
        let Some(layout) = self.fragments.front().map(|fragment| fragment.layout.clone()) else {
            return Ok(());
        };
        let selected_rows = self.select_rows(&layout);
        let row_count = selected_rows.iter().map(Range::len).sum();
        let iter_selected = || self.fragments.iter().zip(selected_rows.iter().cloned());

        let chunks = iter_selected().filter_map(|(fragment, rows)| Some((fragment.chunk.as_ref()?, rows)));
        let packed_columns = decode_columns(layout.iter_packed_types(), chunks)?;
        let unpacked_slices = iter_selected()
            .filter_map(|(fragment, rows)| Some(copy_batch_rows(fragment.unpacked.as_ref()?, rows)));
        let mut unpacked_batches = coalesce_batches(&unpacked_slices.collect::<Result<Vec<_>, _>>()?);
        if unpacked_batches.is_empty() {
            unpacked_batches.push(create_batch(layout.unpacked.schema.clone(), Vec::new(), row_count)?);
        }
        let mut start = 0;
        for unpacked in unpacked_batches {
            let rows = start..start + unpacked.num_rows();
            start = rows.end;
            let columns = packed_columns.iter().map(|column| copy_rows(column, None, rows.clone()));
            output
                .push_back(layout.merge_columns(columns.collect::<Result<_, _>>()?, trim_batch(unpacked)?)?);
        }
        self.consume_rows(selected_rows);
        Ok(())
    }

    /// Returns the rows that each of the first fragments contributes to the next batch.
    fn select_rows(&self, layout: &Arc<Layout>) -> Vec<Range<usize>> {
        let mut selected_rows = Vec::with_capacity(self.fragments.len());
        let mut missing_count = self.batch_rows;
        let mut decoded_size = 0;
        for fragment in &self.fragments {
            decoded_size += fragment.decoded_size;
            let can_join = Arc::ptr_eq(&fragment.layout, layout) && decoded_size <= 2 * MAX_BATCH_BYTES;
            if missing_count == 0 || !(selected_rows.is_empty() || can_join) {
                break;
            }
            let Range { start, end } = fragment.remaining_rows;
            let len = missing_count.min(end - start);
            selected_rows.push(start..start + len);
            missing_count -= len;
        }
        selected_rows
    }

    fn consume_rows(&mut self, selected_rows: Vec<Range<usize>>) {
        for (fragment, rows) in self.fragments.iter_mut().zip(selected_rows) {
            fragment.remaining_rows.start = rows.end;
            self.row_count -= rows.len();
        }
        while let Some(fragment) = self.fragments.pop_front_if(|fragment| fragment.remaining_rows.is_empty())
        {
            self.decoded_size -= fragment.decoded_size;
            self.memory_size -= fragment.memory_size;
        }
    }
}

fn copy_batch_rows(batch: &RecordBatch, rows: Range<usize>) -> Result<RecordBatch, ArrowError> {
    let columns = batch.schema_ref().fields().iter().zip(batch.columns());
    let columns = columns.map(|(field, column)| copy_rows(column, Some(field), rows.clone()));
    create_batch(batch.schema(), columns.collect::<Result<_, _>>()?, rows.len())
}

/// Returns `rows` of `column`, without retaining its other rows. A dictionary needs its `field` to stay ordered.
fn copy_rows(column: &ArrayRef, field: Option<&Field>, rows: Range<usize>) -> Result<ArrayRef, ArrowError> {
    if rows.len() == column.len() {
        return Ok(column.clone());
    }
    let unnamed_field = Field::new("", column.data_type().clone(), true);
    copy_array(field.unwrap_or(&unnamed_field), &column.slice(rows.start, rows.len()))
}
