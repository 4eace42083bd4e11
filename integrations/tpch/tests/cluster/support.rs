//! Test tables, clusters and sessions.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ballista_core::config::BALLISTA_ADAPTIVE_PLANNER_ENABLED;
use ballista_core::execution_plans::DistributedQueryExec;
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::protobuf::operator_metric::Metric;
use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use ballista_core::serde::protobuf::{GetJobMetricsParams, OperatorWithMetrics};
use datafusion::arrow::util::pretty::pretty_format_batches;
use datafusion::error::Result;
use datafusion::physical_plan::collect;
use datafusion::prelude::{DataFrame, ParquetReadOptions, SessionConfig, SessionContext};
use datafusion_proto::protobuf::LogicalPlanNode;
use tempfile::TempDir;
use tonic::transport::Channel;
use tpch::{Cluster, STACK_SIZE, connect_to_scheduler};

/// Only a hung test reaches it, even in an unoptimized build on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(300);
const FILE_COUNT: usize = 4;
pub(crate) const ROW_COUNT: usize = 20_000;
pub(crate) const KEY_COUNT: usize = 1000;

pub(crate) const CROUPIER: &[&str] = &["--croupier", "--vcores", "1"];
pub(crate) const STOCK: &[&str] = &["--vcores", "1"];

/// Has a hash shuffle, and then a passthrough shuffle of sorted partitions.
pub(crate) const AGGREGATE: &str =
    "select key, count(*), sum(id), max(name) from facts group by key order by key";
pub(crate) const JOIN: &str = "select label, count(*), sum(id), min(name) from facts join labels on hot_key = label_key \
                               group by label order by label";

pub(crate) type Settings<'a> = &'a [(&'a str, &'a str)];
pub(crate) const ADAPTIVE: Settings<'_> = &[(BALLISTA_ADAPTIVE_PLANNER_ENABLED, "true")];
pub(crate) const STATIC: Settings<'_> = &[(BALLISTA_ADAPTIVE_PLANNER_ENABLED, "false")];
pub(crate) const NO_BROADCAST: Settings<'_> = &[
    ("ballista.optimizer.broadcast_join_threshold_bytes", "0"),
    ("ballista.optimizer.broadcast_join_threshold_rows", "0"),
    ("datafusion.optimizer.hash_join_single_partition_threshold", "0"),
    ("datafusion.optimizer.hash_join_single_partition_threshold_rows", "0"),
];

/// Runs `test` with a timeout, on threads whose stacks suffice for unoptimized DataFusion.
pub(crate) fn run_test(test: impl AsyncFnOnce() + Send + 'static) {
    let run_with_timeout = || {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.enable_all().thread_stack_size(STACK_SIZE).build().unwrap();
        runtime.block_on(async { tokio::time::timeout(TIMEOUT, test()).await.expect("the test timed out") });
    };
    let thread = std::thread::Builder::new().stack_size(STACK_SIZE).spawn(run_with_timeout).unwrap();
    if let Err(payload) = thread.join() {
        std::panic::resume_unwind(payload);
    }
}

pub(crate) async fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT / 4;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {description}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// Lists the files under `directory`, which other processes may be changing.
pub(crate) fn list_files(directory: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_file() { vec![path] } else { list_files(&path) }).collect()
}

/// A cluster and two tables:
///
/// - `facts (id, key, hot_key, name)`, where 90% of the rows have `hot_key` 0 and some names are null;
/// - `labels (label_key, label)`, with one row for each key.
pub(crate) struct Fixture {
    pub(crate) cluster: Cluster,
    directory: TempDir,
}

impl Fixture {
    /// Starts an executor for each list of options in `executors`.
    pub(crate) async fn start(executors: &[&[&str]]) -> Self {
        Self::start_with_scheduler(&[], executors).await
    }

    pub(crate) async fn start_with_scheduler(scheduler_args: &[&str], executors: &[&[&str]]) -> Self {
        let mut cluster = Cluster::start(env!("CARGO_BIN_EXE_tpch").as_ref(), scheduler_args).unwrap();
        for args in executors {
            cluster.add_executor(args).unwrap();
        }
        let directory = tempfile::tempdir().unwrap();
        let facts = format!(
            "select value as id, value * 7 % {KEY_COUNT} as key, \
             case when value % 10 = 0 then value / 10 % {KEY_COUNT} else 0 end as hot_key, \
             case when value % 13 > 0 then 'name ' || md5(value::text) end as name from range({ROW_COUNT})"
        );
        let labels =
            format!("select value as label_key, 'label ' || (value % 37) as label from range({KEY_COUNT})");
        let session = SessionContext::new();
        for (table, query, column) in [("facts", facts, "id"), ("labels", labels, "label_key")] {
            for index in 0..FILE_COUNT {
                let path = directory.path().join(format!("{table}/{index}.parquet"));
                let rows = format!("select * from ({query}) where {column} % {FILE_COUNT} = {index}");
                let copy = format!("copy ({rows}) to '{}'", path.display());
                session.sql(&copy).await.unwrap().collect().await.unwrap();
            }
        }
        Self { cluster, directory }
    }

