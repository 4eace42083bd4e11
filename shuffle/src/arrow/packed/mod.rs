//! The packed encoding of Arrow columns. `docs/arrow.md` specifies its bytes.
//!
//! A writer converts each column to narrow integers, bitmaps and dictionary references as rows arrive. It
//! then sorts one column at a time by partition, and writes each partition's rows as chunks. A reader decodes
//! several chunks directly into the arrays of one batch.
//!
//! Sorting takes `ranks`: for each value in insertion order, its index in the sorted order.

mod bitmap;
mod bytes;
mod chunk;
mod column;
mod decode;
mod decode_bytes;
mod integers;
mod interner;
mod packing;
mod store;
mod types;

pub(super) use bytes::Scratch;
pub(super) use chunk::{Chunk, ChunkAssembler, ChunkWriter, MAGIC, SECTION_COUNT};
pub(super) use column::{ColumnBuffer, SortedColumn};
pub(super) use decode::decode_columns;
pub(super) use types::{Footprint, hash_field_types, is_packable, measure_rows};
