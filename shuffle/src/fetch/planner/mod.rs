//! Decides which request to send next, and which blocks may stay in memory. A state machine with no I/O.
//!
//! Before a request is sent, it reserves memory for its blocks according to their size hints. Each block
//! then passes through:
//!
//! 1. [`Planner::place_block`], when its actual length is known;
//! 2. [`Planner::complete_block`], when it has been received or has failed;
//! 3. [`Planner::mark_delivered`], when the consumer takes it;
//! 4. [`Planner::release_block`], when the consumer drops it.

use std::collections::VecDeque;
use std::mem;

use foldhash::HashMap;

use super::budget::FetchBudget;
use super::config::FetchConfig;

/// The byte limit is divided among this many requests, so that as many peers can send at once.
pub(super) const PARALLEL_REQUESTS: u64 = 5;
/// The bookkeeping bytes charged for each block in memory, which bounds the number of tiny blocks.
const BLOCK_OVERHEAD_BYTES: u64 = 160;

/// Blocks of one location that are requested together.
#[derive(Debug)]
pub(super) struct Request {
    pub(super) id: u64,
    pub(super) location_index: usize,
    /// The indexes that were passed to [`Planner::add_blocks`].
    pub(super) block_indexes: Vec<usize>,
    /// Whether this is a single block whose hint exceeds [`FetchConfig::max_block_in_memory`].
    pub(super) is_oversized: bool,
}

/// Where a block is stored until it is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BlockStorage {
    /// With the number of bytes charged for it.
    Memory(u64),
    Disk,
}

impl BlockStorage {
    pub(super) fn memory_bytes(self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes,
            Self::Disk => 0,
        }
    }
}

/// Whether the consumer can make progress without another remote block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ConsumerState {
    Busy,
    Waiting,
}

struct QueuedRequest {
    request: Request,
    peer_index: usize,
    /// The memory to reserve before sending it.
    estimated_bytes: u64,
}

struct InFlightRequest {
    peer_index: usize,
    /// Reserved memory that is not yet assigned to a block.
    unassigned_bytes: u64,
    /// For each block that is being received into memory, its charge. Zero for all others.
    assigned_bytes: Vec<u64>,
    remaining_block_count: usize,
    is_oversized: bool,
}

#[derive(Default)]
struct Peer {
    in_flight_block_count: usize,
    /// Requests that reached the front of the queue while the peer was at its block limit.
    deferred_requests: VecDeque<QueuedRequest>,
}

pub(super) struct Planner {
    max_bytes: u64,
    max_requests: usize,
    max_blocks_per_peer: usize,
    max_block_in_memory: u64,
    budget: FetchBudget,
    queue: VecDeque<QueuedRequest>,
    peers: Vec<Peer>,
    in_flight: HashMap<u64, InFlightRequest>,
    next_request_id: u64,
    /// Bytes that are reserved by requests or held by blocks. The shared budget is charged exactly this.
    used_bytes: u64,
    /// Undelivered blocks that are on disk, or are oversized and in flight.
    undelivered_disk_block_count: u64,
    /// Completed blocks that the consumer has not taken yet.
    undelivered_block_count: usize,
}

impl Planner {
    pub(super) fn new(config: &FetchConfig) -> Self {
        Self {
            max_bytes: config.max_bytes_in_flight,
            max_requests: config.max_requests_in_flight.max(1),
            max_blocks_per_peer: config.max_blocks_in_flight_per_peer.max(1),
            max_block_in_memory: config.max_block_in_memory,
            budget: config.budget.clone(),
            queue: VecDeque::new(),
            peers: Vec::new(),
            in_flight: HashMap::default(),
            next_request_id: 0,
            used_bytes: 0,
            undelivered_disk_block_count: 0,
            undelivered_block_count: 0,
        }
    }

