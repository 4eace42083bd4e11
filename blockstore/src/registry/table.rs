//! The registrations in memory, indexed by application and by directory, and a log of recent changes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Instant, SystemTime};

use parking_lot::Mutex;

use super::record::{self, Location};
use crate::executor_id::ExecutorId;
use crate::local::LocalBlocks;

/// The capacity of the change log. A replica that falls further behind compares its file with the table.
const MAX_RECENT_CHANGES: usize = 1 << 14;

/// An application that has registered executors.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AppSummary {
    /// The application's id.
    pub id: String,
    /// The ids of its executors, sorted.
    pub executors: Vec<String>,
    /// The total length of the blocks that it has requested since the registry was opened.
    pub bytes_served: u64,
}

pub(super) struct Registration {
    pub(super) id: ExecutorId,
    pub(super) location: Location,
    /// The modification time of the state file that it was read from, or `None` if this process accepted it.
    pub(super) stored_at: Option<SystemTime>,
    /// The length of its record in a state file.
    pub(super) record_len: usize,
    /// The executor's blocks, created on first use, and the generation of the roots at that time.
    pub(super) blocks: Mutex<Option<(usize, LocalBlocks)>>,
}

impl Registration {
    pub(super) fn new(id: ExecutorId, location: Location, stored_at: Option<SystemTime>) -> Self {
        let mut encoded = Vec::new();
        record::encode_record(&mut encoded, &id, Some(&location));
        Self { id, location, stored_at, record_len: encoded.len(), blocks: Mutex::default() }
    }
}

/// The most recent observation that none of an executor's directories exists.
#[derive(Clone, Copy)]
pub(super) struct Absence {
    /// True if all of them were deleted, and false if any is on an unavailable disk.
    pub(super) is_deleted: bool,
    /// When this state was first observed.
    pub(super) since: Instant,
}

pub(super) struct Entry {
    pub(super) registration: Arc<Registration>,
    pub(super) absence: Option<Absence>,
}

impl Entry {
    /// An executor whose directories were deleted is inactive: it is not listed, but can still be restored.
    pub(super) fn is_active(&self) -> bool {
        self.absence.is_none_or(|absence| !absence.is_deleted)
    }
}

#[derive(Default)]
struct App {
    executors: BTreeMap<String, Entry>,
    bytes_served: Arc<AtomicU64>,
}

/// For one directory, each application that has registered it and the number of those registrations.
type Claim = Vec<(String, usize)>;

#[derive(Default)]
pub(super) struct Table {
    apps: BTreeMap<String, App>,
    /// Paths sort by component, so a subtree is a contiguous range.
    claims: BTreeMap<PathBuf, Claim>,
    /// The number of registered directories on each mount point.
    mount_counts: BTreeMap<PathBuf, usize>,
    /// Includes inactive executors.
    executor_count: usize,
    records_len: usize,
    /// The executors of the latest changes, oldest first.
    recent_changes: VecDeque<ExecutorId>,
    /// The number of changes since the table was created.
    change_count: u64,
}

impl Table {
    pub(super) fn get(&self, id: &ExecutorId) -> Option<&Entry> {
        self.apps.get(&id.app)?.executors.get(&id.executor)
    }

    /// Returns the entry of `id` and its application's counter of served bytes.
    pub(super) fn get_with_counter(&self, id: &ExecutorId) -> Option<(&Entry, &Arc<AtomicU64>)> {
        let app = self.apps.get(&id.app)?;
        Some((app.executors.get(&id.executor)?, &app.bytes_served))
    }

    /// Returns the entry of `registration`, unless it has been removed or its executor has registered again.
    pub(super) fn get_current_mut(&mut self, registration: &Arc<Registration>) -> Option<&mut Entry> {
        let entry = self.apps.get_mut(&registration.id.app)?.executors.get_mut(&registration.id.executor)?;
        Arc::ptr_eq(&entry.registration, registration).then_some(entry)
    }

    /// Adds `registration`, replacing any earlier one of the same executor.
    pub(super) fn insert(&mut self, registration: Arc<Registration>) {
        self.update_indexes(&registration, 1);
        self.log_change(&registration.id);
        let app = self.apps.entry(registration.id.app.clone()).or_default();
        let executor = registration.id.executor.clone();
        if let Some(replaced) = app.executors.insert(executor, Entry { registration, absence: None }) {
            self.update_indexes(&replaced.registration, -1);
        }
    }

    /// Removes `registration`, unless its executor has registered again.
    pub(super) fn remove(&mut self, registration: &Arc<Registration>) {
        let id = &registration.id;
        if self.get_current_mut(registration).is_some()
            && let Some(app) = self.apps.get_mut(&id.app)
        {
            app.executors.remove(&id.executor);
            if app.executors.is_empty() {
                self.apps.remove(&id.app);
            }
            self.update_indexes(registration, -1);
            self.log_change(id);
        }
    }

    /// Removes the inactive executors whose location satisfies `predicate`.
    pub(super) fn remove_inactive(&mut self, predicate: impl Fn(&Location) -> bool) {
        let matching =
            self.iter().filter(|entry| !entry.is_active() && predicate(&entry.registration.location));
        let to_remove: Vec<_> = matching.map(|entry| entry.registration.clone()).collect();
        to_remove.iter().for_each(|registration| self.remove(registration));
    }

    fn log_change(&mut self, id: &ExecutorId) {
        if self.recent_changes.len() == MAX_RECENT_CHANGES {
            self.recent_changes.pop_front();
        }
        self.recent_changes.push_back(id.clone());
        self.change_count += 1;
    }

