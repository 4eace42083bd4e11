//! The decision to spill, and the merge passes over spilled runs.

use std::time::{Duration, Instant};

use super::concatenation::Concatenation;
use super::encoder::{BlockEncoder, BlockSink};
use super::file::{RunReader, SpillFile, WRITE_BUFFER_SIZE};
use crate::error::Result;
use crate::memory::Reservation;
use crate::metrics::MemoryMetrics;
use crate::records::{Framing, Record};
use crate::resources::TaskResources;

/// The maximum number of runs in one merge. Runs share a file, so they need no additional descriptors.
const MAX_FAN_IN: usize = 512;
/// Up to this size, a task's spills are likely to be deleted before the kernel writes them to the disk. Compressing
/// records that the merge will decompress again would then only cost time.
const MAX_UNCOMPRESSED_SPILL_BYTES: u64 = 128 << 20;

/// An in-memory buffer that can be written to a spill or a map output.
pub(crate) trait Spillable {
    /// Returns the bytes in use, plus the bytes that the next insert or a drain could allocate at once.
    fn memory_size(&self) -> usize;

    /// Writes all records to `sink` in partition order, and frees their memory.
    fn drain(&mut self, encoder: &mut BlockEncoder, sink: &mut dyn BlockSink) -> Result<()>;

    /// Whether its runs are merged record by record. If not, their blocks are copied to the output.
    fn is_merged_by_record(&self) -> bool {
        false
    }
}

/// A buffer that accepts one record at a time.
pub(crate) trait RecordBuffer: Spillable {
    fn insert(&mut self, partition: u32, record: Record<'_>, encoder: &mut BlockEncoder) -> Result<()>;

    /// Returns whether the buffer must be drained even if memory is available.
    fn is_full(&self) -> bool;
}

/// The memory reservation and the spilled runs of one task.
pub(crate) struct Spiller {
    pub(crate) encoder: BlockEncoder,
    reservation: Reservation,
    file: SpillFile,
    spill_after_records: u64,
    buffered_record_count: u64,
    metrics: MemoryMetrics,
    early_spill_time: Duration,
}

impl Spiller {
    /// `overhead_bytes` is the task's fixed memory use, excluding records and the spiller's own buffers.
    pub(crate) fn new(resources: &TaskResources, framing: Framing, overhead_bytes: usize) -> Result<Self> {
        let overhead_bytes = overhead_bytes + resources.codec.state_size() + WRITE_BUFFER_SIZE;
        let pool = resources.memory_pool.clone();
        Ok(Self {
            encoder: BlockEncoder::new(resources, framing)?,
            reservation: Reservation::new(pool, overhead_bytes, resources.initial_memory),
            file: SpillFile::new(resources.clone()),
            spill_after_records: resources.spill_after_records,
            buffered_record_count: 0,
            metrics: MemoryMetrics::default(),
            early_spill_time: Duration::ZERO,
        })
    }

    /// Inserts `record` into `buffer`, then spills `buffer` if it has reached a limit.
    #[inline]
    pub(crate) fn insert(
        &mut self,
        buffer: &mut impl RecordBuffer,
        partition: u32,
        record: Record<'_>,
    ) -> Result<()> {
        buffer.insert(partition, record, &mut self.encoder)?;
        self.buffered_record_count += 1;
        if self.try_reserve_used(buffer.memory_size())
            && self.buffered_record_count < self.spill_after_records
            && !buffer.is_full()
        {
            return Ok(());
        }
        self.spill_early(buffer)
    }

    /// Tries to grow the task's reservation to `total_bytes`, and returns whether it succeeded.
    #[inline]
    pub(crate) fn try_reserve(&mut self, total_bytes: usize) -> bool {
        self.reservation.try_reserve(total_bytes)
    }

    /// Like [`Self::try_reserve`], for `used_bytes` that are already allocated. Updates the peak metric.
    #[inline]
    pub(crate) fn try_reserve_used(&mut self, used_bytes: usize) -> bool {
        let is_reserved = self.try_reserve(used_bytes);
        if is_reserved {
            self.update_peak(used_bytes);
        }
        is_reserved
    }

    /// Reserves `used_bytes` even if the pool is exhausted. Updates the peak metric.
    pub(crate) fn force_reserve(&mut self, used_bytes: usize) {
        self.reservation.force_reserve(used_bytes);
        self.update_peak(used_bytes);
    }

