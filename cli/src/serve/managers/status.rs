//! What a cluster manager knows of an application, and the record of the applications that it has listed.

use std::collections::HashSet;
use std::path::PathBuf;

use croupier_transport::PeerText;

use crate::serve::app_store::{AppStore, Durability};
use crate::serve::lifecycle::LocalApp;

const FILE_NAME: &str = "observed-apps.jsonl";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::serve) enum AppStatus {
    Running,
    Ended,
    /// The cluster manager could not tell if it had ended.
    Undetermined,
    /// The cluster manager has never listed it.
    NotFound,
}

/// The local applications that the cluster manager has listed, each with the namespace or Master that listed it.
///
/// Only for these does absence prove the end: any other may belong to another cluster. They are stored, because
/// an application may end while the service is stopped.
pub(super) struct ObservedApps(AppStore);

impl ObservedApps {
    pub(super) async fn load(state_directories: &[PathBuf]) -> Self {
        let store = AppStore::open(state_directories, FILE_NAME);
        store.flush_changes().await;
        Self(store)
    }

    pub(super) fn get_source(&self, app: &str) -> Option<String> {
        self.0.get(app)
    }

    pub(super) fn record_app(&self, app: &str, source: &str) {
        if let Err(error) = self.0.insert(app, source, Durability::Persistent) {
            tracing::error!(app = %PeerText(app), %error, "cannot record an application for clean-up");
        }
    }

    /// Drops the records of all applications except `apps`.
    pub(super) fn retain_apps(&self, apps: &[LocalApp]) {
        let ids: HashSet<_> = apps.iter().map(|app| &app.id).collect();
        for (app, _) in self.0.list_ages() {
            if !ids.contains(&app) {
                self.0.remove(&app);
            }
        }
    }
}
