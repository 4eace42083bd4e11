//! The stream that merges local and remote blocks: Spark's `ShuffleBlockFetcherIterator`.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use croupier_blockstore::CorruptionCause;
use croupier_transport::{Cause, ManagedBuffer};
use foldhash::{HashMap, HashSet};
use futures::Stream;
use tokio::sync::mpsc;

use super::block::FetchedBlock;
use super::diagnosis::BlockOwner;
use super::local::LocalQueue;
use super::plan::{BlockRequest, FetchPlan};
use super::planner::{ConsumerState, Planner};
use super::remote::{MemoryPermit, RemoteDriver, RemoteEvent};
use super::resources::FetchResources;
use crate::error::fetch::{FetchError, FetchErrorKind};
use crate::location::Location;
use crate::metrics::FetchMetrics;

/// A stream of blocks, in no fixed order, within the limits of its [`FetchContext`](super::FetchContext).
///
/// Each non-empty block is delivered once, or the stream ends with an error. Polling is cancel-safe.
/// Dropping the fetcher cancels the requests in flight, and frees their memory and their streams on the
/// servers.
///
/// Drop each block after use. A consumer that retains blocks receives the later ones on disk.
#[must_use = "nothing is fetched until it is polled"]
pub struct ShuffleBlockFetcher {
    resources: FetchResources,
    plan: Arc<FetchPlan>,
    /// For each location of the plan, the index of its server. `None` if it is local or unreachable.
    peer_indexes: Vec<Option<usize>>,
    local: LocalQueue,
    /// `None` if the plan has no remote blocks.
    remote: Option<RemoteQueue>,
    refetched_block_indexes: HashSet<usize>,
    is_stopped: bool,
    waiting_since: Option<Instant>,
    metrics: FetchMetrics,
}

struct RemoteQueue {
    driver: Arc<RemoteDriver>,
    events: mpsc::UnboundedReceiver<RemoteEvent>,
}

type FetchResult = Result<FetchedBlock, FetchError>;

