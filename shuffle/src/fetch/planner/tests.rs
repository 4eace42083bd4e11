//! Tests the planner under any order of replies, failures and drops. They are here because it is private.

use std::collections::{BTreeMap, BTreeSet};

use super::*;

const PEER_COUNT: usize = 4;

struct Block {
    peer_index: usize,
    size_hint: u64,
    len: u64,
}

/// Simulates the network and the consumer, and tracks every block independently of the planner.
struct Simulation {
    config: FetchConfig,
    planner: Planner,
    rng: fastrand::Rng,
    blocks: Vec<Block>,
    /// Whether the consumer never drops a block.
    retains_blocks: bool,
    /// By block index: the request id, and the block's index in that request.
    in_flight: BTreeMap<usize, (u64, usize)>,
    completed: VecDeque<(usize, BlockStorage)>,
    held_by_consumer: Vec<BlockStorage>,
    delivered_indexes: Vec<usize>,
    sent_request_ids: Vec<u64>,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let config = FetchConfig {
            max_bytes_in_flight: rng.u64(1..20_000),
            max_requests_in_flight: rng.usize(1..8),
            max_blocks_in_flight_per_peer: rng.usize(1..12),
            max_block_in_memory: rng.u64(1..30_000),
            budget: FetchBudget::new(rng.u64(0..40_000)),
            ..FetchConfig::default()
        };
        let generate_block = |_| {
            let size_bits = rng.u32(1..16);
            let size_hint = rng.u64(1..1 << size_bits);
            let peer_index = rng.usize(..PEER_COUNT);
            Block { peer_index, size_hint, len: [size_hint, size_hint / 2, size_hint * 10][rng.usize(..3)] }
        };
        let blocks: Vec<_> = (0..seed % 80).map(generate_block).collect();
        let mut planner = Planner::new(&config);
        for peer_index in 0..PEER_COUNT {
            let peer_blocks = blocks.iter().enumerate().filter(|(_, block)| block.peer_index == peer_index);
            planner.add_blocks(
                peer_index,
                peer_index,
                peer_blocks.map(|(index, block)| (index, block.size_hint)),
            );
        }
        planner.shuffle_requests(&mut rng);
        Self {
            config,
            planner,
            rng,
            blocks,
            retains_blocks: false,
            in_flight: BTreeMap::new(),
            completed: VecDeque::new(),
            held_by_consumer: Vec::new(),
            delivered_indexes: Vec::new(),
            sent_request_ids: Vec::new(),
        }
    }

    fn send_requests(&mut self, consumer: ConsumerState) {
        while let Some(request) = self.planner.poll_request(consumer) {
            self.sent_request_ids.push(request.id);
            for (index, &block_index) in request.block_indexes.iter().enumerate() {
                let block = &self.blocks[block_index];
                assert_eq!(block.peer_index, request.location_index);
                assert_eq!(request.is_oversized, block.size_hint > self.config.max_block_in_memory);
                assert!(self.in_flight.insert(block_index, (request.id, index)).is_none());
            }
        }
    }

    /// Starts the body of a random block, which is then interrupted, fails, or is received.
    fn receive_reply(&mut self) {
        let Some((&block_index, &(request_id, index))) =
            self.in_flight.iter().nth(self.rng.usize(..=self.in_flight.len()))
        else {
            return;
        };
        let len = self.blocks[block_index].len;
        if self.rng.u8(..8) > 0 && self.planner.place_block(request_id, index, len) != BlockStorage::Disk {
            assert!(len <= self.config.max_block_in_memory);
        }
        if self.rng.u8(..4) > 0 {
            self.in_flight.remove(&block_index);
            self.completed.push_back((block_index, self.planner.complete_block(request_id, index)));
        }
    }

    fn poll_consumer(&mut self) {
        let Some((block_index, storage)) = self.completed.pop_front() else {
            self.send_requests(ConsumerState::Waiting);
            assert!(self.planner.is_done() || !self.in_flight.is_empty(), "the consumer is deadlocked");
            return;
        };
        self.planner.mark_delivered(storage);
        self.delivered_indexes.push(block_index);
        self.held_by_consumer.push(storage);
    }

    fn run_step(&mut self) {
        match self.rng.u8(..4) {
            0 | 1 => self.receive_reply(),
            2 => self.poll_consumer(),
            _ if self.retains_blocks || self.held_by_consumer.is_empty() => {}
            _ => {
                let index = self.rng.usize(..self.held_by_consumer.len());
                self.planner.release_block(self.held_by_consumer.swap_remove(index));
            }
        }
        self.send_requests(ConsumerState::Busy);
        self.assert_within_limits();
    }

    fn assert_within_limits(&self) {
        let request_ids: BTreeSet<_> = self.in_flight.values().map(|(request_id, _)| request_id).collect();
        assert!(request_ids.len() <= self.config.max_requests_in_flight);
        for peer_index in 0..PEER_COUNT {
            let block_count =
                self.in_flight.keys().filter(|&&index| self.blocks[index].peer_index == peer_index).count();
            assert!(block_count <= self.config.max_blocks_in_flight_per_peer);
        }
        let memory_charges: Vec<_> = self
            .held_by_consumer
            .iter()
            .chain(self.completed.iter().map(|(_, storage)| storage))
            .map(|storage| storage.memory_bytes())
            .filter(|&bytes| bytes > 0)
            .collect();
        let used_bytes = self.config.budget.used();
        assert!(memory_charges.iter().sum::<u64>() <= used_bytes);
        if used_bytes > self.config.max_bytes_in_flight {
            let reserving_requests = self.planner.in_flight.values().filter(|request| {
                request.unassigned_bytes > 0 || request.assigned_bytes.iter().any(|&bytes| bytes > 0)
            });
            let user_count = memory_charges.len() + reserving_requests.count();
            assert_eq!(user_count, 1, "only a single request or block may exceed max_bytes_in_flight");
        }
    }

    fn release_all_blocks(&mut self) {
        self.held_by_consumer.extend(self.completed.drain(..).map(|(_, storage)| storage));
        self.held_by_consumer.drain(..).for_each(|storage| self.planner.release_block(storage));
        assert_eq!(self.config.budget.used(), 0);
    }

    fn run_to_completion(mut self) -> Self {
        for _ in 0..100_000 {
            if self.planner.is_done() {
                return self;
            }
            self.run_step();
        }
        panic!("the fetch does not terminate");
    }
}

