//! The queue from a connection's clients to its task.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::protocol::extension::FIRST_REQUEST_ID;
use crate::task_signal::TaskSignal;

/// Changes a request that was queued earlier.
#[derive(Clone, Copy)]
pub(crate) enum Control {
    Cancel(i64),
    Pause(i64),
    Resume(i64),
}

/// Holds requests of type `T`, each with its id.
pub(crate) struct Mailbox<T> {
    state: Mutex<MailboxState<T>>,
    controls: Arc<ControlQueue>,
}

struct MailboxState<T> {
    requests: VecDeque<(i64, T)>,
    next_request_id: i64,
    is_abandoned: bool,
    is_closed: bool,
}

/// Separate from the requests, so that a queued request can hold it without a reference cycle.
pub(crate) struct ControlQueue {
    controls: Mutex<Vec<Control>>,
    signal: Arc<TaskSignal>,
}

impl ControlQueue {
    pub(super) fn push(&self, control: Control) {
        self.controls.lock().push(control);
        self.signal.notify();
    }
}

impl<T> Mailbox<T> {
    /// Creates a mailbox whose request ids offer the protocol extensions if `has_extensions`.
    pub(crate) fn new(signal: Arc<TaskSignal>, has_extensions: bool) -> Self {
        let state = MailboxState {
            requests: VecDeque::new(),
            next_request_id: if has_extensions { FIRST_REQUEST_ID } else { 1 },
            is_abandoned: false,
            is_closed: false,
        };
        Self {
            state: Mutex::new(state),
            controls: Arc::new(ControlQueue { controls: Mutex::default(), signal }),
        }
    }

    pub(super) fn controls(&self) -> &Arc<ControlQueue> {
        &self.controls
    }

    /// Queues the request that `create_request` makes from its id. Returns the id, or `None` if the connection has
    /// ended.
    #[inline]
    pub(super) fn push(&self, create_request: impl FnOnce(i64) -> T) -> Option<i64> {
        let mut state = self.state.lock();
        if state.is_closed {
            drop(state);
            return None;
        }
        let request_id = state.next_request_id;
        state.next_request_id += 1;
        state.requests.push_back((request_id, create_request(request_id)));
        drop(state);
        self.controls.signal.notify();
        Some(request_id)
    }

    /// Records that the last client has been dropped.
    pub(super) fn abandon(&self) {
        self.state.lock().is_abandoned = true;
        self.controls.signal.notify();
    }

    /// Appends the queued requests to `requests`, in order of id. Returns the controls, each of which is for a request
    /// that has been taken, and whether the last client has been dropped.
    pub(crate) fn take(&self, requests: &mut VecDeque<(i64, T)>) -> (Vec<Control>, bool) {
        let mut state = self.state.lock();
        if requests.is_empty() {
            std::mem::swap(requests, &mut state.requests);
        } else {
            requests.append(&mut state.requests);
        }
        (std::mem::take(&mut *self.controls.controls.lock()), state.is_abandoned)
    }

    pub(crate) fn release_memory(&self) {
        self.state.lock().requests.shrink_to_fit();
    }

    /// Drops the queued requests, and rejects later ones.
    pub(crate) fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        let requests = std::mem::take(&mut state.requests);
        // A request's body may own a client of this connection.
        drop(state);
        drop(requests);
    }
}
