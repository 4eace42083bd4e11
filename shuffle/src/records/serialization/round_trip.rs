//! Checks one value by decoding its bytes and encoding the result. Records need not implement `PartialEq`, so
//! encodings are compared instead.

use std::any::type_name;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::deserializer::deserialize;
use super::error::{Result, SerdeError};
use super::serializer::serialize;
use super::shape::{Observer, Shape};
use super::type_names::normalize;

/// How often a value is decoded to find out whether its order is random. Two elements in a randomly seeded
/// hash set keep their order with probability 1/2 each time.
const ORDER_TRIAL_COUNT: usize = 64;

/// An encoding in which hash sets and hash maps are sorted, so that equal values have equal bytes.
pub(super) struct CanonicalEncoding {
    pub(super) bytes: Vec<u8>,
    /// Whether the value has a collection that was sorted.
    pub(super) has_sorted: bool,
    shape_checksum: ShapeChecksum,
}

impl CanonicalEncoding {
    /// Encodes `value`, with an initial buffer of `capacity` bytes.
    pub(super) fn new<const IS_KEY: bool>(
        value: &(impl Serialize + ?Sized),
        capacity: usize,
    ) -> Result<Self> {
        let mut bytes = Vec::with_capacity(capacity);
        let mut shape_checksum = ShapeChecksum(0);
        let has_sorted = serialize::<IS_KEY>(&mut bytes, &mut shape_checksum, value)?;
        Ok(Self { bytes, has_sorted, shape_checksum })
    }

    /// Decodes `bytes` as a `T` and encodes the result.
    pub(super) fn reencode<T: Serialize + DeserializeOwned, const IS_KEY: bool>(
        bytes: &[u8],
    ) -> Result<Self> {
        let value: T = deserialize(bytes, &mut ())?;
        Self::new::<IS_KEY>(&value, bytes.len())
    }

    /// Checks that the bytes, which encode a `source_type_name`, decode to a `T` with the same encoding.
    pub(super) fn verify<T: Serialize + DeserializeOwned, const IS_KEY: bool>(
        &self,
        source_type_name: &'static str,
    ) -> Result<()> {
        let reencode = || Self::reencode::<T, IS_KEY>(&self.bytes);
        let reencoded =
            reencode().map_err(|error| SerdeError::new(format_args!("it would not be readable: {error}")))?;
        // A type that only encodes as `T`, such as a newtype around it, may have other shapes.
        if reencoded.shape_checksum == self.shape_checksum
            || normalize(source_type_name) != normalize(type_name::<T>())
        {
            if reencoded.bytes == self.bytes {
                return Ok(());
            }
            // A hash collection behind a conversion, such as `into = "Vec<_>"`, is not recognized and sorted.
            let has_random_order = is_permutation(&reencoded.bytes, &self.bytes)
                && (0..ORDER_TRIAL_COUNT)
                    .any(|_| reencode().is_ok_and(|trial| trial.bytes != reencoded.bytes));
            if has_random_order && IS_KEY {
                return Err(SerdeError::new(
                    "equal keys would have different encodings: the element order is random",
                ));
            }
            if has_random_order {
                return Ok(());
            }
        }
        Err(SerdeError::new(
            "it would be read back as a different value: `Deserialize` does not mirror `Serialize`, as with a \
             skipped variant or field, or a one-way conversion",
        ))
    }
}

/// An order-independent hash of the shapes in a value. A tuple struct that omits a field can be misread as
/// another value with the same bytes, but not with the same shapes.
#[derive(PartialEq, Eq)]
struct ShapeChecksum(u64);

impl Observer for ShapeChecksum {
    const SORTS_UNORDERED: bool = true;

    #[inline]
    fn observe(&mut self, _type_name: &'static str, shape: Shape) {
        if let Some(tag) = shape.tag() {
            let product = tag.wrapping_mul(0x9e37_79b9_7f4a_7c15);
            self.0 = self.0.wrapping_add(product ^ product >> 32);
        }
    }
}

fn is_permutation(left: &[u8], right: &[u8]) -> bool {
    let count_bytes = |bytes: &[u8]| {
        let mut counts = [0usize; 256];
        bytes.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
        counts
    };
    count_bytes(left) == count_bytes(right)
}
