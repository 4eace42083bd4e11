//! The pairs of type and shape that are known to decode correctly whatever data they hold.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::shape::{Observer, Shape};

const SLOT_COUNT: usize = 1024;
/// The maximum number of slots that a lookup examines.
const MAX_PROBE_COUNT: usize = 32;
const EMPTY_SLOT: u64 = 0;
/// The tag of the root value's entry, which no [`Shape`] has.
const ROOT_TAG: u64 = 0;

/// An insert-only hash set with linear probing. It is lock-free because the tasks of a shuffle share an
/// aggregator.
pub(super) struct ShapeCache {
    slots: Box<[AtomicU64; SLOT_COUNT]>,
}

impl Default for ShapeCache {
    fn default() -> Self {
        Self { slots: Box::new([const { AtomicU64::new(EMPTY_SLOT) }; SLOT_COUNT]) }
    }
}

impl ShapeCache {
    /// Starts the lookups for a value of type `root_type_name`.
    #[inline]
    pub(super) fn start_lookup<'a>(
        &'a self,
        root_type_name: &'static str,
        misses: &'a mut Misses,
    ) -> Lookup<'a> {
        let mut lookup = Lookup { cache: self, misses };
        lookup.check_entry(compute_entry(root_type_name, ROOT_TAG));
        lookup
    }

    /// Adds the entries in `misses`. Returns false if the cache is full.
    pub(super) fn insert_all(&self, misses: &Misses) -> bool {
        misses.0.iter().flatten().all(|&entry| {
            self.iter_slots(entry).any(|slot| {
                match slot.compare_exchange(EMPTY_SLOT, entry, Relaxed, Relaxed) {
                    Ok(_) => true,
                    Err(existing_entry) => existing_entry == entry,
                }
            })
        })
    }

    fn iter_slots(&self, entry: u64) -> impl Iterator<Item = &AtomicU64> {
        (get_slot_index(entry)..).take(MAX_PROBE_COUNT).map(|index| &self.slots[index % SLOT_COUNT])
    }
}

/// The entries that lookups did not find. The `Option` keeps dropping an empty set free of calls.
#[derive(Default)]
pub(super) struct Misses(Option<BTreeSet<u64>>);

impl Misses {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_none()
    }
}

/// Looks up each shape of a value as it is serialized. For scalars and tuples it compiles to nothing.
pub(super) struct Lookup<'a> {
    cache: &'a ShapeCache,
    misses: &'a mut Misses,
}

impl Lookup<'_> {
    #[inline(always)]
    fn check_entry(&mut self, entry: u64) {
        if self.cache.slots[get_slot_index(entry)].load(Relaxed) != entry {
            Self::check_other_slots(self.cache, self.misses, entry);
        }
    }

    #[cold]
    fn check_other_slots(cache: &ShapeCache, misses: &mut Misses, entry: u64) {
        if !cache.iter_slots(entry).any(|slot| slot.load(Relaxed) == entry) {
            misses.0.get_or_insert_default().insert(entry);
        }
    }
}

impl Observer for Lookup<'_> {
    #[inline(always)]
    fn observe(&mut self, type_name: &'static str, shape: Shape) {
        if let Some(tag) = shape.tag() {
            self.check_entry(compute_entry(type_name, tag));
        }
    }
}

/// Identifies a type by the address and length of its name, since `TypeId` needs `'static`. If the name has
/// several addresses, the type is checked once for each.
#[inline(always)]
fn compute_entry(type_name: &'static str, tag: u64) -> u64 {
    let type_id = type_name.as_ptr().addr() as u64 ^ (type_name.len() as u64) << 48;
    type_id.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(tag.wrapping_mul(0xd6e8_feb8_6659_fd93))
}

#[inline(always)]
fn get_slot_index(entry: u64) -> usize {
    (entry >> (u64::BITS - SLOT_COUNT.ilog2())) as usize
}
