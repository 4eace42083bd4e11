//! The buffer of the serialized writer. Records are sorted by partition in groups that fit the CPU's cache, so
//! neither sorting nor draining has a cache miss for each record.

use std::ops::RangeInclusive;

use crate::error::Result;
use crate::records::Record;
use crate::spill::{BlockEncoder, BlockSink, RecordBuffer, Spillable};

/// Staged records are sorted at a size in this range. It grows with the buffer, so that a task with little memory
/// spends little of it on the stage.
const STAGE_SIZES: RangeInclusive<usize> = 32 << 10..=256 << 10;
/// The limit for many partitions. Offsets must fit in a `u32`.
const MAX_STAGE_SIZE: usize = 1 << 30;
/// A run has an offset for each partition, which this keeps to a few percent of its size.
const STAGE_BYTES_PER_PARTITION: usize = 128;

pub(super) struct SerializedBuffer {
    /// Framed records in insertion order.
    staged_bytes: Vec<u8>,
    staged_records: Vec<StagedRecord>,
    stage_size: usize,
    partition_count: usize,
    runs: Vec<SortedRun>,
    runs_memory_size: usize,
}

#[derive(Clone, Copy)]
struct StagedRecord {
    partition: u32,
    framed_len: u32,
}

/// Framed records in partition order.
struct SortedRun {
    bytes: Vec<u8>,
    /// The end offset of each partition in `bytes`.
    partition_ends: Vec<u32>,
}

impl SerializedBuffer {
    /// The memory use of an empty partition, in the run that a drain creates.
    pub(super) const BYTES_PER_PARTITION: usize = size_of::<u32>();

    pub(super) fn new(partition_count: u32) -> Self {
        let partition_count = partition_count as usize;
        Self {
            staged_bytes: Vec::new(),
            staged_records: Vec::new(),
            stage_size: select_stage_size(partition_count, 0),
            partition_count,
            runs: Vec::new(),
            runs_memory_size: 0,
        }
    }

    /// Moves the staged records to a new run, by a counting sort.
    #[inline(never)]
    fn sort_stage(&mut self) {
        if self.staged_records.is_empty() {
            return;
        }
        let mut offsets = vec![0; self.partition_count];
        for record in &self.staged_records {
            offsets[record.partition as usize] += record.framed_len;
        }
        convert_counts_to_offsets(&mut offsets);
        let bytes = if let [StagedRecord { partition, framed_len }] = self.staged_records[..] {
            // A single record may be huge, so it is not copied.
            offsets[partition as usize] += framed_len;
            std::mem::take(&mut self.staged_bytes)
        } else {
            self.scatter_records(&mut offsets)
        };
        self.staged_bytes.clear();
        self.staged_records.clear();
        self.runs_memory_size += bytes.capacity() + size_of_val(&offsets[..]) + 2 * size_of::<SortedRun>();
        self.runs.push(SortedRun { bytes, partition_ends: offsets });
        self.stage_size = select_stage_size(self.partition_count, self.runs_memory_size);
    }

    /// Copies each staged record to its partition's entry of `offsets`, which it advances.
    fn scatter_records(&self, offsets: &mut [u32]) -> Vec<u8> {
        let mut bytes = vec![0; self.staged_bytes.len()];
        let mut remaining = &self.staged_bytes[..];
        for &StagedRecord { partition, framed_len } in &self.staged_records {
            let offset = &mut offsets[partition as usize];
            let (record, rest) = remaining.split_at(framed_len as usize);
            bytes[*offset as usize..][..record.len()].copy_from_slice(record);
            *offset += framed_len;
            remaining = rest;
        }
        bytes
    }

    #[inline]
    fn get_staged_size(&self) -> usize {
        self.staged_bytes.len() + size_of_val(&self.staged_records[..])
    }
}

fn select_stage_size(partition_count: usize, runs_memory_size: usize) -> usize {
    let size = (runs_memory_size / 32).clamp(*STAGE_SIZES.start(), *STAGE_SIZES.end());
    (partition_count * STAGE_BYTES_PER_PARTITION).clamp(size, MAX_STAGE_SIZE)
}

/// Replaces `counts` with their exclusive prefix sums, which are the start offsets in a counting sort.
pub(crate) fn convert_counts_to_offsets(counts: &mut [u32]) {
    let mut offset = 0;
    for count in counts {
        offset += std::mem::replace(count, offset);
    }
}

impl SortedRun {
    #[inline]
    fn get_partition(&self, partition: usize) -> &[u8] {
        let start = partition.checked_sub(1).map_or(0, |previous| self.partition_ends[previous]);
        &self.bytes[start as usize..self.partition_ends[partition] as usize]
    }
}

impl RecordBuffer for SerializedBuffer {
    #[inline]
    fn insert(&mut self, partition: u32, record: Record<'_>, encoder: &mut BlockEncoder) -> Result<()> {
        let framed_len = encoder.framing.framed_len(record);
        if self.get_staged_size() + framed_len > self.stage_size {
            self.sort_stage();
        }
        self.staged_bytes.reserve(framed_len);
        encoder.framing.write_record(&mut self.staged_bytes, record);
        self.staged_records.push(StagedRecord { partition, framed_len: framed_len as u32 });
        if framed_len > self.stage_size {
            self.sort_stage();
        }
        Ok(())
    }

    #[inline]
    fn is_full(&self) -> bool {
        false
    }
}

impl Spillable for SerializedBuffer {
    #[inline]
    fn memory_size(&self) -> usize {
        let stage_size =
            self.staged_bytes.capacity() + self.staged_records.capacity() * size_of::<StagedRecord>();
        // Sorting the stage copies its bytes.
        self.runs_memory_size + stage_size + self.staged_bytes.len()
    }

    fn drain(&mut self, encoder: &mut BlockEncoder, sink: &mut dyn BlockSink) -> Result<()> {
        self.sort_stage();
        let runs = std::mem::replace(self, Self::new(self.partition_count as u32)).runs;
        for partition in 0..self.partition_count {
            for bytes in runs.iter().map(|run| run.get_partition(partition)).filter(|bytes| !bytes.is_empty())
            {
                encoder.write_bytes(sink, partition as u32, bytes)?;
            }
        }
        encoder.flush(sink)
    }
}
