//! The external sorter: an in-memory buffer, and a merge of the runs that it has spilled.

use std::sync::Arc;

use super::arena::RecordPages;
use super::buffer::{MemoryRun, RecordStore, SortBuffer};
use super::merge::{RunFormat, RunMerger};
use super::order::{HashFunction, KeyHasher, RunOrder};
use super::table::CombiningTable;
use crate::error::Result;
use crate::records::{Aggregation, Framing, InputKind, KeyOrder, Record};
use crate::resources::TaskResources;
use crate::spill::{BlockSink, Spillable, Spiller};

/// How an [`ExternalSorter`] frames, orders and combines records.
pub(crate) struct SortOptions {
    pub(crate) framing: Framing,
    pub(crate) key_order: Option<Arc<dyn KeyOrder>>,
    pub(crate) aggregation: Option<Aggregation>,
    /// Replaces the default hash function of the combining table.
    pub(crate) key_hasher: Option<HashFunction>,
}

/// Sorts records by partition, and then sorts them by key, combines equal keys, or both.
pub(crate) struct ExternalSorter {
    buffer: SortBuffer,
    run_format: RunFormat,
}

impl ExternalSorter {
    pub(crate) fn new(options: SortOptions, resources: &TaskResources) -> Self {
        let SortOptions { framing, key_order, aggregation, key_hasher } = options;
        let hasher = KeyHasher::new(key_hasher);
        let order = RunOrder { key_order, grouping_hasher: aggregation.is_some().then(|| hasher.clone()) };
        let store = match &aggregation {
            Some(aggregation) => RecordStore::Combining(CombiningTable::new(aggregation.clone(), hasher)),
            None => RecordStore::Plain(RecordPages::new(framing)),
        };
        // Spilled runs contain combiners, whatever the input was.
        let aggregation =
            aggregation.map(|aggregation| Aggregation { input_kind: InputKind::Combiners, ..aggregation });
        let run_format = RunFormat { codec: resources.codec, framing, order: order.clone(), aggregation };
        Self { buffer: SortBuffer::new(store, order), run_format }
    }

    #[inline]
    pub(crate) fn insert(&mut self, spiller: &mut Spiller, partition: u32, record: Record<'_>) -> Result<()> {
        spiller.insert(&mut self.buffer, partition, record)
    }

    /// Ends the input, and writes all records to `sink` in sorted order.
    pub(crate) fn write_sorted(&mut self, spiller: &mut Spiller, sink: &mut dyn BlockSink) -> Result<()> {
        match self.merge_spills(spiller)? {
            Some(merger) => merger.write_all(&mut spiller.encoder, sink),
            None => self.buffer.drain(&mut spiller.encoder, sink),
        }
    }

    /// Ends the input, and returns all records in sorted order.
    pub(crate) fn into_sorted(mut self, spiller: &mut Spiller) -> Result<SortedRecords> {
        let source = match self.merge_spills(spiller)? {
            Some(merger) => RecordSource::Disk(merger),
            None => RecordSource::Memory(self.buffer.take_run()?),
        };
        Ok(SortedRecords(source))
    }

    /// Opens the final merge of the spilled runs and the buffer. Returns `None` if all records are in memory.
    fn merge_spills(&mut self, spiller: &mut Spiller) -> Result<Option<RunMerger>> {
        if !spiller.has_spilled() {
            // Only a merge needs the order by hash.
            self.buffer.order.grouping_hasher = None;
            return Ok(None);
        }
        self.buffer.seal()?;
        // A cursor buffers one block and the record that starts before it, in a `Vec` that grows by doubling.
        let cursor_size = 2 * (self.run_format.codec.block_size() + self.buffer.max_record_len());
        let runs = spiller.open_runs(&mut self.buffer, cursor_size, |runs, encoder, sink| {
            RunMerger::new(runs, None, self.run_format.clone())?.write_all(encoder, sink)
        })?;
        RunMerger::new(runs, Some(self.buffer.take_run()?), self.run_format.clone()).map(Some)
    }
}

/// A lending iterator over the output of an [`ExternalSorter`].
pub(crate) struct SortedRecords(RecordSource);

enum RecordSource {
    Memory(MemoryRun),
    Disk(RunMerger),
}

impl SortedRecords {
    #[inline]
    pub(crate) fn next_record(&mut self) -> Result<Option<Record<'_>>> {
        Ok(match &mut self.0 {
            RecordSource::Memory(run) => run.next_record().map(|(_, record)| record),
            RecordSource::Disk(merger) => merger.next_record()?.map(|(_, record)| record),
        })
    }
}
