//! One state directory and its append-only state file.
//!
//! The file is modified only while it is exactly as this process last read or wrote it. Between operations no
//! descriptor stays open, except an optional lock, so that the disk can be unmounted.

use std::fs::{self, DirBuilder, File, Metadata, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use croupier_transport::disk::StagedFile;
use croupier_transport::disk::fault::{self, Operation};
use parking_lot::{Mutex, MutexGuard};

use super::config::MAX_STATE_LEN;
use super::error::{RegistryError, to_registry_error};
use super::record::{self, Contents};
use crate::files::ignore_not_found;

const FILE_NAME: &str = "executors.log";
/// A process that was just killed may hold the lock briefly.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// The file is compacted when it exceeds twice the length of its live records by this many bytes.
const COMPACTION_MARGIN: u64 = 256 << 10;
/// No release writes a longer file.
const MAX_FILE_LEN: u64 = 4 * MAX_STATE_LEN as u64;

/// Identifies the contents of a file: replacing or writing the file changes it.
#[derive(Clone, Copy, PartialEq, Eq)]
struct FileVersion {
    identity: (u64, u64),
    len: u64,
    modified_at: SystemTime,
}

impl FileVersion {
    fn new(metadata: &Metadata) -> Self {
        let modified_at = metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH);
        Self { identity: get_identity(metadata), len: metadata.len(), modified_at }
    }
}

/// A state file that has been read.
pub(super) struct StoredState<'a> {
    pub(super) contents: Contents,
    pub(super) modified_at: SystemTime,
    /// Whether it differs from the file that this process last read or wrote.
    pub(super) is_foreign: bool,
    _parse_guard: MutexGuard<'a, ()>,
}

/// How a journal treats its directory.
#[derive(Clone, Copy)]
pub(super) struct JournalOptions {
    /// Holds the lock between operations, which excludes a second service for the life of this one.
    pub(super) retains_lock: bool,
    /// Creates missing ancestors of the directory, until it has been opened once.
    pub(super) creates_parents: bool,
}

/// Every method blocks the thread.
pub(super) struct Journal {
    directory: PathBuf,
    path: PathBuf,
    options: JournalOptions,
    retained_lock: Option<Arc<File>>,
    /// The file as last read or written, or `None` if it did not exist.
    version: Option<FileVersion>,
    /// Counts reads of the file, each of which invalidates a compaction in progress.
    read_count: u64,
    /// The file has corrupt ranges, or a failed sync may have lost written pages.
    needs_rewrite: bool,
    needs_file_sync: bool,
    needs_directory_sync: bool,
}

impl Journal {
    /// Performs no I/O.
    pub(super) fn new(directory: PathBuf, options: JournalOptions) -> Self {
        Self {
            path: directory.join(FILE_NAME),
            directory,
            options,
            retained_lock: None,
            version: None,
            read_count: 0,
            needs_rewrite: false,
            needs_file_sync: false,
            needs_directory_sync: false,
        }
    }

    /// Locks the directory, creating it if necessary. Hold the result while reading or modifying the file.
    ///
    /// The lock is on the directory itself, which also keeps `systemd-tmpfiles` from cleaning it.
    pub(super) fn lock_directory(&mut self) -> Result<Arc<File>, RegistryError> {
        let retained_lock = self.retained_lock.take().filter(|lock| is_open_at(lock, &self.directory));
        let lock = match retained_lock {
            Some(lock) => lock,
            None => Arc::new(open_locked_directory(&self.directory, self.options.creates_parents)?),
        };
        // From now on a missing parent is a missing disk, and a new directory would obstruct its return.
        self.options.creates_parents = false;
        self.retained_lock = self.options.retains_lock.then(|| lock.clone());
        Ok(lock)
    }

    /// Returns whether the file was created, replaced, modified or deleted since it was last read or written.
    pub(super) fn is_changed(&self) -> Result<bool, RegistryError> {
        let metadata = ignore_not_found(self.path.metadata());
        let metadata = metadata.map_err(to_registry_error("read the state file", &self.path))?;
        Ok(metadata.as_ref().map(FileVersion::new) != self.version)
    }

