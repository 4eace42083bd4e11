//! The rows of a map that have not been compressed yet.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::ArrowError;

use super::batches::BATCH_ROWS;
use super::layout::Layout;
use super::packed::{ChunkWriter, ColumnBuffer, Footprint, SortedColumn};
use super::unpacked::{SortedUnpacked, UnpackedBuffer};
use crate::write::convert_counts_to_offsets;

/// Below this size per partition, or [`MIN_BYTES`] in total, the fixed costs of a chunk dominate.
const MIN_BYTES_PER_PARTITION: usize = 32 << 10;
const MIN_BYTES: usize = 4 << 20;
/// Larger chunks compress no better, and a larger stage is sorted with more cache misses.
const MAX_BYTES_PER_PARTITION: usize = 256 << 10;
/// With the limit on one row, this keeps the number of values in each column below 2³².
const MAX_DECODED_SIZE: usize = 1 << 30;

/// Rows in insertion order.
pub(super) struct Stage {
    layout: Arc<Layout>,
    partition_count: u32,
    /// The partition of each row.
    partitions: Vec<u32>,
    packed: Vec<ColumnBuffer>,
    unpacked: Option<UnpackedBuffer>,
    /// An upper bound of the size of `packed` as arrays.
    decoded_size: usize,
    footprint: Footprint,
}

impl Stage {
    /// The memory use of a partition during the sort, however few rows it has.
    pub(super) const BYTES_PER_PARTITION: usize = size_of::<u32>();

    pub(super) fn new(layout: Arc<Layout>, partition_count: u32) -> Self {
        Self {
            partition_count,
            partitions: Vec::new(),
            packed: layout.iter_packed_types().map(ColumnBuffer::new).collect(),
            unpacked: layout.has_ipc_messages().then(|| UnpackedBuffer::new(layout.unpacked.schema.clone())),
            decoded_size: 0,
            footprint: Footprint::default(),
            layout,
        }
    }

    /// Adds `rows` of `batch`, whose packed columns have `decoded_size` bytes. `partitions` has the partition
    /// of every row of `batch`.
    pub(super) fn append(
        &mut self,
        partitions: &[u32],
        batch: &RecordBatch,
        rows: Range<usize>,
        decoded_size: usize,
    ) -> Result<(), ArrowError> {
        self.partitions.extend_from_slice(&partitions[rows.clone()]);
        self.decoded_size += decoded_size;
        self.footprint =
            Footprint { buffered: self.partitions.capacity() * size_of::<u32>(), ..Footprint::default() };
        for (column, &index) in self.packed.iter_mut().zip(&self.layout.packed_indexes) {
            column.append(batch.column(index), rows.clone());
            column.add_footprint(&mut self.footprint, 0);
        }
        if let Some(unpacked) = &mut self.unpacked {
            unpacked.append(
                self.layout.unpacked_indexes.iter().map(|&index| batch.column(index).as_ref()),
                rows,
            )?;
            unpacked.add_footprint(&mut self.footprint);
        }
        Ok(())
    }

    /// Returns the memory that is allocated now. The compressed rows are normally smaller.
    pub(super) fn buffered_size(&self) -> usize {
        self.footprint.buffered
    }

    /// Returns the memory that is in use at the peak of sorting and encoding these rows.
    pub(super) fn peak_size(&self) -> usize {
        let Footprint { buffered, sorted, scratch, .. } = self.footprint;
        // The encoder's buffers are smaller than the rows, and a small stage must not be charged for large ones.
        let encoder_size = ChunkWriter::MAX_MEMORY_SIZE.min(buffered / 2);
        buffered + sorted + scratch + encoder_size
    }

    /// Returns the upper bound of [`Self::peak_size`] whatever values follow. It must be reserved, because one
    /// more row could raise the peak to it.
    pub(super) fn max_size(&self) -> usize {
        self.peak_size() - self.footprint.sorted + self.footprint.max_sorted
    }

    /// Whether the rows would give chunks of an efficient size.
    pub(super) fn has_min_size(&self) -> bool {
        self.max_size() >= self.get_min_size()
    }

    /// Whether more rows would not make encoding more efficient. Unpacked columns are read in random order, so
    /// they should fit the CPU cache.
    pub(super) fn is_full(&self) -> bool {
        let partition_count = self.partition_count as usize;
        self.partitions.len() >= BATCH_ROWS * partition_count
            || self.max_size() >= MAX_BYTES_PER_PARTITION * partition_count
            || self.unpacked.as_ref().is_some_and(|unpacked| unpacked.data_size() >= self.get_min_size())
    }

    /// Whether the stage must be emptied before more rows are added.
    pub(super) fn is_at_limit(&self) -> bool {
        self.decoded_size.max(self.partitions.len()) >= MAX_DECODED_SIZE
    }

    /// Removes all rows, and sorts them by partition. The sort is stable.
    pub(super) fn take_sorted(&mut self) -> SortedRows {
        let empty_stage = Self::new(self.layout.clone(), self.partition_count);
        let Self { partitions, packed, unpacked, .. } = std::mem::replace(self, empty_stage);
        let (partition_ends, ranks) = rank_rows(partitions, self.partition_count);
        SortedRows {
            partition_ends,
            packed: packed.into_iter().map(|column| column.sort(&ranks)).collect(),
            unpacked: unpacked.map(|unpacked| unpacked.sort(&ranks)),
        }
    }

    fn get_min_size(&self) -> usize {
        MIN_BYTES.max(MIN_BYTES_PER_PARTITION * self.partition_count as usize)
    }
}

/// Rows in partition order.
pub(super) struct SortedRows {
    partition_ends: Vec<u32>,
    pub(super) packed: Vec<SortedColumn>,
    pub(super) unpacked: Option<SortedUnpacked>,
}

impl SortedRows {
    pub(super) fn partition_count(&self) -> u32 {
        self.partition_ends.len() as u32
    }

    pub(super) fn get_rows(&self, partition: u32) -> Range<usize> {
        let start = partition.checked_sub(1).map_or(0, |previous| self.partition_ends[previous as usize]);
        start as usize..self.partition_ends[partition as usize] as usize
    }
}

/// Performs a counting sort of the rows by their `partitions`. Returns the end of each partition, and the
/// sorted index of each row, which reuses the memory of `partitions`.
fn rank_rows(mut partitions: Vec<u32>, partition_count: u32) -> (Vec<u32>, Vec<u32>) {
    let mut partition_ends = vec![0; partition_count as usize];
    partitions.iter().for_each(|&partition| partition_ends[partition as usize] += 1);
    convert_counts_to_offsets(&mut partition_ends);
    for entry in &mut partitions {
        let end = &mut partition_ends[*entry as usize];
        *entry = *end;
        *end += 1;
    }
    (partition_ends, partitions)
}
