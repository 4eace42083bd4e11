//! The record formats. Each supplies a write buffer, its writer's `write` methods, and a batch decoder.
//!
//! A value of a format type is the write buffer of one map task. That gives each format its own statically
//! dispatched buffer, while `Format` stays a public trait with no hidden items.

mod factory;
mod opaque;
mod pairs;
mod record;
mod rows;
mod typed;

pub(crate) use factory::FormatFactory;
pub use factory::{ByteKeys, Format};
pub use opaque::Opaque;
pub(crate) use opaque::OpaqueFactory;
pub use pairs::{PairBatch, Pairs};
pub(crate) use record::RecordFactory;
pub use rows::{RowBatch, Rows};
pub use typed::Typed;