    /// Returns a client with 8 partitions, and then each of `settings`.
    pub(crate) async fn connect(&self, settings: &[Settings<'_>]) -> Client {
        let mut config = SessionConfig::new_with_ballista().with_target_partitions(8);
        for (key, value) in settings.concat() {
            config.options_mut().set(key, value).unwrap();
        }
        let scheduler_url = self.cluster.format_scheduler_url();
        let session = connect_to_scheduler(scheduler_url.clone(), config).unwrap();
        self.register_tables(&session).await;
        Client { session, scheduler_url }
    }

    /// Returns the result of `query` on plain DataFusion.
    pub(crate) async fn compute_expected(&self, query: &str) -> String {
        let session = SessionContext::new_with_config(SessionConfig::new().with_target_partitions(1));
        self.register_tables(&session).await;
        let batches = session.sql(query).await.unwrap().collect().await.unwrap();
        format_rows(&batches)
    }

    /// Runs `query` with `settings`, and asserts that its result is that of plain DataFusion.
    pub(crate) async fn assert_query(&self, query: &str, settings: &[Settings<'_>]) -> Job {
        let result = self.connect(settings).await.run_query(query).await;
        let job = result.unwrap_or_else(|error| panic!("{query}: {error}\n{}", self.cluster.read_logs()));
        assert_eq!(job.rows, self.compute_expected(query).await, "{query} with {settings:?}");
        job
    }

    pub(crate) async fn connect_to_scheduler(&self) -> SchedulerGrpcClient<Channel> {
        SchedulerGrpcClient::connect(self.cluster.format_scheduler_url()).await.unwrap()
    }

    pub(crate) fn list_work_files(&self) -> Vec<PathBuf> {
        self.cluster.executors.iter().flat_map(|executor| list_files(&executor.work_directory)).collect()
    }

    async fn register_tables(&self, session: &SessionContext) {
        for table in ["facts", "labels"] {
            let path = self.directory.path().join(table);
            session
                .register_parquet(table, path.to_str().unwrap(), ParquetReadOptions::default())
                .await
                .unwrap();
        }
    }
}

fn format_rows(batches: &[datafusion::arrow::array::RecordBatch]) -> String {
    let batches: Vec<_> = batches.iter().filter(|batch| batch.num_rows() > 0).cloned().collect();
    pretty_format_batches(&batches).unwrap().to_string()
}

pub(crate) struct Client {
    pub(crate) session: SessionContext,
    scheduler_url: String,
}

/// The result of a query, and what the scheduler reports about its operators.
#[derive(Debug)]
pub(crate) struct Job {
    pub(crate) id: String,
    pub(crate) rows: String,
    operators: Vec<OperatorWithMetrics>,
}

impl Client {
    pub(crate) async fn run_query(&self, query: &str) -> Result<Job> {
        self.run_frame(self.session.sql(query).await?).await
    }

    pub(crate) async fn run_frame(&self, frame: DataFrame) -> Result<Job> {
        let plan = frame.create_physical_plan().await?;
        let rows = format_rows(&collect(Arc::clone(&plan), self.session.task_ctx()).await?);
        let job_id = plan.downcast_ref::<DistributedQueryExec<LogicalPlanNode>>().unwrap().job_id().unwrap();
        let mut scheduler = SchedulerGrpcClient::connect(self.scheduler_url.clone()).await.unwrap();
        let response = scheduler.get_job_metrics(GetJobMetricsParams { job_id: job_id.to_string() }).await;
        // A pipelined job has no such report.
        let stages = response.map(|response| response.into_inner().stages).unwrap_or_default();
        let operators = stages.into_iter().flat_map(|stage| stage.operators).collect();
        Ok(Job { id: job_id.into(), rows, operators })
    }
}

impl Job {
    /// Returns the values of metric `name` in the operators whose description contains `description`.
    pub(crate) fn list_metric(&self, description: &str, name: &str) -> Vec<u64> {
        let operators = self.operators.iter().filter(|operator| operator.operator_desc.contains(description));
        let metrics =
            operators.flat_map(|operator| &operator.metrics).filter_map(|metric| metric.metric.as_ref());
        let get_value = |metric: &Metric| match metric {
            Metric::OutputRows(value) if name == "output_rows" => Some(*value),
            Metric::SpillCount(value) if name == "spill_count" => Some(*value),
            Metric::SpilledBytes(value) if name == "spilled_bytes" => Some(*value),
            Metric::Count(count) if count.name == name => Some(count.value),
            Metric::Gauge(gauge) if gauge.name == name => Some(gauge.value),
            Metric::Time(time) if time.name == name => Some(time.value),
            _ => None,
        };
        metrics.filter_map(get_value).collect()
    }

    pub(crate) fn sum_metric(&self, description: &str, name: &str) -> u64 {
        self.list_metric(description, name).iter().sum()
    }

    /// Returns the bytes that croupier read for the operators whose description contains `description`.
    pub(crate) fn sum_read_bytes(&self, description: &str) -> u64 {
        self.sum_metric(description, "local_bytes") + self.sum_metric(description, "remote_bytes")
    }
}