fn poll_all_requests(planner: &mut Planner) -> impl Iterator<Item = Request> {
    std::iter::from_fn(|| planner.poll_request(ConsumerState::Waiting))
}

#[test]
fn every_block_is_delivered_once_within_the_limits_even_if_the_consumer_retains_all() {
    for seed in 0..3000 {
        let mut simulation =
            Simulation { retains_blocks: seed % 3 == 0, ..Simulation::new(seed) }.run_to_completion();
        simulation.delivered_indexes.sort_unstable();
        assert!(simulation.delivered_indexes.iter().copied().eq(0..simulation.blocks.len()), "seed {seed}");
        simulation.release_all_blocks();
    }
}

#[test]
fn cancelling_at_any_step_releases_all_memory() {
    for seed in 0..1000 {
        let mut simulation = Simulation::new(seed);
        (0..seed / 4).for_each(|_| simulation.run_step());
        simulation.planner.cancel_requests();
        assert!(simulation.planner.poll_request(ConsumerState::Waiting).is_none());
        simulation.release_all_blocks();
    }
}

#[test]
fn request_order_is_random_and_reproducible_with_a_seed() {
    let request_ids = Simulation::new(79).run_to_completion().sent_request_ids;
    assert!(!request_ids.is_sorted());
    assert_eq!(request_ids, Simulation::new(79).run_to_completion().sent_request_ids);
}

#[test]
fn five_requests_fill_the_byte_limit() {
    let mut planner = Planner::new(&FetchConfig::default());
    planner.add_blocks(0, 0, (0..1000).map(|block_index| (block_index, 96 << 10)));
    let block_counts: Vec<_> =
        poll_all_requests(&mut planner).map(|request| request.block_indexes.len()).collect();
    assert_eq!(block_counts, [102; 5]);
}

#[test]
fn a_peer_at_its_limit_does_not_block_other_peers() {
    let mut planner =
        Planner::new(&FetchConfig { max_blocks_in_flight_per_peer: 1, ..FetchConfig::default() });
    planner.add_blocks(0, 0, [(0, 10), (1, 10), (2, 10)]);
    planner.add_blocks(1, 1, [(3, 10)]);
    let location_indexes: Vec<_> =
        poll_all_requests(&mut planner).map(|request| request.location_index).collect();
    assert_eq!(location_indexes, [0, 1]);
}
