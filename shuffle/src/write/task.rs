//! One attempt of one map, generic over the buffer of its format.

use std::time::Instant;

use croupier_blockstore::files::CommittedOutput;

use super::context::MapAttempt;
use super::output::OutputSink;
use crate::dependency::Dependency;
use crate::error::{Result, ShuffleError};
use crate::metrics::{PartitionStats, WriteMetrics};
use crate::spill::{BlockSink, Spiller};
use crate::tracker::{MapStatus, StatusHeader};

/// The buffer in which a format accumulates the records of a map task.
pub(crate) trait WriteBuffer {
    /// Writes all buffered and spilled records to `sink`, in partition order.
    fn write_output(&mut self, spiller: &mut Spiller, sink: &mut dyn BlockSink) -> Result<()>;
}

/// The committed output of a map task.
#[derive(Clone, Debug)]
#[must_use = "readers find an output only after its status is registered with the tracker"]
#[non_exhaustive]
pub struct MapOutput {
    /// The status to pass to [`MapOutputTracker::register`](crate::MapOutputTracker::register).
    pub status: MapStatus,
    /// The task's metrics.
    pub metrics: WriteMetrics,
    /// For an Arrow shuffle, the rows that this attempt wrote to each partition, indexed by partition. Empty
    /// for other formats.
    pub partition_stats: Vec<PartitionStats>,
    /// False if an attempt with the same map id committed first and its output is intact. `status` then
    /// describes that attempt.
    pub won: bool,
}

pub(crate) struct MapTask<B> {
    pub(super) attempt: MapAttempt,
    pub(super) record_count: u64,
    /// Empty unless the format counts the rows of each partition.
    pub(crate) partition_stats: Vec<PartitionStats>,
    /// `None` after an error has lost records. The memory and the spill files are then already released.
    state: Option<TaskState<B>>,
    /// [`WriteBuffer::write_output`] of `B`. The public `commit` cannot have that private trait as a bound.
    write_output: fn(&mut B, &mut Spiller, &mut dyn BlockSink) -> Result<()>,
}

struct TaskState<B> {
    buffer: B,
    spiller: Spiller,
}

impl<B: WriteBuffer> MapTask<B> {
    pub(super) fn new(attempt: MapAttempt, buffer: B, bytes_per_partition: usize) -> Result<Self> {
        let Dependency { partition_count, framing, .. } = attempt.context.dependency;
        let overhead_bytes = bytes_per_partition * partition_count as usize
            + OutputSink::estimate_memory_size(partition_count);
        let spiller = Spiller::new(&attempt.resources, framing, overhead_bytes)?;
        let state = Some(TaskState { buffer, spiller });
        Ok(Self {
            attempt,
            record_count: 0,
            partition_stats: Vec::new(),
            state,
            write_output: B::write_output,
        })
    }
}

impl<B> MapTask<B> {
    #[inline]
    pub(crate) fn dependency(&self) -> &Dependency {
        &self.attempt.context.dependency
    }

    #[inline]
    pub(crate) fn check_partition(&self, partition: u32) -> Result<()> {
        let partition_count = self.dependency().partition_count;
        if partition >= partition_count {
            return Err(ShuffleError::Invalid(format!(
                "partition {partition} is out of range: the shuffle has {partition_count} partitions"
            )));
        }
        Ok(())
    }

    /// Returns the buffer, or [`ShuffleError::Poisoned`].
    #[cfg_attr(not(feature = "arrow"), expect(dead_code, reason = "only Arrow validates against its buffer"))]
    pub(crate) fn buffer(&self) -> Result<&B> {
        self.state.as_ref().map(|state| &state.buffer).ok_or(ShuffleError::Poisoned)
    }

    /// Calls `insert`, which adds `record_count` records to the buffer. An error or a panic poisons the task.
    #[inline]
    pub(crate) fn insert_records(
        &mut self,
        record_count: u64,
        insert: impl FnOnce(&mut B, &mut Spiller) -> Result<()>,
    ) -> Result<()> {
        let guard = PoisonGuard(&mut self.state);
        let Some(TaskState { buffer, spiller }) = guard.0 else { return Err(ShuffleError::Poisoned) };
        self.record_count += record_count;
        insert(buffer, spiller)?;
        std::mem::forget(guard);
        Ok(())
    }

    pub(super) fn commit(self) -> Result<MapOutput> {
        let start_time = Instant::now();
        let TaskState { mut buffer, mut spiller } = self.state.ok_or(ShuffleError::Poisoned)?;
        let mut sink = OutputSink::create(&self.attempt)?;
        (self.write_output)(&mut buffer, &mut spiller, &mut sink)?;
        drop(buffer);
        self.attempt.resources.check_cancellation()?;
        let output = sink.commit()?;
        let metrics = WriteMetrics {
            records: self.record_count,
            bytes: output.index.data_len(),
            write_time: spiller.early_spill_time() + start_time.elapsed(),
            memory: spiller.metrics(),
        };
        let status = create_status(&self.attempt, &output);
        Ok(MapOutput { status, metrics, partition_stats: self.partition_stats, won: output.won })
    }
}

fn create_status(attempt: &MapAttempt, output: &CommittedOutput) -> MapStatus {
    let context = &attempt.context;
    let header = StatusHeader {
        shuffle_id: context.dependency.shuffle_id,
        map_index: attempt.map_index,
        map_id: attempt.map_id,
        location: context.location.clone(),
        encoding: context.encoding,
        checksum_algorithm: context.checksum_algorithm,
    };
    MapStatus::from_output(header, output)
}

/// Discards a task's state on drop, because a failed insertion may have lost other records too.
struct PoisonGuard<'a, B>(&'a mut Option<TaskState<B>>);

impl<B> Drop for PoisonGuard<'_, B> {
    #[cold]
    fn drop(&mut self) {
        *self.0 = None;
    }
}
