//! Spark's shuffle files: their paths, their contents, and how they are committed.
//!
//! A map output is three files. The data file contains the partitions in order, the [`Index`] has the offset
//! of each, and the [`Checksums`] cover their stored bytes. [`LocalDirs`] maps each [`FileName`] to a path,
//! and a [`MapOutputWriter`] commits all three files atomically.

mod checksum;
mod commit;
mod fs_util;
mod index;
mod layout;
mod name;
mod temp;
mod writer;

pub use checksum::{ChecksumAlgorithm, ChecksumError, Checksummer, Checksums};
pub use commit::CommittedOutput;
pub(crate) use commit::get_commit_count;
pub use croupier_transport::disk::DiskError;
pub(crate) use fs_util::{create_directories, ignore_not_found};
pub use index::{Index, IndexError, MAX_PARTITIONS};
pub use layout::{LayoutError, LocalDirs};
pub use name::{FileName, ParseFileNameError};
pub use temp::TempFile;
pub use writer::MapOutputWriter;
