//! Ballista's `ExecutionEngine`: replaces the shuffle writer and the shuffle readers in each task's plan.

use std::sync::Arc;

use ballista_core::JobId;
use ballista_core::client_pool::BallistaClientPool;
use ballista_core::execution_plans::sort_shuffle::ShuffleRouting;
use ballista_core::execution_plans::{
    PartitionedBoundedWindowAggExec, PipelinedRegistry, RangeShuffleReaderExec, RuntimeStatsExec,
    ShuffleReaderExec, ShuffleWriterExec, SortShuffleWriterExec, compute_global_output_partition_ids,
};
use ballista_core::extension::SessionConfigExt;
use ballista_executor::execution_engine::{DefaultExecutionEngine, ExecutionEngine, QueryStageExecutor};
use croupier_shuffle::fetch::FetchConfig;
use croupier_shuffle::{Codec, ShuffleSpec};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use datafusion::prelude::SessionConfig;
use tokio::sync::SetOnce;

use crate::descriptor::BlockDescriptor;
use crate::error::convert_error;
use crate::reader::{CroupierReaderExec, StageReader, StockReader};
use crate::routing::Routing;
use crate::store::{OutputStore, SHUFFLE_ID};
use crate::writer::{StageWriter, WriteTask};

pub(crate) struct CroupierEngine {
    pub(crate) store: OutputStore,
    pub(crate) codec: Codec,
    /// The port of this executor's block server.
    pub(crate) port: u16,
    /// Has the executor's fetch budget.
    pub(crate) fetch_config: FetchConfig,
    /// Runs the stages that croupier does not write, and owns the broadcast cache.
    pub(crate) stock_engine: DefaultExecutionEngine,
    /// The Flight connections of Ballista's own readers.
    pub(crate) client_pool: Arc<dyn BallistaClientPool>,
    /// For the Flight service. Ballista passes its registry to tasks, and not to a replacement service.
    pub(crate) pipelined_registry: Arc<SetOnce<Arc<PipelinedRegistry>>>,
}

impl ExecutionEngine for CroupierEngine {
    fn create_query_stage_exec(
        &self,
        job_id: JobId,
        stage_id: usize,
        task_id: usize,
        partition_ids: Vec<usize>,
        plan: Arc<dyn ExecutionPlan>,
        work_dir: &str,
        config: &SessionConfig,
    ) -> Result<Arc<dyn QueryStageExecutor>> {
        if let Some(registry) = config.get_extension() {
            // Every task has the same registry, so only the first needs to set it.
            let _ = self.pipelined_registry.set(registry);
        }
        let plan = plan.transform(|node| self.replace_reader(node, work_dir, config))?.data;
        let Some(routing) = select_routing(&plan, &partition_ids)? else {
            let engine = &self.stock_engine;
            return engine.create_query_stage_exec(
                job_id,
                stage_id,
                task_id,
                partition_ids,
                plan,
                work_dir,
                config,
            );
        };
        let input = plan.children()[0].clone();
        let stage = self.store.open_stage(job_id.as_str(), stage_id)?;
        let spec = ShuffleSpec::arrow(SHUFFLE_ID, 1, routing.count_partitions(), input.schema(), &[]);
        Ok(Arc::new(StageWriter::new(WriteTask {
            shuffle: spec.and_then(|spec| stage.manager.register(spec)).map_err(convert_error)?,
            plan,
            input,
            routing,
            stage,
            store: self.store.clone(),
            codec: self.codec,
            port: self.port,
            metrics: ExecutionPlanMetricsSet::new(),
        })))
    }

    fn remove_job(&self, job_id: &str) {
        self.store.remove_job(job_id);
        self.stock_engine.remove_job(job_id);
    }
}

impl CroupierEngine {
    /// Replaces `node` if it is a reader whose blocks were all written by croupier. Any other reader stays
    /// Ballista's, and gets croupier's blocks from the Flight service.
    fn replace_reader(
        &self,
        node: Arc<dyn ExecutionPlan>,
        work_dir: &str,
        config: &SessionConfig,
    ) -> Result<Transformed<Arc<dyn ExecutionPlan>>> {
        let has_only_croupier_blocks = |reader: &StockReader| {
            reader.locations().iter().flatten().all(|location| BlockDescriptor::decode(location).is_some())
        };
        let Some(stock) = StockReader::from_plan(node.as_ref()).filter(has_only_croupier_blocks) else {
            return Ok(self.configure_stock_reader(node, work_dir));
        };
        let source = StageReader::new(
            &self.store,
            stock.locations(),
            node.schema(),
            self.codec,
            &self.fetch_config,
            config,
        )?;
        let caches_broadcasts = config.ballista_config().shuffle_cache_broadcast_reads();
        Ok(Transformed::yes(Arc::new(CroupierReaderExec {
            stock,
            source: Arc::new(source),
            broadcast_cache: caches_broadcasts.then(|| self.stock_engine.broadcast_cache().clone()),
            metrics: ExecutionPlanMetricsSet::new(),
        })))
    }

    /// Configures `node` as Ballista's engine would, if it is one of Ballista's readers.
    fn configure_stock_reader(
        &self,
        node: Arc<dyn ExecutionPlan>,
        work_dir: &str,
    ) -> Transformed<Arc<dyn ExecutionPlan>> {
        if let Some(reader) = node.downcast_ref::<ShuffleReaderExec>() {
            let reader = reader.with_work_dir(work_dir.to_owned()).with_client_pool(self.client_pool.clone());
            Transformed::yes(Arc::new(
                reader.with_broadcast_cache(self.stock_engine.broadcast_cache().clone()),
            ))
        } else if let Some(reader) = node.downcast_ref::<RangeShuffleReaderExec>() {
            let reader = reader.with_work_dir(work_dir.to_owned()).with_client_pool(self.client_pool.clone());
            Transformed::yes(Arc::new(reader))
        } else {
            Transformed::no(node)
        }
    }
}

/// Returns the routing of the writer `plan`, or `None` if Ballista's own writer must run.
fn select_routing(plan: &Arc<dyn ExecutionPlan>, partition_ids: &[usize]) -> Result<Option<Routing>> {
    // The scheduler matches the reports of these operators to outputs by Ballista's own file ids.
    if plan
        .exists(|node| Ok(node.is::<RuntimeStatsExec>() || node.is::<PartitionedBoundedWindowAggExec>()))?
    {
        return Ok(None);
    }
    if let Some(ShuffleRouting::Hash { exprs, partition_count }) =
        plan.downcast_ref::<SortShuffleWriterExec>().map(SortShuffleWriterExec::routing)
    {
        let partition_count = u32::try_from(*partition_count).unwrap_or(u32::MAX);
        return Ok(Some(Routing::Hash { keys: exprs.clone(), partition_count }));
    }
    if !plan.is::<ShuffleWriterExec>() {
        return Ok(None);
    }
    let partition_ids = compute_global_output_partition_ids(plan, partition_ids);
    let has_all_ids = partition_ids.len() >= plan.output_partitioning().partition_count();
    Ok(has_all_ids.then_some(Routing::Passthrough { partition_ids }))
}
