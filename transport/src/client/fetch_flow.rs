//! Bounds the memory of a fetch whose caller polls more slowly than its bodies arrive.
//!
//! A croupier server is paused. Spark's cannot be, and a pause takes a round trip, so bodies beyond the limit wait in
//! a temporary file.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::mailbox::{Control, ControlQueue};
use crate::buffer::{ManagedBuffer, Placement, Placer};
use crate::context::TransportContext;
use crate::disk::Spool;
use crate::error::Cause;

/// The server is paused at `max_unread_len` divided by this, and resumed at half of that.
const PAUSE_DIVISOR: usize = 4;

/// The result of one chunk or stream.
pub(crate) struct FetchResult {
    /// The position of the chunk or stream in the fetch.
    pub(crate) position: usize,
    pub(crate) body: Result<ManagedBuffer, Cause>,
    /// The body is in a file, although its placer selected memory.
    pub(crate) is_spilled: bool,
}

impl FetchResult {
    pub(super) fn get_memory_len(&self) -> usize {
        self.body.as_ref().ok().and_then(ManagedBuffer::as_bytes).map_or(0, Bytes::len)
    }
}

/// The state that both ends of a fetch's channel share.
pub(super) struct FetchFlow {
    request_id: i64,
    controls: Arc<ControlQueue>,
    pause_len: usize,
    unread_len: AtomicUsize,
    /// Locked while a control is queued, so that pauses and resumptions alternate.
    is_paused: Mutex<bool>,
}

impl FetchFlow {
    pub(super) fn new(request_id: i64, controls: Arc<ControlQueue>, max_unread_len: usize) -> Self {
        let pause_len = max_unread_len / PAUSE_DIVISOR;
        Self { request_id, controls, pause_len, unread_len: 0.into(), is_paused: false.into() }
    }

    pub(super) fn record_read(&self, len: usize) {
        self.unread_len.fetch_sub(len, Relaxed);
        self.update_pause();
    }

    pub(super) fn cancel(&self) {
        self.controls.push(Control::Cancel(self.request_id));
    }

    fn record_received(&self, len: usize) {
        if self.unread_len.fetch_add(len, Relaxed) + len > self.pause_len {
            self.update_pause();
        }
    }

    fn update_pause(&self) {
        let mut is_paused = self.is_paused.lock();
        let max_len = if *is_paused { self.pause_len / 2 } else { self.pause_len };
        let should_pause = self.unread_len.load(Relaxed) > max_len;
        if should_pause != *is_paused {
            *is_paused = should_pause;
            let create_control = if should_pause { Control::Pause } else { Control::Resume };
            self.controls.push(create_control(self.request_id));
        }
    }
}

/// The connection's end of a fetch.
pub(crate) struct ReplySender {
    context: TransportContext,
    placer: Box<dyn Placer>,
    /// Bounded by the number of chunks or streams.
    results: mpsc::UnboundedSender<FetchResult>,
    flow: Arc<FetchFlow>,
    /// The memory of the latest body, which even a prompt caller has not yet polled when the next one begins.
    last_len: AtomicUsize,
    spill: OnceLock<Spool>,
}

impl ReplySender {
    pub(super) fn new(
        context: TransportContext,
        placer: Box<dyn Placer>,
        results: mpsc::UnboundedSender<FetchResult>,
        flow: Arc<FetchFlow>,
    ) -> Self {
        Self { context, placer, results, flow, last_len: 0.into(), spill: OnceLock::new() }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.results.is_closed()
    }

    pub(crate) fn is_paused(&self) -> bool {
        *self.flow.is_paused.lock()
    }

    /// Returns the destination of the body at `position`, of `len` bytes, and whether that is a spill.
    #[inline]
    pub(crate) fn select_placement(&self, position: usize, len: u64) -> (Placement, bool) {
        let config = self.context.config();
        let unread_len = self.flow.unread_len.load(Relaxed).saturating_sub(self.last_len.load(Relaxed));
        match self.placer.place(position, len) {
            Placement::Memory if unread_len > config.max_unread_len => {
                (Placement::Disk(self.spill.get_or_init(|| Spool::new(&config.temp_dir)).clone()), true)
            }
            placement => (placement, false),
        }
    }

    #[inline]
    pub(crate) fn send(&self, result: FetchResult) {
        let len = result.get_memory_len();
        if len > 0 {
            self.last_len.store(len, Relaxed);
            self.flow.record_received(len);
        }
        // This fails only if the caller has cancelled.
        let _ = self.results.send(result);
    }
}
