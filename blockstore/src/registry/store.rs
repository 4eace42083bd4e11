//! The table and its replicas on disk.
//!
//! The table in memory is authoritative. A change takes effect at once and is then written to every replica,
//! so a failed or slow state disk costs durability on that disk and never a registration.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

use super::error::{RegistryError, to_registry_error};
use super::jobs::create_timeout_error;
use super::journal::JournalOptions;
use super::progress::{Progress, Stage};
use super::replica::{SharedState, spawn_replica};
use super::table::Table;

/// How long start-up waits for the state files. One that is read later is merged then.
const LOAD_TIMEOUT: Duration = Duration::from_secs(4);
/// How long a change waits for every replica to sync it.
const SYNC_TIMEOUT: Duration = Duration::from_secs(1);
/// How much longer it waits if no replica has even written it. Spark gives a registration 5 s in all.
const WRITE_TIMEOUT: Duration = Duration::from_millis(1500);
/// A replica that needs longer than this for a write and a sync is unhealthy.
const HEALTH_TIMEOUT: Duration = Duration::from_secs(5);

/// Dropping it stops the replicas' threads, which releases the lock.
pub(super) struct Store {
    shared: Arc<SharedState>,
    /// The directory of each replica. Never empty.
    directories: Vec<PathBuf>,
}

impl Store {
    /// Merges the state files in `directories`, of which the first stays locked. Blocks the thread.
    pub(super) fn open(directories: Vec<PathBuf>, creates_parents: bool) -> Result<Self, RegistryError> {
        let shared = Arc::new(SharedState {
            table: RwLock::default(),
            progress: Progress::new(directories.len()),
            corrupt_len: AtomicU64::new(0),
            parse_lock: Mutex::default(),
        });
        let store = Self { shared, directories };
        for (index, directory) in store.directories.iter().enumerate() {
            let options = JournalOptions { retains_lock: index == 0, creates_parents };
            spawn_replica(index, directory.clone(), options, store.shared.clone())
                .map_err(to_registry_error("start the threads for", directory))?;
        }
        let progress = &store.shared.progress;
        progress.wait_blocking(Stage::Write, progress.request_flush(), LOAD_TIMEOUT);
        store.check_startup()?;
        progress.wait_blocking(Stage::Sync, progress.request_flush(), SYNC_TIMEOUT);
        Ok(store)
    }

    /// Fails on the errors that need an operator. A disk that is missing, read-only or full can recover.
    fn check_startup(&self) -> Result<(), RegistryError> {
        let replicas = 0..self.directories.len();
        let errors: Vec<_> = replicas.filter_map(|index| self.shared.progress.get_error(index)).collect();
        let is_empty = self.table().read().executor_count() == 0;
        let is_all_misconfigured =
            errors.len() == self.directories.len() && errors.iter().all(is_misconfigured);
        let fatal_error = errors.into_iter().find(|error| match error {
            RegistryError::StateInUse(_) | RegistryError::StateVersion { .. } => true,
            RegistryError::StateDamaged(_) => is_empty,
            _ => is_empty && is_all_misconfigured,
        });
        fatal_error.map_or(Ok(()), Err)
    }

    /// After a change, call [`flush_changes`](Self::flush_changes).
    pub(super) fn table(&self) -> &RwLock<Table> {
        &self.shared.table
    }

    pub(super) fn directories(&self) -> &[PathBuf] {
        &self.directories
    }

    /// Returns whether `path` is a state directory or is inside one.
    pub(super) fn contains_path(&self, path: &Path) -> bool {
        self.directories.iter().any(|directory| path.starts_with(directory))
    }

    /// The total length of the corrupt ranges in the state files that have been read.
    pub(super) fn corrupt_len(&self) -> u64 {
        self.shared.corrupt_len.load(Ordering::Relaxed)
    }

    /// Persists the table, and merges any state file that has appeared or changed.
    ///
    /// Returns when every replica has synced or failed, or after [`SYNC_TIMEOUT`] and [`WRITE_TIMEOUT`].
    /// The work continues after a timeout, and if the future is dropped.
    pub(super) async fn flush_changes(&self) {
        let sequence = self.flush_with_timeout(SYNC_TIMEOUT).await;
        let _ =
            tokio::time::timeout(WRITE_TIMEOUT, self.shared.progress.wait_for_first_write(sequence)).await;
    }

    /// Returns the sequence number of the flush.
    async fn flush_with_timeout(&self, timeout: Duration) -> u64 {
        let progress = &self.shared.progress;
        let sequence = progress.request_flush();
        let _ = tokio::time::timeout(timeout, progress.wait_for_sync(sequence)).await;
        sequence
    }

    /// Fails if a replica cannot be brought up to date within [`HEALTH_TIMEOUT`]. Cancel-safe.
    pub(super) async fn check_health(&self) -> Result<(), RegistryError> {
        let sequence = self.flush_with_timeout(HEALTH_TIMEOUT).await;
        let progress = &self.shared.progress;
        let mut errors = Vec::new();
        for (index, directory) in self.directories.iter().enumerate() {
            if progress.has_completed(index, sequence) {
                errors.extend(progress.get_error(index));
            } else {
                errors.push(to_registry_error("write to", directory)(create_timeout_error(HEALTH_TIMEOUT)));
            }
        }
        // The service needs no write permission on a root, provided that another root stores the state.
        if errors.len() < self.directories.len() {
            errors.retain(|error| error.io_kind() != Some(ErrorKind::PermissionDenied));
        }
        errors.into_iter().next().map_or(Ok(()), Err)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.shared.progress.close();
    }
}

/// Returns whether `error` means that the state directory is not writable by this user, or is a file.
fn is_misconfigured(error: &RegistryError) -> bool {
    matches!(error.io_kind(), Some(ErrorKind::PermissionDenied | ErrorKind::AlreadyExists))
}
