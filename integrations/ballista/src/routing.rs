//! Assigns the rows of a stage's input to the partitions of its map outputs.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::hash_utils::create_hashes;
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr_common::utils::evaluate_expressions_to_arrays;
use datafusion::physical_plan::repartition::REPARTITION_RANDOM_STATE;

#[derive(Debug)]
pub(crate) enum Routing {
    /// By DataFusion's hash of `keys`, so that partitions match those of its own operators and of stock
    /// executors. Replaces `SortShuffleWriterExec`.
    Hash { keys: Vec<Arc<dyn PhysicalExpr>>, partition_count: u32 },
    /// Each input partition becomes a map output with one partition. `partition_ids` has the stage's id for
    /// each of them. Replaces `ShuffleWriterExec`.
    Passthrough { partition_ids: Vec<usize> },
}

impl Routing {
    pub(crate) fn is_hash(&self) -> bool {
        matches!(self, Self::Hash { .. })
    }

    /// Returns the number of partitions in each map output.
    pub(crate) fn count_partitions(&self) -> u32 {
        match self {
            Self::Hash { partition_count, .. } => *partition_count,
            Self::Passthrough { .. } => 1,
        }
    }

    /// Returns the stage's id for `partition` of the map output of `input_partition`.
    pub(crate) fn get_partition_id(&self, input_partition: usize, partition: u32) -> u64 {
        match self {
            Self::Hash { .. } => partition.into(),
            Self::Passthrough { partition_ids } => partition_ids[input_partition] as u64,
        }
    }

    /// Returns the partition of each row of `batch`.
    pub(crate) fn assign_partitions(&self, batch: &RecordBatch) -> Result<Vec<u32>> {
        let Self::Hash { keys, partition_count } = self else { return Ok(vec![0; batch.num_rows()]) };
        let mut hashes = vec![0; batch.num_rows()];
        let key_columns = evaluate_expressions_to_arrays(keys, batch)?;
        create_hashes(&key_columns, REPARTITION_RANDOM_STATE.random_state(), &mut hashes)?;
        let divisor = u64::from(*partition_count);
        if divisor.is_power_of_two() {
            return Ok(hashes.iter().map(|hash| (hash & (divisor - 1)) as u32).collect());
        }
        Ok(hashes.iter().map(|hash| (hash % divisor) as u32).collect())
    }
}
