//! The queue between the producer of a body and its consumer. Items cross it in batches, under one lock.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

use crate::budget::MemoryCharge;
use crate::buffer::ManagedBuffer;
use crate::protocol::extension::ITEM_OVERHEAD;
use crate::status::{Code, Status};

/// The writer is woken each time the reader has consumed items of this cost.
pub(super) const WAKE_INTERVAL: u64 = 128 << 10;
/// The capacity that an empty queue keeps.
const RETAINED_ITEM_COUNT: usize = 64;

/// The size of `item` for flow control.
fn get_item_cost(item: &ManagedBuffer) -> u64 {
    // Capped, so that sums cannot overflow.
    item.len().min(1 << 40) + ITEM_OVERHEAD
}

/// Creates a queue. `charge` follows the cost of its unread items.
pub(crate) fn create_queue(charge: Option<MemoryCharge>) -> (QueueWriter, QueueReader) {
    let state = Arc::new(Mutex::new(QueueState { charge, ..Default::default() }));
    (QueueWriter(state.clone()), QueueReader { state, batch: VecDeque::new(), unreported_cost: 0 })
}

#[derive(Default)]
struct QueueState {
    items: VecDeque<ManagedBuffer>,
    status: QueueStatus,
    cost_since_wake: u64,
    end: Option<Result<(), Status>>,
    reader_waker: Option<Waker>,
    writer_waker: Option<Waker>,
    charge: Option<MemoryCharge>,
}

impl QueueState {
    fn set_unread_cost(&mut self, cost: u64) {
        self.status.unread_cost = cost;
        if let Some(charge) = &mut self.charge {
            charge.resize(cost as usize);
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct QueueStatus {
    /// The cost of the items that the reader has not consumed.
    pub(crate) unread_cost: u64,
    /// The reader has been polled.
    pub(crate) has_started: bool,
    /// The reader has been dropped.
    pub(crate) is_dropped: bool,
    pub(crate) is_ended: bool,
}

/// Dropping it before [`end`](Self::end) fails the body, so a truncated body never looks complete.
pub(crate) struct QueueWriter(Arc<Mutex<QueueState>>);

impl QueueWriter {
    /// Appends `items`, whatever the cost of the unread ones.
    pub(crate) fn push(&self, items: impl IntoIterator<Item = ManagedBuffer>) {
        let mut state = self.0.lock();
        if state.status.is_dropped {
            return;
        }
        let mut cost = state.status.unread_cost;
        state.items.extend(items.into_iter().inspect(|item| cost += get_item_cost(item)));
        state.set_unread_cost(cost);
        let waker = state.reader_waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }

    /// Returns the queue's status. If it satisfies `should_wait`, `waker` is woken when the reader starts, is
    /// dropped, or has consumed `WAKE_INTERVAL`.
    pub(crate) fn get_status(
        &self,
        waker: &Waker,
        should_wait: impl FnOnce(QueueStatus) -> bool,
    ) -> QueueStatus {
        let mut state = self.0.lock();
        if should_wait(state.status) {
            register_waker(&mut state.writer_waker, waker);
        }
        state.status
    }

    /// Ends the body with `result`, after the queued items. Only the first call has an effect.
    pub(crate) fn end(&self, result: Result<(), Status>) {
        let mut state = self.0.lock();
        state.end.get_or_insert(result);
        state.status.is_ended = true;
        let waker = state.reader_waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Drop for QueueWriter {
    fn drop(&mut self) {
        let is_ended = self.0.lock().status.is_ended;
        if !is_ended {
            self.end(Err(Status::new(
                Code::Aborted,
                "the writer of the body was dropped before it finished",
            )));
        }
    }
}

pub(crate) struct QueueReader {
    state: Arc<Mutex<QueueState>>,
    /// Items that have been taken from `state` and not yet consumed.
    batch: VecDeque<ManagedBuffer>,
    /// The cost of consumed items that `state` still counts.
    unreported_cost: u64,
}

impl QueueReader {
    #[inline]
    pub(crate) fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<ManagedBuffer, Status>>> {
        if self.batch.is_empty() || self.unreported_cost >= WAKE_INTERVAL {
            let end = self.exchange_batch(cx);
            if self.batch.is_empty() {
                return end.map_or(Poll::Pending, |result| Poll::Ready(result.err().map(Err)));
            }
        }
        let item = self.batch.pop_front();
        self.unreported_cost += item.as_ref().map_or(0, get_item_cost);
        Poll::Ready(item.map(Ok))
    }

    /// Reports the consumed items, and refills an empty batch. Returns the end of the body, if it has been set.
    fn exchange_batch(&mut self, cx: &Context<'_>) -> Option<Result<(), Status>> {
        let consumed_cost = std::mem::take(&mut self.unreported_cost);
        let mut state = self.state.lock();
        let unread_cost = state.status.unread_cost - consumed_cost;
        state.set_unread_cost(unread_cost);
        state.cost_since_wake += consumed_cost;
        let mut writer_waker = None;
        if state.cost_since_wake >= WAKE_INTERVAL || !state.status.has_started {
            state.cost_since_wake = 0;
            state.status.has_started = true;
            writer_waker = state.writer_waker.take();
        }
        if self.batch.is_empty() {
            self.batch.shrink_to(RETAINED_ITEM_COUNT);
            std::mem::swap(&mut self.batch, &mut state.items);
        }
        let mut end = None;
        if self.batch.is_empty() {
            register_waker(&mut state.reader_waker, cx.waker());
            end = state.end.clone();
        }
        drop(state);
        writer_waker.into_iter().for_each(Waker::wake);
        end
    }
}

impl Drop for QueueReader {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        state.status.is_dropped = true;
        state.set_unread_cost(0);
        let items = std::mem::take(&mut state.items);
        let waker = state.writer_waker.take();
        drop(state);
        drop(items);
        waker.into_iter().for_each(Waker::wake);
    }
}

fn register_waker(slot: &mut Option<Waker>, waker: &Waker) {
    if !slot.as_ref().is_some_and(|registered| registered.will_wake(waker)) {
        *slot = Some(waker.clone());
    }
}
