//! Records: their framing, aggregation and order.
//!
//! Inside the crate a record is always a key and a value in bytes, so its memory use is known exactly. Each
//! format converts between these and the caller's records.

mod aggregate;
mod framing;
mod order;
mod piece;
mod serialization;
mod sort_key;
mod typed;

pub(crate) use aggregate::{Aggregation, Combiner, InputKind, Reduce};
pub use aggregate::{Aggregator, Values};
pub(crate) use framing::{Framing, Record};
pub use order::{ByteOrder, KeyOrder};
pub use piece::Piece;
pub(crate) use serialization::{KeyEncoder, decode};
pub use sort_key::SortKey;
pub(crate) use sort_key::TypedOrder;
pub use typed::{EncodesAs, Serializable};
pub(crate) use typed::{RecordEncoder, create_aggregator};