    /// Reads and parses the file. Returns `None` if it does not exist. The result holds `parse_lock`, which
    /// is never held during I/O.
    ///
    /// After an error the file counts as changed, so a file that cannot be parsed is never modified.
    pub(super) fn read_file<'a>(
        &mut self,
        parse_lock: &'a Mutex<()>,
    ) -> Result<Option<StoredState<'a>>, RegistryError> {
        self.read_count += 1;
        let result = ignore_not_found(read_with_version(&self.path));
        let Some((bytes, version)) = result.map_err(to_registry_error("read the state file", &self.path))?
        else {
            if self.version.take().is_some() {
                tracing::warn!(path = ?self.path, "the state file has disappeared, and is written again");
            }
            return Ok(None);
        };
        let mut parse_guard = parse_lock.lock();
        let contents = record::parse_file(&bytes);
        if let Some(version) = contents.version.filter(|&version| version > record::FORMAT_VERSION) {
            return Err(RegistryError::StateVersion { path: self.path.clone(), version });
        }
        if contents.version.is_none() || contents.corrupt_len > 0 {
            if contents.record_count == 0 && !contents.is_only_truncated {
                return Err(RegistryError::StateDamaged(self.path.clone()));
            }
            MutexGuard::unlocked(&mut parse_guard, || self.report_corruption(&contents, &bytes));
            self.needs_rewrite = true;
        }
        let is_foreign = self.version.replace(version) != Some(version);
        Ok(Some(StoredState {
            contents,
            modified_at: version.modified_at,
            is_foreign,
            _parse_guard: parse_guard,
        }))
    }

    /// Logs the corruption in `contents`, and saves a copy of `bytes` for inspection if there is space.
    fn report_corruption(&self, contents: &Contents, bytes: &[u8]) {
        let Contents { record_count, corrupt_len, .. } = contents;
        let copy_path = self.path.with_added_extension("damaged");
        let copy = fs::write(&copy_path, bytes).map(|()| copy_path);
        let path = &self.path;
        if contents.is_only_truncated {
            tracing::warn!(?path, record_count, ?copy, "the last record of the state file is truncated");
        } else {
            tracing::error!(?path, record_count, corrupt_len, ?copy, "the state file has corrupt records");
        }
    }

    /// Appends `records`, creating the file if it does not exist. They then survive the death of the process.
    /// They survive a power failure after [`sync_file`].
    pub(super) fn append_records(&mut self, records: &[u8]) -> Result<(), RegistryError> {
        match self.version {
            None => {
                let staged = stage_file(&self.directory, records)?;
                self.install_file(staged)
            }
            Some(_) if records.is_empty() => Ok(()),
            Some(version) => {
                let result = self.append_to_file(version, records);
                result.map_err(to_registry_error("write the state file", &self.path))
            }
        }
    }

    fn append_to_file(&mut self, version: FileVersion, records: &[u8]) -> io::Result<()> {
        if version.len + records.len() as u64 > MAX_FILE_LEN {
            self.needs_rewrite = true;
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        fault::check(Operation::Write(records.len() as u64), &self.path)?;
        let file = File::options().write(true).open(&self.path)?;
        if FileVersion::new(&file.metadata()?) != version {
            return Err(create_changed_error());
        }
        let result = file.write_all_at(records, version.len);
        if result.is_err() && file.set_len(version.len).is_err() {
            // The partial record changed the version, so the file will be read and repaired.
            return result;
        }
        self.version = Some(FileVersion::new(&file.metadata()?));
        self.needs_file_sync = true;
        result
    }

    /// Renames `staged` to the state file, unless the state file has changed.
    fn install_file(&mut self, staged: StagedFile) -> Result<(), RegistryError> {
        let metadata =
            staged.as_file().metadata().map_err(to_registry_error("write the state file", &self.path))?;
        if self.is_changed()? {
            return Err(to_registry_error("write the state file", &self.path)(create_changed_error()));
        }
        staged.persist(&self.path)?;
        self.version = Some(FileVersion::new(&metadata));
        self.needs_rewrite = false;
        self.needs_file_sync = true;
        self.needs_directory_sync = true;
        Ok(())
    }
}

/// Rewrites the file if it is corrupt, or much longer than `live_len`, the length of the current records.
/// `encode_records` returns those records.
///
/// `journal` is unlocked while the new file is written and synced, so that appends continue on a slow disk.
pub(super) fn compact_file(
    journal: &Mutex<Journal>,
    live_len: usize,
    encode_records: impl FnOnce() -> Vec<u8>,
) -> Result<(), RegistryError> {
    let guard = journal.lock();
    let Some(start) = guard.version else { return Ok(()) };
    if !guard.needs_rewrite && start.len <= 2 * live_len as u64 + COMPACTION_MARGIN {
        return Ok(());
    }
    let path = guard.path.clone();
    let directory = guard.directory.clone();
    let start_read_count = guard.read_count;
    drop(guard);

    let mut staged = stage_file(&directory, &encode_records())?;
    sync_data(staged.as_file(), &path).map_err(to_registry_error("sync the state file", &path))?;

    let mut guard = journal.lock();
    let _directory_lock = guard.lock_directory()?;
    let Some(end) = guard.version.filter(|_| guard.read_count == start_read_count) else { return Ok(()) };
    let mut appended_records = vec![0; (end.len - start.len) as usize];
    File::open(&path)
        .and_then(|file| file.read_exact_at(&mut appended_records, start.len))
        .map_err(to_registry_error("read the state file", &path))?;
    staged.append(&appended_records)?;
    guard.install_file(staged)
}

