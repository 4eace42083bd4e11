//! A hash table that combines the values of equal keys on insertion.

use super::arena::{Address, Arena, PREFETCH_BATCH_LEN};
use super::index::{HashIndex, Tag};
use super::order::KeyHasher;
use crate::error::Result;
use crate::records::{Aggregation, Combiner, Record};
use crate::varint;

/// The maximum length of a combiner that is stored inline, in its slot.
const MAX_INLINE_LEN: usize = 128;
/// A combiner length that marks a slot whose data is an index into `large_combiners`.
const LARGE_MARKER: u8 = u8::MAX;
/// A combiner length that marks a slot whose key has moved to another slot.
const MOVED_MARKER: u8 = u8::MAX - 1;
/// Offsets within a slot's combiner section.
const CAPACITY_OFFSET: usize = 0;
const LEN_OFFSET: usize = 1;
const DATA_OFFSET: usize = 2;
/// With fewer keys the table fits in the CPU cache, so deferring records for prefetching gains nothing.
const MIN_KEY_COUNT_TO_DEFER: usize = 8192;
const MAX_DEFERRED_RECORD_LEN: usize = 256;
/// The length of a typical slot, plus the bytes that `memcmp` may read past its key.
const PREFETCH_SLOT_LEN: usize = 48;

/// Each key has a slot in the arena:
///
/// ```text
/// u32 partition | varint key length | key | u8 capacity | u8 combiner length | `capacity` bytes of data
///                                         |<---------------------- combiner section ------------------->|
/// ```
///
/// A combiner that exceeds its capacity moves to a slot with at least twice the capacity. Above
/// [`MAX_INLINE_LEN`] it moves to `large_combiners`.
pub(super) struct CombiningTable {
    aggregation: Aggregation,
    hasher: KeyHasher,
    index: HashIndex,
    arena: Arena,
    large_combiners: Vec<Combiner>,
    large_combiners_heap_size: usize,
    scratch: Vec<u8>,
    max_combiner_len: usize,
    /// Records that are combined later as a batch, so that their cache misses overlap.
    deferred_records: Vec<DeferredRecord>,
    /// The keys and values of `deferred_records`.
    deferred_bytes: Vec<u8>,
}

struct DeferredRecord {
    tag: Tag,
    partition: u32,
    key_len: u16,
    value_len: u16,
}

struct Slot<'a> {
    partition: u32,
    key: &'a [u8],
    /// Extends to the end of the page.
    combiner_section: &'a [u8],
}

impl CombiningTable {
    pub(super) fn new(aggregation: Aggregation, hasher: KeyHasher) -> Self {
        Self {
            aggregation,
            hasher,
            index: HashIndex::new(),
            arena: Arena::default(),
            large_combiners: Vec::new(),
            large_combiners_heap_size: 0,
            scratch: Vec::new(),
            max_combiner_len: MAX_INLINE_LEN,
            deferred_records: Vec::new(),
            deferred_bytes: Vec::new(),
        }
    }

    /// Combines or defers `record`. An error may therefore belong to an earlier record.
    #[inline]
    pub(super) fn insert(&mut self, partition: u32, record: Record<'_>) -> Result<()> {
        let tag = Tag::new(self.hasher.hash_key(record.key));
        if self.index.len() < MIN_KEY_COUNT_TO_DEFER || record.payload_len() > MAX_DEFERRED_RECORD_LEN {
            return self.combine_record(tag, partition, record);
        }
        self.index.prefetch_bucket(tag);
        self.deferred_records.push(DeferredRecord {
            tag,
            partition,
            key_len: record.key.len() as u16,
            value_len: record.value.len() as u16,
        });
        self.deferred_bytes.extend_from_slice(record.key);
        self.deferred_bytes.extend_from_slice(record.value);
        if self.deferred_records.len() < PREFETCH_BATCH_LEN {
            Ok(())
        } else {
            self.combine_deferred_records()
        }
    }

    fn combine_deferred_records(&mut self) -> Result<()> {
        let mut records = std::mem::take(&mut self.deferred_records);
        let mut bytes = std::mem::take(&mut self.deferred_bytes);
        let candidate_slots =
            records.iter().filter_map(|record| self.index.find_bucket(record.tag, |_| true).1);
        self.arena.prefetch_items(candidate_slots, PREFETCH_SLOT_LEN);
        let mut remaining = &bytes[..];
        for DeferredRecord { tag, partition, key_len, value_len } in records.drain(..) {
            let (key, after_key) = remaining.split_at(key_len.into());
            let (value, after_value) = after_key.split_at(value_len.into());
            remaining = after_value;
            self.combine_record(tag, partition, Record { key, value })?;
        }
        // Reuse both allocations.
        bytes.clear();
        self.deferred_records = records;
        self.deferred_bytes = bytes;
        Ok(())
    }

    #[inline]
    fn combine_record(&mut self, tag: Tag, partition: u32, Record { key, value }: Record<'_>) -> Result<()> {
        let Self { aggregation, index, arena, large_combiners, large_combiners_heap_size, scratch, .. } =
            self;
        let (bucket_index, existing_address) = index.find_bucket(tag, |address| {
            let slot = Slot::parse(arena.get(address));
            slot.partition == partition && slot.key == key
        });
        match existing_address {
            None => aggregation.init_combiner(scratch, value)?,
            Some(address) => {
                let section = &mut arena.get_mut(address)[Slot::combiner_section_offset(key)..];
                if section[LEN_OFFSET] == LARGE_MARKER {
                    let combiner = &mut large_combiners[read_large_combiner_index(section)];
                    *large_combiners_heap_size -= combiner.heap_size();
                    combiner.add_input(aggregation, value)?;
                    *large_combiners_heap_size += combiner.heap_size();
                    return Ok(());
                }
                scratch.clear();
                scratch.extend_from_slice(&section[DATA_OFFSET..][..section[LEN_OFFSET].into()]);
                aggregation.merge_input(scratch, value)?;
                if scratch.len() <= section[CAPACITY_OFFSET].into() {
                    section[LEN_OFFSET] = scratch.len() as u8;
                    section[DATA_OFFSET..][..scratch.len()].copy_from_slice(scratch);
                    return Ok(());
                }
                section[LEN_OFFSET] = MOVED_MARKER;
            }
        }
        let address = self.append_slot(partition, key);
        self.index.set_bucket(bucket_index, tag, address);
        Ok(())
    }

