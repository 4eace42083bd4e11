//! Opens an executor's files, each on a thread that may wait for that file's disk.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use croupier_transport::Failure;
use croupier_transport::disk::{Disk, DiskError, DiskFile};

use super::cache::OutputCache;
use super::descriptors::DescriptorShare;
use super::open::{Wait, is_exhausted, open_without_links};
use super::output::OutputKey;
use super::version::FileVersion;
use crate::files::LocalDirs;

const DESCRIPTOR_RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// For 30 seconds. The request then closes its connection, whose other responses may be holding the descriptors.
const MAX_DESCRIPTOR_RETRIES: u32 = 1500;

#[derive(Debug)]
pub(crate) struct ExecutorFiles {
    pub(crate) dirs: LocalDirs,
    pub(super) cache: OutputCache,
    /// The executor's part of each [`OutputKey`].
    pub(super) key: u64,
    /// One for each directory.
    pub(crate) disks: Vec<Disk>,
    descriptors: Arc<DescriptorShare>,
}

/// The disk that the current thread works for. A thread never waits for any other, so that a hung disk cannot take
/// the threads of a healthy one, or a network thread.
#[derive(Clone, Copy)]
pub(crate) enum Thread<'a> {
    Network,
    Worker(&'a Disk),
}

/// Why a step did not complete.
pub(crate) enum StepError {
    /// It must be repeated as a job of this disk.
    WouldBlock(Disk),
    /// It must be repeated when the application has closed other files.
    NoDescriptor,
    Disk(DiskError),
}

impl From<DiskError> for StepError {
    fn from(error: DiskError) -> Self {
        Self::Disk(error)
    }
}

impl Thread<'_> {
    pub(super) fn may_wait_for(self, disk: &Disk) -> bool {
        matches!(self, Self::Worker(own_disk) if own_disk.is_same_disk(disk))
    }

    /// Fills `buffer` with the bytes of `file` at `offset`.
    pub(crate) fn read(self, file: &DiskFile, buffer: &mut [u8], offset: u64) -> Result<(), StepError> {
        if self.may_wait_for(file.disk()) {
            Ok(file.read_exact_at(buffer, offset).map_err(DiskError::wrap("read", file.path()))?)
        } else if file.try_read_exact_at(buffer, offset) {
            Ok(())
        } else {
            Err(StepError::WouldBlock(file.disk().clone()))
        }
    }
}

impl ExecutorFiles {
    /// `dirs` must have canonical paths, and `disks` the disk of each. Does no I/O.
    pub(crate) fn new(application: &str, dirs: LocalDirs, disks: Vec<Disk>, cache: &OutputCache) -> Self {
        Self {
            dirs,
            cache: cache.clone(),
            key: cache.allocate_executor_key(),
            disks: disks.into_iter().map(|disk| disk.for_application(application)).collect(),
            descriptors: cache.descriptors().get_share(application),
        }
    }

    /// Returns the files in `dirs`, which are on the same disks as these.
    pub(super) fn with_dirs(&self, dirs: LocalDirs) -> Self {
        Self {
            dirs,
            cache: self.cache.clone(),
            key: self.cache.allocate_executor_key(),
            disks: self.disks.clone(),
            descriptors: self.descriptors.clone(),
        }
    }

    pub(super) fn get_output_key(&self, shuffle: u32, map: u64) -> OutputKey {
        OutputKey { executor: self.key, shuffle, map }
    }

    pub(crate) fn locate(&self, name: impl Display) -> (PathBuf, &Disk) {
        let (dir_index, relative_path) = self.dirs.locate(name);
        (self.dirs.dirs()[dir_index].join(relative_path), &self.disks[dir_index])
    }

    /// Opens a file that is closed before the step returns. The number of threads bounds such files.
    pub(crate) fn open(
        &self,
        name: impl Display,
        thread: Thread<'_>,
    ) -> Result<(DiskFile, FileVersion), StepError> {
        let (path, disk) = self.locate(name);
        let wait = if thread.may_wait_for(disk) { Wait::Yes } else { Wait::No };
        if wait == Wait::No && !disk.is_known_local() {
            return Err(StepError::WouldBlock(disk.clone()));
        }
        match open_without_links(&path, wait).and_then(|file| Ok((FileVersion::read(&file)?, file))) {
            Ok((version, file)) => {
                if wait == Wait::Yes {
                    disk.identify_file_system(&file);
                }
                Ok((DiskFile::new(file, path, disk.clone()).with_len(version.len), version))
            }
            Err(_) if wait == Wait::No => Err(StepError::WouldBlock(disk.clone())),
            Err(error) => Err(DiskError::new("read", &path, error).into()),
        }
    }

    /// Opens a file that blocks will refer to, within the descriptor budget.
    pub(crate) fn open_shared(
        &self,
        name: impl Display,
        thread: Thread<'_>,
    ) -> Result<(Arc<DiskFile>, FileVersion), StepError> {
        let permit = self.descriptors.try_acquire().ok_or(StepError::NoDescriptor)?;
        let (file, version) = self.open(name, thread)?;
        Ok((Arc::new(file.with_guard(permit).with_mapped_sends()), version))
    }

    /// Repeats `step`, first as a job of the disk of the file `name` and then of each disk that it must wait for,
    /// until it completes.
    pub(crate) async fn run_steps<T: Send + 'static>(
        self: Arc<Self>,
        name: impl Display,
        mut step: impl FnMut(&Self, Thread<'_>) -> Result<T, StepError> + Send + 'static,
    ) -> Result<T, Failure> {
        let mut disk = self.locate(&name).1.clone();
        let mut retry_count = 0;
        loop {
            let files = self.clone();
            let job_disk = disk.clone();
            let job = move || Ok((step(&files, Thread::Worker(&job_disk)), step));
            let result;
            (result, step) =
                disk.run_read(job).await.map_err(|error| Failure::Disconnect(error.to_string()))?;
            match result {
                Ok(value) => return Ok(value),
                Err(StepError::WouldBlock(next_disk)) => {
                    disk = next_disk;
                    continue;
                }
                Err(StepError::Disk(error)) if !is_exhausted(error.io_error()) => {
                    disk.count_read_error(error.io_error());
                    return Err(Failure::Refuse(io::Error::from(error).to_string()));
                }
                // Spark's client retries after a disconnection, and never after a failure reply.
                Err(_) if retry_count == MAX_DESCRIPTOR_RETRIES => {
                    return Err(Failure::Disconnect(format!(
                        "cannot open {name}: no file descriptor is available"
                    )));
                }
                Err(StepError::Disk(_) | StepError::NoDescriptor) => retry_count += 1,
            }
            self.cache.close_all();
            tokio::time::sleep(DESCRIPTOR_RETRY_INTERVAL).await;
        }
    }
}

/// The error for a file at `path` whose contents are invalid for `reason`.
pub(crate) fn to_invalid_data(path: &Path, reason: impl ToString) -> StepError {
    DiskError::new("read", path, io::Error::new(io::ErrorKind::InvalidData, reason.to_string())).into()
}
