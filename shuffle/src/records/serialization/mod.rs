//! Serde values in postcard's wire format, checked so that they decode to what was encoded.
//!
//! Postcard stores no names or types, so a `Deserialize` that does not mirror its `Serialize` returns wrong
//! values without an error. The `encoder` module rejects such values:
//!
//! 1. While it serializes, it looks up each struct, variant, option and collection in a cache of trusted
//!    shapes (`shape_cache`). If all are there, the value needs no other check.
//! 2. Otherwise it decodes the bytes, encodes the result and compares the two (`round_trip`).
//! 3. If both sides of the type are derived or serde's own, and agree (`analysis`), the result of step 2 does
//!    not depend on the data, and the new shapes are cached. Any other type takes step 2 for every value.

mod analysis;
mod deserializer;
mod encoder;
mod error;
mod round_trip;
mod serializer;
mod shape;
mod shape_cache;
mod type_names;

pub(crate) use deserializer::decode;
pub(crate) use encoder::{KeyEncoder, ValueEncoder};
