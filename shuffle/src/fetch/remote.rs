//! Executes the planner's requests, each in its own task, so that blocks arrive while the consumer works.

use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use croupier_blockstore::{BlockClient, Transfer};
use croupier_transport::disk::Spool;
use croupier_transport::{ManagedBuffer, Placement};
use foldhash::HashMap;
use futures::StreamExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use super::budget::FetchBudget;
use super::plan::FetchPlan;
use super::planner::{BlockStorage, ConsumerState, Planner, Request};
use super::resources::FetchResources;
use crate::error::fetch::FetchErrorKind;
use crate::location::Location;

/// A message from a request's task to the consumer.
pub(super) enum RemoteEvent {
    /// A block has been received, or has failed after all retries.
    BlockCompleted { block_index: usize, result: Result<ManagedBuffer, FetchErrorKind>, permit: MemoryPermit },
    /// The task was dropped before it finished, as happens when the runtime shuts down.
    TaskDropped,
}

/// A block's share of the limits. Dropping it releases that share, which may start further requests.
pub(super) struct MemoryPermit {
    driver: Arc<RemoteDriver>,
    storage: BlockStorage,
}

impl Drop for MemoryPermit {
    fn drop(&mut self) {
        self.driver.release_block(self.storage);
    }
}

impl fmt::Debug for MemoryPermit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.storage.fmt(f)
    }
}

/// Connects a [`Planner`] to the network. Shared by the fetcher, its tasks and its blocks.
pub(super) struct RemoteDriver {
    budget: FetchBudget,
    retry_count: AtomicU64,
    /// `None` after cancellation, so that a block that outlives its fetcher retains almost no memory.
    state: Mutex<Option<Box<DriverState>>>,
}

struct DriverState {
    planner: Planner,
    runtime: Handle,
    request_context: Arc<RequestContext>,
    /// By request id.
    tasks: HashMap<u64, AbortHandle>,
}

/// The values that all requests of one fetcher share.
struct RequestContext {
    client: BlockClient,
    temp_dir: PathBuf,
    plan: Arc<FetchPlan>,
    /// The planner's limits bound this channel.
    events: mpsc::UnboundedSender<RemoteEvent>,
}

/// Sends [`RemoteEvent::TaskDropped`] if a request's task is dropped before it finishes.
struct TaskDropGuard {
    context: Arc<RequestContext>,
    is_finished: bool,
}

impl Drop for TaskDropGuard {
    fn drop(&mut self) {
        if !self.is_finished {
            // This fails only if the consumer has been dropped.
            let _ = self.context.events.send(RemoteEvent::TaskDropped);
        }
    }
}

impl RemoteDriver {
    /// Creates a driver and the receiver of its events. No request starts before the first update.
    pub(super) fn new(
        resources: &FetchResources,
        client: BlockClient,
        plan: Arc<FetchPlan>,
        planner: Planner,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<RemoteEvent>) {
        let (events, receiver) = mpsc::unbounded_channel();
        let state = DriverState {
            planner,
            runtime: resources.runtime.clone(),
            request_context: Arc::new(RequestContext {
                client,
                temp_dir: resources.resolve_temp_dir(),
                plan,
                events,
            }),
            tasks: HashMap::default(),
        };
        let driver = Self {
            budget: resources.config.budget.clone(),
            retry_count: 0.into(),
            state: Mutex::new(Some(Box::new(state))),
        };
        (Arc::new(driver), receiver)
    }

    pub(super) fn retry_count(&self) -> u64 {
        self.retry_count.load(Ordering::Relaxed)
    }

