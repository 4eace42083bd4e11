//! The in-memory buffer of the external sorter.

use super::arena::{Address, Arena, PREFETCH_BATCH_LEN, RecordPages};
use super::order::RunOrder;
use super::table::CombiningTable;
use crate::error::Result;
use crate::records::Record;
use crate::spill::{BlockEncoder, BlockSink, RecordBuffer, Spillable};

/// A partition, a key prefix and an address in one integer, so that most comparisons do not read the records.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SortEntry(u128);

impl SortEntry {
    fn new(partition: u32, prefix: u64, address: Address) -> Self {
        Self(u128::from(partition) << 96 | u128::from(prefix) << 32 | u128::from(address))
    }

    #[inline]
    fn partition(self) -> u32 {
        (self.0 >> 96) as u32
    }

    fn partition_and_prefix(self) -> u128 {
        self.0 >> 32
    }

    #[inline]
    fn address(self) -> Address {
        self.0 as Address
    }
}

pub(super) enum RecordStore {
    Plain(RecordPages),
    Combining(CombiningTable),
}

impl RecordStore {
    #[inline]
    fn get_record(&self, entry: SortEntry) -> Record<'_> {
        match self {
            Self::Plain(records) => records.get_record(entry.address()),
            Self::Combining(table) => table.get_record(entry.address()),
        }
    }

    #[inline]
    fn arena(&self) -> &Arena {
        match self {
            Self::Plain(records) => records.arena(),
            Self::Combining(table) => table.arena(),
        }
    }
}

/// A lending iterator over sorted records in memory.
pub(super) struct MemoryRun {
    store: RecordStore,
    entries: Vec<SortEntry>,
    next_index: usize,
    mean_record_len: usize,
}

impl MemoryRun {
    /// Returns the next record and its partition.
    #[inline]
    pub(super) fn next_record(&mut self) -> Option<(u32, Record<'_>)> {
        let remaining = &self.entries[self.next_index..];
        let entry = *remaining.first()?;
        if self.next_index.is_multiple_of(PREFETCH_BATCH_LEN) {
            let addresses = remaining.iter().take(PREFETCH_BATCH_LEN).map(|entry| entry.address());
            self.store.arena().prefetch_items(addresses, self.mean_record_len);
        }
        self.next_index += 1;
        Some((entry.partition(), self.store.get_record(entry)))
    }

    #[inline]
    pub(super) fn peek_partition(&self) -> Option<u32> {
        self.entries.get(self.next_index).map(|entry| entry.partition())
    }
}

pub(super) struct SortBuffer {
    store: RecordStore,
    pub(super) order: RunOrder,
    max_input_len: usize,
}

impl SortBuffer {
    pub(super) fn new(store: RecordStore, order: RunOrder) -> Self {
        Self { store, order, max_input_len: 0 }
    }

    /// Returns an entry for each record, in sorted order.
    fn sort(&mut self) -> Result<Vec<SortEntry>> {
        let record_count = match &mut self.store {
            RecordStore::Plain(records) => records.len(),
            RecordStore::Combining(table) => table.seal()?,
        };
        let mut entries = Vec::with_capacity(record_count);
        let order = &self.order;
        let add_entry = |address, partition, key: &[u8]| {
            entries.push(SortEntry::new(partition, order.compute_prefix(key), address));
        };
        match &self.store {
            RecordStore::Plain(records) => records.scan_keys(add_entry),
            RecordStore::Combining(table) => table.scan_keys(add_entry),
        }
        entries.sort_unstable();
        if !order.is_unordered() {
            let groups = entries
                .chunk_by_mut(|left, right| left.partition_and_prefix() == right.partition_and_prefix());
            for ties in groups.filter(|group| group.len() > 1) {
                ties.sort_unstable_by(|&left, &right| {
                    order.break_tie(self.store.get_record(left).key, self.store.get_record(right).key)
                });
            }
        }
        Ok(entries)
    }

    /// Ends insertion, so that the buffer's size and its longest record are known.
    pub(super) fn seal(&mut self) -> Result<()> {
        if let RecordStore::Combining(table) = &mut self.store {
            table.combine_pending_inputs()?;
        }
        Ok(())
    }

    /// Moves the records to a sorted run, and leaves the buffer empty.
    pub(super) fn take_run(&mut self) -> Result<MemoryRun> {
        let entries = self.sort()?;
        let empty_store = match &self.store {
            RecordStore::Plain(records) => RecordStore::Plain(records.create_empty()),
            RecordStore::Combining(table) => RecordStore::Combining(table.create_empty()),
        };
        let store = std::mem::replace(&mut self.store, empty_store);
        let mean_record_len = store.arena().memory_size() / entries.len().max(1);
        Ok(MemoryRun { store, entries, next_index: 0, mean_record_len })
    }

    /// Returns an upper bound on the length of every record, spilled or not. The buffer must be sealed.
    pub(super) fn max_record_len(&self) -> usize {
        match &self.store {
            RecordStore::Plain(_) => self.max_input_len,
            RecordStore::Combining(table) => self.max_input_len + table.max_combiner_len(),
        }
    }

    #[inline]
    fn len(&self) -> usize {
        match &self.store {
            RecordStore::Plain(records) => records.len(),
            RecordStore::Combining(table) => table.max_key_count(),
        }
    }
}

impl RecordBuffer for SortBuffer {
    #[inline]
    fn insert(&mut self, partition: u32, record: Record<'_>, _: &mut BlockEncoder) -> Result<()> {
        self.max_input_len = self.max_input_len.max(record.payload_len());
        match &mut self.store {
            RecordStore::Plain(records) => records.push(partition, record),
            RecordStore::Combining(table) => table.insert(partition, record)?,
        }
        Ok(())
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.store.arena().is_full()
    }
}

impl Spillable for SortBuffer {
    #[inline]
    fn memory_size(&self) -> usize {
        let store_size = match &self.store {
            RecordStore::Plain(records) => records.arena().memory_size(),
            RecordStore::Combining(table) => table.memory_size(),
        };
        store_size + self.len() * size_of::<SortEntry>()
    }

    fn drain(&mut self, encoder: &mut BlockEncoder, sink: &mut dyn BlockSink) -> Result<()> {
        let mut run = self.take_run()?;
        while let Some((partition, record)) = run.next_record() {
            encoder.write_record(sink, partition, record)?;
        }
        encoder.flush(sink)
    }

    fn is_merged_by_record(&self) -> bool {
        true
    }
}
