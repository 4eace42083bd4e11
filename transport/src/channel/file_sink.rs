//! Receives one body into a file in bounded memory. The socket is read while a blocking thread writes.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use super::write_batch::WriteBatch;
use crate::disk::{DiskError, FileSegment, Spool};
use crate::error::Cause;
use crate::socket::Socket;

/// Enough pipes to hold the default `stream_window`. Further bytes wait in memory.
const MAX_PIPE_COUNT: usize = 6;
/// For a shorter body, copying is faster than creating a pipe.
const MIN_PIPED_BODY_LEN: u64 = 1 << 20;

pub(super) struct FileSink {
    shared: Arc<SinkShared>,
    /// The limit of the bytes that have been received and not written.
    max_buffered_len: u64,
    received_len: u64,
    /// The number of pipes that may still be created.
    pipe_quota: usize,
    _writer: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct SinkShared {
    state: Mutex<SinkState>,
    batch_queued: Notify,
}

#[derive(Default)]
struct SinkState {
    batches: VecDeque<WriteBatch>,
    /// Written batches, for reuse.
    spare_batches: Vec<WriteBatch>,
    written_len: u64,
    /// The body once all of it is in the file, or the first error.
    result: Option<Result<FileSegment, Cause>>,
    waker: Option<Waker>,
}

/// How far a sink has written.
pub(super) enum WriteProgress {
    /// This many bytes have been received and not written.
    Buffered(u64),
    Finished(Result<FileSegment, Cause>),
}

impl FileSink {
    /// Starts to write a body of `body_len` bytes, which must not be 0, to `spool`.
    pub(super) fn new(spool: Spool, body_len: u64, max_buffered_len: u64, is_zero_copy: bool) -> Self {
        let shared = Arc::<SinkShared>::default();
        let writer = tokio::spawn({
            let shared = shared.clone();
            async move {
                let result = shared.write_body(spool, body_len).await;
                shared.update_state(|state| state.result = Some(result.map_err(Cause::from)));
            }
        });
        let pipe_quota = if is_zero_copy && body_len > MIN_PIPED_BODY_LEN { MAX_PIPE_COUNT } else { 0 };
        Self {
            shared,
            max_buffered_len,
            received_len: 0,
            pipe_quota,
            _writer: AbortOnDropHandle::new(writer),
        }
    }

    pub(super) fn max_buffered_len(&self) -> u64 {
        self.max_buffered_len
    }

    /// Returns the progress, and has `waker` woken when it changes.
    pub(super) fn get_progress(&self, waker: &Waker) -> WriteProgress {
        let mut state = self.shared.state.lock();
        state.waker = Some(waker.clone());
        let buffered_len = self.received_len - state.written_len;
        state.result.clone().map_or(WriteProgress::Buffered(buffered_len), WriteProgress::Finished)
    }

    /// Appends `bytes`, which were read together with a header.
    pub(super) fn extend(&mut self, bytes: &[u8]) {
        let open_batch =
            self.shared.state.lock().batches.pop_back_if(|batch| batch.is_open() && !batch.is_pipe());
        let mut batch = open_batch.unwrap_or_default();
        batch.extend(bytes);
        self.queue_batch(batch, bytes.len());
    }

    /// Reads at most `max_len` bytes from `socket`.
    pub(super) fn poll_fill(
        &mut self,
        cx: &mut Context<'_>,
        socket: &mut Socket,
        max_len: usize,
    ) -> Poll<io::Result<usize>> {
        loop {
            let mut batch = self.take_open_batch();
            let result = batch.poll_fill(cx, socket, max_len);
            self.queue_batch(batch, if let Poll::Ready(Ok(Some(len))) = result { len } else { 0 });
            // `None` means that the batch was full.
            if let Some(result) = std::task::ready!(result).transpose() {
                return Poll::Ready(result);
            }
        }
    }

    /// Takes the last queued batch if it has capacity, so that writes grow while the disk is busy. Prefers a pipe.
    fn take_open_batch(&mut self) -> WriteBatch {
        let mut state = self.shared.state.lock();
        if let Some(batch) = state.batches.pop_back_if(|batch| batch.is_open() && batch.is_pipe()) {
            return batch;
        }
        if let Some(index) = state.spare_batches.iter().rposition(WriteBatch::is_pipe) {
            return state.spare_batches.swap_remove(index);
        }
        if self.pipe_quota > 0 {
            self.pipe_quota -= 1;
            match WriteBatch::create_pipe() {
                Some(batch) => return batch,
                None => self.pipe_quota = 0,
            }
        }
        state
            .batches
            .pop_back_if(|batch| batch.is_open())
            .or_else(|| state.spare_batches.pop())
            .unwrap_or_default()
    }

    /// Returns `batch`, to which `added_len` bytes were appended.
    fn queue_batch(&mut self, batch: WriteBatch, added_len: usize) {
        self.received_len += added_len as u64;
        let mut state = self.shared.state.lock();
        if batch.len() == 0 {
            state.spare_batches.push(batch);
        } else {
            state.batches.push_back(batch);
            drop(state);
            self.shared.batch_queued.notify_one();
        }
    }
}

impl Drop for FileSink {
    /// Ends a running job after its current batch.
    fn drop(&mut self) {
        self.shared.state.lock().batches.clear();
    }
}

impl SinkShared {
    async fn write_body(self: &Arc<Self>, spool: Spool, body_len: u64) -> Result<FileSegment, DiskError> {
        let target = spool.allocate(body_len).await?;
        let file = target.file();
        while self.state.lock().written_len < body_len {
            if self.state.lock().batches.is_empty() {
                self.batch_queued.notified().await;
                continue;
            }
            let shared = self.clone();
            let target = target.clone();
            let job = move || shared.write_batches(&target);
            file.disk().run(job).await.map_err(DiskError::wrap("write", file.path()))?;
        }
        Ok(target)
    }

    /// Writes batches until none is queued. Blocks the thread.
    fn write_batches(&self, target: &FileSegment) -> io::Result<()> {
        loop {
            let mut state = self.state.lock();
            let Some(mut batch) = state.batches.pop_front() else { return Ok(()) };
            let offset = target.offset() + state.written_len;
            drop(state);
            let len = batch.len() as u64;
            batch.write_at(target.file(), offset)?;
            self.update_state(|state| {
                state.written_len += len;
                if batch.is_reusable() {
                    state.spare_batches.push(batch);
                }
            });
        }
    }

    fn update_state(&self, update: impl FnOnce(&mut SinkState)) {
        let mut state = self.state.lock();
        update(&mut state);
        let waker = state.waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }
}
