//! What the merger needs from a registry: confined directories, their disks, and which applications exist.

use std::sync::Weak;

use super::ExecutorRegistry;
use super::error::RegistryError;
use super::merged_files::MergedFileOwner;
use super::table::Entry;
use crate::files::LocalDirs;
use crate::local::executor::ExecutorFiles;

impl ExecutorRegistry {
    pub(crate) fn set_merged_file_owner(&self, owner: Weak<dyn MergedFileOwner>) {
        self.merged_files.set_owner(owner);
    }

    pub(crate) fn has_active_executor(&self, app: &str) -> bool {
        self.store.table().read().iter_app(app).any(Entry::is_active)
    }

    /// Canonicalizes the merge directories of `app`. Like an executor's, they must be beneath the roots and
    /// outside the directories of other applications' executors. Unlike those, applications may share them.
    pub(crate) async fn resolve_merge_dirs(
        &self,
        app: &str,
        dirs: &LocalDirs,
    ) -> Result<LocalDirs, RegistryError> {
        let dirs = self.roots.resolve_location(dirs).await?.dirs;
        let table = self.store.table().read();
        for directory in dirs.dirs() {
            self.check_directory(app, directory)?;
            if self.is_state_path(directory) {
                return Err(RegistryError::StateDir(directory.clone()));
            }
            if !self.config.share_dirs && table.has_overlap(directory, app, |path| self.roots.is_root(path)) {
                return Err(RegistryError::Claimed(directory.clone()));
            }
        }
        Ok(dirs)
    }

    /// Returns access to the files of `app` in the canonical `dirs`, through the disks and the descriptor budget
    /// that also serve map outputs. Does no I/O.
    pub(crate) fn open_merge_dirs(
        &self,
        app: &str,
        dirs: &LocalDirs,
    ) -> Result<ExecutorFiles, RegistryError> {
        let table = self.store.table().read();
        let disks = dirs.dirs().iter().map(|directory| {
            let mount_point = table.find_mount_point(directory).unwrap_or_default();
            let disk = self.roots.get_read_disk(directory, &mount_point);
            disk.ok_or_else(|| RegistryError::OutsideRoots(directory.clone()))
        });
        Ok(ExecutorFiles::new(app, dirs.clone(), disks.collect::<Result<_, _>>()?, &self.cache))
    }
}
