//! The sized transfers that a connection is receiving: bodies of known length, each into memory or a file.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use foldhash::HashMap;
use tokio::time::Instant;

use super::body_sink::{BodySink, FileBuffering};
use super::body_target::BodyTarget;
use super::limits::PENDING_REQUEST_LEN;
use super::memory::poll_grow_counted;
use super::output::Output;
use super::wake_queue::{KeyWaker, WakeQueue};
use crate::budget::{MemoryAccount, MemoryCharge, PoolKind};
use crate::buffer::{ManagedBuffer, Placement};
use crate::context::TransportContext;
use crate::error::Cause;
use crate::protocol::DecodeError;
use crate::protocol::extension::{ExtensionMessage, MAX_ITEM_LEN, SIZED_RESPONSE_CREDIT};
use crate::task_signal::TaskSignal;

/// At most this many request bodies are received at once. The others get no credit.
const MAX_ADMITTED_COUNT: usize = 4;
/// Each admitted request also reserves this much for the requests that arrive between its frames. If those waited for
/// the memory that it holds, it could never complete.
const INTERLEAVED_REQUEST_LEN: u64 = 2 * MAX_ITEM_LEN as u64;

/// A body that is complete or has failed, with its consumer.
pub(super) type FinishedBody = (BodyTarget, Result<ManagedBuffer, Cause>);

pub(super) struct SizedReceivers {
    context: TransportContext,
    account: MemoryAccount,
    window: u64,
    buffering: FileBuffering,
    entries: HashMap<u64, Entry>,
    woken: WakeQueue,
    /// The requests that wait for memory, with their destinations.
    unadmitted: VecDeque<(u64, Placement)>,
    admitted_count: usize,
    response_count: usize,
    /// The memory of the requests, excluding their bodies.
    request_bytes: usize,
}

struct Entry {
    target: BodyTarget,
    /// `None` before a request is admitted, and while a frame is being read into it.
    sink: Option<BodySink>,
    /// A request's reservation.
    charge: Option<MemoryCharge>,
    is_admitted: bool,
    len: u64,
    received_len: u64,
    granted_len: u64,
    /// `received_len` at the last timeout check, and since when it has been that.
    last_progress: Option<(u64, Instant)>,
    waker: KeyWaker,
}

