//! Lists the files of the registered executors beneath one root. Everything here blocks the thread.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, OsStr};
use std::io;
use std::ops::ControlFlow;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, openat, statat};

use crate::files::FileName;
use crate::local::open::{Wait, open_without_links};
use crate::registry::delete::{is_hashed_name, is_not_a_directory};
use crate::registry::mounts::{DirectoryStatus, get_directory_status};
use crate::registry::roots::Roots;
use crate::registry::store::Store;

/// The listing of one registered directory fails after this many entries.
const MAX_ENTRIES_PER_DIRECTORY: usize = 1 << 22;
/// Further shuffles of one application on one root are not counted.
const MAX_SHUFFLES: usize = 1 << 16;
/// Spark creates the directory for push-based merge beside an executor's own. An attempt's id may follow.
const MERGE_DIRECTORY_PREFIX: &[u8] = b"merge_manager";
/// The maximum number of merge directories in one parent that are listed. There is one for each attempt.
const MAX_MERGE_DIRECTORIES: usize = 64;

/// The files that one application has beneath one root.
#[derive(Default)]
pub(super) struct RootUsage {
    pub(super) bytes: u64,
    pub(super) file_count: u64,
    pub(super) shuffles: BTreeSet<u32>,
    /// Set if a directory could not be listed in full.
    pub(super) has_error: bool,
}

pub(super) struct RootScan {
    pub(super) roots: Arc<Roots>,
    pub(super) store: Arc<Store>,
    pub(super) root_index: usize,
}

/// A registered directory.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Target {
    directory: PathBuf,
    mount_point: PathBuf,
    sub_dirs: u32,
}

impl RootScan {
    /// Returns the usage of every application, including those that have no directory beneath this root.
    pub(super) fn measure_apps(&self) -> BTreeMap<String, RootUsage> {
        let mut merge_directories = BTreeMap::new();
        let measure_app = |(app, targets): (String, BTreeSet<Target>)| {
            let mut usage = RootUsage::default();
            for target in &targets {
                self.measure_target(target, &mut usage, |_| true);
            }
            // Applications may share a merge directory.
            for target in self.list_merge_targets(&targets, &mut merge_directories) {
                self.measure_target(&target, &mut usage, |name| is_merged_file_of(&app, name));
            }
            (app, usage)
        };
        self.list_targets().into_iter().map(measure_app).collect()
    }

