//! The applications of a merger: their registration, their recovery and their end.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use croupier_transport::PeerText;
use foldhash::HashMap;
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::RwLock;
use tokio::sync::watch;

use super::application::Application;
use super::context::MergeContext;
use super::driver::drive_application;
use super::error::{MergeError, check_limit};
use super::files::remove_empty_directories;
use super::layout::{MAX_APP_ID_LEN, MergeLayout, is_valid_app_id};
use super::state::Snapshot;
use super::store::StoredApp;
use crate::registry::RegistryError;
use crate::registry::merged_files::MergedFileOwner;

/// The maximum number of applications, including those whose files are still being deleted.
const MAX_APPS: u64 = 10_000;

/// Why an application cannot push, although its executor is registered.
#[derive(Debug, thiserror::Error)]
enum RegistrationError {
    #[error("the application id must be usable in a file name, and have at most {MAX_APP_ID_LEN} bytes")]
    InvalidAppId,
    #[error(transparent)]
    Directory(#[from] RegistryError),
    #[error(transparent)]
    Limit(#[from] MergeError),
}

#[derive(Debug)]
pub(super) struct AppTable {
    pub(super) context: Arc<MergeContext>,
    /// A closed application stays here until its driver ends or it is replaced.
    apps: RwLock<HashMap<String, Arc<Application>>>,
    driver_count: AtomicUsize,
    /// Dropping it stops the drivers, and leaves the files for the next merger.
    shutdown: watch::Sender<()>,
}

impl AppTable {
    /// Loads the stored applications. Blocks the thread.
    pub(super) fn open(context: MergeContext) -> Arc<Self> {
        let stored_apps = context.store.load_apps();
        let table = Arc::new(Self {
            context: Arc::new(context),
            apps: RwLock::default(),
            driver_count: AtomicUsize::new(0),
            shutdown: watch::Sender::new(()),
        });
        for StoredApp { id, layout, snapshot } in stored_apps {
            if let Err(error) = table.insert_app(&id, layout, &snapshot) {
                tracing::error!(app = %PeerText(&id), %error, "cannot restore the merges of an application");
            }
        }
        table
    }

    pub(super) fn get_app(&self, id: &str) -> Result<Arc<Application>, MergeError> {
        let app = self.apps.read().get(id).filter(|app| !app.is_closed()).cloned();
        app.ok_or_else(|| MergeError::UnknownApp(id.to_owned()))
    }

    pub(super) fn list_apps(&self) -> Vec<Arc<Application>> {
        self.apps.read().values().filter(|app| !app.is_closed()).cloned().collect()
    }

    /// Lets the application `id` push to the directories of `layout`, unless it already has an equal or a higher
    /// attempt. A failure is only logged, because the application runs correctly without merging.
    pub(super) async fn register_app(self: Arc<Self>, id: String, layout: MergeLayout) {
        match self.try_register_app(&id, layout).await {
            Ok(app) => app.wait_for_save().await,
            Err(error) => {
                tracing::warn!(app = %PeerText(&id), %error, "cannot merge the blocks of an application")
            }
        }
    }

    async fn try_register_app(
        self: &Arc<Self>,
        id: &str,
        layout: MergeLayout,
    ) -> Result<Arc<Application>, RegistrationError> {
        if !is_valid_app_id(id) {
            return Err(RegistrationError::InvalidAppId);
        }
        if let Some(app) = self.get_app(id).ok().filter(|app| app.layout.attempt >= layout.attempt) {
            return Ok(app);
        }
        let dirs = self.context.registry.resolve_merge_dirs(id, &layout.dirs).await?;
        self.insert_app(id, MergeLayout { dirs, ..layout }, &Snapshot::default())
    }

    /// `layout` must have canonical paths.
    fn insert_app(
        self: &Arc<Self>,
        id: &str,
        layout: MergeLayout,
        snapshot: &Snapshot,
    ) -> Result<Arc<Application>, RegistrationError> {
        let files = self.context.registry.open_merge_dirs(id, &layout.dirs)?;
        let mut apps = self.apps.write();
        if let Some(current) =
            apps.get(id).filter(|app| !app.is_closed() && app.layout.attempt >= layout.attempt)
        {
            return Ok(current.clone());
        }
        check_limit(
            "the number of applications that push",
            self.driver_count.load(Relaxed) as u64 + 1,
            MAX_APPS,
        )?;
        self.driver_count.fetch_add(1, Relaxed);
        let app = Arc::new(Application::new(self.context.clone(), id.to_owned(), layout, files, snapshot));
        let predecessor = apps.insert(id.to_owned(), app.clone());
        drop(apps);
        if let Some(predecessor) = &predecessor {
            predecessor.update(|inner| inner.successor = Some(app.layout.clone()));
            predecessor.close();
        }
        let MergeLayout { attempt, dirs } = &app.layout;
        tracing::info!(app = %PeerText(id), attempt, dirs = ?dirs.dirs(), "merging the blocks of an application");
        let driver = run_driver(Arc::downgrade(self), app.clone(), predecessor);
        let mut shutdown = self.shutdown.subscribe();
        self.context.runtime.spawn(async move {
            tokio::select! {
                () = driver => {}
                _ = shutdown.changed() => {}
            }
        });
        Ok(app)
    }
}

async fn run_driver(table: Weak<AppTable>, app: Arc<Application>, predecessor: Option<Arc<Application>>) {
    drive_application(&app, predecessor).await;
    let Some(table) = table.upgrade() else { return };
    // The directories of an application that has ended are left to its cluster manager, since on Kubernetes other
    // applications rely on them. Those of a replaced attempt have that attempt in their name.
    if app.inner.lock().successor.is_some() {
        let apps = table.list_apps();
        let dirs = &app.layout.dirs;
        for (directory, disk) in dirs.dirs().iter().zip(&app.files.disks) {
            if !apps.iter().any(|other| other.layout.dirs.dirs().contains(directory)) {
                remove_empty_directories(disk, directory, dirs.sub_dirs()).await;
            }
        }
    }
    app.update(|inner| inner.is_stopped = true);
    table.apps.write().retain(|_, other| !Arc::ptr_eq(other, &app));
    table.driver_count.fetch_sub(1, Relaxed);
}

impl MergedFileOwner for AppTable {
    fn delete_files(&self, app: &str) -> BoxFuture<'static, u64> {
        let app = self.apps.read().get(app).cloned();
        async move {
            let Some(app) = app else { return 0 };
            app.close();
            app.wait_until(|inner| inner.deleted_file_count.is_some()).await;
            app.inner.lock().deleted_file_count.unwrap_or(0)
        }
        .boxed()
    }
}
