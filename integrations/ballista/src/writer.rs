//! Runs a task's plan, and writes each of its input partitions as one map output.
//!
//! Ballista runs tasks on a runtime that is dedicated to CPU-bound work, where its own writer also encodes and
//! writes files. So this calls the blocking writer directly, which saves two thread switches for each batch.

use std::fmt;
use std::sync::{Arc, OnceLock};

use ballista_core::execution_plans::runtime_filter;
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::protobuf::{RuntimeFilterPayload, ShuffleWritePartition, TaskColumnStats};
use ballista_core::utils::collect_plan_metrics;
use ballista_executor::execution_engine::QueryStageExecutor;
use croupier_shuffle::{Arrow, BlockStatus, Codec, MapOutput, Shuffle, ShuffleWriter};
use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder, MetricsSet};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::TryStreamExt;
use tokio::task::JoinSet;

use crate::column_stats::{ColumnStats, merge_column_stats};
use crate::descriptor::{BlockDescriptor, FileId};
use crate::error::convert_error;
use crate::memory::TaskPool;
use crate::routing::Routing;
use crate::store::{OutputStore, Stage, StoredOutput, compute_map_id};
use crate::task::{create_task_config, replace_memory_pool};

/// The inputs of a task, which its input partitions share.
#[derive(Debug)]
pub(crate) struct WriteTask {
    /// Ballista's writer, which describes the output and is never executed.
    pub(crate) plan: Arc<dyn ExecutionPlan>,
    pub(crate) input: Arc<dyn ExecutionPlan>,
    pub(crate) routing: Routing,
    pub(crate) shuffle: Shuffle<Arrow>,
    pub(crate) stage: Arc<Stage>,
    pub(crate) store: OutputStore,
    pub(crate) codec: Codec,
    /// The port of this executor's block server.
    pub(crate) port: u16,
    pub(crate) metrics: ExecutionPlanMetricsSet,
}

#[derive(Debug)]
pub(crate) struct StageWriter {
    task: Arc<WriteTask>,
    /// Set when the task succeeds.
    column_stats: OnceLock<Vec<TaskColumnStats>>,
}

impl StageWriter {
    pub(crate) fn new(task: WriteTask) -> Self {
        Self { task: Arc::new(task), column_stats: OnceLock::new() }
    }
}

#[async_trait::async_trait]
impl QueryStageExecutor for StageWriter {
    async fn execute_query_stage(
        &self,
        _task_id: usize,
        context: Arc<TaskContext>,
    ) -> Result<Vec<ShuffleWritePartition>> {
        let pool = Arc::new(TaskPool::new(context.memory_pool().clone()));
        let context = replace_memory_pool(&context, pool.clone());
        // An operator such as a repartition deadlocks unless all its partitions are read concurrently.
        let mut writes = JoinSet::new();
        for input_partition in 0..self.task.input.output_partitioning().partition_count() {
            writes.spawn(self.task.clone().write_input(input_partition, context.clone(), pool.clone()));
        }
        let mut blocks = Vec::new();
        let mut column_stats = Vec::new();
        while let Some(result) = writes.join_next().await {
            let (input_blocks, input_stats) = result.map_err(|error| exec_datafusion_err!("{error}"))??;
            blocks.extend(input_blocks);
            column_stats.push(input_stats);
        }
        self.column_stats.get_or_init(|| merge_column_stats(&column_stats));
        Ok(blocks)
    }

    /// The scheduler matches these to the operators of its own plan by position.
    fn collect_plan_metrics(&self) -> Vec<MetricsSet> {
        let mut metrics = vec![self.task.metrics.clone_inner()];
        metrics.extend(collect_plan_metrics(self.task.input.as_ref()));
        metrics
    }

    /// As in Ballista, the job continues without a filter that cannot be collected.
    fn collect_runtime_filter_reports(&self) -> Vec<RuntimeFilterPayload> {
        let reports = runtime_filter::collect_reports(&self.task.plan);
        reports
            .inspect_err(|error| tracing::warn!(%error, "cannot collect runtime filters"))
            .unwrap_or_default()
    }

    fn collect_column_stats(&self) -> Vec<TaskColumnStats> {
        self.column_stats.get().cloned().unwrap_or_default()
    }
}

impl fmt::Display for StageWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "CroupierShuffleWriter: ({})", self.task.metrics.clone_inner())?;
        DisplayableExecutionPlan::with_metrics(self.task.input.as_ref()).indent(false).fmt(f)
    }
}

