//! The buffer of formats that write one record at a time.

use std::fmt;

use super::bypass::BypassBuffer;
use super::choice::WriterKind;
use super::context::MapAttempt;
use super::serialized::SerializedBuffer;
use super::task::WriteBuffer;
use crate::error::Result;
use crate::records::Record;
use crate::sort::ExternalSorter;
use crate::spill::{BlockSink, Spiller};

/// The buffer of each [`WriterKind`]. An enum, so that inserting a record is statically dispatched.
pub(crate) struct RecordWriteBuffer(Variant);

enum Variant {
    Bypass(BypassBuffer),
    Serialized(SerializedBuffer),
    Sort(ExternalSorter),
}

impl RecordWriteBuffer {
    pub(crate) fn new(attempt: &MapAttempt) -> Self {
        let dependency = &attempt.context.dependency;
        Self(match attempt.context.writer_choice.kind {
            WriterKind::Bypass => Variant::Bypass(BypassBuffer::new(dependency.partition_count)),
            WriterKind::Sort if dependency.combines_on_map_side() || dependency.key_order.is_some() => {
                Variant::Sort(ExternalSorter::new(dependency.map_sort_options(), &attempt.resources))
            }
            // Otherwise the sort writer orders by partition only.
            WriterKind::Serialized | WriterKind::Sort => {
                Variant::Serialized(SerializedBuffer::new(dependency.partition_count))
            }
        })
    }

    /// Returns the memory use of an empty partition.
    pub(crate) fn bytes_per_partition(&self) -> usize {
        match self.0 {
            Variant::Bypass(_) => BypassBuffer::BYTES_PER_PARTITION,
            Variant::Serialized(_) => SerializedBuffer::BYTES_PER_PARTITION,
            Variant::Sort(_) => 0,
        }
    }

    #[inline]
    pub(crate) fn insert(&mut self, spiller: &mut Spiller, partition: u32, record: Record<'_>) -> Result<()> {
        match &mut self.0 {
            Variant::Bypass(buffer) => spiller.insert(buffer, partition, record),
            Variant::Serialized(buffer) => spiller.insert(buffer, partition, record),
            Variant::Sort(sorter) => sorter.insert(spiller, partition, record),
        }
    }
}

impl WriteBuffer for RecordWriteBuffer {
    fn write_output(&mut self, spiller: &mut Spiller, sink: &mut dyn BlockSink) -> Result<()> {
        match &mut self.0 {
            Variant::Bypass(buffer) => spiller.concatenate(buffer, sink),
            Variant::Serialized(buffer) => spiller.concatenate(buffer, sink),
            Variant::Sort(sorter) => sorter.write_sorted(spiller, sink),
        }
    }
}

impl fmt::Debug for RecordWriteBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecordWriteBuffer").finish_non_exhaustive()
    }
}
