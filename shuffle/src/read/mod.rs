//! The reduce side: fetching, verifying, decompressing, and optionally combining and sorting.
//!
//! A [`ReadPlan`] lists the blocks. A `Pipeline` converts them to batches synchronously, and returns when it
//! needs a block that has not arrived. The `Driver` runs the pipeline on a blocking thread, and awaits blocks
//! without one.

mod block;
mod context;
mod driver;
mod pieces;
mod pipeline;
mod plan;
mod reader;
mod sorted;

pub(crate) use context::ReadContext;
#[cfg(feature = "arrow")]
pub(crate) use pipeline::DecoderMetrics;
pub(crate) use pipeline::{BatchDecoder, PieceDecoder};
pub use plan::ReadPlan;
pub use reader::ShuffleReader;
