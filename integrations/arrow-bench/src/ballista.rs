//! The shuffle through Ballista's sort shuffle writer, its Flight server and its reader.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use arrow_flight::flight_service_server::FlightServiceServer;
use ballista_core::JobId;
use ballista_core::client::BallistaClient;
use ballista_core::client_pool::{BallistaClientPool, PooledClient};
use ballista_core::execution_plans::ShuffleReaderExec;
use ballista_core::execution_plans::sort_shuffle::{SortShuffleConfig, SortShuffleWriterExec};
use ballista_core::extension::{BallistaConfigGrpcEndpoint, SessionConfigExt};
use ballista_core::serde::scheduler::{ExecutorEndpoint, PartitionId, PartitionLocation, PartitionStats};
use ballista_core::utils::{
    GrpcClientConfig, GrpcServerConfig, create_grpc_server, tcp_incoming_from_listener,
};
use ballista_executor::execution_engine::{DefaultExecutionEngine, ExecutionEngine};
use ballista_executor::flight_service::BallistaFlightService;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::physical_expr::expressions::col;
use datafusion::physical_plan::{ExecutionPlan, Partitioning};
use datafusion::prelude::{SessionConfig, SessionContext};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::stages::{Job, Sample, Timing, run_stage};

const JOB_NAME: &str = "job";
const STAGE_ID: usize = 1;
const BATCH_ROWS: usize = 8192;
/// The default of Ballista's executors.
const MAX_MESSAGE_SIZE: usize = 16 << 20;

pub(crate) async fn run_job(job: &Job<'_>) -> Result<Sample> {
    let directory = job.directory.to_str().context("the temporary directory's path is not UTF-8")?;
    // HyperLogLog sketches are off, because croupier computes none.
    let config = SessionConfig::new_with_ballista()
        .set_str("ballista.shuffle.compression.codec", job.case.codec.name())
        .set_str("ballista.shuffle.collect_distinct_counts", "false");
    let schema = &job.table.schema;
    let partitioning =
        Partitioning::Hash(vec![col(job.table.key_name(), schema)?], job.case.partition_count as usize);

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let port = listener.local_addr()?.port();
    let executor = Arc::new(ExecutorEndpoint { id: "mapper".into(), host: "127.0.0.1".into(), port });
    let server_config = GrpcServerConfig::default();
    let service = FlightServiceServer::new(BallistaFlightService::new(directory.to_owned()));
    let router =
        create_grpc_server(&server_config).add_service(service.max_encoding_message_size(MAX_MESSAGE_SIZE));
    // Dropping the set stops the server.
    let mut server = JoinSet::new();
    server.spawn(router.serve_with_incoming(tcp_incoming_from_listener(listener, &server_config)));

    let (locations, write) = write_maps(job, directory, &config, &partitioning, &executor).await?;

    let create_opener = |is_remote: bool| -> Result<_> {
        let config = config.clone().set_bool("ballista.shuffle.force_remote_read", is_remote);
        let context = SessionContext::new_with_config(config).task_ctx();
        let reader =
            ShuffleReaderExec::try_new(STAGE_ID, locations.clone(), schema.clone(), partitioning.clone())?;
        let reader = Arc::new(
            reader.with_work_dir(directory.to_owned()).with_client_pool(Arc::new(ClientPool::default())),
        );
        Ok(move |partition: u32| Ok(reader.execute(partition as usize, context.clone())?))
    };
    job.measure_reads(write, create_opener(false)?, create_opener(true)?).await
}

/// Runs the map tasks. Returns the blocks of each partition.
async fn write_maps(
    job: &Job<'_>,
    directory: &str,
    config: &SessionConfig,
    partitioning: &Partitioning,
    executor: &Arc<ExecutorEndpoint>,
) -> Result<(Vec<Vec<PartitionLocation>>, Timing)> {
    let job_id = JobId::new(JOB_NAME);
    let context = SessionContext::new_with_config(config.clone()).task_ctx();
    let mut map_tasks = Vec::new();
    for (map_index, batches) in job.table.maps.chunks(1).enumerate() {
        let source = MemorySourceConfig::try_new_exec(batches, job.table.schema.clone(), None)?;
        let sort_config = SortShuffleConfig::new(true, BATCH_ROWS);
        let writer = SortShuffleWriterExec::try_new(
            job_id.clone(),
            STAGE_ID,
            source,
            directory.to_owned(),
            partitioning.clone(),
            sort_config,
        )?;
        let stage = DefaultExecutionEngine::new().create_query_stage_exec(
            job_id.clone(),
            STAGE_ID,
            map_index,
            vec![map_index],
            Arc::new(writer),
            directory,
            config,
        )?;
        let context = context.clone();
        map_tasks.push(async move { Ok((map_index, stage.execute_query_stage(map_index, context).await?)) });
    }
    let (outputs, timing) = run_stage(map_tasks.into_iter()).await?;

    let mut locations = vec![Vec::new(); partitioning.partition_count()];
    for (map_index, blocks) in outputs {
        for block in blocks {
            let partition = block.partition_id as usize;
            locations[partition].push(PartitionLocation {
                map_partition_id: map_index,
                partition_id: PartitionId::new(&job_id, STAGE_ID, partition),
                executor_meta: executor.clone(),
                partition_stats: PartitionStats::new(
                    Some(block.num_rows),
                    Some(block.num_batches),
                    Some(block.num_bytes),
                ),
                file_id: block.file_id,
                is_sort_shuffle: block.is_sort_shuffle,
            });
        }
    }
    Ok((locations, timing))
}

/// Equivalent to Ballista's private `DefaultBallistaClientPool` for one peer.
#[derive(Default)]
struct ClientPool {
    idle_clients: Arc<Mutex<Vec<BallistaClient>>>,
}

impl fmt::Debug for ClientPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientPool").finish_non_exhaustive()
    }
}

#[async_trait::async_trait]
impl BallistaClientPool for ClientPool {
    async fn acquire(
        &self,
        host: &str,
        port: u16,
        config: &GrpcClientConfig,
        endpoint: Option<Arc<BallistaConfigGrpcEndpoint>>,
    ) -> ballista_core::error::Result<PooledClient> {
        let idle_client = self.idle_clients.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let uses_tls = false;
        let client = match idle_client {
            Some(client) => client,
            None => {
                BallistaClient::try_new(
                    host,
                    port,
                    config.max_message_size,
                    uses_tls,
                    endpoint,
                    config.io_retries_times,
                    config.io_retry_wait_time_ms,
                    config.initial_connection_window_size,
                    config.initial_stream_window_size,
                )
                .await?
            }
        };
        let idle_clients = self.idle_clients.clone();
        let release_client =
            move |client| idle_clients.lock().unwrap_or_else(PoisonError::into_inner).push(client);
        Ok(PooledClient::new(client, Box::new(release_client)))
    }

    async fn evict_idle(&self) {}
}
