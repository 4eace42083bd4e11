//! Spark SQL's hash function.

const SEED: u32 = 42;

/// Spark SQL's `hash(a, b, ...)`: Murmur3 with seed 42, where the hash of each column is the seed of the
/// next.
///
/// A null leaves the hash unchanged. For a struct or an array, add its fields or elements in order.
///
/// ```
/// use croupier_shuffle::Murmur3;
///
/// // SELECT hash('Spark', 123, 2)
/// assert_eq!(Murmur3::new().bytes(b"Spark").int(123).int(2).finish(), -1321691492);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Murmur3(u32);

impl Murmur3 {
    /// Returns the hash of zero columns.
    pub fn new() -> Self {
        Self(SEED)
    }

    /// Adds `value`: a boolean, byte, short or int, a date in days, or a year-month interval in months.
    #[inline]
    pub fn int(self, value: i32) -> Self {
        self.mix_word(value.cast_unsigned()).finalize(4)
    }

    /// Adds `value`: a long, a timestamp or day-time interval in microseconds, a time in nanoseconds, or the
    /// unscaled value of a decimal of up to 18 digits.
    #[inline]
    pub fn long(self, value: i64) -> Self {
        self.mix_word(value as u32).mix_word((value >> 32) as u32).finalize(8)
    }

    /// Adds `value`: a string or binary. Unlike standard Murmur3, Spark mixes each trailing byte as a signed
    /// word.
    #[inline]
    pub fn bytes(self, value: &[u8]) -> Self {
        let (words, tail) = value.as_chunks();
        let words = words.iter().map(|word| u32::from_le_bytes(*word));
        let tail = tail.iter().map(|byte| i32::from(byte.cast_signed()).cast_unsigned());
        words.chain(tail).fold(self, Self::mix_word).finalize(value.len() as u32)
    }

    /// Adds a float. Java has a single NaN, and adding zero converts -0.0 to 0.0.
    #[inline]
    pub(crate) fn float(self, value: f32) -> Self {
        self.int(if value.is_nan() { 0x7fc0_0000 } else { (value + 0.0).to_bits().cast_signed() })
    }

    /// Adds a double, normalized like a [`float`](Self::float).
    #[inline]
    pub(crate) fn double(self, value: f64) -> Self {
        self.long(if value.is_nan() { 0x7ff8 << 48 } else { (value + 0.0).to_bits().cast_signed() })
    }

    /// Adds a `CalendarInterval`.
    #[inline]
    pub(crate) fn interval(self, months: i32, days: i32, microseconds: i64) -> Self {
        self.long(microseconds).int(days).int(months)
    }

    /// Returns the hash.
    pub fn finish(self) -> i32 {
        self.0.cast_signed()
    }

    /// Returns the non-negative remainder of the hash by `partition_count`, which is Spark's `pmod`.
    ///
    /// # Panics
    /// If `partition_count` is zero.
    #[inline]
    pub fn partition(self, partition_count: u32) -> u32 {
        match i32::try_from(partition_count) {
            Ok(divisor) => self.finish().rem_euclid(divisor).cast_unsigned(),
            Err(_) => i64::from(self.finish()).rem_euclid(partition_count.into()) as u32,
        }
    }

    #[inline]
    fn mix_word(self, word: u32) -> Self {
        let word = word.wrapping_mul(0xcc9e_2d51).rotate_left(15).wrapping_mul(0x1b87_3593);
        Self((self.0 ^ word).rotate_left(13).wrapping_mul(5).wrapping_add(0xe654_6b64))
    }

    #[inline]
    fn finalize(self, byte_count: u32) -> Self {
        let hash = self.0 ^ byte_count;
        let hash = (hash ^ hash >> 16).wrapping_mul(0x85eb_ca6b);
        let hash = (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35);
        Self(hash ^ hash >> 16)
    }
}

impl Default for Murmur3 {
    fn default() -> Self {
        Self::new()
    }
}
