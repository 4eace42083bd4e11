//! The operator that reads croupier's map outputs, in place of Ballista's two shuffle readers.

mod source;
mod stream;

use std::fmt;
use std::sync::Arc;

use ballista_core::execution_plans::broadcast_cache::{BroadcastKey, BroadcastReadCache};
use ballista_core::execution_plans::{RangeShuffleReaderExec, ShuffleReaderExec};
use ballista_core::serde::scheduler::PartitionLocation;
use datafusion::common::internal_datafusion_err;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricBuilder, MetricsSet,
};
use datafusion::physical_plan::sorts::streaming_merge::StreamingMergeBuilder;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SendableRecordBatchStream, Statistics,
    StatisticsArgs,
};
use futures::TryStreamExt;

pub(crate) use self::source::StageReader;

/// The operator that a [`CroupierReaderExec`] replaces.
#[derive(Clone, Debug)]
pub(crate) enum StockReader {
    /// Concatenates the blocks of each partition. The scheduler has already coalesced or split partitions.
    Concatenate(ShuffleReaderExec),
    /// Merges the sorted blocks of each partition.
    Merge(RangeShuffleReaderExec),
}

impl StockReader {
    /// Returns `plan` if it is a reader of whole blocks.
    pub(crate) fn from_plan(plan: &dyn ExecutionPlan) -> Option<Self> {
        if let Some(reader) = plan.downcast_ref::<ShuffleReaderExec>() {
            return Some(Self::Concatenate(reader.clone()));
        }
        let reader = plan.downcast_ref::<RangeShuffleReaderExec>()?;
        reader.bounds().is_none().then(|| Self::Merge(reader.clone()))
    }

    /// Returns the blocks of each partition.
    pub(crate) fn locations(&self) -> &[Vec<PartitionLocation>] {
        match self {
            Self::Concatenate(reader) => &reader.partition,
            Self::Merge(reader) => &reader.partition,
        }
    }

    fn as_plan(&self) -> &dyn ExecutionPlan {
        match self {
            Self::Concatenate(reader) => reader,
            Self::Merge(reader) => reader,
        }
    }
}

#[derive(Debug)]
pub(crate) struct CroupierReaderExec {
    pub(crate) stock: StockReader,
    pub(crate) source: Arc<StageReader>,
    /// `None` if the session has disabled it.
    pub(crate) broadcast_cache: Option<Arc<BroadcastReadCache>>,
    pub(crate) metrics: ExecutionPlanMetricsSet,
}

impl CroupierReaderExec {
    fn concatenate_blocks(
        &self,
        reader: &ShuffleReaderExec,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let locations = self.get_locations(partition)?;
        let cache = self.broadcast_cache.as_ref().filter(|_| reader.broadcast);
        let stream = if let (Some(cache), Some(first)) = (cache, locations.first()) {
            let key = BroadcastKey::new(first.partition_id.job_id.as_str(), reader.stage_id, locations);
            let source = self.source.clone();
            let metrics = self.metrics.clone();
            let locations = locations.to_vec();
            let fetch = move || source.open_partition(partition, &context, &metrics)?.read_blocks(&locations);
            cache.stream(key, self.schema(), fetch)
        } else {
            self.source.open_partition(partition, &context, &self.metrics)?.read_blocks(locations)?
        };
        let output_rows = MetricBuilder::new(&self.metrics).output_rows(partition);
        let stream = stream.inspect_ok(move |batch| output_rows.add(batch.num_rows()));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), stream)))
    }

    fn merge_blocks(
        &self,
        reader: &RangeShuffleReaderExec,
        partition: usize,
        context: &TaskContext,
    ) -> Result<SendableRecordBatchStream> {
        let locations = self.get_locations(partition)?;
        let partition_reader = self.source.open_partition(partition, context, &self.metrics)?;
        if locations.is_empty() {
            return partition_reader.read_blocks(locations);
        }
        let streams = locations.chunks(1).map(|location| partition_reader.read_blocks(location));
        let consumer = MemoryConsumer::new(format!("CroupierReaderMerge[{partition}]"));
        StreamingMergeBuilder::new()
            .with_streams(streams.collect::<Result<_>>()?)
            .with_schema(self.schema())
            .with_expressions(reader.merge_ordering())
            .with_batch_size(context.session_config().batch_size())
            .with_fetch(reader.fetch())
            .with_metrics(BaselineMetrics::new(&self.metrics, partition))
            .with_reservation(consumer.register(context.memory_pool()))
            .build()
    }

    fn get_locations(&self, partition: usize) -> Result<&[PartitionLocation]> {
        let partitions = self.stock.locations();
        let locations = partitions.get(partition).map(Vec::as_slice);
        locations.ok_or_else(|| {
            internal_datafusion_err!("cannot read partition {partition} of {}", partitions.len())
        })
    }
}

impl ExecutionPlan for CroupierReaderExec {
    fn name(&self) -> &str {
        "CroupierReaderExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.stock.as_plan().properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.stock.as_plan().apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        match &self.stock {
            StockReader::Concatenate(reader) if reader.broadcast => {
                self.concatenate_blocks(reader, 0, context)
            }
            StockReader::Concatenate(reader) => self.concatenate_blocks(reader, partition, context),
            StockReader::Merge(reader) => self.merge_blocks(reader, partition, &context),
        }
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        self.stock.as_plan().statistics_from_inputs(inputs, args)
    }
}

impl DisplayAs for CroupierReaderExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Croupier")?;
        self.stock.as_plan().fmt_as(format, f)
    }
}
