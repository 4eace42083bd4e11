//! A hash index from key hashes to arena addresses, with linear probing.
//!
//! Lookups in a large table are dominated by memory latency. A general-purpose hash table has two cache misses
//! per lookup and no prefetch API. This one has one, and [`HashIndex::prefetch_bucket`] overlaps many.

use prefetch_index::prefetch_index;

use super::arena::Address;

const MIN_BUCKET_COUNT: usize = 64;

/// 32 bits of a key's hash. Stored in the bucket, so that resizing does not read the keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Tag(u32);

impl Tag {
    /// Marks an empty bucket. [`Self::new`] never returns it.
    const EMPTY: Self = Self(0);

    #[inline]
    pub(super) fn new(hash: u64) -> Self {
        // The high bits of the product depend on every bit of `hash`, which compensates for a weak hash.
        Self((hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32 | 1)
    }
}

pub(super) struct HashIndex {
    /// The length is a power of two, and the load factor is at most 3/4.
    buckets: Vec<(Tag, Address)>,
    len: usize,
}

impl HashIndex {
    pub(super) fn new() -> Self {
        Self { buckets: vec![(Tag::EMPTY, 0); MIN_BUCKET_COUNT], len: 0 }
    }

    /// Prefetches the first bucket that a lookup of `tag` probes.
    #[inline]
    pub(super) fn prefetch_bucket(&self, tag: Tag) {
        prefetch_index(&self.buckets, self.first_bucket_index(tag));
    }

    /// Returns the bucket index and address of the entry with `tag` for which `is_match` is true. If there is
    /// none, returns the index of the empty bucket in which to insert it.
    #[inline]
    pub(super) fn find_bucket(
        &self,
        tag: Tag,
        is_match: impl Fn(Address) -> bool,
    ) -> (usize, Option<Address>) {
        let mut index = self.first_bucket_index(tag);
        loop {
            match self.buckets[index] {
                (Tag::EMPTY, _) => return (index, None),
                (stored_tag, address) if stored_tag == tag && is_match(address) => {
                    return (index, Some(address));
                }
                _ => index = (index + 1) & (self.buckets.len() - 1),
            }
        }
    }

    /// Writes the bucket at `index`, which the last call of [`Self::find_bucket`] returned.
    #[inline]
    pub(super) fn set_bucket(&mut self, index: usize, tag: Tag, address: Address) {
        let (previous_tag, _) = std::mem::replace(&mut self.buckets[index], (tag, address));
        self.len += usize::from(previous_tag == Tag::EMPTY);
        if self.len > self.capacity() {
            self.double_buckets();
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Returns the peak memory use while `insert_count` entries are inserted. During a resize, the old and
    /// the new buckets are both allocated.
    #[inline]
    pub(super) fn peak_memory_size(&self, insert_count: usize) -> usize {
        size_of_val(&self.buckets[..]) * if self.len + insert_count > self.capacity() { 3 } else { 1 }
    }

    #[inline]
    fn capacity(&self) -> usize {
        self.buckets.len() / 4 * 3
    }

    /// Maps the high bits of `tag` to a bucket.
    #[inline]
    fn first_bucket_index(&self, Tag(tag): Tag) -> usize {
        ((u64::from(tag) * self.buckets.len() as u64) >> 32) as usize
    }

    #[cold]
    fn double_buckets(&mut self) {
        let new_buckets = vec![(Tag::EMPTY, 0); 2 * self.buckets.len()];
        let old_buckets = std::mem::replace(&mut self.buckets, new_buckets);
        for (tag, address) in old_buckets.into_iter().filter(|&(tag, _)| tag != Tag::EMPTY) {
            let (index, _) = self.find_bucket(tag, |_| false);
            self.buckets[index] = (tag, address);
        }
    }
}
