//! Converts the scheduler's partition locations to read plans.

use std::collections::HashMap;

use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::scheduler::PartitionLocation;
use croupier_blockstore::BlockId;
use croupier_shuffle::fetch::{FetchConfig, Location};
use croupier_shuffle::{Arrow, Codec, ReadPlan, Shuffle, ShuffleSpec};
use croupier_transport::PeerAddr;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{exec_err, internal_datafusion_err};
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::SendableRecordBatchStream;
use datafusion::physical_plan::coop::cooperative;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::prelude::SessionConfig;

use super::stream::{BlockOwner, BlockStream, ReaderMetrics};
use crate::descriptor::BlockDescriptor;
use crate::error::convert_error;
use crate::memory::TaskPool;
use crate::store::{CHECKSUM_ALGORITHM, OutputStore, SHUFFLE_ID, compute_map_id, format_stage_executor_id};
use crate::task::create_task_config;

/// The map outputs of one upstream stage, as one task reads them.
#[derive(Debug)]
pub(crate) struct StageReader {
    shuffle: Shuffle<Arrow>,
    schema: SchemaRef,
    codec: Codec,
    fetch_config: FetchConfig,
}

/// Reads blocks with the memory and the metrics of one partition.
pub(super) struct PartitionReader {
    shuffle: Shuffle<Arrow>,
    schema: SchemaRef,
    codec: Codec,
    metrics: ReaderMetrics,
}

impl StageReader {
    /// Prepares to read `partitions`, whose rows have `schema`. `codec` and `fetch_config` are the executor's.
    /// The limits in `session` replace those of `fetch_config`.
    pub(crate) fn new(
        store: &OutputStore,
        partitions: &[Vec<PartitionLocation>],
        schema: SchemaRef,
        codec: Codec,
        fetch_config: &FetchConfig,
        session: &SessionConfig,
    ) -> Result<Self> {
        let config = session.ballista_config();
        // The job is not always the task's own: a cached DataFrame is the output of an earlier job.
        let stage = partitions.iter().flatten().next().map(|location| &location.partition_id);
        let local_stage = stage
            .filter(|_| !config.shuffle_reader_force_remote_read())
            .and_then(|stage| store.get_stage(stage.job_id.as_str(), stage.stage_id));
        let manager = local_stage.as_ref().map_or(store.root(), |stage| &stage.manager);
        let last_partition = partitions.iter().flatten().map(get_block_partition).max().unwrap_or(0);
        let spec = ShuffleSpec::arrow(SHUFFLE_ID, 1, last_partition.saturating_add(1), schema.clone(), &[]);
        let shuffle = spec
            .and_then(|spec| manager.register(spec.batch_rows(session.batch_size())))
            .map_err(convert_error)?;
        let fetch_config = FetchConfig {
            max_bytes_in_flight: config.shuffle_reader_max_bytes_in_flight(),
            max_requests_in_flight: config.shuffle_reader_maximum_concurrent_requests(),
            ..fetch_config.clone()
        };
        Ok(Self { shuffle, schema, codec, fetch_config })
    }

    pub(super) fn open_partition(
        &self,
        partition: usize,
        context: &TaskContext,
        metrics: &ExecutionPlanMetricsSet,
    ) -> Result<PartitionReader> {
        // Under one of Ballista's own writers a reservation could not be revoked, so only the budget applies.
        let pool = context.memory_pool().downcast_ref::<TaskPool>();
        let reservation =
            pool.map(|pool| pool.register_reader(format!("CroupierShuffleReader[{partition}]")));
        let task_config = create_task_config(context, reservation)?.fetch_config(self.fetch_config.clone());
        Ok(PartitionReader {
            shuffle: self.shuffle.for_task(task_config),
            schema: self.schema.clone(),
            codec: self.codec,
            metrics: ReaderMetrics::new(metrics, partition),
        })
    }
}

impl PartitionReader {
    /// Returns the rows of `locations`, which belong to one stage. Those of each block stay in order.
    pub(super) fn read_blocks(&self, locations: &[PartitionLocation]) -> Result<SendableRecordBatchStream> {
        let mut plan = ReadPlan::new();
        let mut owners = HashMap::new();
        for location in locations {
            let descriptor = BlockDescriptor::decode(location)
                .ok_or_else(|| internal_datafusion_err!("{location:?} is not a croupier block"))?;
            let executor = &location.executor_meta;
            if descriptor.codec != self.codec {
                return exec_err!(
                    "executor {} has --shuffle-codec {}, but this executor has {}",
                    executor.id,
                    descriptor.codec,
                    self.codec
                );
            }
            let owner = owners
                .entry((executor.id.as_str(), descriptor.port))
                .or_insert_with(|| locate_owner(location, descriptor.port));
            let id = BlockId::Shuffle {
                shuffle: SHUFFLE_ID,
                map: compute_map_id(&executor.id, descriptor.file_id.output_number),
                reduce: get_block_partition(location),
            };
            let checksum = Some((CHECKSUM_ALGORITHM, descriptor.file_id.checksum));
            plan.add_block(id, &owner.location, descriptor.size, checksum).map_err(convert_error)?;
        }
        // Ballista polls operators on a runtime that is dedicated to CPU-bound work.
        let reader = self.shuffle.reader_of_plan(plan).decode_inline();
        let owners = owners.into_values().collect();
        Ok(Box::pin(cooperative(BlockStream::new(reader, self.schema.clone(), owners, self.metrics.clone()))))
    }
}

fn locate_owner(location: &PartitionLocation, port: u16) -> BlockOwner {
    let executor = &location.executor_meta;
    let partition = &location.partition_id;
    let stage_executor_id =
        format_stage_executor_id(&executor.id, partition.job_id.as_str(), partition.stage_id);
    BlockOwner {
        location: Location::new(&stage_executor_id, PeerAddr::new(&executor.host, port)),
        executor_id: executor.id.clone(),
        stage_id: partition.stage_id,
        partition_id: partition.partition_id,
    }
}

/// Returns the partition of `location` within its map output. A passthrough output has only one.
fn get_block_partition(location: &PartitionLocation) -> u32 {
    if location.is_sort_shuffle { location.partition_id.partition_id as u32 } else { 0 }
}
