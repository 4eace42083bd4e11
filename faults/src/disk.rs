//! Injects delays and errors into file operations, through the transport's fault hook.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{fmt, io};

use croupier_transport::disk::fault::{self, Hook, Operation};
use parking_lot::{Condvar, Mutex};

/// How long [`BadDisk::stuck`] delays an operation. It exceeds any test's timeout.
const STUCK_DELAY: Duration = Duration::from_secs(3600);

/// Injects faults into croupier's file operations under one directory, in this process, until it is dropped.
///
/// ```
/// use croupier_faults::BadDisk;
/// use croupier_transport::ManagedBuffer;
///
/// let directory = tempfile::tempdir()?;
/// let save_block = || ManagedBuffer::from("block").save_as(directory.path().join("block"));
///
/// let disk = BadDisk::full(directory.path(), 0);
/// assert_eq!(save_block().unwrap_err().kind(), std::io::ErrorKind::StorageFull);
/// drop(disk);
/// save_block()?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[must_use = "the disk recovers when this is dropped"]
pub struct BadDisk {
    _hook: Arc<Hook>,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    hits: AtomicU64,
    is_recovered: Mutex<bool>,
    recovery: Condvar,
}

impl BadDisk {
    /// Reports every file under `directory` as uncached, and delays each open and read by `delay`.
    pub fn slow(directory: &Path, delay: Duration) -> Self {
        Self::install_hook(directory, move |operation, _, state| match operation {
            Operation::TryRead => Err(io::ErrorKind::WouldBlock.into()),
            Operation::Read => {
                state.hits.fetch_add(1, Ordering::Relaxed);
                state.recovery.wait_while_for(
                    &mut state.is_recovered.lock(),
                    |is_recovered| !*is_recovered,
                    delay,
                );
                Ok(())
            }
            _ => Ok(()),
        })
    }

    /// Blocks each open and read under `directory` until this is dropped, so that a test of isolation needs no clock.
    pub fn stuck(directory: &Path) -> Self {
        Self::slow(directory, STUCK_DELAY)
    }

    /// Fails writes under `directory` with `StorageFull` once their total would exceed `capacity` bytes.
    pub fn full(directory: &Path, capacity: u64) -> Self {
        let written_bytes = AtomicU64::new(0);
        Self::failing(directory, io::ErrorKind::StorageFull, move |operation, _| match operation {
            Operation::Write(len) => written_bytes.fetch_add(len, Ordering::Relaxed) + len > capacity,
            _ => false,
        })
    }

    /// Fails an operation under `directory` with `kind` if `should_fail` returns true for it. `should_fail` may also
    /// modify the file whose path it receives.
    pub fn failing(
        directory: &Path,
        kind: io::ErrorKind,
        should_fail: impl Fn(Operation, &Path) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self::install_hook(directory, move |operation, path, state| {
            if !should_fail(operation, path) {
                return Ok(());
            }
            state.hits.fetch_add(1, Ordering::Relaxed);
            Err(kind.into())
        })
    }

    /// The number of operations that have been delayed or failed.
    pub fn hits(&self) -> u64 {
        self.state.hits.load(Ordering::Relaxed)
    }

    fn install_hook(
        directory: &Path,
        handle_operation: impl Fn(Operation, &Path, &State) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let state = Arc::new(State::default());
        let hook_state = state.clone();
        let hook: Arc<Hook> = Arc::new(move |operation, path| handle_operation(operation, path, &hook_state));
        fault::inject(directory, &hook);
        // Servers resolve symbolic links, so their operations have canonical paths.
        if let Ok(canonical_directory) = directory.canonicalize()
            && canonical_directory != directory
        {
            fault::inject(&canonical_directory, &hook);
        }
        Self { _hook: hook, state }
    }
}

impl Drop for BadDisk {
    fn drop(&mut self) {
        *self.state.is_recovered.lock() = true;
        self.state.recovery.notify_all();
    }
}

impl fmt::Debug for BadDisk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BadDisk").field("hits", &self.hits()).finish_non_exhaustive()
    }
}
