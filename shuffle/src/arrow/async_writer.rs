//! The async writer's methods for record batches.

use arrow_array::RecordBatch;

use super::format::Arrow;
use crate::error::ShuffleError;
use crate::write::AsyncShuffleWriter;

impl AsyncShuffleWriter<Arrow> {
    /// Adds each row of `batch` to the partition of its keys. See [`write_with`](Self::write_with) for
    /// cancellation.
    ///
    /// # Errors
    ///
    /// The errors of the blocking writer's `write`, and of [`write_with`](Self::write_with).
    pub async fn write(&mut self, batch: RecordBatch) -> Result<(), ShuffleError> {
        self.write_with(move |writer| writer.write(&batch)).await
    }

    /// Adds each row of `batch` to the partition at the same index in `partitions`.
    ///
    /// # Errors
    ///
    /// The errors of the blocking writer's `write_to`, and of [`write_with`](Self::write_with).
    pub async fn write_to(&mut self, partitions: Vec<u32>, batch: RecordBatch) -> Result<(), ShuffleError> {
        self.write_with(move |writer| writer.write_to(&partitions, &batch)).await
    }
}
