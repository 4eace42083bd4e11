//! The public reader.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::{Stream, StreamExt};
use parking_lot::Mutex;

use super::context::{ReadContext, ReduceTask};
use super::driver::Driver;
use super::pipeline::{BatchDecoder, Pipeline};
use super::plan::ReadPlan;
use crate::error::{Result, ShuffleError};
use crate::metrics::ReadMetrics;
use crate::resources::TaskResources;

/// A [`Stream`] of the batches in a range of partitions, or in a [`ReadPlan`]. It ends after its first error.
///
/// Each block is verified against its expected size and checksum before any of its records is delivered.
/// Decoding, combining and sorting run on the runtime's blocking threads. Dropping the reader cancels its
/// fetches, and frees its memory and spills.
///
/// All partitions of a reader are combined and sorted together. Without a key order, the order of records is
/// unspecified.
#[must_use = "a reader does nothing until it is polled"]
pub struct ShuffleReader<B: Send + 'static> {
    driver: Driver<B>,
    task: Arc<ReduceTask>,
}

impl<B: Send + 'static> ShuffleReader<B> {
    /// Creates a reader that awaits `plan` when it is first polled.
    pub(crate) fn new(
        context: Arc<ReadContext>,
        resources: TaskResources,
        plan: impl Future<Output = Result<ReadPlan>> + Send + 'static,
        decoder: Box<dyn BatchDecoder<B>>,
    ) -> Self {
        let runtime = context.runtime.clone();
        let task = Arc::new(ReduceTask { context, resources, metrics: Mutex::default() });
        let pipeline_task = task.clone();
        let create_pipeline = async { Pipeline::new(pipeline_task, plan.await?, decoder) };
        Self { driver: Driver::new(runtime, create_pipeline), task }
    }

    /// Makes the reader decode on the thread that polls it, which saves two thread switches for each few batches.
    /// Waiting for a remote block still does not block.
    ///
    /// Use it on a runtime for CPU-bound work, such as a query engine's: a poll may then decompress, sort, and
    /// read or spill files.
    pub fn decode_inline(mut self) -> Self {
        self.driver.decodes_inline = true;
        self
    }

    /// Returns the next batch, or `None` after the last. Cancel-safe.
    ///
    /// # Errors
    ///
    /// - [`ShuffleError::Fetch`] if a block cannot be fetched or is corrupt.
    /// - [`ShuffleError::Tracker`] if a map has no registered output, or the tracker request fails.
    /// - [`ShuffleError::Invalid`] if a map was written with other settings, or the plan is for another shuffle.
    /// - [`ShuffleError::Record`] if a record cannot be decoded or combined.
    /// - [`ShuffleError::Disk`] if a spill fails.
    /// - [`ShuffleError::Cancelled`] if the runtime shuts down.
    ///
    /// # Panics
    ///
    /// Resumes a panic of the shuffle's aggregator, key order or deserializer.
    pub async fn next_batch(&mut self) -> Result<Option<B>> {
        self.next().await.transpose()
    }

    /// Like [`next_batch`](Self::next_batch), but blocks the calling thread and decodes on it. The runtime
    /// must be running on another thread.
    ///
    /// # Errors
    ///
    /// The same as [`next_batch`](Self::next_batch).
    pub fn next_batch_blocking(&mut self) -> Result<Option<B>> {
        self.driver.next_batch_blocking().transpose()
    }

    /// Returns a snapshot of the reader's metrics.
    pub fn metrics(&self) -> ReadMetrics {
        self.task.metrics.lock().clone()
    }
}

impl<B: Send + 'static> Stream for ShuffleReader<B> {
    type Item = Result<B, ShuffleError>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.get_mut().driver.poll_next_batch(cx)
    }
}

impl<B: Send + 'static> Unpin for ShuffleReader<B> {}

impl<B: Send + 'static> Drop for ShuffleReader<B> {
    /// Stops a decode task that is running on another thread.
    fn drop(&mut self) {
        self.task.resources.cancellation.cancel();
    }
}

impl<B: Send + 'static> fmt::Debug for ShuffleReader<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShuffleReader").field("metrics", &self.metrics()).finish_non_exhaustive()
    }
}
