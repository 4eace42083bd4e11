//! Named temporary files. [`Spool`](super::Spool) is the anonymous kind.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, linkat};
use tempfile::NamedTempFile;

use super::error::DiskError;
use super::fault::{self, Operation};

const PREFIX: &str = "temp_croupier_";
const RANDOM_SUFFIX_LEN: usize = 16;

/// An append-only temporary file that is deleted on drop, unless it is renamed to its final path first.
///
/// The file is locked while this value exists, so [`remove_if_abandoned`](Self::remove_if_abandoned) can
/// distinguish it from one that a killed process left. Every method blocks the thread.
///
/// ```
/// use croupier_transport::disk::StagedFile;
///
/// # let directory = tempfile::tempdir()?;
/// let mut file = StagedFile::create_in(directory.path(), 0o600)?;
/// file.append(b"all or nothing")?;
/// file.persist(&directory.path().join("result"))?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
pub struct StagedFile {
    file: NamedTempFile,
    len: u64,
}

impl StagedFile {
    /// Creates an empty file in `directory`, with the permission bits `mode` less the process's umask.
    ///
    /// # Errors
    /// If the file cannot be created or locked.
    pub fn create_in(directory: &Path, mode: u32) -> Result<Self, DiskError> {
        Self::create_locked(directory, |path| {
            fault::check(Operation::Create, path)?;
            OpenOptions::new().read(true).write(true).create_new(true).mode(mode).open(path)
        })
    }

    /// Links the anonymous file `source` into `directory`, which must be on the same file system.
    pub(crate) fn link_in(directory: &Path, source: &File) -> Result<Self, DiskError> {
        let source_path = format!("/proc/self/fd/{}", source.as_raw_fd());
        Self::create_locked(directory, |path| {
            linkat(CWD, &source_path, CWD, path, AtFlags::SYMLINK_FOLLOW)?;
            File::open(path).inspect_err(|_| drop(fs::remove_file(path)))
        })
    }

    fn create_locked(directory: &Path, open: impl Fn(&Path) -> io::Result<File>) -> Result<Self, DiskError> {
        let mut builder = tempfile::Builder::new();
        builder.prefix(PREFIX).rand_bytes(RANDOM_SUFFIX_LEN);
        loop {
            let file =
                builder.make_in(directory, &open).map_err(DiskError::wrap("create a file in", directory))?;
            let metadata = file.as_file().lock().and_then(|()| file.as_file().metadata());
            let metadata = metadata.map_err(DiskError::wrap("lock", file.path()))?;
            // Another process may have removed the file as abandoned before it was locked.
            if metadata.nlink() > 0 {
                return Ok(Self { file, len: metadata.len() });
            }
        }
    }

    /// Deletes `path` if it is a staged file that no process holds. Returns whether it was deleted.
    pub fn remove_if_abandoned(path: &Path) -> bool {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(PREFIX.as_bytes()))
            && File::open(path).is_ok_and(|file| file.try_lock().is_ok() && fs::remove_file(path).is_ok())
    }

    /// The temporary path.
    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// The open file, for operations such as `sync_data`.
    pub fn as_file(&self) -> &File {
        self.file.as_file()
    }

    /// The number of bytes appended so far.
    pub fn position(&self) -> u64 {
        self.len
    }

    /// Writes `bytes` at the end of the file.
    ///
    /// # Errors
    /// If the write fails, for example because the disk is full.
    pub fn append(&mut self, bytes: &[u8]) -> Result<(), DiskError> {
        fault::check(Operation::Write(bytes.len() as u64), self.path())
            .and_then(|()| self.as_file().write_all_at(bytes, self.len))
            .map_err(DiskError::wrap("write", self.path()))?;
        self.len += bytes.len() as u64;
        Ok(())
    }

    /// Fills `buffer` with the bytes at `offset`.
    ///
    /// # Errors
    /// If the read fails, or the file ends before `buffer` is full.
    pub fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> Result<(), DiskError> {
        fault::check(Operation::Read, self.path())
            .and_then(|()| self.as_file().read_exact_at(buffer, offset))
            .map_err(DiskError::wrap("read", self.path()))
    }

    /// Renames the file to `target`, replacing any file there, and returns it still open. Does not sync.
    ///
    /// # Errors
    /// If the rename fails. The temporary file is then deleted.
    pub fn persist(self, target: &Path) -> Result<File, DiskError> {
        fault::check(Operation::Rename, target)
            .and_then(|()| Ok(self.file.persist(target)?))
            .map_err(DiskError::wrap("commit", target))
    }
}