    /// Groups the `blocks` of one location, each a block index and a size hint, into queued requests.
    pub(super) fn add_blocks(
        &mut self,
        peer_index: usize,
        location_index: usize,
        blocks: impl IntoIterator<Item = (usize, u64)>,
    ) {
        if self.peers.len() <= peer_index {
            self.peers.resize_with(peer_index + 1, Peer::default);
        }
        // The position in the queue of the request that is being filled.
        let mut current_position: Option<usize> = None;
        for (block_index, size_hint) in blocks {
            let is_oversized = size_hint > self.max_block_in_memory;
            let estimated_bytes =
                if is_oversized { 0 } else { size_hint.saturating_add(BLOCK_OVERHEAD_BYTES) };
            if !is_oversized {
                if let Some(queued) = current_position.map(|position| &mut self.queue[position])
                    && queued.estimated_bytes.saturating_add(estimated_bytes)
                        <= self.max_bytes / PARALLEL_REQUESTS
                    && queued.request.block_indexes.len() < self.max_blocks_per_peer
                {
                    queued.request.block_indexes.push(block_index);
                    queued.estimated_bytes += estimated_bytes;
                    continue;
                }
                current_position = Some(self.queue.len());
            }
            let request = Request {
                id: self.next_request_id,
                location_index,
                block_indexes: vec![block_index],
                is_oversized,
            };
            self.queue.push_back(QueuedRequest { request, peer_index, estimated_bytes });
            self.next_request_id += 1;
        }
    }

    /// Randomizes the order of the requests, so that reducers do not all start with the same peer.
    pub(super) fn shuffle_requests(&mut self, rng: &mut fastrand::Rng) {
        rng.shuffle(self.queue.make_contiguous());
    }

    /// Returns the next request to send, if the limits allow one.
    ///
    /// If `consumer` is waiting and no block is in flight or undelivered, a request is sent even without a
    /// reservation. Its blocks may go to disk, but waiting for memory that the consumer holds would deadlock.
    pub(super) fn poll_request(&mut self, consumer: ConsumerState) -> Option<Request> {
        if self.in_flight.len() >= self.max_requests {
            return None;
        }
        let force_request = consumer == ConsumerState::Waiting
            && self.in_flight.is_empty()
            && self.undelivered_block_count == 0;
        self.defer_blocked_requests();
        let estimated_bytes = self.queue.front()?.estimated_bytes;
        let is_reserved = self.try_reserve_request(estimated_bytes);
        if !is_reserved && !force_request {
            return None;
        }
        let QueuedRequest { request, peer_index, .. } = self.queue.pop_front()?;
        let block_count = request.block_indexes.len();
        self.undelivered_disk_block_count += u64::from(request.is_oversized);
        self.peers[peer_index].in_flight_block_count += block_count;
        let in_flight = InFlightRequest {
            peer_index,
            unassigned_bytes: if is_reserved { estimated_bytes } else { 0 },
            assigned_bytes: vec![0; block_count],
            remaining_block_count: block_count,
            is_oversized: request.is_oversized,
        };
        self.in_flight.insert(request.id, in_flight);
        Some(request)
    }

    /// Chooses the storage for block `index` of request `request_id`, whose actual size is `len`. It is
    /// called again for a block whose transfer was interrupted.
    pub(super) fn place_block(&mut self, request_id: u64, index: usize, len: u64) -> BlockStorage {
        let Some(request) = self.in_flight.get_mut(&request_id) else { return BlockStorage::Disk };
        request.unassigned_bytes += mem::take(&mut request.assigned_bytes[index]);
        if len > self.max_block_in_memory {
            return BlockStorage::Disk;
        }
        let charged_bytes = len.saturating_add(BLOCK_OVERHEAD_BYTES);
        let extra_bytes = charged_bytes.saturating_sub(request.unassigned_bytes);
        if extra_bytes > 0
            && (self.used_bytes.saturating_add(extra_bytes) > self.max_bytes
                || !self.budget.try_reserve(extra_bytes))
        {
            return BlockStorage::Disk;
        }
        self.used_bytes += extra_bytes;
        request.unassigned_bytes -= charged_bytes - extra_bytes;
        request.assigned_bytes[index] = charged_bytes;
        BlockStorage::Memory(charged_bytes)
    }

