//! A checksum of rows that does not depend on their order or their batches.

use anyhow::Result;
use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::Int64Type;
use datafusion::arrow::row::{RowConverter, SortField};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Coverage {
    /// Only the first column, which is cheap enough for a timed read.
    Key,
    AllColumns,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Digest {
    pub(crate) row_count: usize,
    checksum: u64,
}

impl Digest {
    pub(crate) fn add_batch(&mut self, batch: &RecordBatch, coverage: Coverage) -> Result<()> {
        let checksum = match coverage {
            Coverage::Key => {
                let keys = batch.column(0).as_primitive::<Int64Type>().values();
                keys.iter().map(|key| key.cast_unsigned()).fold(0, u64::wrapping_add)
            }
            Coverage::AllColumns => {
                // Arrow's row format gives equal values equal bytes, whatever their layout.
                let fields = batch.columns().iter().map(|column| SortField::new(column.data_type().clone()));
                let rows = RowConverter::new(fields.collect())?.convert_columns(batch.columns())?;
                rows.iter()
                    .map(|row| twox_hash::XxHash32::oneshot(0, row.data()).into())
                    .fold(0, u64::wrapping_add)
            }
        };
        self.merge(Self { row_count: batch.num_rows(), checksum });
        Ok(())
    }

    pub(crate) fn merge(&mut self, other: Self) {
        self.row_count += other.row_count;
        self.checksum = self.checksum.wrapping_add(other.checksum);
    }
}
