//! Encodes values, and rejects those that would not be read back unchanged.

use std::any::type_name;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::analysis::TypeAnalysis;
use super::error::{Result, SerdeError};
use super::round_trip::CanonicalEncoding;
use super::serializer::serialize;
use super::shape_cache::{Misses, ShapeCache};
use crate::error::BoxError;

/// The initial size of the buffer for a canonical encoding. Most records fit it.
const INITIAL_CAPACITY: usize = 256;

/// Encodes keys canonically, so that equal keys have equal bytes: hash sets and hash maps are sorted,
/// negative zero becomes zero, and all NaNs become one.
pub(crate) type KeyEncoder = Encoder<true>;

/// Encodes values and combiners exactly as postcard does.
pub(crate) type ValueEncoder = Encoder<false>;

/// Encodes values that are read back as one type, and remembers what it has checked about that type.
#[derive(Default)]
pub(crate) struct Encoder<const IS_KEY: bool> {
    trusted_shapes: ShapeCache,
    analysis: TypeAnalysis,
    /// Set once a value shows that the cache cannot replace the round-trip check.
    verifies_all_values: AtomicBool,
}

impl<const IS_KEY: bool> Encoder<IS_KEY> {
    /// Appends `value`, which will be read back as a `T`, to `output`. Every call must use the same `T`.
    ///
    /// After an error, `output` may end with part of the encoding.
    #[inline]
    pub(crate) fn encode<T: Serialize + DeserializeOwned, S: Serialize + ?Sized>(
        &self,
        output: &mut Vec<u8>,
        value: &S,
    ) -> Result<(), BoxError> {
        self.try_encode::<T, S>(output, value).map_err(|error| describe_error(type_name::<T>(), &error))
    }

    #[inline]
    fn try_encode<T: Serialize + DeserializeOwned, S: Serialize + ?Sized>(
        &self,
        output: &mut Vec<u8>,
        value: &S,
    ) -> Result<()> {
        if self.verifies_all_values.load(Relaxed) {
            return Self::encode_verified::<T, S>(output, value).map(drop);
        }
        let start_offset = output.len();
        let mut misses = Misses::default();
        serialize::<IS_KEY>(
            output,
            &mut self.trusted_shapes.start_lookup(type_name::<S>(), &mut misses),
            value,
        )?;
        if misses.is_empty() {
            return Ok(());
        }
        output.truncate(start_offset);
        self.encode_with_new_shapes::<T, S>(output, value, &misses)
    }

    #[cold]
    fn encode_with_new_shapes<T: Serialize + DeserializeOwned, S: Serialize + ?Sized>(
        &self,
        output: &mut Vec<u8>,
        value: &S,
        misses: &Misses,
    ) -> Result<()> {
        let canonical = Self::encode_verified::<T, S>(output, value)?;
        // The fast path does not sort.
        let needs_sorting = IS_KEY && canonical.has_sorted;
        let is_trusted =
            !needs_sorting && self.analysis.is_data_independent::<T, IS_KEY>(value, &canonical.bytes)?;
        if !(is_trusted && self.trusted_shapes.insert_all(misses)) {
            self.verifies_all_values.store(true, Relaxed);
        }
        Ok(())
    }

    /// Appends `value` to `output` if it passes the round-trip check, and returns its canonical encoding.
    #[inline(never)]
    fn encode_verified<T: Serialize + DeserializeOwned, S: Serialize + ?Sized>(
        output: &mut Vec<u8>,
        value: &S,
    ) -> Result<CanonicalEncoding> {
        let canonical = CanonicalEncoding::new::<IS_KEY>(value, INITIAL_CAPACITY)?;
        canonical.verify::<T, IS_KEY>(type_name::<S>())?;
        if canonical.has_sorted && !IS_KEY {
            // A value keeps its order, which an `IndexMap` exposes.
            serialize::<IS_KEY>(output, &mut (), value)?;
        } else {
            output.extend_from_slice(&canonical.bytes);
        }
        Ok(canonical)
    }
}

#[cold]
fn describe_error(type_name: &str, error: &SerdeError) -> BoxError {
    format!("unsupported value of type {type_name}: {error}").into()
}