    /// Appends a slot for `key` with the combiner in `scratch`, and returns its address.
    #[inline]
    fn append_slot(&mut self, partition: u32, key: &[u8]) -> Address {
        let mut combiner_len = self.scratch.len() as u8;
        if self.scratch.len() > MAX_INLINE_LEN {
            let combiner_index = self.large_combiners.len() as u32;
            let combiner = self.large_combiners.push_mut(Combiner::new(std::mem::take(&mut self.scratch)));
            self.large_combiners_heap_size += combiner.heap_size();
            self.scratch.extend_from_slice(&combiner_index.to_le_bytes());
            combiner_len = LARGE_MARKER;
        }
        let capacity = self.scratch.len().next_power_of_two().max(8);
        let (address, page) =
            self.arena.allocate(Slot::combiner_section_offset(key) + DATA_OFFSET + capacity);
        page.extend_from_slice(&partition.to_le_bytes());
        varint::write_u64(page, key.len() as u64);
        page.extend_from_slice(key);
        page.extend_from_slice(&[capacity as u8, combiner_len]);
        self.scratch.resize(capacity, 0);
        page.extend_from_slice(&self.scratch);
        address
    }

    /// Combines every input that has been deferred.
    pub(super) fn combine_pending_inputs(&mut self) -> Result<()> {
        self.combine_deferred_records()?;
        for combiner in &mut self.large_combiners {
            self.large_combiners_heap_size -= combiner.heap_size();
            combiner.flush_inputs(&self.aggregation)?;
            self.large_combiners_heap_size += combiner.heap_size();
            self.max_combiner_len = self.max_combiner_len.max(combiner.bytes.len());
        }
        Ok(())
    }

    /// Ends insertion, frees the index, and returns the number of keys.
    pub(super) fn seal(&mut self) -> Result<usize> {
        self.combine_pending_inputs()?;
        Ok(std::mem::replace(&mut self.index, HashIndex::new()).len())
    }

    /// Calls `visit_key` with the address, partition and key of every entry. The table must be sealed.
    pub(super) fn scan_keys(&self, mut visit_key: impl FnMut(Address, u32, &[u8])) {
        self.arena.scan_items(|address, bytes| {
            let Slot { partition, key, combiner_section } = Slot::parse(bytes);
            if combiner_section[LEN_OFFSET] != MOVED_MARKER {
                visit_key(address, partition, key);
            }
            &combiner_section[DATA_OFFSET + usize::from(combiner_section[CAPACITY_OFFSET])..]
        });
    }

    /// Returns the key and the combiner at `address`. The table must be sealed.
    #[inline]
    pub(super) fn get_record(&self, address: Address) -> Record<'_> {
        let Slot { key, combiner_section, .. } = Slot::parse(self.arena.get(address));
        let value = match combiner_section[LEN_OFFSET] {
            LARGE_MARKER => &self.large_combiners[read_large_combiner_index(combiner_section)].bytes,
            len => &combiner_section[DATA_OFFSET..][..len.into()],
        };
        Record { key, value }
    }

    pub(super) fn create_empty(&self) -> Self {
        let empty_table = Self::new(self.aggregation.clone(), self.hasher.clone());
        Self { max_combiner_len: self.max_combiner_len, ..empty_table }
    }

    /// Returns an upper bound on the number of keys, since deferred records may have new keys.
    #[inline]
    pub(super) fn max_key_count(&self) -> usize {
        self.index.len() + self.deferred_records.len()
    }

    #[inline]
    pub(super) fn memory_size(&self) -> usize {
        let large_combiners_size =
            self.large_combiners_heap_size + 2 * self.large_combiners.capacity() * size_of::<Combiner>();
        let index_size = self.index.peak_memory_size(self.deferred_records.len() + 1);
        self.arena.memory_size() + index_size + self.deferred_bytes.capacity() + large_combiners_size
    }

    #[inline]
    pub(super) fn arena(&self) -> &Arena {
        &self.arena
    }

    /// Returns an upper bound on the length of every combiner that has been sealed, across all spills.
    pub(super) fn max_combiner_len(&self) -> usize {
        self.max_combiner_len
    }
}

impl<'a> Slot<'a> {
    #[inline]
    fn parse(bytes: &'a [u8]) -> Self {
        let (partition, mut remaining) = bytes.split_first_chunk().expect("a slot starts with a partition");
        let key_len = varint::read_u64(&mut remaining).expect("the key length follows the partition");
        let (key, combiner_section) = remaining.split_at(key_len as usize);
        Self { partition: u32::from_le_bytes(*partition), key, combiner_section }
    }

    #[inline]
    fn combiner_section_offset(key: &[u8]) -> usize {
        size_of::<u32>() + varint::encoded_len(key.len() as u64) + key.len()
    }
}

fn read_large_combiner_index(combiner_section: &[u8]) -> usize {
    u32::from_le_bytes(combiner_section[DATA_OFFSET..].as_chunks().0[0]) as usize
}