    /// Returns whether there is a map output or a cached block, or a directory that cannot be listed.
    pub(super) fn may_have_blocks(&self) -> bool {
        let find_block = |_: BorrowedFd<'_>, name: &CStr| match parse_name(name) {
            None | Some(FileName::Checksum { .. }) => ControlFlow::Continue(()),
            Some(_) => ControlFlow::Break(()),
        };
        let mut targets = self.list_targets().into_values().flatten();
        targets.any(|target| !matches!(self.visit_files(&target, find_block), Ok(ControlFlow::Continue(()))))
    }

    /// Adds the files of `target` whose names satisfy `is_owned` to `usage`.
    fn measure_target(&self, target: &Target, usage: &mut RootUsage, is_owned: impl Fn(&CStr) -> bool) {
        let result = self.visit_files(target, |parent, name| {
            if is_owned(name) {
                usage.add_file(parent, name);
            }
            ControlFlow::Continue(())
        });
        usage.has_error |= result.is_err();
    }

    /// Lists the merge directories beside `targets`. `cache` has those of each parent that has been listed.
    fn list_merge_targets(
        &self,
        targets: &BTreeSet<Target>,
        cache: &mut BTreeMap<PathBuf, Vec<PathBuf>>,
    ) -> BTreeSet<Target> {
        let mut merge_targets = BTreeSet::new();
        for Target { directory, mount_point, sub_dirs } in targets {
            let Some(parent) = directory.parent().filter(|parent| self.roots.find_index(parent).is_some())
            else {
                continue;
            };
            // A parent that cannot be listed is not an error, because most applications do not merge.
            let list_directories = || list_merge_directories(parent).unwrap_or_default();
            for directory in cache.entry(parent.to_owned()).or_insert_with(list_directories).iter().cloned() {
                merge_targets.insert(Target {
                    directory,
                    mount_point: mount_point.clone(),
                    sub_dirs: *sub_dirs,
                });
            }
        }
        merge_targets
    }

    /// Lists the directories beneath this root of each application that has an active executor.
    fn list_targets(&self) -> BTreeMap<String, BTreeSet<Target>> {
        let table = self.store.table().read();
        let active_entries = table.iter().filter(|entry| entry.is_active());
        let registrations: Vec<_> = active_entries.map(|entry| entry.registration.clone()).collect();
        drop(table);
        let mut apps = BTreeMap::<_, BTreeSet<_>>::new();
        for registration in registrations {
            let targets = apps.entry(registration.id.app.clone()).or_default();
            let sub_dirs = registration.location.dirs.sub_dirs();
            for (directory, mount_point) in registration.location.iter_mounts() {
                if self.roots.find_index(directory) == Some(self.root_index) {
                    targets.insert(Target {
                        directory: directory.into(),
                        mount_point: mount_point.into(),
                        sub_dirs,
                    });
                }
            }
        }
        apps
    }

    /// Calls `visit` with the parent and the name of each entry of the hashed subdirectories of `target`. Follows no
    /// symbolic link.
    fn visit_files(
        &self,
        target: &Target,
        mut visit: impl FnMut(BorrowedFd<'_>, &CStr) -> ControlFlow<()>,
    ) -> io::Result<ControlFlow<()>> {
        let Some(mut subdirectories) = self.open_target(target)? else {
            return Ok(ControlFlow::Continue(()));
        };
        let mut entry_count = 0;
        let mut read_entry = |directory: &mut Dir| {
            entry_count += 1;
            if entry_count > MAX_ENTRIES_PER_DIRECTORY {
                return Err(io::Error::from(io::ErrorKind::QuotaExceeded));
            }
            Ok(directory.next().transpose()?)
        };
        while let Some(subdirectory) = read_entry(&mut subdirectories)? {
            if !is_hashed_name(&subdirectory.file_name().to_string_lossy(), target.sub_dirs) {
                continue;
            }
            let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let mut files = match openat(subdirectories.fd()?, subdirectory.file_name(), flags, Mode::empty())
            {
                Err(error) if is_not_a_directory(error) => continue,
                result => Dir::new(result?)?,
            };
            while let Some(file) = read_entry(&mut files)? {
                if visit(files.fd()?, file.file_name()).is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Returns `None` if the directory has been deleted.
    fn open_target(&self, target: &Target) -> io::Result<Option<Dir>> {
        let root: &Path = self.roots.as_slice()[self.root_index].path();
        match get_directory_status(&target.directory, root, &target.mount_point) {
            DirectoryStatus::Deleted => Ok(None),
            _ => Ok(Some(Dir::new(open_without_links(&target.directory, Wait::Yes)?)?)),
        }
    }
}

impl RootUsage {
    fn add_file(&mut self, parent: BorrowedFd<'_>, name: &CStr) {
        let status = match statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(status) => status,
            Err(error) => {
                // An executor may have deleted the file since it was listed.
                self.has_error |= !is_not_a_directory(error);
                return;
            }
        };
        if !FileType::from_raw_mode(status.st_mode).is_file() {
            return;
        }
        self.bytes = self.bytes.saturating_add(status.st_size.cast_unsigned());
        self.file_count += 1;
        if let Some(FileName::Data { shuffle, .. } | FileName::Index { shuffle, .. }) = parse_name(name)
            && self.shuffles.len() < MAX_SHUFFLES
        {
            self.shuffles.insert(shuffle);
        }
    }
}

fn list_merge_directories(parent: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = Dir::new(open_without_links(parent, Wait::Yes)?)?.take(MAX_ENTRIES_PER_DIRECTORY).flatten();
    let entries = entries.filter(|entry| entry.file_name().to_bytes().starts_with(MERGE_DIRECTORY_PREFIX));
    let paths = entries.map(|entry| parent.join(OsStr::from_bytes(entry.file_name().to_bytes())));
    Ok(paths.take(MAX_MERGE_DIRECTORIES).collect())
}

/// Returns whether `name` is `shuffleMerged_APP_SHUFFLE_MERGE_REDUCE.SUFFIX` for `app`.
fn is_merged_file_of(app: &str, name: &CStr) -> bool {
    let fields = name.to_str().ok().and_then(|name| name.strip_prefix("shuffleMerged_"));
    fields.and_then(|fields| fields.rsplitn(4, '_').nth(3)) == Some(app)
}

fn parse_name(name: &CStr) -> Option<FileName> {
    name.to_str().ok()?.parse().ok()
}
