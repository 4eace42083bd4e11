//! Detecting executors that still write files.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use futures::future::join_all;
use parking_lot::Mutex;

use super::jobs::run_in_batches;
use super::roots::{PROBE_TIMEOUT, Roots};

/// Returns the latest modification time of `directories` and their entries. Those that cannot be read are skipped.
pub(super) async fn find_last_modification(
    roots: &Roots,
    directories: BTreeSet<PathBuf>,
) -> Option<SystemTime> {
    let latest = Arc::new(Mutex::new(None));
    let scans = roots.as_slice().iter().enumerate().map(|(index, root)| {
        let is_in_root = |directory: &&PathBuf| roots.find_index(directory) == Some(index);
        let directories: Vec<_> = directories.iter().filter(is_in_root).cloned().collect();
        let statuses = directories.into_iter().flat_map(|directory| {
            let entries = directory.read_dir().into_iter().flatten().map_while(Result::ok);
            entries.map(|entry| entry.metadata()).chain([directory.metadata()])
        });
        let latest = latest.clone();
        let steps = statuses.map(move |metadata| {
            let modified_at = metadata.and_then(|metadata| metadata.modified()).ok();
            let mut latest = latest.lock();
            *latest = modified_at.max(*latest);
            Ok(0)
        });
        run_in_batches(&root.cleanup_disk, PROBE_TIMEOUT, steps)
    });
    let has_timeout = join_all(scans).await.iter().any(Result::is_err);
    // Executors spread their files over all disks, so any one that responds is enough.
    latest.lock().or_else(|| has_timeout.then(SystemTime::now))
}
