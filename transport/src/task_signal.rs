//! Wakes a connection's task, unless it is running.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::task::Waker;

use futures::task::AtomicWaker;

const IDLE: u8 = 0;
const RUNNING: u8 = 1;
const NOTIFIED: u8 = 2;

/// tokio reschedules a task that is woken while it runs, and unparks another worker to steal it. That costs more
/// than a small call, so a running task is only told to look again.
#[derive(Debug, Default)]
pub(crate) struct TaskSignal {
    state: AtomicU8,
    waker: AtomicWaker,
}

impl TaskSignal {
    /// Call after queueing work for the task.
    #[inline]
    pub(crate) fn notify(&self) {
        if self.state.swap(NOTIFIED, AcqRel) == IDLE {
            self.waker.wake();
        }
    }

    /// The task calls this before it looks for work.
    pub(crate) fn mark_running(&self) {
        self.state.swap(RUNNING, AcqRel);
    }

    /// The task calls this before it waits. Returns false if it has been notified since `mark_running`.
    pub(crate) fn try_sleep(&self, waker: &Waker) -> bool {
        self.waker.register(waker);
        self.state.compare_exchange(RUNNING, IDLE, AcqRel, Acquire).is_ok()
    }
}
