//! One connection's use of its server's memory budget.

use std::task::{Context, Poll, ready};

use tokio::time::Instant;

use super::limits::{PENDING_REQUEST_LEN, ServingLimits};
use crate::budget::{CONNECTION_ALLOWANCE, MemoryAccount, MemoryCharge, PoolKind};
use crate::context::TransportContext;
use crate::error::Cause;

const MIN_BUFFER_LEN: usize = 4 << 10;
/// The length of a buffer when there is no pressure.
pub(super) const MAX_BUFFER_LEN: usize = 256 << 10;
/// A buffer may take the application's headroom divided by this. So the buffers of blocked connections shrink
/// as their number grows, and their sum stays within the application's share.
const HEADROOM_DIVISOR: usize = 64;
/// The pending calls of a connection may take the application's headroom divided by this.
const CALL_HEADROOM_DIVISOR: usize = 16;
/// This many calls fit in a connection's allowance.
const MIN_CALL_COUNT: usize = 4;
/// Several times what the small bodies of one poll can take.
const AMPLE_HEADROOM: usize = 8 << 20;
/// The stall timeout is `idle_timeout` divided by this: 10 s by default.
const STALL_TIMEOUT_DIVISOR: u32 = 12;
/// In each stall timeout, a connection must transfer the memory that it holds divided by this. Otherwise one
/// byte at a time would keep that memory for ever.
const MIN_PROGRESS_DIVISOR: u64 = 16;

pub(super) struct ConnectionMemory {
    context: TransportContext,
    /// The requests that have been received, plus `reserved_len`.
    requests: MemoryCharge,
    buffers: MemoryCharge,
    /// The reservation for the header or the body that is being received.
    reserved_len: usize,
    /// The start of the current stall timeout, and the connection's byte count at that time.
    last_progress: (Instant, u64),
}

impl ConnectionMemory {
    pub(super) fn new(context: TransportContext, account: &MemoryAccount, now: Instant) -> Self {
        Self {
            context,
            requests: account.create_charge(PoolKind::Requests),
            buffers: account.create_charge(PoolKind::Buffers),
            reserved_len: 0,
            last_progress: (now, 0),
        }
    }

    /// The connection's current limits.
    pub(super) fn get_limits(&self) -> ServingLimits {
        let config = self.context.config();
        let buffer_headroom = self.buffers.account().get_headroom(PoolKind::Buffers);
        let request_headroom = self.requests.account().get_headroom(PoolKind::Requests);
        let affordable_call_count = buffer_headroom / CALL_HEADROOM_DIVISOR / PENDING_REQUEST_LEN;
        ServingLimits {
            buffer_len: (buffer_headroom / HEADROOM_DIVISOR).clamp(MIN_BUFFER_LEN, MAX_BUFFER_LEN),
            request_bytes: (self.requests.len() + request_headroom)
                .max(CONNECTION_ALLOWANCE)
                .min(config.max_message_len),
            response_bytes: (request_headroom / 2).max(MAX_BUFFER_LEN),
            call_count: affordable_call_count.max(MIN_CALL_COUNT).min(config.max_concurrent_calls.max(1)),
            has_ample_memory: request_headroom >= AMPLE_HEADROOM,
        }
    }

    /// Reserves `len` bytes for a header or a body, in addition to the `request_bytes` already received.
    pub(super) fn poll_reserve(&mut self, cx: &mut Context<'_>, request_bytes: usize, len: u64) -> Poll<()> {
        self.requests.resize(request_bytes);
        self.reserved_len = ready!(poll_grow_counted(cx, &self.context, &mut self.requests, len));
        Poll::Ready(())
    }

    /// Reserves `len` bytes without waiting, because another reservation covers them.
    pub(super) fn force_reserve(&mut self, len: u64) {
        self.requests.cancel_wait();
        self.reserved_len = len as usize;
    }

    pub(super) fn has_reservation(&self) -> bool {
        self.reserved_len > 0
    }

    pub(super) fn awaits_reservation(&self) -> bool {
        self.requests.is_waiting()
    }

    /// Ends the reservation. Its bytes stay charged until [`update_charges`](Self::update_charges), so that
    /// they pass to the completed request and not to another connection.
    pub(super) fn end_reservation(&mut self) {
        self.reserved_len = 0;
    }

    /// Waits until the application's queued responses are few enough to start more.
    pub(super) fn poll_response_capacity(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let was_waiting = self.buffers.is_waiting();
        let result = self.buffers.poll_within_share(cx);
        if result.is_pending() && !was_waiting {
            self.context.counters().memory_waits.add(1);
        }
        result
    }

    /// Records what the connection retains until its next poll.
    pub(super) fn update_charges(&mut self, request_bytes: usize, buffer_bytes: usize) {
        self.requests.resize(request_bytes + self.reserved_len);
        // Capped, so that one large response cannot pause every other connection.
        self.buffers.resize(buffer_bytes.min(CONNECTION_ALLOWANCE + self.buffers.pool_limit() / 4));
    }

    /// Fails if the connection has held memory with too little progress, and others are waiting for it.
    /// `transferred_bytes` is its total so far. `is_exempt` restarts the timeout, and is for a wait for the
    /// handler or a disk.
    pub(super) fn check_stall(
        &mut self,
        now: Instant,
        transferred_bytes: u64,
        is_exempt: bool,
    ) -> Result<(), Cause> {
        let account = self.requests.account();
        let held_len = account.counted_len() as u64;
        let (start_time, initial_bytes) = self.last_progress;
        let timeout = self.context.config().idle_timeout / STALL_TIMEOUT_DIVISOR;
        if is_exempt || transferred_bytes - initial_bytes >= held_len.div_ceil(MIN_PROGRESS_DIVISOR) {
            self.last_progress = (now, transferred_bytes);
        } else if now - start_time >= timeout && account.is_blocking_waiters() {
            return Err(Cause::Disconnected(format!(
                "stalled for {timeout:?} while holding {held_len} bytes of server_memory_limit, for which \
                 requests are waiting"
            )));
        }
        Ok(())
    }
}

/// Grows `charge` by `len` once that fits, and counts a wait in the metrics of `context`. Returns the added length,
/// which is at most the entire pool.
pub(super) fn poll_grow_counted(
    cx: &mut Context<'_>,
    context: &TransportContext,
    charge: &mut MemoryCharge,
    len: u64,
) -> Poll<usize> {
    let len = len.min(charge.pool_limit() as u64) as usize;
    let was_waiting = charge.is_waiting();
    let result = charge.poll_grow(cx, len);
    if result.is_pending() && !was_waiting {
        context.counters().memory_waits.add(1);
    }
    result.map(|()| len)
}

/// The largest allocation that `account` may currently use for an optimization.
pub(super) fn get_optional_len(account: &MemoryAccount) -> usize {
    account.get_headroom(PoolKind::Buffers) / HEADROOM_DIVISOR
}
