//! Removing an ended application from a registry.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use croupier_transport::PeerText;
use futures::future::join_all;

use super::delete::{Deletion, Target};
use super::error::{RegistryError, to_registry_error};
use super::jobs::run_in_batches;
use super::roots::Root;
use super::table::Registration;
use super::{ExecutorRegistry, RemovedApp};

/// A deletion fails if its disk completes no batch in this time.
const DELETE_TIMEOUT: Duration = Duration::from_secs(60);

impl ExecutorRegistry {
    /// Deletes the files of the ended application `app`, then unregisters its executors.
    ///
    /// A `blockmgr-*` directory is deleted entirely. In any other directory, the hashed subdirectories are
    /// deleted; in a root, only their files with block names. Directories that another application has
    /// registered are kept, and no symbolic link is followed.
    ///
    /// # Errors
    /// `app` is not registered, a file cannot be deleted, or a disk is unavailable. The other files are still
    /// deleted. After an error, or if the future is dropped, `app` stays registered and the call can be repeated.
    pub async fn remove_app(&self, app: &str) -> Result<RemovedApp, RegistryError> {
        let (registrations, executors) = self.list_registrations(app)?;
        let deletions = self.roots.as_slice().iter().map(|root| self.delete_files(root, app, &registrations));
        let files = join_all(deletions).await.into_iter().sum::<Result<u64, _>>()?;
        self.remove_registrations(&registrations).await;
        let files = files + self.merged_files.delete_files(app).await;
        tracing::info!(app = %PeerText(app), executors, files, "removed an application");
        Ok(RemovedApp { executors, files })
    }

    /// Unregisters the executors of the ended application `app`, and leaves its files to another program.
    ///
    /// # Errors
    /// `app` is not registered.
    pub async fn unregister_app(&self, app: &str) -> Result<RemovedApp, RegistryError> {
        let (registrations, executors) = self.list_registrations(app)?;
        self.remove_registrations(&registrations).await;
        tracing::info!(app = %PeerText(app), executors, "unregistered an application");
        Ok(RemovedApp { executors, files: 0 })
    }

    /// Returns the registrations of `app`, and the number of them that are active.
    fn list_registrations(&self, app: &str) -> Result<(Vec<Arc<Registration>>, usize), RegistryError> {
        let mut registrations = Vec::new();
        let mut active_count = 0;
        for entry in self.store.table().read().iter_app(app) {
            registrations.push(entry.registration.clone());
            active_count += usize::from(entry.is_active());
        }
        if registrations.is_empty() {
            return Err(RegistryError::UnknownApp(app.to_owned()));
        }
        Ok((registrations, active_count))
    }

    async fn remove_registrations(&self, registrations: &[Arc<Registration>]) {
        registrations.iter().for_each(|registration| self.store.table().write().remove(registration));
        self.store.flush_changes().await;
    }

    /// Deletes the files that `registrations`, all of `app`, have beneath `root`. Returns their number.
    async fn delete_files(
        &self,
        root: &Arc<Root>,
        app: &str,
        registrations: &[Arc<Registration>],
    ) -> Result<u64, RegistryError> {
        let mut targets = BTreeMap::new();
        for Registration { location, .. } in registrations.iter().map(Arc::as_ref) {
            for (directory, mount_point) in location.iter_mounts() {
                if self.roots.find_root(directory).is_some_and(|found| Arc::ptr_eq(found, root))
                    && !self.store.table().read().is_shared(directory, app)
                {
                    targets.insert((directory, location.dirs.sub_dirs()), mount_point);
                }
            }
        }
        let disk = root.cleanup_disk.for_application(app);
        let mut total = Ok(0);
        for ((directory, sub_dirs), mount_point) in targets {
            let target = Target {
                directory: directory.to_owned(),
                root: root.path().to_owned(),
                mount_point: mount_point.to_owned(),
                sub_dirs,
            };
            let deletion = Deletion::new(target, self.create_protection_check(app));
            let result = run_in_batches(&disk, DELETE_TIMEOUT, deletion).await;
            let result = result.map_err(to_registry_error("delete the files in", directory));
            if result.as_ref().is_err_and(|error| error.io_kind() == Some(std::io::ErrorKind::TimedOut)) {
                return result;
            }
            total = total.and_then(|sum: u64| Ok(sum + result?));
        }
        total
    }

    /// Returns a predicate for the directories that the removal of `app` must not enter.
    fn create_protection_check(&self, app: &str) -> impl Fn(&Path) -> bool + use<> {
        let registry = self.clone();
        let app = app.to_owned();
        move |path| {
            registry.roots.is_root(path)
                || registry.is_state_path(path)
                || registry.store.table().read().is_shared(path, &app)
        }
    }
}
