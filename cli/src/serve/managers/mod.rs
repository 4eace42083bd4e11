//! Cluster managers, which are the only source of an application's end: Spark does not tell its shuffle service.

mod args;
mod kubernetes;
mod standalone;
mod status;
pub(super) mod yarn;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

pub(super) use self::args::{CleanupArgs, ManagerKind};
use self::kubernetes::Kubernetes;
use self::standalone::Masters;
pub(super) use self::status::AppStatus;
use self::status::ObservedApps;
use super::lifecycle::LocalApp;

pub(super) struct ClusterManager(Option<Backend>);

enum Backend {
    Kubernetes(Box<Kubernetes>),
    Standalone(Box<Masters>),
    Yarn,
}

/// Loads the credentials and the certificates that `args` select. It contacts no server and writes no file.
pub(super) async fn check_credentials(args: &CleanupArgs) -> Result<()> {
    match args.cluster_manager {
        Some(ManagerKind::Kubernetes) => {
            kubernetes::create_client(args.kubeconfig.as_deref()).await.map(drop)
        }
        Some(ManagerKind::Standalone) => standalone::create_client(&args.master_url).map(drop),
        Some(ManagerKind::Yarn) | None => Ok(()),
    }
}

impl ClusterManager {
    /// Fails on an invalid configuration, but not if the cluster manager is unavailable.
    pub(super) async fn start(args: &CleanupArgs, state_directories: &[PathBuf]) -> Result<Self> {
        let Some(kind) = args.cluster_manager else { return Ok(Self(None)) };
        let backend = match kind {
            ManagerKind::Kubernetes => {
                let client = kubernetes::create_client(args.kubeconfig.as_deref()).await?;
                let observed = ObservedApps::load(state_directories).await;
                let watcher =
                    Kubernetes::start(client, &args.kubernetes_namespace, args.cleanup_grace, observed);
                Backend::Kubernetes(Box::new(watcher))
            }
            ManagerKind::Standalone => {
                let observed = ObservedApps::load(state_directories).await;
                Backend::Standalone(Box::new(Masters::new(&args.master_url, observed)?))
            }
            ManagerKind::Yarn => Backend::Yarn,
        };
        Ok(Self(Some(backend)))
    }

    pub(super) fn is_configured(&self) -> bool {
        self.0.is_some()
    }

    /// On standalone every check is a request, and all nodes send theirs to one Master.
    pub(super) fn max_check_interval(&self) -> Duration {
        Duration::from_secs(if matches!(self.0, Some(Backend::Standalone(_))) { 30 } else { 5 })
    }

    /// Returns the status of each of `apps`, which must be all the applications of this node.
    pub(super) async fn get_statuses(&mut self, apps: &[LocalApp]) -> Result<Vec<AppStatus>> {
        match &mut self.0 {
            Some(Backend::Kubernetes(kubernetes)) => kubernetes.get_statuses(apps).await,
            Some(Backend::Standalone(masters)) => masters.get_statuses(apps).await,
            Some(Backend::Yarn) => Ok(apps.iter().map(yarn::get_status).collect()),
            None => Ok(vec![AppStatus::Undetermined; apps.len()]),
        }
    }

    /// Returns the current status of `app`, if `status` from [`Self::get_statuses`] came from a cache.
    pub(super) async fn confirm_status(&mut self, app: &str, status: AppStatus) -> Result<AppStatus> {
        match &mut self.0 {
            Some(Backend::Kubernetes(kubernetes)) => kubernetes.query_status(app).await,
            _ => Ok(status),
        }
    }
}
