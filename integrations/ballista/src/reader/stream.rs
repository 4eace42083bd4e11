//! Adapts a croupier reader to DataFusion's streams, Ballista's metrics and its fetch failures.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use ballista_core::error::BallistaError;
use croupier_shuffle::fetch::{Location, Remedy};
use croupier_shuffle::{ShuffleError, ShuffleReader};
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::error::{DataFusionError, Result};
use datafusion::physical_plan::RecordBatchStream;
use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet, MetricBuilder, Time};
use futures::{Stream, StreamExt};

use crate::error::{convert_error, format_error_chain};

/// An executor that has blocks of a read, and the scheduler's names for them.
pub(super) struct BlockOwner {
    pub(super) location: Location,
    pub(super) executor_id: String,
    pub(super) stage_id: usize,
    /// The first partition that is read from it.
    pub(super) partition_id: usize,
}

#[derive(Clone)]
pub(super) struct ReaderMetrics {
    decode_time: Time,
    fetch_wait_time: Time,
    local_bytes: Count,
    remote_bytes: Count,
    /// The bytes that were fetched to disk.
    spilled_bytes: Count,
    /// After a lost connection, a timeout or a corrupt block.
    fetch_retries: Count,
}

impl ReaderMetrics {
    pub(super) fn new(metrics: &ExecutionPlanMetricsSet, partition: usize) -> Self {
        let builder = || MetricBuilder::new(metrics);
        Self {
            decode_time: builder().subset_time("decode_time", partition),
            fetch_wait_time: builder().subset_time("fetch_wait_time", partition),
            local_bytes: builder().counter("local_bytes", partition),
            remote_bytes: builder().counter("remote_bytes", partition),
            spilled_bytes: builder().spilled_bytes(partition),
            fetch_retries: builder().counter("fetch_retries", partition),
        }
    }
}

pub(super) struct BlockStream {
    /// `None` after the last batch, so that its memory is released while the task continues.
    reader: Option<ShuffleReader<RecordBatch>>,
    schema: SchemaRef,
    owners: Vec<BlockOwner>,
    metrics: ReaderMetrics,
}

impl BlockStream {
    pub(super) fn new(
        reader: ShuffleReader<RecordBatch>,
        schema: SchemaRef,
        owners: Vec<BlockOwner>,
        metrics: ReaderMetrics,
    ) -> Self {
        Self { reader: Some(reader), schema, owners, metrics }
    }

    fn close_reader(&mut self) {
        let Some(reader) = self.reader.take() else { return };
        let fetch = reader.metrics().fetch;
        self.metrics.fetch_wait_time.add_duration(fetch.wait);
        self.metrics.local_bytes.add(fetch.local_bytes as usize);
        self.metrics.remote_bytes.add(fetch.remote_bytes as usize);
        self.metrics.spilled_bytes.add(fetch.bytes_to_disk as usize);
        self.metrics.fetch_retries.add((fetch.retries + fetch.refetches) as usize);
    }

    /// A lost or corrupt block becomes a fetch failure, after which the scheduler runs the maps of its executor
    /// again. The block client has already retried a lost connection.
    fn convert_read_error(&self, error: ShuffleError) -> DataFusionError {
        if let ShuffleError::Fetch(fetch_error) = &error
            && fetch_error.remedy() != Remedy::FailJob
            && let Some(owner) = self.owners.iter().find(|owner| owner.location == fetch_error.location)
        {
            let message = format_error_chain(&error);
            tracing::warn!("{message}");
            return BallistaError::FetchFailed(
                owner.executor_id.clone(),
                owner.stage_id,
                owner.partition_id,
                message,
            )
            .into_datafusion();
        }
        convert_error(error)
    }
}

impl Stream for BlockStream {
    type Item = Result<RecordBatch>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let Some(reader) = &mut this.reader else { return Poll::Ready(None) };
        let timer = this.metrics.decode_time.timer();
        let item = ready!(reader.poll_next_unpin(cx));
        timer.done();
        if item.is_none() {
            this.close_reader();
        }
        Poll::Ready(item.map(|result| result.map_err(|error| this.convert_read_error(error))))
    }
}

impl RecordBatchStream for BlockStream {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }
}

impl Drop for BlockStream {
    fn drop(&mut self) {
        self.close_reader();
    }
}