    /// Accounts for the insertion (`delta` is 1) or the removal (`delta` is -1) of `registration`.
    fn update_indexes(&mut self, registration: &Registration, delta: isize) {
        self.executor_count = self.executor_count.strict_add_signed(delta);
        self.records_len = self.records_len.strict_add_signed(delta * registration.record_len.cast_signed());
        let app = &registration.id.app;
        for (directory, mount_point) in registration.location.iter_mounts() {
            let claim = self.claims.entry(directory.to_owned()).or_insert_with(|| Vec::with_capacity(1));
            match claim.iter_mut().find(|(owner, _)| owner == app) {
                Some((_, count)) => *count = count.strict_add_signed(delta),
                None => claim.push((app.clone(), 1)),
            }
            claim.retain(|&(_, count)| count > 0);
            if claim.is_empty() {
                self.claims.remove(directory);
            }
            let mount_count = self.mount_counts.entry(mount_point.to_owned()).or_default();
            *mount_count = mount_count.strict_add_signed(delta);
            if *mount_count == 0 {
                self.mount_counts.remove(mount_point);
            }
        }
    }

    /// Returns whether an application other than `app` has registered exactly `directory`.
    pub(super) fn is_shared(&self, directory: &Path, app: &str) -> bool {
        self.iter_owners(directory).any(|owner| owner != app)
    }

    /// Returns whether an application other than `app` has registered `directory`, an ancestor or a descendant.
    ///
    /// A registered root does not claim its descendants, or one application could lock out all others.
    pub(super) fn has_overlap(&self, directory: &Path, app: &str, is_root: impl Fn(&Path) -> bool) -> bool {
        let mut ancestors = directory.ancestors().skip(1).filter(|ancestor| !is_root(ancestor));
        !self.iter_owners(directory).any(|owner| owner == app)
            && (ancestors.any(|ancestor| self.is_shared(ancestor, app))
                || self.iter_subtree(directory).flatten().any(|(owner, _)| owner != app))
    }

    /// Returns whether `directory` or a descendant of it is registered.
    pub(super) fn is_used(&self, directory: &Path) -> bool {
        self.iter_subtree(directory).next().is_some()
    }

    /// Returns the deepest mount point at or above `root` that any registration has recorded.
    pub(super) fn find_mount_point(&self, root: &Path) -> Option<PathBuf> {
        root.ancestors().find(|ancestor| self.mount_counts.contains_key(*ancestor)).map(Path::to_owned)
    }

    fn iter_owners(&self, directory: &Path) -> impl Iterator<Item = &String> {
        self.claims.get(directory).into_iter().flatten().map(|(owner, _)| owner)
    }

    fn iter_subtree(&self, subtree_root: &Path) -> impl Iterator<Item = &Claim> {
        let claims = self.claims.range::<Path, _>((Bound::Included(subtree_root), Bound::Unbounded));
        claims.take_while(move |(directory, _)| directory.starts_with(subtree_root)).map(|(_, claim)| claim)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.apps.values().flat_map(|app| app.executors.values())
    }

    pub(super) fn iter_app(&self, app: &str) -> impl Iterator<Item = &Entry> {
        self.apps.get(app).into_iter().flat_map(|app| app.executors.values())
    }

    /// Lists the applications that have active executors, sorted by id.
    pub(super) fn summarize_apps(&self) -> Vec<AppSummary> {
        let summaries = self.apps.iter().map(|(id, app)| {
            let active = app.executors.iter().filter(|(_, entry)| entry.is_active());
            AppSummary {
                id: id.clone(),
                executors: active.map(|(executor, _)| executor.clone()).collect(),
                bytes_served: app.bytes_served.load(Ordering::Relaxed),
            }
        });
        summaries.filter(|summary| !summary.executors.is_empty()).collect()
    }

    /// Returns the number of applications that have an active executor.
    pub(super) fn count_active_apps(&self) -> usize {
        self.apps.values().filter(|app| app.executors.values().any(Entry::is_active)).count()
    }

    pub(super) fn executor_count(&self) -> usize {
        self.executor_count
    }

    /// The total length of the records of all registrations.
    pub(super) fn records_len(&self) -> usize {
        self.records_len
    }

    pub(super) fn change_count(&self) -> u64 {
        self.change_count
    }

    /// Returns the executors that were removed within the change log and have not registered again.
    pub(super) fn collect_recent_removals(&self) -> BTreeSet<ExecutorId> {
        self.recent_changes.iter().filter(|id| self.get(id).is_none()).cloned().collect()
    }

    /// Encodes the changes after the first `change_count`. Returns `None` if the log no longer has them all.
    pub(super) fn encode_changes_since(&self, change_count: u64) -> Option<Vec<u8>> {
        let new_count = usize::try_from(self.change_count - change_count).ok()?;
        let first_index = self.recent_changes.len().checked_sub(new_count)?;
        let mut records = Vec::new();
        for id in self.recent_changes.range(first_index..) {
            record::encode_record(&mut records, id, self.get(id).map(|entry| &entry.registration.location));
        }
        Some(records)
    }

    /// Encodes the records that transform a state file with the executors `stored` into this table.
    pub(super) fn encode_difference(&self, stored: &BTreeMap<ExecutorId, Location>) -> Vec<u8> {
        let mut records = Vec::new();
        for id in stored.keys().filter(|id| self.get(id).is_none()) {
            record::encode_record(&mut records, id, None);
        }
        for Entry { registration, .. } in self.iter() {
            if stored.get(&registration.id) != Some(&registration.location) {
                record::encode_record(&mut records, &registration.id, Some(&registration.location));
            }
        }
        records
    }
}