    /// Spills `buffer` before the end of the input. Only these spills count in [`MemoryMetrics::spills`].
    #[cold]
    pub(crate) fn spill_early(&mut self, buffer: &mut dyn Spillable) -> Result<()> {
        let start_time = Instant::now();
        self.metrics.spills += 1;
        self.spill(buffer)?;
        self.early_spill_time += start_time.elapsed();
        Ok(())
    }

    /// Drains `buffer` into a new run, and releases its memory.
    fn spill(&mut self, buffer: &mut dyn Spillable) -> Result<()> {
        self.metrics.spilled_memory_bytes += buffer.memory_size() as u64;
        let is_compressed =
            !buffer.is_merged_by_record() || self.metrics.spilled_memory_bytes > MAX_UNCOMPRESSED_SPILL_BYTES;
        self.encoder.skips_compression = !is_compressed;
        let result = buffer.drain(&mut self.encoder, &mut self.file);
        self.encoder.skips_compression = false;
        result?;
        self.metrics.spilled_disk_bytes += self.file.finish_run(is_compressed)?;
        self.buffered_record_count = 0;
        self.reservation.release_record_bytes();
        Ok(())
    }

    pub(crate) fn has_spilled(&self) -> bool {
        self.file.run_count() > 0
    }

    /// Opens the runs for the final merge, in which each needs `cursor_size` bytes. The records of `buffer` stay in
    /// it if they fit in memory too. If even the runs do not fit, calls `merge_runs` to merge groups of them.
    pub(crate) fn open_runs(
        &mut self,
        buffer: &mut dyn Spillable,
        cursor_size: usize,
        mut merge_runs: impl FnMut(Vec<RunReader>, &mut BlockEncoder, &mut dyn BlockSink) -> Result<()>,
    ) -> Result<Vec<RunReader>> {
        let run_count = self.file.run_count();
        let cursors_size = (run_count + 1).saturating_mul(cursor_size + self.file.max_reader_size());
        if run_count < MAX_FAN_IN && self.try_reserve_used(cursors_size.saturating_add(buffer.memory_size()))
        {
            return Ok(self.file.take_runs().collect());
        }
        self.spill(buffer)?;
        let bytes_per_run = cursor_size + self.file.max_reader_size();
        let max_fan_in = self.file.run_count().min(MAX_FAN_IN);
        let reserved_bytes = self.reservation.reserve_up_to(max_fan_in.saturating_mul(bytes_per_run));
        let fan_in = (reserved_bytes / bytes_per_run).min(max_fan_in).max(2);
        self.force_reserve(fan_in.min(max_fan_in) * bytes_per_run);
        while self.file.run_count() > fan_in {
            let mut runs = self.file.take_runs();
            while runs.len() > 0 {
                merge_runs(runs.by_ref().take(fan_in).collect(), &mut self.encoder, &mut self.file)?;
                self.metrics.spilled_disk_bytes += self.file.finish_run(true)?;
            }
        }
        Ok(self.file.take_runs().collect())
    }

    /// Writes the spilled runs and `buffer` to `sink`, ordered by partition and then by run, without
    /// decompressing them.
    pub(crate) fn concatenate(&mut self, buffer: &mut dyn Spillable, sink: &mut dyn BlockSink) -> Result<()> {
        if !self.has_spilled() {
            return buffer.drain(&mut self.encoder, sink);
        }
        let runs = self.open_runs(buffer, 0, |runs, _, sink| Concatenation::new(runs, sink)?.finish())?;
        let mut concatenation = Concatenation::new(runs, sink)?;
        buffer.drain(&mut self.encoder, &mut concatenation)?;
        concatenation.finish()
    }

    pub(crate) fn metrics(&self) -> MemoryMetrics {
        MemoryMetrics { peak: self.metrics.peak + self.reservation.overhead_bytes() as u64, ..self.metrics }
    }

    pub(crate) fn early_spill_time(&self) -> Duration {
        self.early_spill_time
    }

    #[inline]
    fn update_peak(&mut self, used_bytes: usize) {
        self.metrics.peak = self.metrics.peak.max(used_bytes as u64);
    }
}
