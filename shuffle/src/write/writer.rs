//! The public writer. Each format adds its own `write` methods.

use std::fmt;

use super::context::MapAttempt;
use super::task::{MapOutput, MapTask, WriteBuffer};
use crate::error::{Result, ShuffleError};
use crate::records::RecordEncoder;

/// Writes the records of one map task. Its methods block the calling thread, so async code uses
/// [`into_async`](Self::into_async).
///
/// The output is not visible before [`commit`](Self::commit), and dropping the writer deletes its files. A
/// record that cannot be encoded or partitioned is rejected, and the writer remains usable. After any other
/// error, the writer returns [`ShuffleError::Poisoned`].
pub struct ShuffleWriter<F> {
    pub(crate) task: MapTask<F>,
    /// For formats that serialize each record. Outside `task`, so that an encoded record can borrow from it.
    pub(crate) record_encoder: RecordEncoder,
}

impl<F> ShuffleWriter<F> {
    /// Starts `attempt`. `buffer` uses `bytes_per_partition` for each partition even while it is empty.
    pub(crate) fn new(attempt: MapAttempt, buffer: F, bytes_per_partition: usize) -> Result<Self>
    where
        F: WriteBuffer,
    {
        Ok(Self {
            task: MapTask::new(attempt, buffer, bytes_per_partition)?,
            record_encoder: RecordEncoder::default(),
        })
    }

    /// Makes the writer report [`MapOutput::partition_stats`], which its format must then update.
    #[cfg(feature = "arrow")]
    pub(crate) fn with_partition_stats(mut self) -> Self {
        self.task.partition_stats = vec![Default::default(); self.task.dependency().partition_count as usize];
        self
    }

    /// Merges the spills, and atomically commits the data, index and checksum files.
    ///
    /// # Errors
    ///
    /// - [`ShuffleError::Disk`] if a file cannot be written, or a spill is corrupt.
    /// - [`ShuffleError::Record`] if buffered records cannot be combined or encoded.
    /// - [`ShuffleError::Invalid`] if a key and its combiner exceed 2 GiB.
    /// - [`ShuffleError::Poisoned`] if an earlier write failed.
    pub fn commit(self) -> Result<MapOutput, ShuffleError> {
        self.task.commit()
    }
}

impl<F> fmt::Debug for ShuffleWriter<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShuffleWriter")
            .field("shuffle", &self.task.dependency().shuffle_id)
            .field("map", &self.task.attempt.map_index)
            .field("records", &self.task.record_count)
            .finish()
    }
}
