//! Running and timing the stages of a shuffle, for either implementation.

use std::path::Path;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use datafusion::arrow::array::RecordBatch;
use futures::{Stream, StreamExt};
use rustix::time::{ClockId, clock_gettime};
use tokio::task::JoinSet;

use crate::args::Case;
use crate::digest::{Coverage, Digest};
use crate::tables::Table;

const CONCURRENT_TASK_COUNT: usize = 2;

/// One shuffle to run.
pub(crate) struct Job<'a> {
    pub(crate) case: Case,
    pub(crate) table: &'a Arc<Table>,
    /// An empty directory for the map outputs.
    pub(crate) directory: &'a Path,
    /// Whether to compare every value in an additional read that is not timed.
    pub(crate) verifies_all_columns: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Timing {
    pub(crate) elapsed: Duration,
    pub(crate) cpu_time: Duration,
}

#[derive(Clone, Copy)]
pub(crate) struct ReadResult {
    pub(crate) timing: Timing,
    pub(crate) mean_batch_rows: usize,
}

/// The measurements of one job.
pub(crate) struct Sample {
    pub(crate) write: Timing,
    pub(crate) local_read: ReadResult,
    pub(crate) remote_read: ReadResult,
    pub(crate) disk_bytes: u64,
}

impl Job<'_> {
    /// Reads every partition through `open_local` and then through `open_remote`, and completes the sample of a
    /// job whose write took `write`.
    pub(crate) async fn measure_reads<S, E>(
        &self,
        write: Timing,
        open_local: impl Fn(u32) -> Result<S> + Clone + Send + 'static,
        open_remote: impl Fn(u32) -> Result<S> + Clone + Send + 'static,
    ) -> Result<Sample>
    where
        S: Stream<Item = Result<RecordBatch, E>> + Send + 'static,
        E: std::error::Error + Send + Sync + 'static,
    {
        let disk_bytes = measure_directory(self.directory)?;
        let local_read = self.read_partitions(open_local, Coverage::Key).await?;
        let remote_read = self.read_partitions(open_remote.clone(), Coverage::Key).await?;
        if self.verifies_all_columns {
            self.read_partitions(open_remote, Coverage::AllColumns).await?;
        }
        Ok(Sample { write, local_read, remote_read, disk_bytes })
    }

    /// Fails unless the partitions have the table's rows, as far as `coverage` shows.
    async fn read_partitions<S, E>(
        &self,
        open_partition: impl Fn(u32) -> Result<S> + Clone + Send + 'static,
        coverage: Coverage,
    ) -> Result<ReadResult>
    where
        S: Stream<Item = Result<RecordBatch, E>> + Send + 'static,
        E: std::error::Error + Send + Sync + 'static,
    {
        let tasks = (0..self.case.partition_count).map(open_partition).map(move |batches| async move {
            let mut batches = pin!(batches?);
            let mut digest = Digest::default();
            let mut batch_count = 0;
            while let Some(batch) = batches.next().await {
                digest.add_batch(&batch?, coverage)?;
                batch_count += 1;
            }
            Ok((digest, batch_count))
        });
        let (results, timing) = run_stage(tasks).await?;
        let mut actual = Digest::default();
        results.iter().for_each(|&(digest, _)| actual.merge(digest));
        let expected = self.table.get_digest(coverage);
        ensure!(actual == expected, "{}: expected {expected:?}, got {actual:?}", self.case);
        let batch_count: usize = results.iter().map(|(_, batch_count)| batch_count).sum();
        Ok(ReadResult { timing, mean_batch_rows: actual.row_count / batch_count.max(1) })
    }
}

/// Runs `tasks` on the runtime's threads, a few at a time. Returns their results in any order.
pub(crate) async fn run_stage<T: Send + 'static>(
    tasks: impl Iterator<Item: Future<Output = Result<T>> + Send + 'static> + Send + 'static,
) -> Result<(Vec<T>, Timing)> {
    let start_time = Instant::now();
    let start_cpu_time = get_cpu_time()?;
    let queue = Arc::new(Mutex::new(tasks));
    let mut workers = JoinSet::new();
    for _ in 0..CONCURRENT_TASK_COUNT {
        let queue = queue.clone();
        let take_task = move || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        workers.spawn(async move {
            let mut results = Vec::new();
            while let Some(task) = take_task() {
                results.push(task.await?);
            }
            Ok(results)
        });
    }
    let results = workers.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
    let timing = Timing { elapsed: start_time.elapsed(), cpu_time: get_cpu_time()? - start_cpu_time };
    Ok((results.into_iter().flatten().collect(), timing))
}

fn get_cpu_time() -> Result<Duration> {
    Ok(clock_gettime(ClockId::ProcessCPUTime).try_into()?)
}

/// Returns the total size of the files under `directory`.
fn measure_directory(directory: &Path) -> Result<u64> {
    let measure_entry = |entry: std::io::Result<std::fs::DirEntry>| {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            measure_directory(&entry.path())
        } else {
            Ok(entry.metadata()?.len())
        }
    };
    std::fs::read_dir(directory)?.map(measure_entry).sum()
}
