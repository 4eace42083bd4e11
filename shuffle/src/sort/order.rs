//! The order of keys within one partition of a run.

use std::cmp::Ordering;
use std::hash::{BuildHasher, Hasher};
use std::sync::Arc;

use crate::records::KeyOrder;

/// A user-defined hash function for keys.
pub(crate) type HashFunction = fn(&[u8]) -> u64;

#[derive(Clone)]
pub(super) enum KeyHasher {
    /// Seeded per task, so that one task's output order cannot cause clustering in another task's table.
    Seeded(foldhash::quality::RandomState),
    Custom(HashFunction),
}

impl KeyHasher {
    pub(super) fn new(custom_function: Option<HashFunction>) -> Self {
        custom_function.map_or_else(|| Self::Seeded(Default::default()), Self::Custom)
    }

    #[inline]
    pub(super) fn hash_key(&self, key: &[u8]) -> u64 {
        match self {
            Self::Seeded(state) => {
                let mut hasher = state.build_hasher();
                hasher.write(key);
                hasher.finish()
            }
            Self::Custom(hash_function) => hash_function(key),
        }
    }
}

/// Orders keys by `key_order`, if there is one. Runs that will be combined need equal keys to be adjacent, so
/// they are ordered by hash if there is no `key_order`, and ties are broken by the key bytes.
#[derive(Clone)]
pub(super) struct RunOrder {
    pub(super) key_order: Option<Arc<dyn KeyOrder>>,
    /// Set if the runs will be combined.
    pub(super) grouping_hasher: Option<KeyHasher>,
}

impl RunOrder {
    pub(super) fn is_unordered(&self) -> bool {
        self.key_order.is_none() && self.grouping_hasher.is_none()
    }

    #[inline]
    pub(super) fn compute_prefix(&self, key: &[u8]) -> u64 {
        match (&self.key_order, &self.grouping_hasher) {
            (Some(order), _) => order.prefix(key),
            (None, Some(hasher)) => hasher.hash_key(key),
            (None, None) => 0,
        }
    }

    /// Compares two keys whose prefixes are equal.
    #[inline]
    pub(super) fn break_tie(&self, left: &[u8], right: &[u8]) -> Ordering {
        let ordering = self.key_order.as_ref().map_or(Ordering::Equal, |order| order.compare(left, right));
        ordering.then_with(|| if self.grouping_hasher.is_some() { left.cmp(right) } else { Ordering::Equal })
    }
}
