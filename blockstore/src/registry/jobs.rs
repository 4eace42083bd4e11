//! Running blocking work on a disk that may be slow or hung.

use std::io;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use croupier_transport::disk::Disk;

/// How long [`run_in_batches`] occupies a thread before other jobs run.
const BATCH_DURATION: Duration = Duration::from_millis(50);

/// Runs `job` on `disk`, and fails after `timeout`.
///
/// A job that has started keeps its thread, and one that has not is cancelled, so a hung disk accumulates
/// neither threads nor jobs.
pub(crate) async fn run_with_timeout<T: Send + 'static>(
    disk: &Disk,
    timeout: Duration,
    job: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::time::timeout(timeout, disk.run(job)).await.map_err(|_| create_timeout_error(timeout))?
}

/// Advances the blocking iterator `steps` to its end on `disk`, and returns the sum of its items.
///
/// Each batch of steps is a separate job, so long tasks share the disk's threads. `batch_timeout` applies to
/// each batch, so a task that progresses never times out. A failed step does not stop the others: the first
/// error is returned at the end.
pub(super) async fn run_in_batches(
    disk: &Disk,
    batch_timeout: Duration,
    steps: impl Iterator<Item = io::Result<u64>> + Send + 'static,
) -> io::Result<u64> {
    let mut total = Ok(0);
    let mut remaining_steps = Some(steps);
    while let Some(mut steps) = remaining_steps {
        let run_batch = move || {
            let start = Instant::now();
            while start.elapsed() < BATCH_DURATION {
                let Some(result) = steps.next() else { return Ok((total, None)) };
                total = total.and_then(|sum: u64| Ok(sum + result?));
            }
            Ok((total, Some(steps)))
        };
        (total, remaining_steps) = run_with_timeout(disk, batch_timeout, run_batch).await?;
    }
    total
}

/// Runs each of `jobs` on a new thread, and returns their results in order. A job that has not finished after
/// `timeout` yields an error. Blocks the thread, and needs no runtime.
pub(crate) fn run_all_blocking<T: Send + 'static>(
    jobs: impl Iterator<Item: FnOnce() -> io::Result<T> + Send + 'static>,
    timeout: Duration,
) -> Vec<io::Result<T>> {
    let deadline = Instant::now() + timeout;
    let spawn_results: Vec<_> = jobs
        .map(|job| {
            let (sender, receiver) = mpsc::channel();
            std::thread::Builder::new().spawn(move || drop(sender.send(job()))).map(|_| receiver)
        })
        .collect();
    let receive_result = |receiver: io::Result<mpsc::Receiver<io::Result<T>>>| {
        let remaining_time = deadline.saturating_duration_since(Instant::now());
        receiver?.recv_timeout(remaining_time).map_err(|_| create_timeout_error(timeout))?
    };
    spawn_results.into_iter().map(receive_result).collect()
}

pub(super) fn create_timeout_error(timeout: Duration) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("the disk did not respond within {timeout:?}"))
}
