//! Counts the rows and the in-memory bytes of each partition.

use arrow_array::cast::AsArray;
use arrow_array::{Array, OffsetSizeTrait, RecordBatch};
use arrow_data::MAX_INLINE_VIEW_LEN;
use arrow_schema::DataType;

use super::size::estimate_used_size;
use crate::metrics::PartitionStats;

/// Adds each row of `batch` to the element of `stats` that `partitions` names for it.
pub(super) fn count_rows(stats: &mut [PartitionStats], partitions: &[u32], batch: &RecordBatch) {
    if let [only_partition] = stats {
        only_partition.rows += partitions.len() as u64;
        only_partition.bytes +=
            batch.columns().iter().map(|column| estimate_used_size(column) as u64).sum::<u64>();
        return;
    }
    let mut row_sizes = RowSizes { shared_bytes: 0, own_bytes: vec![0; partitions.len()] };
    for column in batch.columns() {
        row_sizes.add_column(column);
    }
    let shared_row_size = row_sizes.shared_bytes.div_ceil(partitions.len().max(1)) as u64;
    for (&partition, own_bytes) in partitions.iter().zip(row_sizes.own_bytes) {
        let partition_stats = &mut stats[partition as usize];
        partition_stats.rows += 1;
        partition_stats.bytes += shared_row_size + own_bytes;
    }
}

struct RowSizes {
    /// The bytes that are divided equally among the rows.
    shared_bytes: usize,
    /// The variable-width bytes of each row.
    own_bytes: Vec<u64>,
}

impl RowSizes {
    fn add_column(&mut self, column: &dyn Array) {
        match column.data_type() {
            DataType::Utf8 => self.add_offsets(column.as_string::<i32>().offsets(), 1),
            DataType::LargeUtf8 => self.add_offsets(column.as_string::<i64>().offsets(), 1),
            DataType::Binary => self.add_offsets(column.as_binary::<i32>().offsets(), 1),
            DataType::LargeBinary => self.add_offsets(column.as_binary::<i64>().offsets(), 1),
            DataType::Utf8View => self.add_views(column.as_string_view().views()),
            DataType::BinaryView => self.add_views(column.as_binary_view().views()),
            DataType::List(_) => {
                self.add_lists(column.as_list::<i32>().offsets(), column.as_list::<i32>().values())
            }
            DataType::LargeList(_) => {
                self.add_lists(column.as_list::<i64>().offsets(), column.as_list::<i64>().values());
            }
            DataType::Map(..) => self.add_lists(column.as_map().offsets(), column.as_map().entries()),
            DataType::Struct(_) => {
                column.as_struct().columns().iter().for_each(|member| self.add_column(member))
            }
            _ => {
                self.shared_bytes += estimate_used_size(column);
                return;
            }
        }
        self.shared_bytes += column.nulls().map_or(0, |nulls| nulls.len().div_ceil(8));
    }

    /// Adds a column whose rows have the ranges in `offsets`, of elements with `element_size` bytes.
    fn add_offsets<O: OffsetSizeTrait>(&mut self, offsets: &[O], element_size: usize) {
        self.shared_bytes += self.own_bytes.len() * size_of::<O>();
        for (bytes, &[start, end]) in self.own_bytes.iter_mut().zip(offsets.array_windows()) {
            *bytes += ((end - start).as_usize() * element_size) as u64;
        }
    }

    fn add_lists<O: OffsetSizeTrait>(&mut self, offsets: &[O], elements: &dyn Array) {
        let start = offsets[0].as_usize();
        let element_count = offsets[offsets.len() - 1].as_usize() - start;
        let elements_size = estimate_used_size(&elements.slice(start, element_count));
        self.add_offsets(offsets, elements_size.div_ceil(element_count.max(1)));
    }

    fn add_views(&mut self, views: &[u128]) {
        self.shared_bytes += size_of_val(views);
        for (bytes, &view) in self.own_bytes.iter_mut().zip(views) {
            let len = view as u32;
            *bytes += if len > MAX_INLINE_VIEW_LEN { len.into() } else { 0 };
        }
    }
}
