//! The null counts and distinct-count sketches that the adaptive planner expects from each task.

use std::collections::BTreeMap;

use ballista_core::config::BallistaConfig;
use ballista_core::hll::{HyperLogLog, HyperLogLogUnion};
use ballista_core::serde::protobuf::{ColumnSketch, SketchType, TaskColumnStats};
use datafusion::arrow::array::RecordBatch;
use datafusion::error::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::{ExecutionPlan, Partitioning};

/// The statistics of one input partition.
#[derive(Debug)]
pub(crate) struct ColumnStats {
    null_counts: Vec<u64>,
    /// By column index.
    sketches: BTreeMap<usize, HyperLogLog>,
    hash_buffer: Vec<u64>,
}

impl ColumnStats {
    /// Creates empty statistics for the output of `writer`. As in Ballista, only hash key columns have a sketch.
    pub(crate) fn new(writer: &dyn ExecutionPlan, config: &BallistaConfig) -> Self {
        let keys = match writer.properties().output_partitioning() {
            Partitioning::Hash(keys, _) if config.shuffle_collect_distinct_counts() => keys.as_slice(),
            _ => &[],
        };
        let precision = config.shuffle_collect_distinct_counts_precision();
        let key_columns = keys.iter().filter_map(|key| key.downcast_ref::<Column>());
        Self {
            null_counts: vec![0; writer.schema().fields().len()],
            sketches: key_columns.map(|column| (column.index(), HyperLogLog::new(precision))).collect(),
            hash_buffer: Vec::new(),
        }
    }

    pub(crate) fn add_batch(&mut self, batch: &RecordBatch) -> Result<()> {
        for (null_count, column) in self.null_counts.iter_mut().zip(batch.columns()) {
            *null_count += column.logical_null_count() as u64;
        }
        for (&index, sketch) in &mut self.sketches {
            sketch.update(batch.column(index), &mut self.hash_buffer)?;
        }
        Ok(())
    }
}

/// Merges the statistics of a task's input `partitions` into its report to the scheduler.
pub(crate) fn merge_column_stats(partitions: &[ColumnStats]) -> Vec<TaskColumnStats> {
    let Some(first) = partitions.first() else { return Vec::new() };
    let merge_column = |index: usize| {
        let sketch = first.sketches.get(&index).map(|first_sketch| {
            let mut union = HyperLogLogUnion::new(first_sketch.precision());
            for partition in partitions {
                union.update(&partition.sketches[&index]);
            }
            ColumnSketch { r#type: SketchType::Hll.into(), data: union.to_sketch().to_bytes() }
        });
        let null_count = partitions.iter().map(|partition| partition.null_counts[index]).sum();
        TaskColumnStats { column: index as u32, null_count, sketches: Vec::from_iter(sketch) }
    };
    (0..first.null_counts.len()).map(merge_column).collect()
}