impl SizedReceivers {
    pub(super) fn new(
        context: &TransportContext,
        account: MemoryAccount,
        signal: Arc<TaskSignal>,
        is_zero_copy: bool,
    ) -> Self {
        let window = context.config().get_stream_window();
        Self {
            context: context.clone(),
            account,
            window,
            buffering: FileBuffering { max_len: window.max(SIZED_RESPONSE_CREDIT), is_zero_copy },
            entries: HashMap::default(),
            woken: WakeQueue::new(signal),
            unadmitted: VecDeque::new(),
            admitted_count: 0,
            response_count: 0,
            request_bytes: 0,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn contains(&self, transfer_id: u64) -> bool {
        self.entries.contains_key(&transfer_id)
    }

    pub(super) fn has_responses(&self) -> bool {
        self.response_count > 0
    }

    pub(super) fn request_bytes(&self) -> usize {
        self.request_bytes
    }

    /// Whether requests of `len` bytes in all are covered by the reservation of an admitted transfer.
    pub(super) fn covers_requests(&self, len: u64) -> bool {
        self.admitted_count > 0 && len <= INTERLEAVED_REQUEST_LEN
    }

    /// Whether a request waits for this side, with none of the peer's in progress.
    pub(super) fn awaits_admission(&self) -> bool {
        !self.unadmitted.is_empty() && self.admitted_count == 0
    }

    pub(super) fn awaits_disk(&mut self) -> bool {
        let mut entries = self.entries.values_mut();
        entries.any(|Entry { sink, waker, .. }| {
            sink.as_mut().is_some_and(|sink| sink.get_buffered_len(waker.as_waker()) > 0)
        })
    }

    /// Stops the transfers that have received nothing for `request_timeout`, and returns their failures. Pings would
    /// otherwise keep one open for ever behind a hung disk. None expires while the connection `is_reading_frame`, which
    /// may be slow and has the connection's own timeouts.
    pub(super) fn expire_stalled(
        &mut self,
        now: Instant,
        is_reading_frame: bool,
        output: &mut Output,
    ) -> Vec<FinishedBody> {
        let timeout = self.context.config().request_timeout;
        let mut stalled_ids = Vec::new();
        for (&transfer_id, entry) in self.entries.iter_mut().filter(|(_, entry)| entry.is_admitted) {
            entry.target.record_progress();
            entry.last_progress.take_if(|(len, _)| *len != entry.received_len || is_reading_frame);
            if now - entry.last_progress.get_or_insert((entry.received_len, now)).1 >= timeout {
                stalled_ids.push(transfer_id);
            }
        }
        let expire = |transfer_id| Some((self.stop(transfer_id, output)?, Err(Cause::TimedOut(timeout))));
        stalled_ids.into_iter().filter_map(expire).collect()
    }

    /// Begins the transfer `transfer_id`, which must be new, of `len` bytes for `target`.
    pub(super) fn insert(&mut self, transfer_id: u64, target: BodyTarget, len: u64, placement: Placement) {
        let waker = self.woken.create_waker(transfer_id);
        let is_admitted = !target.is_request();
        let mut entry = Entry {
            target,
            sink: None,
            charge: None,
            is_admitted,
            len,
            received_len: 0,
            granted_len: 0,
            last_progress: None,
            waker,
        };
        if is_admitted {
            entry.sink = Some(BodySink::new(&self.context, placement, len, self.buffering));
            entry.granted_len = SIZED_RESPONSE_CREDIT;
            self.response_count += 1;
        } else {
            self.request_bytes += entry.target.get_request_len() + PENDING_REQUEST_LEN;
            self.unadmitted.push_back((transfer_id, placement));
        }
        self.entries.insert(transfer_id, entry);
    }

    /// Reserves memory for the oldest request that has none. An upload first waits for `poll_upload_ready`.
    pub(super) fn poll_admit(
        &mut self,
        cx: &mut Context<'_>,
        poll_upload_ready: impl FnOnce(&mut Context<'_>) -> Poll<()>,
    ) -> Poll<()> {
        let Some((transfer_id, placement)) = self.unadmitted.front() else { return Poll::Pending };
        let Some(entry) = self.entries.get_mut(transfer_id) else { return Poll::Pending };
        if self.admitted_count >= MAX_ADMITTED_COUNT {
            return Poll::Pending;
        }
        if entry.charge.is_none() && entry.target.is_upload() {
            ready!(poll_upload_ready(cx));
        }
        let charge = entry.charge.get_or_insert_with(|| self.account.create_charge(PoolKind::Requests));
        let len = self.buffering.get_memory_len(placement, entry.len) + INTERLEAVED_REQUEST_LEN;
        ready!(poll_grow_counted(cx, &self.context, charge, len));
        entry.sink = Some(BodySink::new(&self.context, placement.clone(), entry.len, self.buffering));
        entry.is_admitted = true;
        entry.waker.wake();
        self.admitted_count += 1;
        self.unadmitted.pop_front();
        Poll::Ready(())
    }

    /// Lends the sink of `transfer_id` for a frame of `len` bytes. Returns `None` if the transfer has been stopped.
    pub(super) fn begin_frame(
        &mut self,
        transfer_id: u64,
        len: u64,
    ) -> Result<Option<BodySink>, DecodeError> {
        let Some(entry) = self.entries.get_mut(&transfer_id) else { return Ok(None) };
        if !entry.is_admitted || len > entry.len - entry.received_len {
            return Err(DecodeError::Invalid("a transfer exceeds its length or its credit"));
        }
        entry.received_len += len;
        Ok(entry.sink.take())
    }

    /// Takes back the `sink` that [`begin_frame`](Self::begin_frame) lent.
    pub(super) fn end_frame(
        &mut self,
        transfer_id: u64,
        sink: BodySink,
        output: &mut Output,
    ) -> Option<FinishedBody> {
        self.entries.get_mut(&transfer_id)?.sink = Some(sink);
        self.advance(transfer_id, output)
    }

    /// Advances the transfers whose files have been written to, and returns those that have finished.
    pub(super) fn advance_woken(&mut self, output: &mut Output) -> Vec<FinishedBody> {
        let mut finished = Vec::new();
        self.woken.collect_woken();
        while let Some(transfer_id) = self.woken.pop() {
            finished.extend(self.advance(transfer_id, output));
        }
        finished
    }

    /// Stops the responses whose callers have cancelled.
    pub(super) fn stop_cancelled(&mut self, output: &mut Output) {
        let cancelled = self.entries.iter().filter(|(_, entry)| entry.target.is_cancelled());
        for transfer_id in cancelled.map(|(&transfer_id, _)| transfer_id).collect::<Vec<_>>() {
            self.stop(transfer_id, output);
        }
    }

    fn stop(&mut self, transfer_id: u64, output: &mut Output) -> Option<BodyTarget> {
        output.send_control(&ExtensionMessage::Stop { transfer_id });
        self.remove(transfer_id)
    }

    /// Drops the received part of `transfer_id`, and returns its consumer.
    pub(super) fn remove(&mut self, transfer_id: u64) -> Option<BodyTarget> {
        let Entry { target, is_admitted, .. } = self.entries.remove(&transfer_id)?;
        if !target.is_request() {
            self.response_count -= 1;
            return Some(target);
        }
        self.request_bytes -= target.get_request_len() + PENDING_REQUEST_LEN;
        if is_admitted {
            self.admitted_count -= 1;
        } else {
            self.unadmitted.retain(|entry| entry.0 != transfer_id);
        }
        Some(target)
    }

    /// Drops every transfer, because the peer has closed the connection.
    pub(super) fn clear(&mut self) {
        for transfer_id in self.entries.keys().copied().collect::<Vec<_>>() {
            self.remove(transfer_id);
        }
    }

    /// Grants credit for what has been stored. Returns the body if it is complete or has failed.
    fn advance(&mut self, transfer_id: u64, output: &mut Output) -> Option<FinishedBody> {
        let entry = self.entries.get_mut(&transfer_id)?;
        let waker = entry.waker.rearm();
        let sink = entry.sink.as_mut()?;
        let stored_len = entry.received_len - sink.get_buffered_len(waker);
        if matches!(sink, BodySink::Discard(_)) {
            output.send_control(&ExtensionMessage::Stop { transfer_id });
        } else if entry.received_len < entry.len || sink.poll_stored(waker).is_pending() {
            let allowed_len = entry.len.min(stored_len + self.window);
            let len = allowed_len.saturating_sub(entry.granted_len);
            if len >= self.window / 4 || (len > 0 && allowed_len == entry.len) {
                entry.granted_len = allowed_len;
                output.send_control(&ExtensionMessage::Credit { transfer_id, len });
            }
            return None;
        }
        let body = entry.sink.take()?.into_body();
        Some((self.remove(transfer_id)?, body))
    }
}