impl WriteTask {
    async fn write_input(
        self: Arc<Self>,
        input_partition: usize,
        context: Arc<TaskContext>,
        pool: Arc<TaskPool>,
    ) -> Result<(Vec<ShuffleWritePartition>, ColumnStats)> {
        let config = context.session_config().ballista_config();
        let name = format!("CroupierShuffleWriter[{input_partition}]");
        let limit = match config.shuffle_sort_based_memory_limit_per_task_bytes() {
            0 => usize::MAX,
            limit => limit,
        };
        let reservation = match self.routing {
            Routing::Hash { .. } => pool.register_hash_writer(name, limit),
            Routing::Passthrough { .. } => pool.register_passthrough_writer(name, limit),
        };
        let shuffle = self.shuffle.for_task(create_task_config(&context, Some(reservation))?);
        let output_number = self.stage.allocate_output_number();
        let map_id = compute_map_id(self.store.executor_id(), output_number);
        let schema = self.input.schema();
        let mut column_stats = ColumnStats::new(self.plan.as_ref(), &config);
        let write_time = MetricBuilder::new(&self.metrics).subset_time("write_time", input_partition);

        // Created with the first row, so that it reserves nothing while a join builds or a sort reads its input.
        let mut writer: Option<ShuffleWriter<Arrow>> = None;
        let mut input = self.input.execute(input_partition, context)?;
        while let Some(batch) = input.try_next().await? {
            if batch.num_rows() == 0 {
                continue;
            }
            let _timer = write_time.timer();
            let writer = match &mut writer {
                Some(writer) => writer,
                None => writer.insert(shuffle.writer_with_id(0, map_id).map_err(convert_error)?),
            };
            let batch = apply_schema(batch, &schema)?;
            column_stats.add_batch(&batch)?;
            writer.write_to(&self.routing.assign_partitions(&batch)?, &batch).map_err(convert_error)?;
        }
        drop(input);

        let Some(writer) = writer else { return Ok((Vec::new(), column_stats)) };
        let _timer = write_time.timer();
        let result = writer.commit();
        self.stage.delete_files_if_job_removed();
        let output = result.map_err(convert_error)?;
        self.record_metrics(input_partition, &output);
        let blocks = self.describe_blocks(input_partition, output_number, &output)?;
        let is_hash_partitioned = self.routing.is_hash();
        let stored = StoredOutput {
            shuffle: self.shuffle.clone(),
            schema,
            status: output.status,
            is_hash_partitioned,
        };
        self.stage.insert_output(output_number, stored);
        Ok((blocks, column_stats))
    }

    fn record_metrics(&self, input_partition: usize, output: &MapOutput) {
        let builder = || MetricBuilder::new(&self.metrics);
        let memory = output.metrics.memory;
        builder().counter("input_rows", input_partition).add(output.metrics.records as usize);
        builder().output_rows(input_partition).add(output.metrics.records as usize);
        builder().counter("written_bytes", input_partition).add(output.metrics.bytes as usize);
        builder().peak_memory_usage("peak_mem_used", input_partition).set(memory.peak as usize);
        builder().spill_count(input_partition).add(memory.spills as usize);
        builder().spilled_bytes(input_partition).add(memory.spilled_disk_bytes as usize);
    }

    /// Returns the scheduler's summary of each non-empty block of `output`.
    fn describe_blocks(
        &self,
        input_partition: usize,
        output_number: u32,
        output: &MapOutput,
    ) -> Result<Vec<ShuffleWritePartition>> {
        if !output.won {
            return exec_err!("map id {} already belongs to another output", output.status.map_id());
        }
        let describe_block = |block: BlockStatus| {
            let file_id = FileId { output_number, checksum: block.checksum.unwrap_or_default() };
            let descriptor =
                BlockDescriptor { file_id, codec: self.codec, port: self.port, size: block.size };
            let Some((file_id, num_batches)) = descriptor.encode() else {
                return exec_err!("partition {} has {} bytes, maximum 16 TiB", block.partition, block.size);
            };
            let stats = output.partition_stats[block.partition as usize];
            Ok(ShuffleWritePartition {
                partition_id: self.routing.get_partition_id(input_partition, block.partition),
                num_batches,
                num_rows: stats.rows,
                // The planner's thresholds assume the sizes that Ballista's two writers report.
                num_bytes: if self.routing.is_hash() { stats.bytes.max(1) } else { block.size },
                file_id: Some(file_id),
                is_sort_shuffle: self.routing.is_hash(),
            })
        };
        output.status.blocks(0..self.routing.count_partitions()).map(describe_block).collect()
    }
}

/// Gives `batch` its plan's `schema`. Some operators emit other field names, metadata or nullability.
fn apply_schema(batch: RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    if batch.schema_ref() == schema {
        return Ok(batch);
    }
    let (_, columns, row_count) = batch.into_parts();
    let options = RecordBatchOptions::new().with_match_field_names(false).with_row_count(Some(row_count));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?)
}
