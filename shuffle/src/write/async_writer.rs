//! A writer for async code, which runs each call on a blocking thread.

use std::fmt;

use tokio::runtime::Handle;
use tokio::task::{JoinError, JoinHandle};
use tokio_util::sync::CancellationToken;

use super::task::MapOutput;
use super::writer::ShuffleWriter;
use crate::error::{Result, ShuffleError};

/// A [`ShuffleWriter`] whose encoding, spilling and commit run on the blocking threads of the manager's
/// runtime. It uses a thread only during a call, and can be polled from any runtime.
///
/// Dropping it stops a spill or a commit that is in progress. Its files and memory are then released on a
/// blocking thread.
///
/// ```
/// use croupier_shuffle::{HashPartitioner, ShuffleManager, ShuffleSpec};
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), croupier_shuffle::BoxError> {
/// # let directory = tempfile::tempdir()?;
/// let manager = ShuffleManager::new(directory.path())?;
/// let shuffle = manager.register(ShuffleSpec::typed::<u32, u32>(0, 1, HashPartitioner::new(4)))?;
///
/// let mut writer = shuffle.writer(0)?.into_async();
/// writer.write_with(|writer| (0..1000).try_for_each(|key| writer.write(&key, &1))).await?;
/// assert_eq!(writer.commit().await?.metrics.records, 1000);
/// # Ok(())
/// # }
/// ```
pub struct AsyncShuffleWriter<F: Send + 'static> {
    runtime: Handle,
    cancellation: CancellationToken,
    state: State<F>,
}

enum State<F> {
    Idle(Box<ShuffleWriter<F>>),
    Writing(JoinHandle<(Box<ShuffleWriter<F>>, Result<()>)>),
    /// The writer is being committed, or was lost to a panic or the shutdown of the runtime.
    Closed,
}

impl<F: Send + 'static> ShuffleWriter<F> {
    /// Converts this writer to one that does not block the calling thread.
    pub fn into_async(self) -> AsyncShuffleWriter<F> {
        AsyncShuffleWriter {
            runtime: self.task.attempt.context.runtime.clone(),
            cancellation: self.task.attempt.resources.cancellation.clone(),
            state: State::Idle(Box::new(self)),
        }
    }
}

impl<F: Send + 'static> AsyncShuffleWriter<F> {
    /// Calls `write` with the blocking writer, on a blocking thread. A call costs two thread switches, so write
    /// thousands of records in each.
    ///
    /// If the future is dropped after `write` has started, `write` still completes. The next call waits for it,
    /// and fails with its error, if any, before it does anything else.
    ///
    /// # Errors
    ///
    /// The error of `write`, or [`ShuffleError::Cancelled`] if the runtime shuts down.
    ///
    /// # Panics
    ///
    /// Resumes a panic of `write`. Later calls return [`ShuffleError::Poisoned`].
    pub async fn write_with(
        &mut self,
        write: impl FnOnce(&mut ShuffleWriter<F>) -> Result<(), ShuffleError> + Send + 'static,
    ) -> Result<(), ShuffleError> {
        let mut writer = self.take_writer().await?;
        self.state = State::Writing(self.runtime.spawn_blocking(move || {
            let result = write(&mut writer);
            (writer, result)
        }));
        self.wait_for_write().await
    }

    /// Like [`ShuffleWriter::commit`]. If the future is dropped, the output may or may not be committed.
    ///
    /// # Errors
    ///
    /// The errors of [`ShuffleWriter::commit`] and of [`write_with`](Self::write_with).
    ///
    /// # Panics
    ///
    /// Resumes a panic of the shuffle's aggregator or key order.
    pub async fn commit(mut self) -> Result<MapOutput, ShuffleError> {
        let writer = self.take_writer().await?;
        self.runtime.spawn_blocking(move || writer.commit()).await.map_err(resume_panic)?
    }

    async fn take_writer(&mut self) -> Result<Box<ShuffleWriter<F>>> {
        self.wait_for_write().await?;
        match std::mem::replace(&mut self.state, State::Closed) {
            State::Idle(writer) => Ok(writer),
            State::Writing(_) | State::Closed => Err(ShuffleError::Poisoned),
        }
    }

    /// Returns the result of the write in progress, if there is one. Cancel-safe.
    async fn wait_for_write(&mut self) -> Result<()> {
        let State::Writing(task) = &mut self.state else { return Ok(()) };
        let task_result = task.await;
        self.state = State::Closed;
        let (writer, result) = task_result.map_err(resume_panic)?;
        self.state = State::Idle(writer);
        result
    }
}

/// Resumes the panic of a blocking task. Without a panic, the runtime has shut down.
fn resume_panic(error: JoinError) -> ShuffleError {
    match error.try_into_panic() {
        Ok(payload) => std::panic::resume_unwind(payload),
        Err(_) => ShuffleError::Cancelled,
    }
}

impl<F: Send + 'static> Drop for AsyncShuffleWriter<F> {
    fn drop(&mut self) {
        self.cancellation.cancel();
        let state = std::mem::replace(&mut self.state, State::Closed);
        if !matches!(state, State::Closed) {
            // Deleting a large spill file blocks.
            self.runtime.spawn_blocking(move || drop(state));
        }
    }
}

impl<F: Send + 'static> fmt::Debug for AsyncShuffleWriter<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncShuffleWriter").finish_non_exhaustive()
    }
}
