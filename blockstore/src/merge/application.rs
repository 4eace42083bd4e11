//! One attempt of an application: its state machine behind a lock, and the signals between its connections and
//! its driver task.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use croupier_transport::{MemoryCharge, PeerText};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::context::MergeContext;
use super::error::MergeError;
use super::layout::MergeLayout;
use super::memory::MemoryShare;
use super::metrics::record_operation;
use super::name::{MergeId, PartitionId};
use super::state::{Block, MergeState, Partitions, PushOutcome, Snapshot};
use crate::local::executor::ExecutorFiles;
use crate::message::BlockMessage;

/// How long a response waits for its change to be synced. The index files make finalization durable regardless.
const SAVE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Application {
    pub(super) id: String,
    pub(super) layout: MergeLayout,
    pub(super) files: Arc<ExecutorFiles>,
    pub(super) context: Arc<MergeContext>,
    pub(super) inner: Mutex<Inner>,
    /// Wakes the driver's writer.
    pub(super) write_request: Notify,
    /// Wakes every [`wait_until`](Self::wait_until).
    change: Notify,
    /// A copy of [`MergeState::must_wait`], so that a connection can test it without the lock.
    must_wait: AtomicBool,
    is_closed: AtomicBool,
}

#[derive(Debug)]
pub(super) struct Inner {
    pub(super) state: MergeState,
    memory: MemoryShare,
    /// Whether the files of earlier processes and attempts have been dealt with. Nothing is written until then.
    pub(super) is_recovered: bool,
    pub(super) needs_cleanup: bool,
    /// The number of changes that must be stored, and how many of them the driver has tried to store.
    pub(super) change_count: u64,
    pub(super) saved_change_count: u64,
    /// The layout of the attempt that replaces this one.
    pub(super) successor: Option<MergeLayout>,
    /// Once the application is closed, the number of files that the first attempt to delete them all has deleted.
    pub(super) deleted_file_count: Option<u64>,
    /// Whether the driver has ended, so that nothing will write to the directories again.
    pub(super) is_stopped: bool,
}

impl Application {
    pub(super) fn new(
        context: Arc<MergeContext>,
        id: String,
        layout: MergeLayout,
        files: ExecutorFiles,
        snapshot: &Snapshot,
    ) -> Self {
        let inner = Inner {
            state: MergeState::new(&context.config, snapshot),
            memory: context.budget.create_share(),
            is_recovered: false,
            needs_cleanup: false,
            change_count: 1,
            saved_change_count: 0,
            successor: None,
            deleted_file_count: None,
            is_stopped: false,
        };
        Self {
            id,
            layout,
            files: Arc::new(files),
            context,
            inner: Mutex::new(inner),
            write_request: Notify::new(),
            change: Notify::new(),
            must_wait: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
        }
    }

    /// Whether the application has ended, or a higher attempt has replaced it.
    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    /// Makes the driver delete every file and stop.
    pub(super) fn close(&self) {
        self.update(|_| self.is_closed.store(true, Relaxed));
        self.write_request.notify_one();
    }

    /// Charges the application's memory to the server of `connection`.
    pub(super) fn attach_server(&self, connection: &MemoryCharge) {
        self.inner.lock().memory.attach_server(&self.id, connection);
    }

    pub(super) fn check_attempt(&self, requested: i32) -> Result<(), MergeError> {
        let current = self.layout.attempt;
        if requested == current { Ok(()) } else { Err(MergeError::WrongAttempt { requested, current }) }
    }

    /// Whether a connection should call [`wait_for_capacity`](Self::wait_for_capacity) before it reads a block.
    pub(super) fn must_wait(&self) -> bool {
        self.must_wait.load(Relaxed)
    }

    /// Reserves nothing, so a sender that then stalls delays no other.
    pub(super) async fn wait_for_capacity(self: Arc<Self>) {
        self.wait_until(|inner| !inner.state.must_wait() || self.is_closed()).await;
    }

    pub(super) fn push_block(&self, id: PartitionId, block: Block) -> PushOutcome {
        self.apply_change(|inner| inner.state.push_block(id, block))
    }

