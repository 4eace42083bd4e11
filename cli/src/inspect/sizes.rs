//! The distribution of the sizes of partitions or of map outputs.

use std::fmt;

use indicatif::BinaryBytes;
use serde::Serialize;

/// The field names are keys of the JSON output, which scripts rely on. Sizes of zero are ignored.
#[derive(Serialize)]
pub(super) struct SizeSummary {
    median_bytes: u64,
    largest_bytes: u64,
    /// `largest_bytes` divided by `median_bytes`.
    skew: f64,
}

impl SizeSummary {
    pub(super) fn new(sizes: impl Iterator<Item = u64>) -> Self {
        let mut sizes: Vec<_> = sizes.filter(|&size| size > 0).collect();
        sizes.sort_unstable();
        let median_bytes = sizes.get(sizes.len().saturating_sub(1) / 2).copied().unwrap_or(0);
        let largest_bytes = sizes.last().copied().unwrap_or(0);
        let skew = if sizes.is_empty() { 1.0 } else { largest_bytes as f64 / median_bytes as f64 };
        Self { median_bytes, largest_bytes, skew }
    }
}

impl fmt::Display for SizeSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let median = BinaryBytes(self.median_bytes);
        let largest = BinaryBytes(self.largest_bytes);
        write!(f, "median {median}, largest {largest}: a skew of {:.1}", self.skew)
    }
}
