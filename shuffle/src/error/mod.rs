//! Error types, with variants grouped by how the caller recovers.

pub(crate) mod fetch;
pub(crate) mod tracker;

use std::io;

use croupier_blockstore::files::DiskError;
use fetch::FetchError;
use tracker::TrackerError;

/// An error from a user-defined partitioner or aggregator.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

pub(crate) type Result<T, E = ShuffleError> = std::result::Result<T, E>;

/// The error of registering, writing or reading a shuffle.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ShuffleError {
    /// An argument or a setting is invalid. A retry cannot succeed.
    #[error("{0}")]
    Invalid(String),
    /// A record could not be encoded, decoded, partitioned or combined.
    #[error("cannot {action} a record")]
    Record {
        /// The operation that failed: `encode`, `decode`, `partition` or `combine`.
        action: &'static str,
        /// The cause.
        source: BoxError,
    },
    /// The task's disk is full or failing, or a spill file is corrupt. Run the task again.
    #[error(transparent)]
    Disk(#[from] DiskError),
    /// The compressor failed to allocate memory.
    #[error("cannot compress a block")]
    Compress(#[source] io::Error),
    /// The operating system did not allocate memory that the pool had granted.
    #[error("cannot allocate memory for records")]
    Memory(#[source] io::Error),
    /// A block could not be fetched, or is corrupt. [`FetchError::remedy`] tells how to recover.
    #[error(transparent)]
    Fetch(#[from] FetchError),
    /// A map has no registered output, or the tracker request failed.
    #[error(transparent)]
    Tracker(#[from] TrackerError),
    /// The block server could not start.
    #[error("cannot start the block server")]
    Listen(#[source] io::Error),
    /// An earlier error discarded the writer's records, so the writer can only be dropped.
    #[error("the writer has already failed")]
    Poisoned,
    /// The runtime of a reader or an async writer shut down.
    #[error("the task was cancelled")]
    Cancelled,
}

impl ShuffleError {
    /// Returns a `map_err` adapter that wraps its argument in [`Self::Record`] with `action`.
    pub(crate) fn record<E: Into<BoxError>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::Record { action, source: source.into() }
    }
}

/// Creates the [`io::ErrorKind::InvalidData`] error that reports corrupt bytes.
pub(crate) fn corrupt(cause: impl Into<BoxError>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}