/// Flushes earlier writes to the device. `journal` is unlocked meanwhile, so that appends continue.
pub(super) fn sync_file(journal: &Mutex<Journal>) -> Result<(), RegistryError> {
    let mut guard = journal.lock();
    if !std::mem::take(&mut guard.needs_file_sync) {
        return Ok(());
    }
    let needs_directory_sync = std::mem::take(&mut guard.needs_directory_sync);
    let path = guard.path.clone();
    drop(guard);

    let mut result = File::open(&path).and_then(|file| sync_data(&file, &path));
    if needs_directory_sync {
        // The state directory may be new too, so its parent is included.
        let mut directories = path.ancestors().skip(1).take(2);
        result =
            result.and_then(|()| directories.try_for_each(|directory| File::open(directory)?.sync_all()));
    }
    if result.is_err() {
        // After a failed sync the kernel may have dropped the dirty pages, so a retry would prove nothing.
        journal.lock().needs_rewrite = true;
    }
    result.map_err(to_registry_error("sync the state file", &path))
}

/// Writes a complete state file with `records` under a temporary name in `directory`.
fn stage_file(directory: &Path, records: &[u8]) -> Result<StagedFile, RegistryError> {
    // A process that was killed during an earlier call has left its file.
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        StagedFile::remove_if_abandoned(&entry.path());
    }
    let mut staged = StagedFile::create_in(directory, 0o600)?;
    staged.append(&record::encode_header(record::FORMAT_VERSION))?;
    staged.append(records)?;
    Ok(staged)
}

/// Fault injection sees a sync as a write of zero bytes to `path`.
fn sync_data(file: &File, path: &Path) -> io::Result<()> {
    fault::check(Operation::Write(0), path)?;
    file.sync_data()
}

fn read_with_version(path: &Path) -> io::Result<(Vec<u8>, FileVersion)> {
    fault::check(Operation::Read, path)?;
    let file = File::open(path)?;
    let version = FileVersion::new(&file.metadata()?);
    if version.len > MAX_FILE_LEN {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let mut bytes = Vec::with_capacity(version.len as usize);
    file.take(version.len).read_to_end(&mut bytes)?;
    Ok((bytes, version))
}

fn open_locked_directory(path: &Path, creates_parents: bool) -> Result<File, RegistryError> {
    let directory =
        open_directory(path, creates_parents).map_err(to_registry_error("use the state directory", path))?;
    let deadline = Instant::now() + LOCK_TIMEOUT;
    loop {
        match directory.try_lock() {
            Ok(()) => return Ok(directory),
            Err(TryLockError::Error(error)) => {
                return Err(to_registry_error("lock the state directory", path)(error));
            }
            Err(_) if Instant::now() > deadline => return Err(RegistryError::StateInUse(path.to_owned())),
            Err(_) => std::thread::sleep(LOCK_RETRY_INTERVAL),
        }
    }
}

fn open_directory(path: &Path, creates_parents: bool) -> io::Result<File> {
    if !path.is_dir() {
        fault::check(Operation::Create, path)?;
        DirBuilder::new().recursive(creates_parents).mode(0o700).create(path)?;
    }
    let directory = File::open(path)?;
    // The owner of the directory can edit the state, and so choose whose files are served to whom.
    if ![0, rustix::process::geteuid().as_raw()].contains(&directory.metadata()?.uid()) {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it belongs to another user"));
    }
    Ok(directory)
}

/// Returns the device and inode numbers.
pub(super) fn get_identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

/// Returns whether `path` still refers to `file`.
fn is_open_at(file: &File, path: &Path) -> bool {
    match (file.metadata(), path.metadata()) {
        (Ok(opened), Ok(current)) => get_identity(&opened) == get_identity(&current),
        _ => false,
    }
}

fn create_changed_error() -> io::Error {
    io::Error::other("it was replaced during the write")
}
