//! Tells a connection which of its many futures and transfers have been woken, so that it polls only those.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::AcqRel;
use std::task::{Wake, Waker};

use parking_lot::Mutex;

use crate::task_signal::TaskSignal;

/// The capacity that an empty queue keeps.
const RETAINED_KEY_COUNT: usize = 64;

/// The keys of the woken entries, in order. A key may outlast its entry.
pub(super) struct WakeQueue {
    shared: Arc<WokenKeys>,
    /// The keys that have been taken from `shared`.
    keys: VecDeque<u64>,
}

struct WokenKeys {
    keys: Mutex<VecDeque<u64>>,
    signal: Arc<TaskSignal>,
}

/// The waker of one entry.
pub(super) struct KeyWaker {
    state: Arc<KeyState>,
    waker: Waker,
}

struct KeyState {
    key: u64,
    is_queued: AtomicBool,
    queue: Arc<WokenKeys>,
}

impl WakeQueue {
    pub(super) fn new(signal: Arc<TaskSignal>) -> Self {
        Self { shared: Arc::new(WokenKeys { keys: Mutex::default(), signal }), keys: VecDeque::new() }
    }

    /// Creates the waker of a new entry, and queues its `key`.
    pub(super) fn create_waker(&self, key: u64) -> KeyWaker {
        let state = Arc::new(KeyState { key, is_queued: false.into(), queue: self.shared.clone() });
        state.wake_by_ref();
        KeyWaker { waker: state.clone().into(), state }
    }

    /// Makes the keys that have been woken so far available to [`pop`](Self::pop). An entry that wakes itself thus
    /// waits for the next call.
    pub(super) fn collect_woken(&mut self) {
        if self.keys.is_empty() {
            self.keys.shrink_to(RETAINED_KEY_COUNT);
            std::mem::swap(&mut self.keys, &mut self.shared.keys.lock());
        } else {
            self.keys.append(&mut self.shared.keys.lock());
        }
    }

    pub(super) fn pop(&mut self) -> Option<u64> {
        self.keys.pop_front()
    }
}

impl KeyWaker {
    /// Returns the waker with which to poll an entry whose key was popped. A later wake queues the key again.
    pub(super) fn rearm(&self) -> &Waker {
        self.state.is_queued.swap(false, AcqRel);
        &self.waker
    }

    pub(super) fn as_waker(&self) -> &Waker {
        &self.waker
    }

    pub(super) fn wake(&self) {
        self.state.wake_by_ref();
    }
}

impl Drop for KeyWaker {
    /// Keeps clones of the waker from queueing the key of a removed entry.
    fn drop(&mut self) {
        self.state.is_queued.swap(true, AcqRel);
    }
}

impl Wake for KeyState {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_queued.swap(true, AcqRel) {
            self.queue.keys.lock().push_back(self.key);
            self.queue.signal.notify();
        }
    }
}
