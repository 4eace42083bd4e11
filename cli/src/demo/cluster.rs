//! Several executors in one process, each with its own directory and block server.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use anyhow::{Result, ensure};
use croupier_blockstore::BlockClient;
use croupier_shuffle::fetch::{FetchBudget, FetchConfig};
use croupier_shuffle::{FairPool, MapOutputTracker, Shuffle, ShuffleManager, ShuffleSpec};
use croupier_transport::{TransportContext, TransportServer};
use parking_lot::Mutex;

use super::args::Args;

pub(super) struct Cluster {
    pub(super) transport: TransportContext,
    pub(super) tracker: MapOutputTracker,
    executors: Vec<(ShuffleManager, TransportServer)>,
    is_cancelled: Arc<AtomicBool>,
}

impl Cluster {
    /// Starts the executors, with their files under `directory`. Setting `is_cancelled` stops their tasks.
    pub(super) async fn start(directory: &Path, args: &Args, is_cancelled: Arc<AtomicBool>) -> Result<Self> {
        let transport = TransportContext::default();
        let tracker = MapOutputTracker::new();
        let fetch_bytes = args.memory / 4;
        let pool = Arc::new(FairPool::new((args.memory - fetch_bytes).try_into()?));
        let executor_count = std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 4);
        let defaults = FetchConfig::default();
        let fetch_config = FetchConfig {
            budget: FetchBudget::new(fetch_bytes),
            max_bytes_in_flight: (fetch_bytes / executor_count as u64)
                .clamp(64 << 10, defaults.max_bytes_in_flight),
            max_block_in_memory: args.fetch_to_disk_over,
            ..defaults
        };
        let mut executors = Vec::new();
        for name in (0..executor_count).map(|index| format!("executor-{index}")) {
            let builder = ShuffleManager::builder(directory.join(&name))
                .executor(&name)
                .memory_pool(pool.clone())
                .tracker(tracker.clone())
                .fetch_config(fetch_config.clone())
                .client(BlockClient::new(transport.client_factory(), "demo"));
            executors.push(builder.serve(transport.server(), "127.0.0.1:0").await?);
        }
        Ok(Self { transport, tracker, executors, is_cancelled })
    }

    /// Registers `spec` with every executor, and returns their handles by executor index.
    pub(super) fn register_shuffle(&self, spec: &ShuffleSpec) -> Result<Vec<Shuffle>> {
        self.executors.iter().map(|(manager, _)| Ok(manager.register(spec.clone())?)).collect()
    }

    pub(super) fn executor_count(&self) -> usize {
        self.executors.len()
    }

    /// Calls `run_task` with an executor index and each task index, on one thread for each executor.
    ///
    /// Executor `n` starts with task `n`, so that even a small job uses the network. The first error
    /// cancels the other tasks.
    pub(super) fn run_tasks(
        &self,
        task_count: u32,
        run_task: impl Fn(usize, u32) -> Result<()> + Sync,
    ) -> Result<()> {
        let next_task_index = AtomicU32::new(self.executor_count() as u32);
        let first_error = Mutex::new(None);
        let run_executor = |executor_index| {
            let mut task_index = executor_index as u32;
            while task_index < task_count {
                if let Err(error) = run_task(executor_index, task_index) {
                    first_error.lock().get_or_insert(error);
                    self.is_cancelled.store(true, Ordering::Relaxed);
                    return;
                }
                task_index = next_task_index.fetch_add(1, Ordering::Relaxed);
            }
        };
        std::thread::scope(|scope| {
            for executor_index in 0..self.executor_count() {
                scope.spawn(move || run_executor(executor_index));
            }
        });
        first_error.into_inner().map_or(Ok(()), Err)
    }

    /// Fails if the job has been cancelled. Tasks call this regularly.
    pub(super) fn check_cancellation(&self) -> Result<()> {
        ensure!(!self.is_cancelled.load(Ordering::Relaxed), "the job was cancelled");
        Ok(())
    }
}
