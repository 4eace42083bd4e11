//! The error type of the registry.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use croupier_transport::PeerText;
use croupier_transport::disk::DiskError;

/// An error from opening or using an [`ExecutorRegistry`](super::ExecutorRegistry).
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RegistryError {
    /// The list of roots is empty.
    #[error("at least one root is required")]
    NoRoots,
    /// A disk operation failed.
    #[error("cannot {action} {path:?}: {error}")]
    Io {
        /// The operation, as it completes "cannot ... `path`".
        action: &'static str,
        /// The file or directory of the operation.
        path: PathBuf,
        /// The underlying error.
        error: Arc<io::Error>,
    },
    /// Another registry holds the lock on this state directory.
    #[error("the state directory {0:?} is in use by another service")]
    StateInUse(PathBuf),
    /// This state file is corrupt and contains no valid record.
    #[error("the state file {0:?} is corrupt and has no valid record; move it to start without it")]
    StateDamaged(PathBuf),
    /// The state file was written by a later release.
    #[error("the state file {path:?} has format version {version}, which needs a later release of croupier")]
    StateVersion {
        /// The state file.
        path: PathBuf,
        /// Its format version.
        version: u32,
    },
    /// This directory is not beneath any root.
    #[error("{0:?} is not beneath any root of this service")]
    OutsideRoots(PathBuf),
    /// This directory is a state directory of the registry, or is inside one.
    #[error("{0:?} is the service's own state directory")]
    StateDir(PathBuf),
    /// Another application has registered this directory, an ancestor of it or a descendant of it.
    #[error("{0:?} overlaps a directory of another application, which must be removed first")]
    Claimed(PathBuf),
    /// The rule of [`restrict_directories`](super::ExecutorRegistry::restrict_directories) rejects this directory.
    #[error("{0:?} is not in the application's own directory")]
    ForeignDirectory(PathBuf),
    /// A registration exceeds a limit.
    #[error("{what} is over the limit of {limit}")]
    Limit {
        /// The limited quantity.
        what: &'static str,
        /// Its maximum value.
        limit: usize,
    },
    /// No executor of this application is registered.
    #[error("application \"{}\" is not registered", PeerText(.0))]
    UnknownApp(String),
}

impl RegistryError {
    /// Returns the kind of the underlying I/O error, if there is one.
    pub(super) fn io_kind(&self) -> Option<io::ErrorKind> {
        match self {
            Self::Io { error, .. } => Some(error.kind()),
            _ => None,
        }
    }
}

impl From<DiskError> for RegistryError {
    fn from(error: DiskError) -> Self {
        Self::Io { action: error.action(), path: error.path().to_owned(), error: error.io_error().clone() }
    }
}

/// Returns a function for `map_err` that reports the failure of `action` on `path`.
pub(super) fn to_registry_error(
    action: &'static str,
    path: &Path,
) -> impl FnOnce(io::Error) -> RegistryError {
    move |error| DiskError::new(action, path, error).into()
}

/// Fails if `value`, which `quantity` describes, exceeds `limit`.
pub(super) fn check_limit(quantity: &'static str, value: usize, limit: usize) -> Result<(), RegistryError> {
    if value > limit { Err(RegistryError::Limit { what: quantity, limit }) } else { Ok(()) }
}
