//! What the service holds for an application, and its removal.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use croupier_blockstore::{BlockServer, ExecutorRegistry, RegistryError, RemovedApp};
use croupier_transport::security::Secret;

use super::app_store::AppStore;

const SECRETS_FILE_NAME: &str = "secrets.jsonl";

/// An application that has a registered executor or a secret on this node.
pub(super) struct LocalApp {
    pub(super) id: String,
    pub(super) has_executors: bool,
    /// The time since its secret was last set, if it has one.
    secret_age: Option<Duration>,
}

#[derive(Clone, Copy)]
pub(super) enum FileAction {
    Delete,
    Keep,
}

#[derive(Clone)]
pub(super) struct AppLifecycle {
    pub(super) registry: ExecutorRegistry,
    pub(super) blocks: BlockServer,
    /// `None` if the service has no secret of its own, and so checks none.
    secrets: Option<Arc<AppStore>>,
}

impl AppLifecycle {
    /// Starts to load the applications' secrets if `checks_secrets`. [`Self::flush_secrets`] waits for that.
    pub(super) fn new(registry: ExecutorRegistry, blocks: BlockServer, checks_secrets: bool) -> Self {
        let secrets =
            checks_secrets.then(|| Arc::new(AppStore::open(registry.state_dirs(), SECRETS_FILE_NAME)));
        Self { registry, blocks, secrets }
    }

    pub(super) fn secrets(&self) -> Option<&AppStore> {
        self.secrets.as_deref()
    }

    pub(super) fn get_secret(&self, app: &str) -> Option<Secret> {
        self.secrets()?.get(app).map(Secret::new)
    }

    pub(super) async fn flush_secrets(&self) {
        if let Some(secrets) = self.secrets() {
            secrets.flush_changes().await;
        }
    }

    pub(super) fn list_apps(&self) -> Vec<LocalApp> {
        let mut secret_ages =
            BTreeMap::from_iter(self.secrets().map(AppStore::list_ages).unwrap_or_default());
        let mut apps = Vec::new();
        for app in self.registry.apps() {
            apps.push(LocalApp { secret_age: secret_ages.remove(&app.id), id: app.id, has_executors: true });
        }
        for (id, age) in secret_ages {
            apps.push(LocalApp { id, has_executors: false, secret_age: Some(age) });
        }
        apps
    }

    /// Returns the time since `app` last accessed the service or had its secret set, or `None` during a transfer.
    pub(super) fn get_idle_time(&self, app: &LocalApp) -> Option<Duration> {
        let activity = self.blocks.get_app_activity(&app.id);
        (activity.transfers == 0).then(|| activity.idle_time.min(app.secret_age.unwrap_or(Duration::MAX)))
    }

    /// Revokes the secret of `app`, and unregisters its executors. The secret is revoked even after an error.
    pub(super) async fn remove_app(&self, app: &str, files: FileAction) -> Result<RemovedApp, RegistryError> {
        let had_secret = self.secrets().is_some_and(|secrets| secrets.remove(app));
        let result = match files {
            FileAction::Delete => self.registry.remove_app(app).await,
            FileAction::Keep => self.registry.unregister_app(app).await,
        };
        self.flush_secrets().await;
        let removed = match result {
            Err(RegistryError::UnknownApp(_)) if had_secret => RemovedApp::default(),
            result => result?,
        };
        self.blocks.forget_app(app);
        Ok(removed)
    }
}

impl fmt::Debug for AppLifecycle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AppLifecycle").finish_non_exhaustive()
    }
}
