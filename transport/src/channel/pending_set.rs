//! The replies that a connection waits for. Unlike `FuturesUnordered`, it can remove one.

use std::sync::Arc;
use std::task::{Context, Poll};

use foldhash::HashMap;
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::task::coop::has_budget_remaining;

use super::limits::RETAINED_QUEUE_LEN;
use super::panics::catch_panic;
use super::wake_queue::{KeyWaker, WakeQueue};
use crate::context::TransportContext;
use crate::handler::Failure;
use crate::task_signal::TaskSignal;

/// Futures of `T`, each with the request `R` that it is for.
pub(super) struct PendingSet<R, T> {
    context: TransportContext,
    entries: HashMap<u64, Entry<R, T>>,
    woken: WakeQueue,
    last_key: u64,
}

struct Entry<R, T> {
    request: R,
    future: BoxFuture<'static, Result<T, Failure>>,
    waker: KeyWaker,
}

impl<R, T> PendingSet<R, T> {
    pub(super) fn new(context: TransportContext, signal: Arc<TaskSignal>) -> Self {
        Self { context, entries: HashMap::default(), woken: WakeQueue::new(signal), last_key: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn push(&mut self, request: R, future: BoxFuture<'static, Result<T, Failure>>) {
        self.last_key += 1;
        let waker = self.woken.create_waker(self.last_key);
        self.entries.insert(self.last_key, Entry { request, future, waker });
    }

    /// Makes the futures that have been woken so far available to [`poll_next`](Self::poll_next).
    pub(super) fn collect_woken(&mut self) {
        self.woken.collect_woken();
    }

    /// Polls woken futures until one completes. A panic is a failure.
    pub(super) fn poll_next(&mut self) -> Option<(R, Result<T, Failure>)> {
        // Without budget, tokio's futures return `Pending` whatever their state. The connection then yields.
        while has_budget_remaining() {
            let key = self.woken.pop()?;
            let Some(Entry { future, waker, .. }) = self.entries.get_mut(&key) else { continue };
            let poll = || future.poll_unpin(&mut Context::from_waker(waker.rearm()));
            let result = match catch_panic(&self.context, poll) {
                Ok(Poll::Pending) => continue,
                Ok(Poll::Ready(result)) => result,
                Err(status) => Err(status.into()),
            };
            return self.entries.remove(&key).map(|entry| (entry.request, result));
        }
        None
    }

    /// Drops the futures whose requests satisfy `predicate`, and returns those requests.
    pub(super) fn remove_if(&mut self, mut predicate: impl FnMut(&R) -> bool) -> Vec<R> {
        let entries = self.entries.extract_if(|_, entry| predicate(&entry.request));
        let drop_future = |(_, Entry { request, future, .. })| {
            // The request fails whether or not a destructor panics.
            let _ = catch_panic(&self.context, || drop(future));
            request
        };
        entries.map(drop_future).collect()
    }

    pub(super) fn release_memory(&mut self) {
        if self.entries.is_empty() {
            self.entries.shrink_to(RETAINED_QUEUE_LEN);
        }
    }
}
