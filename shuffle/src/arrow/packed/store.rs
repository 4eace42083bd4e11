//! Storage for strings and binary values, in which each has a numeric address.

use prefetch_index::prefetch_index;

use crate::varint;

const MIN_PAGE_SIZE: usize = 1 << 10;
const MAX_PAGE_SIZE: usize = 256 << 10;
/// Values up to this length are copied with a fixed length, since `memcpy` mispredicts its branches on theirs.
const FIXED_COPY_LEN: usize = 48;

/// The first `len` bytes of `data`. The bytes after them allow loads of a fixed size.
#[derive(Clone, Copy)]
pub(super) struct Value<'a> {
    pub(super) data: &'a [u8],
    pub(super) len: usize,
}

impl<'a> Value<'a> {
    #[inline]
    pub(super) fn as_bytes(self) -> &'a [u8] {
        &self.data[..self.len]
    }

    /// Appends the value to `output`, which grows only if the value itself does not fit.
    #[inline(always)]
    pub(super) fn append_to(self, output: &mut Vec<u8>) {
        let start = output.len();
        match self.data.first_chunk::<FIXED_COPY_LEN>() {
            Some(prefix) if self.len <= FIXED_COPY_LEN && output.capacity() - start >= FIXED_COPY_LEN => {
                output.extend_from_slice(prefix);
                output.truncate(start + self.len);
            }
            _ => output.extend_from_slice(self.as_bytes()),
        }
    }
}

/// Values with a length prefix, in pages that are never reallocated.
#[derive(Default)]
pub(super) struct ValueStore {
    pages: Vec<Vec<u8>>,
    /// The page that receives small values.
    open_page_index: usize,
    memory_size: usize,
}

impl ValueStore {
    pub(super) fn memory_size(&self) -> usize {
        self.memory_size
    }

    /// Stores `value`, and returns its address, which is at least [`MAX_PAGE_SIZE`].
    #[inline(always)]
    pub(super) fn push(&mut self, value: Value<'_>) -> usize {
        let stored_len = varint::encoded_len(value.len as u64) + value.len;
        let page_index = match self.pages.get(self.open_page_index) {
            Some(page) if page.capacity() - page.len() >= stored_len => self.open_page_index,
            _ => self.add_page(stored_len),
        };
        let page = &mut self.pages[page_index];
        let address = (page_index + 1) * MAX_PAGE_SIZE + page.len();
        varint::write_u64(page, value.len as u64);
        value.append_to(page);
        address
    }

    /// Adds a page with capacity for `stored_len` bytes, and returns its index. A large value gets its own.
    #[cold]
    fn add_page(&mut self, stored_len: usize) -> usize {
        let page_size = (self.memory_size / 4).clamp(MIN_PAGE_SIZE, MAX_PAGE_SIZE);
        let page_index = self.pages.len();
        let capacity = if stored_len > page_size / 8 {
            stored_len
        } else {
            self.open_page_index = page_index;
            page_size
        };
        self.memory_size += capacity + 2 * size_of::<Vec<u8>>();
        self.pages.push(Vec::with_capacity(capacity));
        page_index
    }

    #[inline]
    pub(super) fn get(&self, address: usize) -> Value<'_> {
        let mut stored = &self.pages[address / MAX_PAGE_SIZE - 1][address % MAX_PAGE_SIZE..];
        let len = varint::read_u64(&mut stored).unwrap_or_default();
        Value { data: stored, len: len as usize }
    }

    #[inline]
    pub(super) fn prefetch(&self, address: usize) {
        let page = &self.pages[address / MAX_PAGE_SIZE - 1];
        prefetch_index(page, address % MAX_PAGE_SIZE);
        prefetch_index(page, address % MAX_PAGE_SIZE + FIXED_COPY_LEN);
    }
}
