//! A complete recovery loop, run against four faults: a map that has not run, a corrupt output, a lost
//! executor, and a configuration error that no retry can fix.
//!
//! `Scheduler::run_reduce_task` and `Scheduler::recover` are the loop. The rest injects the faults.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use croupier_blockstore::files::FileName;
use croupier_blockstore::{BlockClient, RetryPolicy};
use croupier_shuffle::fetch::{FetchError, Remedy};
use croupier_shuffle::{
    BoxError, HashPartitioner, MapOutputTracker, Shuffle, ShuffleError, ShuffleManager, ShuffleSpec,
    TrackerError, Typed,
};
use croupier_transport::{TransportContext, TransportServer};

const SHUFFLE_ID: u32 = 0;
const MAP_COUNT: u32 = 4;
const RECORDS_PER_MAP: u64 = 1000;
/// The maximum number of attempts of the reduce task, like `spark.stage.maxConsecutiveAttempts`.
const MAX_ATTEMPTS: u32 = 8;
/// The number of consecutive failed fetches after which an executor is considered lost.
const MAX_FETCH_FAILURES: u32 = 2;

type Numbers = Typed<u64, u64>;

struct Executor {
    manager: ShuffleManager,
    shuffle: Shuffle<Numbers>,
    server: Option<TransportServer>,
}

struct Scheduler {
    tracker: MapOutputTracker,
    /// The executors that run maps.
    mappers: Vec<Executor>,
    reducer: Shuffle<Numbers>,
    /// The number of failed fetches from each executor since the last successful read.
    fetch_failure_counts: HashMap<Arc<str>, u32>,
}

impl Scheduler {
    /// Runs the reduce task until it succeeds, fails permanently, or has been attempted `MAX_ATTEMPTS` times.
    async fn run_reduce_task(&mut self) -> Result<u64, BoxError> {
        let mut attempt_number = 1;
        loop {
            // A failed attempt may have consumed some records, so each attempt starts from an empty result.
            let error = match sum_values(&self.reducer).await {
                Ok(sum) => {
                    self.fetch_failure_counts.clear();
                    return Ok(sum);
                }
                Err(error) => error,
            };
            println!("  attempt {attempt_number} failed: {error}");
            if attempt_number == MAX_ATTEMPTS {
                return Err(error.into());
            }
            self.recover(error).await?;
            self.run_missing_maps().await?;
            attempt_number += 1;
        }
    }

    /// Updates the tracker after `error`. Returns the error if another attempt cannot succeed.
    async fn recover(&mut self, error: ShuffleError) -> Result<(), BoxError> {
        match error {
            ShuffleError::Fetch(error) => match error.remedy() {
                Remedy::Retry => self.record_fetch_failure(&error).await,
                Remedy::RunMapAgain => {
                    let block = error.block.partition_range().ok_or("not a shuffle block")?;
                    self.tracker.remove_output(block.shuffle, block.map).await?;
                    Ok(())
                }
                _ => Err(error.into()),
            },
            ShuffleError::Tracker(TrackerError::MissingOutput { .. } | TrackerError::Transport(_))
            | ShuffleError::Disk(_) => Ok(()),
            _ => Err(error.into()),
        }
    }

    /// Counts `error` against its executor, and removes the executor at `MAX_FETCH_FAILURES`.
    async fn record_fetch_failure(&mut self, error: &FetchError) -> Result<(), BoxError> {
        let executor_id = &error.location.executor;
        let failure_count = self.fetch_failure_counts.entry(executor_id.clone()).or_default();
        *failure_count += 1;
        if *failure_count >= MAX_FETCH_FAILURES {
            self.mappers.retain(|mapper| mapper.manager.location().executor != *executor_id);
            let lost_maps = self.tracker.remove_executor(executor_id).await?;
            println!("  removed executor {executor_id}, which had {} outputs", lost_maps.len());
        }
        Ok(())
    }

