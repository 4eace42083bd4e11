//! The flags that select a cluster manager and the clean-up.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use hyper::Uri;

use super::{kubernetes, standalone};
use crate::settings::usage_error;
use crate::units::parse_duration;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(in crate::serve) enum ManagerKind {
    Kubernetes,
    Standalone,
    Yarn,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Clean-up")]
pub(in crate::serve) struct CleanupArgs {
    /// Remove applications when this cluster manager reports their end
    #[arg(long, value_name = "KIND", ignore_case = true)]
    pub(in crate::serve) cluster_manager: Option<ManagerKind>,

    /// How long an application is kept after its end and its last access
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = parse_duration)]
    pub(in crate::serve) cleanup_grace: Duration,

    /// Remove an application that has neither accessed the service nor written a file for this long, unless
    /// the cluster manager reports that it runs; 0 disables this
    #[arg(long, value_name = "TIME", default_value = "0", value_parser = parse_duration)]
    app_idle_timeout: Duration,

    /// The web UI of the standalone Master, such as http://master:8080; repeat it for each standby Master
    #[arg(long, value_name = "URL", value_delimiter = ',', value_parser = standalone::parse_master_url)]
    pub(super) master_url: Vec<Uri>,

    /// The file whose current context selects the Kubernetes API server [default: the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub(super) kubeconfig: Option<PathBuf>,

    /// A Kubernetes namespace in which applications run; may be repeated [default: all namespaces]
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = kubernetes::parse_namespace)]
    pub(super) kubernetes_namespace: Vec<String>,
}

impl CleanupArgs {
    pub(in crate::serve) fn idle_timeout(&self) -> Option<Duration> {
        Some(self.app_idle_timeout).filter(|timeout| !timeout.is_zero())
    }

    /// Rejects the flags of a cluster manager that is not selected, since nothing would be cleaned up.
    pub(in crate::serve) fn validate(&self) -> Result<()> {
        let is_standalone = self.cluster_manager == Some(ManagerKind::Standalone);
        if is_standalone == self.master_url.is_empty() {
            return Err(usage_error("--cluster-manager standalone and --master-url require each other"));
        }
        let has_kubernetes_flag = self.kubeconfig.is_some() || !self.kubernetes_namespace.is_empty();
        if has_kubernetes_flag && self.cluster_manager != Some(ManagerKind::Kubernetes) {
            return Err(usage_error(
                "--kubeconfig and --kubernetes-namespace require --cluster-manager kubernetes",
            ));
        }
        Ok(())
    }
}