impl ShuffleBlockFetcher {
    pub(super) fn new(resources: FetchResources, blocks: Vec<(Location, Vec<BlockRequest>)>) -> Self {
        let mut plan = FetchPlan::default();
        let mut planner = Planner::new(&resources.config);
        let mut local = LocalQueue::default();
        let mut peer_indexes = Vec::new();
        let mut peer_index_by_server = HashMap::default();
        for (location_index, (location, requests)) in blocks.into_iter().enumerate() {
            let is_remote = resources.client.is_some() && resources.get_local_blocks(&location).is_none();
            let peer_index = location.server.clone().filter(|_| is_remote).map(|server| {
                let next_index = peer_index_by_server.len();
                *peer_index_by_server.entry(server).or_insert(next_index)
            });
            peer_indexes.push(peer_index);
            let block_indexes = plan.add_location(location, requests);
            match peer_index {
                Some(peer_index) => {
                    let sizes = block_indexes.map(|index| (index, plan.blocks[index].request.size_hint));
                    planner.add_blocks(peer_index, location_index, sizes);
                }
                None => local.add_blocks(block_indexes),
            }
        }
        let mut rng = resources.config.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);
        planner.shuffle_requests(&mut rng);
        let plan = Arc::new(plan);
        let client = resources.client.clone().filter(|_| !planner.is_done());
        let remote = client.map(|client| {
            let (driver, events) = RemoteDriver::new(&resources, client, plan.clone(), planner);
            RemoteQueue { driver, events }
        });
        Self {
            resources,
            plan,
            peer_indexes,
            local,
            remote,
            refetched_block_indexes: HashSet::default(),
            is_stopped: false,
            waiting_since: None,
            metrics: FetchMetrics::default(),
        }
    }

    /// Returns a snapshot of the metrics.
    pub fn metrics(&self) -> FetchMetrics {
        let retries = self.remote.as_ref().map_or(0, |remote| remote.driver.retry_count());
        FetchMetrics { retries, ..self.metrics }
    }

    /// Reports that `block`, from this fetcher, failed verification or decoding with the error `problem`.
    ///
    /// A remote block is fetched once more, unless `has_emitted_records` says that the caller has already
    /// passed on some of its records. `Ok` means that the stream will deliver the block again.
    ///
    /// # Errors
    ///
    /// In every other case the stream ends, and the error says whether the corruption occurred on disk or
    /// on the network. Dropping the future loses only that diagnosis.
    pub async fn corrupt(
        &mut self,
        block: FetchedBlock,
        problem: impl Into<Box<dyn std::error::Error + Send + Sync>>,
        has_emitted_records: bool,
    ) -> Result<(), FetchError> {
        let problem = problem.into();
        if !has_emitted_records && self.try_refetch_block(&block) {
            tracing::warn!(block = %block.id, location = %block.location, %problem, "refetching a corrupt block");
            return Ok(());
        }
        self.stop_fetching();
        let cause = self.diagnose_block(&block).await.unwrap_or(CorruptionCause::Unknown);
        let kind = FetchErrorKind::Corrupt { problem, cause };
        Err(FetchError { block: block.id, location: block.location().clone(), kind })
    }

    /// Requests `block` again, if it is a remote block of this fetcher that has been fetched only once.
    fn try_refetch_block(&mut self, block: &FetchedBlock) -> bool {
        if !self.is_stopped
            && !block.is_local()
            && let Some(remote) = &self.remote
            && let Some(planned) = self.plan.blocks.get(block.block_index)
            && planned.request.id == block.id
            && let Some(peer_index) = self.peer_indexes[planned.location_index]
            && self.refetched_block_indexes.insert(block.block_index)
        {
            self.metrics.refetches += 1;
            let sizes = [(block.block_index, planned.request.size_hint)];
            remote.driver.update_planner(ConsumerState::Busy, |planner| {
                planner.add_blocks(peer_index, planned.location_index, sizes);
            });
            return true;
        }
        false
    }

    fn diagnose_block(&self, block: &FetchedBlock) -> impl Future<Output = Option<CorruptionCause>> + use<> {
        let location = block.location();
        let owner = match (&self.resources.client, &location.server) {
            (Some(client), Some(peer)) if !block.is_local() => Some(BlockOwner::Remote {
                client: client.clone(),
                peer: peer.clone(),
                executor: location.executor.clone(),
            }),
            _ => self.resources.get_local_blocks(location).cloned().map(BlockOwner::Local),
        };
        let id = block.id;
        let received = block.buffer.clone();
        let algorithm = self.resources.checksum_algorithm;
        let diagnosis = async move { owner?.diagnose_block(id, received, algorithm).await };
        let task = self.resources.runtime.spawn(diagnosis);
        async move { task.await.ok()? }
    }

    fn poll_block(&mut self, cx: &mut Context<'_>) -> Poll<Option<FetchResult>> {
        // Remote blocks have priority, because they hold memory.
        let remote_poll = self.poll_remote_block(cx);
        if let Poll::Ready(Some(_)) = remote_poll {
            return remote_poll;
        }
        match ready!(self.local.poll_block(cx, &self.resources, &self.plan)) {
            Some((block_index, result)) => Poll::Ready(Some(self.deliver_block(block_index, result, None))),
            None => remote_poll,
        }
    }

    fn poll_remote_block(&mut self, cx: &mut Context<'_>) -> Poll<Option<FetchResult>> {
        let Some(RemoteQueue { driver, events }) = &mut self.remote else { return Poll::Ready(None) };
        match events.poll_recv(cx) {
            Poll::Ready(Some(RemoteEvent::BlockCompleted { block_index, result, permit })) => {
                driver.mark_delivered(&permit);
                Poll::Ready(Some(self.deliver_block(block_index, result, Some(permit))))
            }
            Poll::Ready(Some(RemoteEvent::TaskDropped) | None) => Poll::Ready(self.fail_after_shutdown()),
            Poll::Pending => {
                let consumer =
                    if self.local.is_empty() { ConsumerState::Waiting } else { ConsumerState::Busy };
                let is_done = driver.update_planner(consumer, |planner| planner.is_done()).unwrap_or(true);
                if is_done { Poll::Ready(None) } else { Poll::Pending }
            }
        }
    }

    /// Reports the shutdown of the runtime as an error of the first remote block.
    fn fail_after_shutdown(&mut self) -> Option<FetchResult> {
        let block_index =
            self.plan.blocks.iter().position(|block| self.peer_indexes[block.location_index].is_some())?;
        let cause = Cause::Disconnected("the runtime has shut down".to_owned());
        Some(self.deliver_block(block_index, Err(FetchErrorKind::Transfer(cause)), None))
    }

    /// Converts the `result` of block `block_index` to an item of the stream. An error ends the stream.
    fn deliver_block(
        &mut self,
        block_index: usize,
        result: Result<ManagedBuffer, FetchErrorKind>,
        permit: Option<MemoryPermit>,
    ) -> FetchResult {
        let BlockRequest { id, size_hint } = self.plan.blocks[block_index].request;
        let location = self.plan.get_location(block_index).clone();
        let kind = match result {
            // Treating an empty reply as the end of the data would silently lose rows.
            Ok(buffer) if buffer.is_empty() => FetchErrorKind::Empty { size_hint },
            Ok(buffer) => {
                let block = FetchedBlock { id, location, buffer, block_index, permit };
                self.record_metrics(&block);
                return Ok(block);
            }
            Err(kind) => kind,
        };
        self.stop_fetching();
        Err(FetchError { block: id, location: (*location).clone(), kind })
    }

    fn record_metrics(&mut self, block: &FetchedBlock) {
        let len = block.buffer.len();
        if block.is_local() {
            self.metrics.local_blocks += 1;
            self.metrics.local_bytes += len;
            return;
        }
        self.metrics.remote_blocks += 1;
        self.metrics.remote_bytes += len;
        if block.buffer.as_bytes().is_none() {
            self.metrics.blocks_to_disk += 1;
            self.metrics.bytes_to_disk += len;
        }
    }

    /// Ends the stream, cancels its requests, and drops the blocks that have not been delivered.
    fn stop_fetching(&mut self) {
        self.is_stopped = true;
        self.local = LocalQueue::default();
        if let Some(RemoteQueue { driver, events }) = &mut self.remote {
            driver.cancel_requests();
            events.close();
            while events.try_recv().is_ok() {}
        }
    }
}

impl Stream for ShuffleBlockFetcher {
    type Item = Result<FetchedBlock, FetchError>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.is_stopped {
            return Poll::Ready(None);
        }
        let poll = self.poll_block(cx);
        if poll.is_pending() {
            self.waiting_since.get_or_insert_with(Instant::now);
        } else if let Some(waiting_since) = self.waiting_since.take() {
            self.metrics.wait += waiting_since.elapsed();
        }
        poll
    }
}

impl Drop for ShuffleBlockFetcher {
    fn drop(&mut self) {
        self.stop_fetching();
    }
}

impl fmt::Debug for ShuffleBlockFetcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShuffleBlockFetcher").field("metrics", &self.metrics()).finish_non_exhaustive()
    }
}