    /// Runs each map that has no output, distributed over the remaining executors.
    async fn run_missing_maps(&self) -> Result<(), BoxError> {
        let mut mappers = self.mappers.iter().cycle();
        for map_index in self.tracker.missing_maps(SHUFFLE_ID, MAP_COUNT).await? {
            let mapper = mappers.next().ok_or("no executor remains")?;
            println!("  running map {map_index} on {}", mapper.manager.location());
            // With the epoch, the tracker rejects the output if its executor is removed while the map runs.
            let start_epoch = self.tracker.epoch().await?;
            let mut writer = mapper.shuffle.writer(map_index)?;
            let output = tokio::task::spawn_blocking(move || {
                (0..RECORDS_PER_MAP).try_for_each(|key| writer.write(&key, &1))?;
                writer.commit()
            });
            self.tracker.register_started_at(output.await??.status, start_epoch).await?;
        }
        Ok(())
    }
}

async fn sum_values(shuffle: &Shuffle<Numbers>) -> Result<u64, ShuffleError> {
    let mut reader = shuffle.reader(..)?;
    let mut sum = 0;
    while let Some(batch) = reader.next_batch().await? {
        sum += batch.iter().map(|(_, value)| value).sum::<u64>();
    }
    Ok(sum)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let directory = tempfile::tempdir()?;
    let tracker = MapOutputTracker::new();
    let mappers = vec![
        start_executor("a", directory.path(), &tracker).await?,
        start_executor("b", directory.path(), &tracker).await?,
    ];
    let reducer = start_executor("reducer", directory.path(), &tracker).await?.shuffle;
    let mut scheduler =
        Scheduler { tracker: tracker.clone(), mappers, reducer, fetch_failure_counts: HashMap::new() };
    let expected_sum = u64::from(MAP_COUNT) * RECORDS_PER_MAP;

    println!("No map has run:");
    assert_eq!(scheduler.run_reduce_task().await?, expected_sum);

    println!("The output of map 0 is corrupt:");
    let map_id = tracker.statuses(SHUFFLE_ID, 0..1, 0..0).await?[0].map_id();
    let dirs = scheduler.mappers[0].manager.blocks().dirs();
    let data_path = dirs.path(FileName::Data { shuffle: SHUFFLE_ID, map: map_id });
    let mut bytes = std::fs::read(&data_path)?;
    bytes[100] ^= 1;
    std::fs::write(&data_path, bytes)?;
    assert_eq!(scheduler.run_reduce_task().await?, expected_sum);

    println!("Executor b is lost:");
    let server = scheduler.mappers[1].server.take().ok_or("the server has already stopped")?;
    server.shutdown(Duration::ZERO).await;
    assert_eq!(scheduler.run_reduce_task().await?, expected_sum);

    println!("Executor c was built without a server:");
    let manager = ShuffleManager::builder(directory.path().join("c")).executor("c").build()?;
    let shuffle = manager.register(create_spec())?;
    scheduler.mappers = vec![Executor { manager, shuffle, server: None }];
    tracker.remove_shuffle(SHUFFLE_ID).await?;
    let Err(error) = scheduler.run_reduce_task().await else { return Err("the read must fail".into()) };
    assert_eq!(error.downcast_ref().map(FetchError::remedy), Some(Remedy::FailJob));
    println!("  the job failed without a retry");
    Ok(())
}

fn create_spec() -> ShuffleSpec<Numbers> {
    ShuffleSpec::typed(SHUFFLE_ID, MAP_COUNT, HashPartitioner::new(2))
}

async fn start_executor(id: &str, root: &Path, tracker: &MapOutputTracker) -> Result<Executor, BoxError> {
    let transport = TransportContext::default();
    // The default policy waits as long as Spark does before it reports a lost connection.
    let retry_policy = RetryPolicy { max_retries: 1, wait: Duration::from_millis(10) };
    let (manager, server) = ShuffleManager::builder(root.join(id))
        .executor(id)
        .tracker(tracker.clone())
        .client(BlockClient::new(transport.client_factory(), "recovery").retry(retry_policy))
        .serve(transport.server(), "127.0.0.1:0")
        .await?;
    let shuffle = manager.register(create_spec())?;
    Ok(Executor { manager, shuffle, server: Some(server) })
}
