//! A repeated, blocking query of a disk that may be hung.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

/// Runs a query on a thread of its own, at most one at a time, so a hung disk accumulates no threads.
pub(super) struct Probe<T>(Arc<watch::Sender<ProbeState<T>>>);

struct ProbeState<T> {
    running_since: Option<Instant>,
    latest: Option<Arc<Observation<T>>>,
}

/// The result of one query.
pub(super) struct Observation<T> {
    pub(super) value: T,
    pub(super) start_time: Instant,
    pub(super) duration: Duration,
}

/// Ends the query on drop, also if it panics or its thread does not start.
struct RunningQuery<T>(Arc<watch::Sender<ProbeState<T>>>);

impl<T: Send + Sync + 'static> Probe<T> {
    /// Returns the result of the last query that completed.
    pub(super) fn get_latest(&self) -> Option<Arc<Observation<T>>> {
        self.0.borrow().latest.clone()
    }

    /// Starts `query`, or joins the query that is running. Returns `None` once that has run for `timeout`, and lets
    /// it continue. Cancel-safe.
    pub(super) async fn run_query(
        &self,
        timeout: Duration,
        query: impl FnOnce() -> T + Send + 'static,
    ) -> Option<Arc<Observation<T>>> {
        let mut start_time = Instant::now();
        let is_new = self.0.send_if_modified(|state| {
            let is_new = state.running_since.is_none();
            start_time = *state.running_since.get_or_insert(start_time);
            is_new
        });
        if is_new {
            let running = RunningQuery(self.0.clone());
            let run = move || {
                let observation = Observation { value: query(), start_time, duration: start_time.elapsed() };
                running.0.send_modify(|state| state.latest = Some(Arc::new(observation)));
                drop(running);
            };
            // A runtime would wait at its shutdown for a blocking task on a hung disk.
            std::thread::Builder::new().name("disk-probe".to_owned()).spawn(run).ok()?;
        }
        let mut receiver = self.0.subscribe();
        let end = receiver.wait_for(|state| state.running_since != Some(start_time));
        let state =
            tokio::time::timeout(timeout.saturating_sub(start_time.elapsed()), end).await.ok()?.ok()?;
        state.latest.clone().filter(|observation| observation.start_time >= start_time)
    }
}

impl<T> Default for Probe<T> {
    fn default() -> Self {
        Self(Arc::new(watch::Sender::new(ProbeState { running_since: None, latest: None })))
    }
}

impl<T> Clone for Probe<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Drop for RunningQuery<T> {
    fn drop(&mut self) {
        self.0.send_modify(|state| state.running_since = None);
    }
}