    /// Closes the merge `id` to pushes. The result completes it, and returns the `MergeStatuses`.
    pub(super) fn finalize_merge(
        self: Arc<Self>,
        id: MergeId,
    ) -> Result<impl Future<Output = Result<BlockMessage, MergeError>> + use<>, MergeError> {
        let start_time = Instant::now();
        self.update(|inner| inner.state.begin_finalization(id))?;
        Ok(async move {
            let written = self.wait_until(|inner| !inner.state.has_finalization_work(id) || self.is_closed());
            if timeout(self.context.config.finalize_timeout, written).await.is_err() {
                tracing::warn!(app = %PeerText(&self.id), merge = %id, "finalizing timed out: omitting the incomplete partitions");
            }
            if self.is_closed() {
                return Err(MergeError::UnknownApp(self.id.clone()));
            }
            let partitions = self.update(|inner| {
                inner.change_count += 1;
                inner.state.end_finalization(id)
            })?;
            let statuses = build_statuses(id, partitions);
            self.wait_for_save().await;
            record_operation(&mut self.context.metrics.lock().finalizations, start_time);
            Ok(statuses)
        })
    }

    /// Removes the merge `merge` of `shuffle`, or its current merge. The driver then deletes its files.
    pub(super) fn remove_merge(&self, shuffle: u32, merge: Option<u32>) -> Result<(), MergeError> {
        self.update(|inner| {
            inner.change_count += 1;
            inner.state.remove_merge(shuffle, merge)
        })
    }

    /// Waits up to [`SAVE_TIMEOUT`] for the changes so far to be stored.
    pub(super) async fn wait_for_save(&self) {
        let change_count = self.inner.lock().change_count;
        drop(timeout(SAVE_TIMEOUT, self.wait_until(|inner| inner.saved_change_count >= change_count)).await);
    }

    /// Waits until `condition` is true. It is tested now and after each [`update`](Self::update). Cancel-safe.
    pub(super) async fn wait_until(&self, condition: impl Fn(&mut Inner) -> bool) {
        loop {
            let change = self.change.notified();
            if condition(&mut self.inner.lock()) {
                return;
            }
            change.await;
        }
    }

    /// Applies `change`, and wakes every task that waits for a condition.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Inner) -> T) -> T {
        let result = self.apply_change(change);
        self.change.notify_waiters();
        result
    }

    /// Applies `change`, accounts for the memory, and wakes the driver if it has work.
    fn apply_change<T>(&self, change: impl FnOnce(&mut Inner) -> T) -> T {
        let mut inner = self.inner.lock();
        let memory_limit = inner.memory.get_limit();
        inner.state.set_memory_limit(memory_limit);
        let result = change(&mut inner);
        let memory_len = inner.state.get_memory_len();
        inner.memory.set_usage(memory_len);
        let must_wait = inner.state.must_wait();
        if must_wait != self.must_wait() {
            self.must_wait.store(must_wait, Relaxed);
        }
        let has_garbage = inner.state.take_garbage_flag();
        inner.needs_cleanup |= has_garbage;
        let has_writes = inner.is_recovered && inner.state.has_writes();
        drop(inner);
        if has_garbage {
            self.change.notify_waiters();
        }
        if has_writes {
            self.write_request.notify_one();
        }
        result
    }
}

fn build_statuses(id: MergeId, partitions: Partitions) -> BlockMessage {
    let mut partitions: Vec<_> = partitions.into_iter().collect();
    partitions.sort_unstable_by_key(|(reduce, _)| *reduce);
    let statuses = partitions.into_iter().filter_map(|(reduce, partition)| {
        partition.get_status().map(|(bitmap, len)| (bitmap, reduce.cast_signed(), len.cast_signed()))
    });
    let (bitmaps, reduce_ids, sizes) = statuses.collect();
    let shuffle_id = id.shuffle.cast_signed();
    BlockMessage::MergeStatuses { shuffle_id, merge_id: id.merge.cast_signed(), bitmaps, reduce_ids, sizes }
}