    /// Applies `update` to the planner, then starts the requests that it allows. Returns the result of
    /// `update`, or `None` if the fetch has been cancelled.
    pub(super) fn update_planner<T>(
        self: &Arc<Self>,
        consumer: ConsumerState,
        update: impl FnOnce(&mut Planner) -> T,
    ) -> Option<T> {
        let mut state = self.state.lock();
        let state = state.as_mut()?;
        let result = update(&mut state.planner);
        while let Some(request) = state.planner.poll_request(consumer) {
            let request_id = request.id;
            let guard = TaskDropGuard { context: state.request_context.clone(), is_finished: false };
            let task = state.runtime.spawn(self.clone().run_request(request, guard));
            state.tasks.insert(request_id, task.abort_handle());
        }
        Some(result)
    }

    /// Records that the consumer has taken the block that holds `permit`.
    pub(super) fn mark_delivered(self: &Arc<Self>, permit: &MemoryPermit) {
        self.update_planner(ConsumerState::Busy, |planner| planner.mark_delivered(permit.storage));
    }

    /// Aborts all requests, and releases the memory that they had reserved.
    pub(super) fn cancel_requests(&self) {
        let Some(mut state) = self.state.lock().take() else { return };
        state.planner.cancel_requests();
        state.tasks.values().for_each(AbortHandle::abort);
    }

    fn release_block(self: &Arc<Self>, storage: BlockStorage) {
        let is_cancelled =
            self.update_planner(ConsumerState::Busy, |planner| planner.release_block(storage)).is_none();
        if is_cancelled {
            self.budget.release_bytes(storage.memory_bytes());
        }
    }

    /// Chooses where to store block `index` of request `request_id`, whose actual size is `len`.
    ///
    /// All blocks of a request that go to disk share `spool`. With a file for each, blocks that exceed
    /// their hints could exhaust the file descriptors.
    fn place_block(&self, request_id: u64, index: usize, len: u64, spool: &OnceLock<Spool>) -> Placement {
        let mut state = self.state.lock();
        let Some(state) = state.as_mut() else { return Placement::Discard };
        match state.planner.place_block(request_id, index, len) {
            BlockStorage::Memory(_) => Placement::Memory,
            BlockStorage::Disk => {
                Placement::Disk(spool.get_or_init(|| Spool::new(&state.request_context.temp_dir)).clone())
            }
        }
    }

    async fn run_request(self: Arc<Self>, request: Request, mut guard: TaskDropGuard) {
        let RequestContext { client, plan, events, .. } = &*guard.context;
        let Location { executor, server: Some(server) } = &*plan.locations[request.location_index] else {
            return;
        };
        let request_id = request.id;
        let ids = request.block_indexes.iter().map(|&index| plan.blocks[index].request.id).collect();
        let driver = self.clone();
        let spool = OnceLock::new();
        let placer = move |index, len| driver.place_block(request_id, index, len, &spool);
        let transfer = if request.is_oversized { Transfer::Streams } else { Transfer::Chunks };
        let mut fetch = client.fetch_into(server, executor, ids, placer).transfer(transfer);
        let mut reported_retries = 0;
        while let Some((index, result)) = fetch.next().await {
            if fetch.retries() > reported_retries {
                self.retry_count.fetch_add((fetch.retries() - reported_retries).into(), Ordering::Relaxed);
                reported_retries = fetch.retries();
            }
            let complete_block = |planner: &mut Planner| planner.complete_block(request_id, index);
            let Some(storage) = self.update_planner(ConsumerState::Busy, complete_block) else { break };
            let result = match result {
                Ok(buffer) => Ok(buffer),
                Err(error) if fetch.is_client_rejected() => Err(FetchErrorKind::Rejected(error.cause)),
                Err(error) => Err(FetchErrorKind::Transfer(error.cause)),
            };
            let permit = MemoryPermit { driver: self.clone(), storage };
            let block_index = request.block_indexes[index];
            if events.send(RemoteEvent::BlockCompleted { block_index, result, permit }).is_err() {
                break;
            }
        }
        guard.is_finished = true;
        if let Some(state) = self.state.lock().as_mut() {
            state.tasks.remove(&request_id);
        }
    }
}
