//! Removes the applications that have ended or are idle. Any doubt or error keeps an application.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use croupier_transport::PeerText;
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::lifecycle::{AppLifecycle, FileAction, LocalApp};
use super::managers::{AppStatus, CleanupArgs, ClusterManager};
use super::metric_writer::MetricWriter;

/// The number of checks in a grace period or an idle timeout, if the limits on the interval allow.
const CHECKS_PER_PERIOD: u32 = 10;
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CleanupMetrics {
    /// `None` without a cluster manager.
    is_manager_up: Option<bool>,
    unknown_apps: u64,
    ended_apps: u64,
    idle_apps: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reason {
    Ended,
    Idle,
}

struct TrackedApp {
    first_checked_at: Instant,
    /// When the current sequence of [`AppStatus::Ended`] began.
    ended_at: Option<Instant>,
    last_attempt_at: Option<Instant>,
    removal: Option<JoinHandle<()>>,
    is_reported_unknown: bool,
}

pub(super) struct Cleaner {
    lifecycle: AppLifecycle,
    manager: ClusterManager,
    grace_period: Duration,
    idle_timeout: Option<Duration>,
    metrics: Arc<Mutex<CleanupMetrics>>,
}

impl Cleaner {
    /// Returns `None` if `args` select neither a cluster manager nor an idle timeout.
    pub(super) async fn new(
        args: &CleanupArgs,
        lifecycle: AppLifecycle,
        metrics: Arc<Mutex<CleanupMetrics>>,
    ) -> Result<Option<Self>> {
        let manager = ClusterManager::start(args, lifecycle.registry.state_dirs()).await?;
        let idle_timeout = args.idle_timeout();
        let is_enabled = manager.is_configured() || idle_timeout.is_some();
        Ok(is_enabled.then_some(Self {
            lifecycle,
            manager,
            grace_period: args.cleanup_grace,
            idle_timeout,
            metrics,
        }))
    }

    pub(super) async fn run(mut self) -> ! {
        let shortest_period = self.grace_period.min(self.idle_timeout.unwrap_or(Duration::MAX));
        let interval = (shortest_period / CHECKS_PER_PERIOD)
            .clamp(MIN_CHECK_INTERVAL, self.manager.max_check_interval());
        let mut tracked_apps = HashMap::new();
        loop {
            let apps = self.lifecycle.list_apps();
            let statuses = self.manager.get_statuses(&apps).await;
            self.report_availability(statuses.as_ref().err());
            if let Ok(statuses) = statuses {
                tracked_apps = self.check_apps(&apps, &statuses, tracked_apps).await;
            }
            tokio::time::sleep(interval).await;
        }
    }

    fn report_availability(&self, error: Option<&anyhow::Error>) {
        if !self.manager.is_configured() {
            return;
        }
        let was_up = self.metrics.lock().is_manager_up.replace(error.is_none());
        match error {
            Some(error) if was_up != Some(false) => {
                let error = format!("{error:#}");
                tracing::warn!(?error, "cannot query the cluster manager, so every application is kept");
            }
            None if was_up == Some(false) => tracing::info!("the cluster manager is available again"),
            _ => {}
        }
    }

    /// Starts the removals that are due. Returns the entries of `previous` for `apps`, updated.
    async fn check_apps(
        &mut self,
        apps: &[LocalApp],
        statuses: &[AppStatus],
        mut previous: HashMap<String, TrackedApp>,
    ) -> HashMap<String, TrackedApp> {
        let mut tracked_apps = HashMap::new();
        let mut unknown_apps = 0;
        for (app, &status) in apps.iter().zip(statuses) {
            let mut tracked = previous.remove(&app.id).unwrap_or_else(TrackedApp::new);
            tracked.update_status(&app.id, status, self.grace_period);
            unknown_apps += u64::from(status == AppStatus::NotFound);
            if let Some(reason) = self.find_reason(app, status, &tracked)
                && tracked.can_attempt_removal(self.grace_period)
            {
                tracked.last_attempt_at = Some(Instant::now());
                // The application may have resumed during the confirmation.
                if self.confirm_removal(app, status, reason).await
                    && self.find_reason(app, status, &tracked).is_some()
                {
                    tracked.removal = Some(self.spawn_removal(app.id.clone(), reason));
                }
            }
            tracked_apps.insert(app.id.clone(), tracked);
        }
        self.metrics.lock().unknown_apps = unknown_apps;
        tracked_apps
    }

    /// Returns why `app` is due for removal, if it is. Performs no I/O.
    fn find_reason(&self, app: &LocalApp, status: AppStatus, tracked: &TrackedApp) -> Option<Reason> {
        let idle_time = self.lifecycle.get_idle_time(app)?;
        match status {
            AppStatus::Running => None,
            AppStatus::Ended => {
                (tracked.ended_at?.elapsed().min(idle_time) >= self.grace_period).then_some(Reason::Ended)
            }
            AppStatus::Undetermined | AppStatus::NotFound => {
                let is_connected = self.lifecycle.blocks.get_app_activity(&app.id).connections > 0;
                (idle_time >= self.idle_timeout? && !is_connected).then_some(Reason::Idle)
            }
        }
    }

    /// Makes the checks that are too expensive to repeat at every interval.
    async fn confirm_removal(&mut self, app: &LocalApp, status: AppStatus, reason: Reason) -> bool {
        // Map tasks write their outputs without contacting the service.
        if reason == Reason::Idle
            && let Some(modified_at) = self.lifecycle.registry.get_last_modification(&app.id).await
            && Some(modified_at.elapsed().unwrap_or_default()) < self.idle_timeout
        {
            return false;
        }
        match self.manager.confirm_status(&app.id, status).await {
            Ok(AppStatus::Ended) => true,
            Ok(AppStatus::Undetermined | AppStatus::NotFound) => reason == Reason::Idle,
            Ok(AppStatus::Running) => false,
            Err(error) => {
                let error = format!("{error:#}");
                tracing::warn!(app = %PeerText(&app.id), ?error, "cannot confirm that an application has ended");
                false
            }
        }
    }

    /// Each removal is a separate task, so a hung disk does not delay the checks.
    fn spawn_removal(&self, app: String, reason: Reason) -> JoinHandle<()> {
        let lifecycle = self.lifecycle.clone();
        let metrics = self.metrics.clone();
        tokio::spawn(async move {
            if let Err(error) = lifecycle.remove_app(&app, FileAction::Delete).await {
                tracing::error!(app = %PeerText(&app), %error, "cannot remove an application");
            } else if reason == Reason::Ended {
                metrics.lock().ended_apps += 1;
                tracing::info!(app = %PeerText(&app), "cleaned up after an application that has ended");
            } else {
                metrics.lock().idle_apps += 1;
                tracing::warn!(app = %PeerText(&app), "removed an application after --app-idle-timeout");
            }
        })
    }
}

impl TrackedApp {
    fn new() -> Self {
        Self {
            first_checked_at: Instant::now(),
            ended_at: None,
            last_attempt_at: None,
            removal: None,
            is_reported_unknown: false,
        }
    }

    fn update_status(&mut self, app: &str, status: AppStatus, grace_period: Duration) {
        self.ended_at = (status == AppStatus::Ended).then(|| self.ended_at.unwrap_or_else(Instant::now));
        if status == AppStatus::NotFound
            && !self.is_reported_unknown
            && self.first_checked_at.elapsed() >= grace_period
        {
            self.is_reported_unknown = true;
            tracing::warn!(
                app = %PeerText(app),
                "the cluster manager does not know an application, so only DELETE or --app-idle-timeout removes it"
            );
        }
    }

    /// An attempt that was not confirmed or has failed is repeated after `retry_interval`.
    fn can_attempt_removal(&self, retry_interval: Duration) -> bool {
        self.removal.as_ref().is_none_or(JoinHandle::is_finished)
            && self.last_attempt_at.is_none_or(|time| time.elapsed() >= retry_interval)
    }
}

impl CleanupMetrics {
    pub(super) fn encode(&self, writer: &mut MetricWriter<'_>) -> fmt::Result {
        if let Some(is_up) = self.is_manager_up {
            let help = "1 if the cluster manager can be queried. While it is 0, nothing is cleaned up.";
            writer.write_gauge("cluster_manager_up", help, u64::from(is_up))?;
        }
        let help = "Applications that the cluster manager has never listed.";
        writer.write_gauge("unknown_apps", help, self.unknown_apps)?;
        let series = [([("reason", "ended")], self.ended_apps), ([("reason", "idle")], self.idle_apps)];
        writer.write_counters("cleaned_apps", "Applications that were removed without a request.", series)
    }
}
