//! The rows of each workload, and the digest of a result. `tests/spark/README.md` has the formulas.

use twox_hash::XxHash64;

/// The number of columns of a wide row, excluding the key.
pub(super) const WIDE_VALUE_COUNT: usize = 11;
const AGGREGATION_KEY_COUNT: i64 = 1_000_000;

/// Returns the key of row `id` and its first `N` value columns.
#[inline]
pub(super) fn generate_row<const N: usize>(id: u64, is_aggregation: bool) -> (i64, [i64; N]) {
    let key = generate_key(id, is_aggregation);
    (key, std::array::from_fn(|column_index| generate_value(column_index, key, id)))
}

#[inline]
pub(super) fn generate_key(id: u64, is_aggregation: bool) -> i64 {
    let hash = XxHash64::oneshot(42, &id.to_le_bytes()).cast_signed();
    if is_aggregation { hash.rem_euclid(AGGREGATION_KEY_COUNT) } else { hash }
}

/// Returns value column `column_index` of row `id`.
#[inline]
pub(super) fn generate_value(column_index: usize, key: i64, id: u64) -> i64 {
    match column_index as i64 {
        0 => id.cast_signed(),
        index @ 1..=5 => key.wrapping_mul(2 * index + 1),
        index => id.cast_signed() >> (4 * (index - 5)),
    }
}

/// A summary of rows that does not depend on their order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Digest {
    pub(super) row_count: u64,
    pub(super) checksum: i64,
}

impl Digest {
    #[inline]
    pub(super) fn add_row(&mut self, key: i64, values: impl IntoIterator<Item = i64>) {
        self.row_count += 1;
        self.checksum = self.checksum.wrapping_add(values.into_iter().fold(key, |xor, value| xor ^ value));
    }

    pub(super) fn merge_with(self, other: Self) -> Self {
        Self {
            row_count: self.row_count + other.row_count,
            checksum: self.checksum.wrapping_add(other.checksum),
        }
    }
}

/// The digest of the rows that one reduce task has read, and whether their keys ascend.
pub(super) struct PartitionSummary {
    pub(super) digest: Digest,
    pub(super) is_sorted: bool,
    previous_key: i64,
}

impl PartitionSummary {
    pub(super) fn new() -> Self {
        Self { digest: Digest::default(), is_sorted: true, previous_key: i64::MIN }
    }

    #[inline]
    pub(super) fn add_row(&mut self, key: i64, values: impl IntoIterator<Item = i64>) {
        self.is_sorted &= self.previous_key <= key;
        self.previous_key = key;
        self.digest.add_row(key, values);
    }
}
