//! Orderings of encoded keys.

use std::cmp::Ordering;

/// A total order of keys that are byte strings.
///
/// ```
/// use std::cmp::Ordering;
///
/// /// Big-endian two's complement integers of equal width.
/// struct Signed;
///
/// impl croupier_shuffle::KeyOrder for Signed {
///     fn compare(&self, a: &[u8], b: &[u8]) -> Ordering {
///         (a[0] ^ 0x80, &a[1..]).cmp(&(b[0] ^ 0x80, &b[1..]))
///     }
/// }
/// ```
pub trait KeyOrder: Send + Sync + 'static {
    /// Compares the keys `a` and `b`.
    fn compare(&self, a: &[u8], b: &[u8]) -> Ordering;

    /// Returns the sort prefix of a key. A smaller prefix must imply a smaller key.
    ///
    /// Only keys with equal prefixes are compared, so a selective prefix makes sorting several times faster.
    fn prefix(&self, _key: &[u8]) -> u64 {
        0
    }
}

impl<F: Fn(&[u8], &[u8]) -> Ordering + Send + Sync + 'static> KeyOrder for F {
    fn compare(&self, a: &[u8], b: &[u8]) -> Ordering {
        self(a, b)
    }
}

/// Lexicographic byte order, which is also the order of UTF-8 text and of big-endian unsigned integers.
#[derive(Clone, Copy, Debug)]
pub struct ByteOrder;

impl KeyOrder for ByteOrder {
    fn compare(&self, a: &[u8], b: &[u8]) -> Ordering {
        a.cmp(b)
    }

    fn prefix(&self, key: &[u8]) -> u64 {
        match key.first_chunk() {
            Some(first_bytes) => u64::from_be_bytes(*first_bytes),
            None => key.iter().zip((0..8).rev()).map(|(&byte, index)| u64::from(byte) << (8 * index)).sum(),
        }
    }
}
