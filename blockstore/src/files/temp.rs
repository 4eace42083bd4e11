//! Spill files.

use std::path::Path;

use croupier_transport::disk::{DiskError, StagedFile};

use super::fs_util::{SPILL_MODE, create_staged_file};
use super::layout::LocalDirs;

/// An append-only file in an executor's directories that only its owner can read, and that is deleted on drop.
///
/// [`LocalDirs::sweep`] deletes one that a killed process left. Every method blocks the thread.
#[derive(Debug)]
pub struct TempFile(StagedFile);

impl TempFile {
    /// Creates an empty file in a random subdirectory of `dirs`.
    ///
    /// # Errors
    /// If the file cannot be created.
    pub fn new(dirs: &LocalDirs) -> Result<Self, DiskError> {
        create_staged_file(&dirs.path(fastrand::u64(..)), SPILL_MODE).map(Self)
    }

    /// The file's path.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// The number of bytes appended so far.
    pub fn position(&self) -> u64 {
        self.0.position()
    }

    /// Writes `bytes` at the end of the file.
    ///
    /// # Errors
    /// If the write fails, for example because the disk is full.
    pub fn append(&mut self, bytes: &[u8]) -> Result<(), DiskError> {
        self.0.append(bytes)
    }

    /// Fills `buffer` with the bytes at `offset`.
    ///
    /// # Errors
    /// If the read fails, or the file ends before `buffer` is full.
    pub fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> Result<(), DiskError> {
        self.0.read_exact_at(buffer, offset)
    }
}
