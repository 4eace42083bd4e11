//! Checks for files, descriptors, reservations and memory that outlive their use.
//!
//! ```
//! use croupier_faults::leaks;
//!
//! # #[tokio::main]
//! # async fn main() -> std::io::Result<()> {
//! let directory = tempfile::tempdir()?;
//! let unnamed_file = tempfile::tempfile_in(directory.path())?;
//! assert_eq!(leaks::open_files_under(directory.path()), 1);
//! drop(unnamed_file);
//! leaks::assert_none_under(directory.path()).await;
//! # Ok(())
//! # }
//! ```

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Counts heap usage when it is a test binary's `#[global_allocator]`. It counts the entire process, so
/// tests that read it must run one at a time.
pub use peak_alloc::PeakAlloc as CountingAllocator;

/// Long enough for a loaded machine. A passing test never reaches it.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Returns the paths of all files under `directory`, sorted. Unreadable directories count as empty.
pub fn files_under(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<_> =
        entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

/// Returns the target of each file descriptor of process `pid`.
///
/// # Panics
/// If `/proc/<pid>/fd` cannot be read, as on systems other than Linux.
pub fn descriptors(pid: u32) -> Vec<PathBuf> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).expect("cannot list the descriptors in /proc");
    entries.flatten().filter_map(|entry| fs::read_link(entry.path()).ok()).collect()
}

/// Returns the number of files that this process has open under `directory`, including deleted and unnamed ones.
///
/// # Panics
/// If `directory` does not exist, or as [`descriptors`] does.
pub fn open_files_under(directory: &Path) -> usize {
    let directory = directory.canonicalize().expect("cannot canonicalize the directory");
    descriptors(std::process::id()).iter().filter(|target| target.starts_with(&directory)).count()
}

/// Polls `condition` until it is true, for example until a background task has released a reservation.
///
/// # Panics
/// If `condition` is still false after a minute. The message contains `description`.
pub async fn eventually(description: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT, "timed out after {TIMEOUT:?} waiting until {description}");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// Waits until `directory` contains no file, and this process has none open under it.
///
/// # Panics
/// If a file remains after a minute, or as [`open_files_under`] does.
pub async fn assert_none_under(directory: &Path) {
    let description = format!("no file remains under {}", directory.display());
    eventually(&description, || files_under(directory).is_empty() && open_files_under(directory) == 0).await;
}
