//! Records of serde types, and their aggregation.

use std::marker::PhantomData;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::aggregate::{Aggregator, Values};
use super::framing::Record;
use super::serialization::{KeyEncoder, ValueEncoder, decode};
use crate::error::{BoxError, Result, ShuffleError};

/// The bound on [`Typed`](crate::Typed) keys, values and combiners. Every owned serde type implements it.
///
/// Records are stored in [postcard](https://docs.rs/postcard)'s format, which has no field names or type
/// tags. A writer rejects a record that would not be read back unchanged, for example one with:
///
/// - an internally tagged or untagged enum, a flattened field or a `serde_json::Value`;
/// - a field that is omitted on one side only, or a variant that follows a skipped one;
/// - a conversion on one side that the other does not reverse;
/// - more than 512 levels of nesting.
///
/// Data that `Serialize` never emits, such as a `#[serde(skip)]` field, is not stored and cannot be checked.
/// Serde does not reveal which field of a tuple struct or variant is skipped. If one of three or more fields has
/// `skip_serializing` and another `skip_deserializing`, that can go undetected, for example inside a set.
///
/// Derived types are checked once for each variant. A type with custom serde code is decoded and encoded
/// again for every record that is written, which is slower.
///
/// Keys are partitioned and combined by their encoding. So that equal keys have equal bytes, hash sets and
/// hash maps in a key are sorted, -0.0 is stored as 0.0, and all NaNs as one NaN. A custom `PartialEq` is not
/// consulted.
pub trait Serializable: Serialize + DeserializeOwned + Send + 'static {}

impl<T: Serialize + DeserializeOwned + Send + 'static> Serializable for T {}

/// A type that encodes exactly as `T` does, so that a writer can take `&str` for `String`. A writer rejects a
/// value that does not. With an implementation from another crate, it decodes every record to check that.
pub trait EncodesAs<T>: Serialize {}

impl<T: Serialize> EncodesAs<T> for T {}

impl EncodesAs<String> for str {}

impl<T: Serialize> EncodesAs<Vec<T>> for [T] {}

/// Encodes the records of one writer.
#[derive(Default)]
pub(crate) struct RecordEncoder {
    buffer: Vec<u8>,
    key_encoder: KeyEncoder,
    value_encoder: ValueEncoder,
}

impl RecordEncoder {
    /// Encodes `key` and `value`. Every call must use the same `K` and `V`.
    #[inline]
    pub(crate) fn encode<K: Serializable, V: Serializable>(
        &mut self,
        key: &(impl EncodesAs<K> + ?Sized),
        value: &(impl EncodesAs<V> + ?Sized),
    ) -> Result<Record<'_>> {
        self.buffer.clear();
        self.key_encoder.encode::<K, _>(&mut self.buffer, key).map_err(ShuffleError::record("encode"))?;
        let key_len = self.buffer.len();
        self.value_encoder.encode::<V, _>(&mut self.buffer, value).map_err(ShuffleError::record("encode"))?;
        let (key, value) = self.buffer.split_at(key_len);
        Ok(Record { key, value })
    }
}

/// Creates an aggregator of encoded values and combiners from functions of decoded ones.
pub(crate) fn create_aggregator<V: Serializable, C: Serializable>(
    create: impl Fn(V) -> C + Send + Sync + 'static,
    merge_value: impl Fn(C, V) -> C + Send + Sync + 'static,
    merge_combiners: impl Fn(C, C) -> C + Send + Sync + 'static,
) -> impl Aggregator {
    TypedAggregator {
        create,
        merge_value,
        merge_combiners,
        encoder: ValueEncoder::default(),
        types: PhantomData,
    }
}

struct TypedAggregator<V, C, F, G, H> {
    create: F,
    merge_value: G,
    merge_combiners: H,
    encoder: ValueEncoder,
    types: PhantomData<fn(V) -> C>,
}

impl<V: Serializable, C: Serializable, F, G, H> Aggregator for TypedAggregator<V, C, F, G, H>
where
    F: Fn(V) -> C + Send + Sync + 'static,
    G: Fn(C, V) -> C + Send + Sync + 'static,
    H: Fn(C, C) -> C + Send + Sync + 'static,
{
    fn create(&self, combiner: &mut Vec<u8>, value: &[u8]) -> Result<(), BoxError> {
        self.encoder.encode::<C, C>(combiner, &(self.create)(decode(value)?))
    }

    fn merge_values(&self, combiner: &mut Vec<u8>, values: Values<'_>) -> Result<(), BoxError> {
        merge_inputs(&self.encoder, combiner, values, &self.merge_value)
    }

    fn merge_combiners(&self, combiner: &mut Vec<u8>, others: Values<'_>) -> Result<(), BoxError> {
        merge_inputs(&self.encoder, combiner, others, &self.merge_combiners)
    }
}

/// Decodes `combiner` once, merges all `inputs` into it, and encodes the result.
#[inline]
fn merge_inputs<C: Serializable, T: Serializable>(
    encoder: &ValueEncoder,
    combiner: &mut Vec<u8>,
    inputs: Values<'_>,
    merge: impl Fn(C, T) -> C,
) -> Result<(), BoxError> {
    let mut merged = decode(combiner)?;
    for input in inputs {
        merged = merge(merged, decode(input)?);
    }
    combiner.clear();
    encoder.encode::<C, C>(combiner, &merged)
}
