//! The Arrow format. A shuffle block decompresses to packed chunks, or to a standard IPC stream.

mod async_writer;
mod batches;
mod buffer;
mod columns;
mod dictionary;
mod encode;
mod format;
mod gather;
mod hash;
mod ipc;
mod join;
mod layout;
mod packed;
mod read;
mod size;
mod stage;
mod statistics;
mod trim;
mod unpacked;

pub(crate) use columns::Columns;
pub(crate) use format::ArrowFactory;
pub use format::{Arrow, ArrowEncoding};
pub(crate) use read::PIECE_SIZE;
