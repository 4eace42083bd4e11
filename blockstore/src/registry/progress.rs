//! Coordination between the callers that change the table and the threads that persist it.
//!
//! A caller requests a flush and receives a sequence number. In each replica, the write thread and then the
//! sync thread complete that number. Requests that arrive during a pass share the next one.

use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

use super::error::RegistryError;

/// How often a replica that has failed retries without a request.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) enum Stage {
    /// Changes are appended to the file, and survive the death of the process.
    Write,
    /// The file is compacted if necessary and flushed to the device.
    Sync,
}

/// The latest pass of one stage of one replica.
#[derive(Clone, Default)]
struct Pass {
    sequence: u64,
    error: Option<RegistryError>,
}

struct State {
    requested_sequence: u64,
    /// Indexed by replica, then by [`Stage`].
    passes: Box<[[Pass; 2]]>,
    is_closed: bool,
}

impl State {
    fn is_complete(&self, stage: Stage, sequence: u64) -> bool {
        self.passes.iter().all(|passes| passes[stage as usize].sequence >= sequence)
    }
}

pub(super) struct Progress {
    state: Mutex<State>,
    /// Wakes threads after any change of `state`.
    changed: Condvar,
    /// Wakes tasks after any pass.
    completed: Notify,
}

impl Progress {
    pub(super) fn new(replica_count: usize) -> Self {
        let passes = vec![Default::default(); replica_count].into();
        let state = State { requested_sequence: 0, passes, is_closed: false };
        Self { state: Mutex::new(state), changed: Condvar::new(), completed: Notify::new() }
    }

    /// Requests that every replica persist the table as it is now. Returns the request's sequence number.
    pub(super) fn request_flush(&self) -> u64 {
        let mut state = self.state.lock();
        state.requested_sequence += 1;
        self.changed.notify_all();
        state.requested_sequence
    }

    /// Stops the replicas' threads after their current pass.
    pub(super) fn close(&self) {
        self.state.lock().is_closed = true;
        self.changed.notify_all();
    }

    /// Blocks until `stage` of `replica` has work. Returns its sequence number, or `None` once closed.
    pub(super) fn wait_for_work(&self, replica: usize, stage: Stage) -> Option<u64> {
        let mut state = self.state.lock();
        while !state.is_closed {
            let [write, sync] = &state.passes[replica];
            let (available_sequence, completed_sequence) = match stage {
                Stage::Write => (state.requested_sequence, write.sequence),
                Stage::Sync => (write.sequence, sync.sequence),
            };
            if available_sequence > completed_sequence {
                return Some(available_sequence);
            }
            if matches!(stage, Stage::Sync) || write.error.is_none() {
                self.changed.wait(&mut state);
            } else if self.changed.wait_for(&mut state, RETRY_INTERVAL).timed_out() {
                state.requested_sequence += 1;
            }
        }
        None
    }

    /// Records the outcome of a pass. Returns whether the previous pass of that stage had failed.
    pub(super) fn complete_pass(
        &self,
        replica: usize,
        stage: Stage,
        sequence: u64,
        error: Option<RegistryError>,
    ) -> bool {
        let mut state = self.state.lock();
        let previous =
            std::mem::replace(&mut state.passes[replica][stage as usize], Pass { sequence, error });
        self.changed.notify_all();
        self.completed.notify_waiters();
        previous.error.is_some()
    }

    /// Blocks until every replica has completed `stage` of `sequence`, or until `timeout` expires.
    pub(super) fn wait_blocking(&self, stage: Stage, sequence: u64, timeout: Duration) {
        self.changed.wait_while_for(
            &mut self.state.lock(),
            |state| !state.is_complete(stage, sequence),
            timeout,
        );
    }

    /// Waits until every replica has synced `sequence` or has failed. Cancel-safe.
    pub(super) async fn wait_for_sync(&self, sequence: u64) {
        self.wait_until(|state| state.is_complete(Stage::Sync, sequence)).await;
    }

    /// Waits until any replica has written `sequence`, or all have failed. Cancel-safe.
    pub(super) async fn wait_for_first_write(&self, sequence: u64) {
        let has_written = |[write, _]: &[Pass; 2]| write.sequence >= sequence && write.error.is_none();
        self.wait_until(|state| {
            state.passes.iter().any(has_written) || state.is_complete(Stage::Write, sequence)
        })
        .await;
    }

    async fn wait_until(&self, condition: impl Fn(&State) -> bool) {
        loop {
            let completed = self.completed.notified();
            if condition(&self.state.lock()) {
                return;
            }
            completed.await;
        }
    }

    /// Returns the error of the latest write or sync pass of `replica`.
    pub(super) fn get_error(&self, replica: usize) -> Option<RegistryError> {
        self.state.lock().passes[replica].iter().find_map(|pass| pass.error.clone())
    }

    /// Returns whether `replica` has finished its attempt to sync `sequence`.
    pub(super) fn has_completed(&self, replica: usize, sequence: u64) -> bool {
        self.state.lock().passes[replica][Stage::Sync as usize].sequence >= sequence
    }
}
