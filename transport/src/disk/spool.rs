//! Anonymous temporary files. [`StagedFile`](super::StagedFile) is the named kind.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::error::DiskError;
use super::fault::{self, Operation};
use super::file::DiskFile;
use super::scheduler::Disk;
use super::segment::FileSegment;

/// A temporary file that stores received bodies one after another. Clones share the file.
///
/// The file is created on first use and has no name. It is deleted with the last clone and the last buffer
/// that refers to it, even if the process is killed.
#[derive(Clone, Debug)]
pub struct Spool(Arc<SpoolState>);

#[derive(Debug)]
struct SpoolState {
    directory: PathBuf,
    /// Locked only by jobs of `disk`.
    file: Mutex<Option<Arc<DiskFile>>>,
    disk: Disk,
    allocated_len: AtomicU64,
}

impl Spool {
    /// Creates a spool in `directory`, which must exist.
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        let directory = directory.into();
        let disk = Disk::default();
        Self(Arc::new(SpoolState { directory, file: Mutex::new(None), disk, allocated_len: 0.into() }))
    }

    /// Allocates a segment of `len` bytes for one body.
    pub(crate) async fn allocate(&self, len: u64) -> Result<FileSegment, DiskError> {
        let state = self.0.clone();
        let segment = self.0.disk.run(move || state.allocate(len)).await;
        segment.map_err(DiskError::wrap("create a file in", &self.0.directory))
    }
}

impl SpoolState {
    fn allocate(&self, len: u64) -> io::Result<FileSegment> {
        let file = match &mut *self.file.lock() {
            Some(file) => file.clone(),
            none => none.insert(create_file(&self.directory, self.disk.clone())?).clone(),
        };
        let grow = |end: u64| end.checked_add(len).filter(|&end| i64::try_from(end).is_ok());
        let offset = self.allocated_len.try_update(Ordering::Relaxed, Ordering::Relaxed, grow);
        Ok(FileSegment::new(file, offset.or(Err(io::ErrorKind::FileTooLarge))?, len))
    }
}

fn create_file(directory: &Path, disk: Disk) -> io::Result<Arc<DiskFile>> {
    fault::check(Operation::Create, directory)?;
    Ok(Arc::new(DiskFile::new(tempfile::tempfile_in(directory)?, directory.to_owned(), disk)))
}
