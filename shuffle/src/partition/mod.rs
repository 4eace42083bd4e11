//! Assignment of keys to partitions.

mod hash;
mod murmur3;
mod partitioner;
mod range;
mod sql;

pub use hash::HashPartitioner;
pub use murmur3::Murmur3;
pub use partitioner::Partitioner;
pub use range::RangePartitioner;
pub use sql::{SqlColumn, SqlPartitioner};