    /// Records that block `index` of request `request_id` has been received or has failed after all
    /// retries. In both cases it is then queued for the consumer.
    pub(super) fn complete_block(&mut self, request_id: u64, index: usize) -> BlockStorage {
        let request = self
            .in_flight
            .get_mut(&request_id)
            .expect("a request is in flight until its last block completes");
        let storage = match mem::take(&mut request.assigned_bytes[index]) {
            0 => BlockStorage::Disk,
            charged_bytes => BlockStorage::Memory(charged_bytes),
        };
        self.undelivered_block_count += 1;
        self.undelivered_disk_block_count += u64::from(storage == BlockStorage::Disk);
        // An oversized block was counted when its request was sent.
        self.undelivered_disk_block_count -= u64::from(request.is_oversized);
        self.peers[request.peer_index].in_flight_block_count -= 1;
        request.remaining_block_count -= 1;
        if request.remaining_block_count == 0 {
            let InFlightRequest { peer_index, unassigned_bytes, .. } = *request;
            self.in_flight.remove(&request_id);
            self.requeue_deferred_requests(peer_index);
            self.release_bytes(unassigned_bytes);
        }
        storage
    }

    /// Records that the consumer has taken a completed block.
    pub(super) fn mark_delivered(&mut self, storage: BlockStorage) {
        self.undelivered_block_count -= 1;
        self.undelivered_disk_block_count -= u64::from(storage == BlockStorage::Disk);
    }

    /// Records that a completed block has been dropped.
    pub(super) fn release_block(&mut self, storage: BlockStorage) {
        self.release_bytes(storage.memory_bytes());
    }

    /// Discards all queued and in-flight requests. Completed blocks must still be released.
    pub(super) fn cancel_requests(&mut self) {
        self.queue.clear();
        self.peers.clear();
        let reserved_bytes = self
            .in_flight
            .drain()
            .map(|(_, request)| request.unassigned_bytes + request.assigned_bytes.iter().sum::<u64>())
            .sum();
        self.release_bytes(reserved_bytes);
    }

    /// Whether every block has been delivered.
    pub(super) fn is_done(&self) -> bool {
        self.queue.is_empty() && self.in_flight.is_empty() && self.undelivered_block_count == 0
    }

    /// Removes requests from the front of the queue while they would exceed their peer's block limit.
    fn defer_blocked_requests(&mut self) {
        while let Some(queued) = self.queue.pop_front_if(|queued| {
            self.peers[queued.peer_index].in_flight_block_count + queued.request.block_indexes.len()
                > self.max_blocks_per_peer
        }) {
            self.peers[queued.peer_index].deferred_requests.push_back(queued);
        }
    }

    /// Requeues only the deferred requests that fit the peer's limit. Others would be deferred again.
    fn requeue_deferred_requests(&mut self, peer_index: usize) {
        let peer = &mut self.peers[peer_index];
        let mut capacity = self.max_blocks_per_peer - peer.in_flight_block_count;
        while let Some(queued) =
            peer.deferred_requests.pop_front_if(|queued| queued.request.block_indexes.len() <= capacity)
        {
            capacity -= queued.request.block_indexes.len();
            self.queue.push_front(queued);
        }
    }

    /// Reserves `bytes` for a request. It may exceed `max_bytes` only if nothing else is in use.
    fn try_reserve_request(&mut self, bytes: u64) -> bool {
        let is_idle = self.used_bytes == 0 && self.in_flight.is_empty();
        let is_reserved = self.undelivered_disk_block_count < PARALLEL_REQUESTS
            && (is_idle || self.used_bytes.saturating_add(bytes) <= self.max_bytes)
            && self.budget.try_reserve(bytes);
        if is_reserved {
            self.used_bytes += bytes;
        }
        is_reserved
    }

    fn release_bytes(&mut self, bytes: u64) {
        self.used_bytes -= bytes;
        self.budget.release_bytes(bytes);
    }
}

#[cfg(test)]
mod tests;
