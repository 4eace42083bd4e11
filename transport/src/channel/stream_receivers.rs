//! The streams that a connection is receiving. Each gets credit as its [`Body`] is read.

use std::sync::Arc;

use foldhash::HashMap;

use super::limits::PENDING_REQUEST_LEN;
use super::output::Output;
use super::wake_queue::{KeyWaker, WakeQueue};
use crate::body::{Body, QueueWriter, create_queue};
use crate::budget::{MemoryAccount, PoolKind};
use crate::buffer::ManagedBuffer;
use crate::config::MIN_STREAM_WINDOW;
use crate::protocol::DecodeError;
use crate::protocol::extension::{
    ExtensionMessage, ITEM_OVERHEAD, REQUEST_STREAM_CREDIT, RESPONSE_STREAM_CREDIT,
};
use crate::status::Status;
use crate::task_signal::TaskSignal;

/// A window may take the application's headroom divided by this, so windows shrink as unread items accumulate.
const HEADROOM_DIVISOR: usize = 16;

pub(super) struct StreamReceivers {
    account: MemoryAccount,
    max_window: u64,
    entries: HashMap<u64, Entry>,
    woken: WakeQueue,
    response_count: usize,
    /// Consecutive items of the stream `batch_id`, which its queue receives together.
    batch: Vec<ManagedBuffer>,
    batch_id: u64,
}

struct Entry {
    queue: QueueWriter,
    /// What the sender may still send, including what is in transit.
    credit: u64,
    is_response: bool,
    waker: KeyWaker,
}

impl StreamReceivers {
    pub(super) fn new(account: MemoryAccount, max_window: u64, signal: Arc<TaskSignal>) -> Self {
        Self {
            account,
            max_window,
            entries: HashMap::default(),
            woken: WakeQueue::new(signal),
            response_count: 0,
            batch: Vec::new(),
            batch_id: 0,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn contains(&self, transfer_id: u64) -> bool {
        self.entries.contains_key(&transfer_id)
    }

    pub(super) fn response_count(&self) -> usize {
        self.response_count
    }

    /// The memory of the request streams, excluding their items.
    pub(super) fn request_bytes(&self) -> usize {
        (self.entries.len() - self.response_count) * PENDING_REQUEST_LEN
    }

    /// Begins the stream `transfer_id`, which must be new, and returns its body.
    pub(super) fn insert(&mut self, transfer_id: u64, is_response: bool) -> Body {
        let (queue, reader) = create_queue(Some(self.account.create_charge(PoolKind::Requests)));
        let credit = if is_response { RESPONSE_STREAM_CREDIT } else { REQUEST_STREAM_CREDIT };
        let waker = self.woken.create_waker(transfer_id);
        self.entries.insert(transfer_id, Entry { queue, credit, is_response, waker });
        self.response_count += usize::from(is_response);
        Body::from_queue(reader)
    }

    /// Takes the credit for an item of `len` bytes. Returns false if `transfer_id` is not an open stream.
    #[inline]
    pub(super) fn begin_item(&mut self, transfer_id: u64, len: u64) -> Result<bool, DecodeError> {
        let Some(entry) = self.entries.get_mut(&transfer_id) else { return Ok(false) };
        let credit = entry.credit.checked_sub(len + ITEM_OVERHEAD);
        entry.credit = credit.ok_or(DecodeError::Invalid("a stream exceeds its credit"))?;
        Ok(true)
    }

    /// Appends `item` to its stream. It becomes readable at the next [`flush`](Self::flush).
    #[inline]
    pub(super) fn push_item(&mut self, transfer_id: u64, item: ManagedBuffer) {
        if transfer_id != self.batch_id {
            self.flush();
            self.batch_id = transfer_id;
        }
        self.batch.push(item);
    }

    #[inline]
    pub(super) fn flush(&mut self) {
        if !self.batch.is_empty() {
            let items = self.batch.drain(..);
            if let Some(entry) = self.entries.get(&self.batch_id) {
                entry.queue.push(items);
            }
        }
    }

    /// Ends the stream `transfer_id` with `result`, if it is open.
    pub(super) fn end(&mut self, transfer_id: u64, result: Result<(), Status>) {
        self.flush();
        if let Some(entry) = self.entries.remove(&transfer_id) {
            self.response_count -= usize::from(entry.is_response);
            entry.queue.end(result);
        }
        if self.entries.is_empty() {
            self.batch = Vec::new();
        }
    }

    /// Fails every stream with the status that `create_status` returns.
    pub(super) fn fail_all(&mut self, create_status: impl Fn() -> Status) {
        self.flush();
        self.entries.drain().for_each(|(_, entry)| entry.queue.end(Err(create_status())));
        self.response_count = 0;
    }

    /// Grants credit to the streams that have been read, and stops those that have been dropped.
    pub(super) fn advance_woken(&mut self, output: &mut Output) {
        self.woken.collect_woken();
        while let Some(transfer_id) = self.woken.pop() {
            let Some(entry) = self.entries.get_mut(&transfer_id) else { continue };
            let status = entry.queue.get_status(entry.waker.rearm(), |_| true);
            if status.is_dropped {
                output.send_control(&ExtensionMessage::Stop { transfer_id });
                self.end(transfer_id, Ok(()));
            } else if status.has_started {
                let share = (self.account.get_headroom(PoolKind::Requests) / HEADROOM_DIVISOR) as u64;
                let window = share.clamp(MIN_STREAM_WINDOW, self.max_window);
                let len = window.saturating_sub(entry.credit + status.unread_cost);
                if len >= window / 4 {
                    entry.credit += len;
                    output.send_control(&ExtensionMessage::Credit { transfer_id, len });
                }
            }
        }
    }
}
