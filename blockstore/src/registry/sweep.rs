//! Detecting executors whose directories were deleted, and those whose directories have returned.

use std::sync::Arc;
use std::time::{Duration, Instant};

use croupier_transport::PeerText;
use futures::future::join_all;

use super::jobs::run_in_batches;
use super::mounts::{DirectoryStatus, get_directory_status};
use super::roots::{PROBE_TIMEOUT, Roots};
use super::store::Store;
use super::table::{Absence, Registration};
use crate::executor_id::ExecutorId;

/// How long an executor stays registered while its only possible directories are on unavailable disks.
/// Without a limit, a dead disk would fill the table with ended applications.
const UNAVAILABLE_RETENTION: Duration = Duration::from_hours(24);

struct Sweep {
    roots: Arc<Roots>,
    store: Arc<Store>,
    restore_period: Duration,
    /// For each root, whether it responded at the start of the sweep. The others are not accessed.
    is_root_available: Vec<bool>,
}

/// Looks for every executor's directories and updates the table. Returns the number that became inactive.
///
/// Each result is applied as it is found, so a slow or cancelled sweep keeps its progress.
pub(super) async fn sweep_executors(roots: &Arc<Roots>, store: &Arc<Store>, restore_period: Duration) -> u64 {
    let is_root_available = join_all(roots.as_slice().iter().map(|root| root.is_available())).await;
    let sweep =
        Arc::new(Sweep { roots: roots.clone(), store: store.clone(), restore_period, is_root_available });
    let grouping_sweep = sweep.clone();
    // This fails only if the runtime is shutting down.
    let groups =
        tokio::task::spawn_blocking(move || grouping_sweep.group_by_root()).await.unwrap_or_default();
    let scans = roots.as_slice().iter().zip(groups).map(|(root, registrations)| {
        let sweep = sweep.clone();
        let steps =
            registrations.into_iter().map(move |registration| Ok(sweep.check_executor(&registration).into()));
        async move {
            run_in_batches(&root.cleanup_disk, PROBE_TIMEOUT, steps).await.unwrap_or_else(|error| {
                tracing::warn!(root = ?root.path(), %error, "the sweep of a root is incomplete");
                0
            })
        }
    });
    join_all(scans).await.into_iter().sum()
}

impl Sweep {
    /// Assigns each registration to the first available root that contains one of its directories, or else to
    /// any available root.
    fn group_by_root(&self) -> Vec<Vec<Arc<Registration>>> {
        let registrations: Vec<_> =
            self.store.table().read().iter().map(|entry| entry.registration.clone()).collect();
        let default_index = self.is_root_available.iter().position(|&is_available| is_available).unwrap_or(0);
        let mut groups = vec![Vec::new(); self.is_root_available.len()];
        for registration in registrations {
            let directories = registration.location.dirs.dirs().iter();
            let index = directories
                .filter_map(|directory| self.roots.find_index(directory))
                .find(|&index| self.is_root_available[index]);
            groups[index.unwrap_or(default_index)].push(registration);
        }
        groups
    }

    /// Returns `Present` if any directory is, and `Deleted` if all are. Blocks the thread.
    fn get_executor_status(&self, registration: &Registration) -> DirectoryStatus {
        let mut executor_status = DirectoryStatus::Deleted;
        for (directory, mount_point) in registration.location.iter_mounts() {
            let status = match self.roots.find_index(directory) {
                Some(index) if !self.is_root_available[index] => DirectoryStatus::Unavailable,
                Some(index) => {
                    get_directory_status(directory, self.roots.as_slice()[index].path(), mount_point)
                }
                None => get_directory_status(directory, mount_point, mount_point),
            };
            match status {
                DirectoryStatus::Present => return status,
                DirectoryStatus::Unavailable => executor_status = status,
                DirectoryStatus::Deleted => {}
            }
        }
        executor_status
    }

    /// Updates the entry of `registration`. Returns whether it became inactive. Blocks the thread.
    fn check_executor(&self, registration: &Arc<Registration>) -> bool {
        let status = self.get_executor_status(registration);
        let table = self.store.table();
        let is_absent = || table.read().get(&registration.id).is_some_and(|entry| entry.absence.is_some());
        if status == DirectoryStatus::Present && !is_absent() {
            return false;
        }
        let mut table = table.write();
        let Some(entry) = table.get_current_mut(registration) else { return false };
        let was_active = entry.is_active();
        if status == DirectoryStatus::Present {
            entry.absence = None;
            let ExecutorId { app, executor } = &registration.id;
            tracing::info!(app = %PeerText(app), executor = %PeerText(executor), "a directory of an executor has returned");
            return false;
        }
        // A later failure of the disk does not reactivate an executor whose directories were deleted.
        let is_deleted = status == DirectoryStatus::Deleted || !was_active;
        let unchanged_absence = entry.absence.filter(|absence| absence.is_deleted == is_deleted);
        let absence = unchanged_absence.unwrap_or_else(|| Absence { is_deleted, since: Instant::now() });
        entry.absence = Some(absence);
        let retention = if is_deleted { self.restore_period } else { UNAVAILABLE_RETENTION };
        let is_expired = absence.since.elapsed() >= retention;
        if is_expired {
            table.remove(registration);
        }
        was_active && (is_deleted || is_expired)
    }
}
