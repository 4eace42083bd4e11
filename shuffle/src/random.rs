//! Random identifiers.

use std::hash::{BuildHasher, RandomState};

/// Returns 63 random bits, seeded by the operating system. The result fits in a non-negative Java `long`.
pub(crate) fn generate_id() -> u64 {
    RandomState::new().hash_one(()) >> 1
}
