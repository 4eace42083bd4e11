//! Predicts whether compressing a block is worth its time.

/// Compression must save at least this fraction of a block, as its reciprocal.
const MIN_SAVING_DIVISOR: usize = 10;
/// The maximum number of blocks that are stored between two attempts.
const MAX_SKIP_COUNT: u8 = 32;

/// How the earlier blocks with one kind of data compressed. Their type does not determine that: prices and
/// hashes have the same.
#[derive(Clone, Copy, Default)]
pub(crate) struct CompressionHistory {
    /// Doubles with each consecutive attempt that gains too little.
    skip_count: u8,
    remaining_skip_count: u8,
}

impl CompressionHistory {
    /// Returns whether the next block should be stored uncompressed, and counts it.
    pub(super) fn skip_block(&mut self) -> bool {
        let should_skip = self.remaining_skip_count > 0;
        self.remaining_skip_count -= u8::from(should_skip);
        should_skip
    }

    /// Records that `input_len` bytes were compressed to `output_len`.
    pub(super) fn record_attempt(&mut self, input_len: usize, output_len: usize) {
        let has_gained = output_len <= input_len - input_len / MIN_SAVING_DIVISOR;
        self.skip_count = if has_gained { 0 } else { (2 * self.skip_count).clamp(1, MAX_SKIP_COUNT) };
        self.remaining_skip_count = self.skip_count;
    }
}
