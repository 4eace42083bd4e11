//! Stores each distinct value of a column once, until there are too many.

use std::hash::BuildHasher;

use foldhash::HashMap;

use super::store::{Value, ValueStore};

/// With more distinct values, a chunk would seldom repeat them often enough to gain from a dictionary.
const MAX_DICTIONARY_LEN: usize = 1024;
/// The length up to which a view contains its value.
pub(super) const MAX_INLINE_LEN: usize = 12;
const CACHE_LEN: usize = 128;
/// The view of no value, because its length is negative.
const EMPTY_CACHE_KEY: u128 = u128::MAX;

/// Converts values to references. A reference below [`MAX_DICTIONARY_LEN`] is a dictionary id, and any other is
/// an address in the store.
pub(super) struct Interner {
    pub(super) store: ValueStore,
    /// The address of each dictionary id.
    pub(super) dictionary_addresses: Vec<usize>,
    /// `None` once the dictionary has overflowed.
    index: Option<Box<DictionaryIndex>>,
}

struct DictionaryIndex {
    /// Maps the view of a short value, or the length and hash of a long one, to its id.
    ids: HashMap<u128, u16>,
    /// A direct-mapped cache of `ids`, which is three times as fast. It has only the length and the first four
    /// bytes of a long value.
    cached_keys: [u128; CACHE_LEN],
    cached_ids: [u16; CACHE_LEN],
}

impl Interner {
    pub(super) fn new() -> Self {
        let index = DictionaryIndex {
            ids: HashMap::default(),
            cached_keys: [EMPTY_CACHE_KEY; CACHE_LEN],
            cached_ids: [0; CACHE_LEN],
        };
        Self { store: ValueStore::default(), dictionary_addresses: Vec::new(), index: Some(Box::new(index)) }
    }

    /// Whether all references so far are dictionary ids.
    #[inline]
    pub(super) fn has_only_ids(&self) -> bool {
        self.index.is_some()
    }

    pub(super) fn memory_size(&self) -> usize {
        let get_index_size =
            |index: &DictionaryIndex| size_of_val(index) + index.ids.capacity() * size_of::<(u128, u16)>();
        self.store.memory_size()
            + self.dictionary_addresses.capacity() * size_of::<usize>()
            + self.index.as_deref().map_or(0, get_index_size)
    }

    /// Returns the reference of a value with the Arrow view `view`. The position in a long view is ignored.
    #[inline(always)]
    pub(super) fn intern<'a>(&mut self, view: u128, get_value: impl Fn() -> Value<'a>) -> usize {
        let is_inline = view as u32 as usize <= MAX_INLINE_LEN;
        let cache_key = if is_inline { view } else { (view as u64).into() };
        // Fibonacci hashing.
        let hash = (cache_key as u64 ^ ((cache_key >> 64) as u64).rotate_left(8))
            .wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let slot = (hash >> (u64::BITS - CACHE_LEN.ilog2())) as usize;
        if let Some(index) = &self.index
            && index.cached_keys[slot] == cache_key
            && let id = usize::from(index.cached_ids[slot])
            && (is_inline || self.has_value(id, get_value().as_bytes()))
        {
            return id;
        }
        self.intern_uncached(get_value(), cache_key, slot)
    }

    #[inline(never)]
    fn intern_uncached(&mut self, value: Value<'_>, cache_key: u128, slot: usize) -> usize {
        let Some(index) = &mut self.index else { return self.store.push(value) };
        let is_inline = value.len <= MAX_INLINE_LEN;
        let key = if is_inline {
            cache_key
        } else {
            u128::from(index.ids.hasher().hash_one(value.as_bytes())) << 64 | cache_key
        };
        let next_id = self.dictionary_addresses.len();
        let id = *index.ids.entry(key).or_insert(next_id as u16);
        index.cached_keys[slot] = cache_key;
        index.cached_ids[slot] = id;
        let id = usize::from(id);
        if id < next_id && (is_inline || self.has_value(id, value.as_bytes())) {
            return id;
        }
        let address = self.store.push(value);
        // A hash collision ends the dictionary like an overflow.
        if id < next_id || id == MAX_DICTIONARY_LEN {
            self.index = None;
            return address;
        }
        self.dictionary_addresses.push(address);
        id
    }

    #[inline]
    fn has_value(&self, id: usize, bytes: &[u8]) -> bool {
        self.store.get(self.dictionary_addresses[id]).as_bytes() == bytes
    }
}
