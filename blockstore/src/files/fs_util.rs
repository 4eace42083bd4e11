//! File system operations that the writer and the layout share, and the permissions of what they create.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use croupier_transport::disk::{DiskError, StagedFile};

/// A shuffle service that runs as another user of the same group can read a map output.
pub(super) const OUTPUT_MODE: u32 = 0o640;
pub(super) const SPILL_MODE: u32 = 0o600;
/// If the umask allows it, that service can also remove files.
const DIRECTORY_MODE: u32 = 0o770;

/// Creates `path` and its missing ancestors, with no access for other users.
pub(crate) fn create_directories(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(DIRECTORY_MODE).create(path)
}

/// Creates a staged file in the directory of `target`, so that it can be renamed to `target`. Creates the
/// directory if it is missing.
pub(super) fn create_staged_file(target: &Path, mode: u32) -> Result<StagedFile, DiskError> {
    let directory = target.parent().unwrap_or(target);
    match StagedFile::create_in(directory, mode) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            create_directories(directory).map_err(DiskError::wrap("create", directory))?;
            StagedFile::create_in(directory, mode)
        }
        result => result,
    }
}

/// Converts a "not found" error into `None`.
pub(crate) fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
