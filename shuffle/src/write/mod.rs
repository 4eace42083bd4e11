//! The map side: one map task over any buffer, and the buffers that formats are built from.

mod async_writer;
mod blocks;
mod bypass;
mod choice;
mod context;
mod output;
mod records;
mod serialized;
mod slabs;
mod task;
mod writer;

pub use async_writer::AsyncShuffleWriter;
pub(crate) use bypass::BypassBuffer;
pub use choice::{WriterChoice, WriterKind};
pub(crate) use context::{MapAttempt, WriteContext};
pub(crate) use records::RecordWriteBuffer;
pub use task::MapOutput;
pub(crate) use task::{MapTask, WriteBuffer};
pub use writer::ShuffleWriter;
#[cfg(feature = "arrow")]
pub(crate) use {blocks::BlockBuffer, serialized::convert_counts_to_offsets};
