//! Spilling to disk when records exceed a task's memory. Shared by all writers and by the sorting reader.

mod concatenation;
mod encoder;
mod file;
mod spiller;

pub(crate) use encoder::{BlockEncoder, BlockSink};
pub(crate) use file::RunReader;
pub(crate) use spiller::{RecordBuffer, Spillable, Spiller};
