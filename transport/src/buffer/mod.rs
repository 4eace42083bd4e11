//! Message bodies, their destinations, and reusable buffers.

mod managed;
mod placement;
mod pool;
mod skew;
mod staging;

pub use managed::{BufferReader, ManagedBuffer};
pub use placement::{Placement, Placer};
pub(crate) use pool::{BufferPool, PooledBuffer};
pub(crate) use skew::{MAX_SLOW_DISTANCE, is_slow_copy};
pub(crate) use staging::Staging;
