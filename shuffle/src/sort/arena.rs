//! A paged arena with 32-bit addresses.

use prefetch_index::prefetch_index;

use crate::records::{Framing, Record};
use crate::varint;

const OFFSET_BITS: u32 = 16;
const PAGE_SIZE: usize = 1 << OFFSET_BITS;
const MIN_PAGE_SIZE: usize = 1 << 10;
const CACHE_LINE_SIZE: usize = 64;

/// The number of records that are prefetched together, so that their cache misses overlap.
pub(super) const PREFETCH_BATCH_LEN: usize = 64;

/// A page index in the high bits, and an offset within that page in the low [`OFFSET_BITS`].
pub(super) type Address = u32;

/// Grows one page at a time, and never moves its contents. An item larger than a page gets a dedicated page.
#[derive(Default)]
pub(super) struct Arena {
    pages: Vec<Vec<u8>>,
    memory_size: usize,
}

impl Arena {
    /// Returns the address of a new item of `len` bytes, and the page to which the caller must append it.
    #[inline]
    pub(super) fn allocate(&mut self, len: usize) -> (Address, &mut Vec<u8>) {
        if self.pages.last().is_none_or(|page| page.len() + len > page.capacity().min(PAGE_SIZE)) {
            self.add_page(len);
        }
        let page_index = self.pages.len() - 1;
        let page = &mut self.pages[page_index];
        ((page_index << OFFSET_BITS | page.len()) as Address, page)
    }

    /// Returns the bytes from `address` to the end of its page.
    #[inline]
    pub(super) fn get(&self, address: Address) -> &[u8] {
        &self.pages[(address >> OFFSET_BITS) as usize][address as usize % PAGE_SIZE..]
    }

    #[inline]
    pub(super) fn get_mut(&mut self, address: Address) -> &mut [u8] {
        &mut self.pages[(address >> OFFSET_BITS) as usize][address as usize % PAGE_SIZE..]
    }

    /// Prefetches about `len` bytes, up to three cache lines, at each of `addresses`.
    #[inline]
    pub(super) fn prefetch_items(&self, addresses: impl Iterator<Item = Address>, len: usize) {
        for bytes in addresses.map(|address| self.get(address)) {
            for offset in [0, len.min(CACHE_LINE_SIZE), len.min(2 * CACHE_LINE_SIZE)] {
                prefetch_index(bytes, offset);
            }
        }
    }

    /// Visits every item in allocation order. `visit_item` receives the item's address and the rest of its
    /// page, and returns the bytes after the item.
    #[inline]
    pub(super) fn scan_items<'a>(&'a self, mut visit_item: impl FnMut(Address, &'a [u8]) -> &'a [u8]) {
        for (page_index, page) in self.pages.iter().enumerate() {
            let mut remaining = &page[..];
            while !remaining.is_empty() {
                let offset = page.len() - remaining.len();
                remaining = visit_item((page_index << OFFSET_BITS | offset) as Address, remaining);
            }
        }
    }

    #[inline]
    pub(super) fn memory_size(&self) -> usize {
        self.memory_size
    }

    /// Returns whether the 4 GiB address space is nearly exhausted.
    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.pages.len() + PREFETCH_BATCH_LEN >= 1 << (Address::BITS - OFFSET_BITS)
    }

    #[cold]
    fn add_page(&mut self, min_capacity: usize) {
        // The first pages are small, so that a task with few records uses little memory.
        let capacity = self.memory_size.clamp(MIN_PAGE_SIZE, PAGE_SIZE).max(min_capacity);
        self.pages.push(Vec::with_capacity(capacity));
        self.memory_size += capacity + 2 * size_of::<Vec<u8>>();
    }
}

/// Framed records in insertion order, each prefixed with its partition as a varint.
pub(super) struct RecordPages {
    arena: Arena,
    framing: Framing,
    len: usize,
}

impl RecordPages {
    pub(super) fn new(framing: Framing) -> Self {
        Self { arena: Arena::default(), framing, len: 0 }
    }

    #[inline]
    pub(super) fn push(&mut self, partition: u32, record: Record<'_>) {
        let (_, page) =
            self.arena.allocate(varint::encoded_len(partition.into()) + self.framing.framed_len(record));
        varint::write_u64(page, partition.into());
        self.framing.write_record(page, record);
        self.len += 1;
    }

    #[inline]
    pub(super) fn get_record(&self, address: Address) -> Record<'_> {
        self.read_item(&mut self.arena.get(address)).1
    }

    /// Calls `visit_key` with the address, partition and key of every record.
    #[inline]
    pub(super) fn scan_keys(&self, mut visit_key: impl FnMut(Address, u32, &[u8])) {
        self.arena.scan_items(|address, mut remaining| {
            let (partition, record) = self.read_item(&mut remaining);
            visit_key(address, partition, record.key);
            remaining
        });
    }

    pub(super) fn create_empty(&self) -> Self {
        Self::new(self.framing)
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn arena(&self) -> &Arena {
        &self.arena
    }

    /// Consumes the partition and the record at the start of `bytes`.
    #[inline]
    fn read_item<'a>(&self, bytes: &mut &'a [u8]) -> (u32, Record<'a>) {
        let partition = varint::read_u64(bytes).expect("`push` wrote a partition at this address");
        let record = self.framing.read_record(bytes).expect("`push` wrote a record after the partition");
        (partition as u32, record)
    }
}
