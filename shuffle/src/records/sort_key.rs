//! The ordering of typed keys.

use std::cmp::Ordering;
use std::marker::PhantomData;

use super::order::{ByteOrder, KeyOrder};
use super::serialization::decode;
use super::typed::Serializable;

/// A [`Typed`](crate::Typed) key that is sorted by its [`Ord`]. `impl SortKey for MyKey {}` is sufficient.
/// Implement [`prefix`](Self::prefix) to sort faster.
pub trait SortKey: Ord + Serializable {
    /// Returns the sort prefix of the key. A smaller prefix must imply a smaller key. Keys with equal
    /// prefixes are decoded and compared.
    fn prefix(&self) -> u64 {
        0
    }

    #[doc(hidden)]
    fn prefix_encoded(key: &[u8]) -> u64 {
        decode::<Self>(key).map_or(0, |key| key.prefix())
    }

    /// Keys that cannot be decoded sort first. The reader returns an error when it reaches them.
    #[doc(hidden)]
    fn compare_encoded(a: &[u8], b: &[u8]) -> Ordering {
        decode::<Self>(a).ok().cmp(&decode(b).ok())
    }
}

macro_rules! impl_scalar_keys {
    ($($($type:ty),+ => |$key:ident| $prefix:expr;)+) => {$($(
        impl SortKey for $type {
            fn prefix(&self) -> u64 {
                let $key = *self;
                $prefix
            }
        }
    )+)+};
}

impl_scalar_keys! {
    bool, char, u8, u16, u32 => |key| key.into();
    u64 => |key| key;
    i8, i16, i32 => |key| i64::from(key).prefix();
    i64 => |key| key.cast_unsigned() ^ 1 << 63;
    usize => |key| key as u64;
    u128 => |key| (key >> 64) as u64;
    i128 => |key| ((key >> 64) as i64).prefix();
}

macro_rules! impl_byte_string_keys {
    ($($type:ty),+) => {$(
        impl SortKey for $type {
            fn prefix(&self) -> u64 {
                ByteOrder.prefix(self.as_ref())
            }

            fn prefix_encoded(key: &[u8]) -> u64 {
                ByteOrder.prefix(decode(key).unwrap_or_default())
            }

            fn compare_encoded(a: &[u8], b: &[u8]) -> Ordering {
                decode::<&[u8]>(a).ok().cmp(&decode(b).ok())
            }
        }
    )+};
}

impl_byte_string_keys!(String, Vec<u8>);

impl<T: SortKey> SortKey for Option<T> {
    fn prefix(&self) -> u64 {
        self.as_ref().map_or(0, T::prefix)
    }
}

impl<T: SortKey> SortKey for std::cmp::Reverse<T> {
    fn prefix(&self) -> u64 {
        !self.0.prefix()
    }
}

impl<A: SortKey, B: Ord + Serializable> SortKey for (A, B) {
    fn prefix(&self) -> u64 {
        self.0.prefix()
    }
}

impl<A: SortKey, B: Ord + Serializable, C: Ord + Serializable> SortKey for (A, B, C) {
    fn prefix(&self) -> u64 {
        self.0.prefix()
    }
}

/// Orders encoded keys as `K` orders the decoded ones.
pub(crate) struct TypedOrder<K>(pub(crate) PhantomData<fn(K)>);

impl<K: SortKey> KeyOrder for TypedOrder<K> {
    fn compare(&self, a: &[u8], b: &[u8]) -> Ordering {
        if a == b { Ordering::Equal } else { K::compare_encoded(a, b) }
    }

    fn prefix(&self, key: &[u8]) -> u64 {
        K::prefix_encoded(key)
    }
}
