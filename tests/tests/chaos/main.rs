//! Complete shuffles among three `croupier serve` processes, through proxies that disconnect, stall, throttle and
//! corrupt, while servers are killed and restarted. `CROUPIER_CHAOS_SEEDS` sets the number of shuffles.

mod calls;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use croupier_blockstore::{BlockClient, RetryPolicy};
use croupier_faults::leaks::{self, eventually};
use croupier_faults::{Direction, Fault, Harm, Proxy};
use croupier_shuffle::fetch::{FetchBudget, FetchConfig, FetchErrorKind};
use croupier_shuffle::{
    ByteOrder, Codec, FairPool, HashPartitioner, MapOutputTracker, Partitioner, Shuffle, ShuffleConfig,
    ShuffleError, ShuffleManager, ShuffleSpec,
};
use croupier_tests::outputs::create_client;
use croupier_tests::service::{Launch, Service};
use croupier_tests::shuffles::{Records, generate_random_records, into_sorted};
use croupier_transport::{TransportConfig, TransportContext};
use futures::future::join_all;
use tempfile::TempDir;

const NODE_COUNT: usize = 3;
const MAP_COUNT: u32 = 6;
const PARTITION_COUNT: u32 = 4;
/// A stall of twice this duration is indistinguishable from a dead peer.
const IDLE_TIMEOUT: Duration = Duration::from_millis(200);
const FAULT_EFFECTS: [Harm; 7] = [
    Harm::Cut,
    Harm::Cut,
    Harm::Stall(Duration::from_millis(20)),
    Harm::Stall(IDLE_TIMEOUT.saturating_mul(2)),
    Harm::Throttle(4 << 20),
    Harm::Corrupt(0x01),
    Harm::Corrupt(0x80),
];

struct Node {
    service: Service,
    root: TempDir,
}

/// The totals over all seeds. The last four count partitions by their outcome.
#[derive(Debug, Default)]
struct Counts {
    faults: u64,
    kills: u64,
    correct: u64,
    retries_exhausted: u64,
    rejected: u64,
    corrupt: u64,
}

#[tokio::test(flavor = "multi_thread")]
async fn every_shuffle_returns_the_exact_result_or_a_typed_error_and_leaks_nothing() {
    let seed_count = std::env::var("CROUPIER_CHAOS_SEEDS").map_or(40, |count| count.parse().unwrap());
    let mut nodes = [(); NODE_COUNT].map(|()| {
        let root = tempfile::tempdir().unwrap();
        let launch = Launch::new(env!("CARGO_BIN_EXE_croupier-under-test")).option("--root", root.path());
        Node { service: launch.start(), root }
    });
    let mut counts = Counts::default();
    for seed in 0..seed_count {
        run_shuffle(seed, &mut nodes, &mut counts).await;
    }
    println!("{seed_count} seeds: {counts:?}");
    // Errors are allowed, so without this check a fetcher that never recovers would pass.
    assert!(counts.correct > seed_count * u64::from(PARTITION_COUNT) / 2, "{counts:?}");
    assert!(counts.faults > 0 && counts.kills > 0, "{counts:?}");
}

/// Runs the shuffle of `seed`, checks its results and that it leaks nothing, and adds its events to `counts`.
async fn run_shuffle(seed: u64, nodes: &mut [Node; NODE_COUNT], counts: &mut Counts) {
    let mut random = fastrand::Rng::with_seed(seed);
    let config = ShuffleConfig::default().codec(random.choice(Codec::ALL).unwrap()).initial_memory(64 << 10);
    let spec = ShuffleSpec::pairs(0, MAP_COUNT, HashPartitioner::new(PARTITION_COUNT));
    let spec = if random.bool() { spec.order(ByteOrder) } else { spec };
    let tracker = MapOutputTracker::new();
    let create_builder =
        |directory: &Path| ShuffleManager::builder(directory).config(config.clone()).tracker(tracker.clone());

    let mut proxies = Vec::new();
    let mut mappers = Vec::new();
    for Node { service, root } in nodes.iter() {
        let proxy = Proxy::start(service.peer_addr(), create_fault_planner(random.fork())).await;
        let directory = tempfile::tempdir_in(root.path()).unwrap();
        let manager = create_builder(directory.path()).served_at(proxy.peer_addr()).build().unwrap();
        let client = create_client(&TransportContext::default());
        let executor = &manager.location().executor;
        client.register_executor(&service.peer_addr(), executor, manager.blocks().dirs()).await.unwrap();
        mappers.push((manager.register(spec.clone()).unwrap(), directory));
        proxies.push(proxy);
    }
    let mut all_records = Records::new();
    for (map, (shuffle, _)) in (0..MAP_COUNT).zip(mappers.iter().cycle()) {
        let mut writer = shuffle.writer(map).unwrap();
        let records =
            generate_random_records(seed * 100 + u64::from(map), random.u32(..3000), random.usize(..300));
        records.iter().for_each(|(key, value)| writer.write(key, value).unwrap());
        tracker.register(writer.commit().unwrap().status).await.unwrap();
        all_records.extend(records);
    }

    let reducer_directory = tempfile::tempdir().unwrap();
    let pool = Arc::new(FairPool::new(256 << 10));
    let budget = FetchBudget::new(1 << random.u32(16..24));
    let fetch_config = FetchConfig {
        max_bytes_in_flight: 1 << random.u32(16..22),
        max_block_in_memory: 1 << random.u32(14..20),
        budget: budget.clone(),
        seed: Some(seed),
        ..Default::default()
    };
    let transport =
        TransportContext::new(TransportConfig { idle_timeout: IDLE_TIMEOUT, ..Default::default() });
    let retry = RetryPolicy { max_retries: 4, wait: Duration::from_millis(20) };
    let builder = create_builder(reducer_directory.path())
        .fetch_config(fetch_config)
        .memory_pool(pool.clone())
        .client(BlockClient::new(transport.client_factory(), "app").retry(retry));
    let shuffle = builder.build().unwrap().register(spec).unwrap();
    let reads = (0..PARTITION_COUNT).map(|partition| read_partition(shuffle.clone(), partition));
    let reads = tokio::spawn(join_all(reads));

    let killed_index = random.usize(..NODE_COUNT);
    let kill_threshold = random.u64(..400_000);
    let should_kill = || proxies[killed_index].passed(Direction::ToClient) > kill_threshold;
    eventually("the reads end or pass the kill threshold", || reads.is_finished() || should_kill()).await;
    if !reads.is_finished() {
        nodes[killed_index].service.restart();
        counts.kills += 1;
    }

    for (partition, result) in (0..).zip(reads.await.unwrap()) {
        match result {
            Ok(records) => {
                let expected = select_partition(&all_records, partition);
                assert!(
                    into_sorted(records) == into_sorted(expected),
                    "seed {seed}: partition {partition} is wrong"
                );
                counts.correct += 1;
            }
            Err(error) => count_error(seed, error, counts),
        }
    }
    counts.faults += proxies.iter().map(Proxy::strikes).sum::<u64>();

    drop(shuffle);
    drop(proxies);
    leaks::assert_none_under(reducer_directory.path()).await;
    eventually("all memory is released", || budget.used() == 0 && pool.reserved() == 0).await;
    for Node { service, .. } in nodes.iter() {
        let is_idle = || {
            service.get_metric("croupier_streams") == 0.0 && service.get_metric("croupier_connections") == 0.0
        };
        eventually("the server has no streams or connections", is_idle).await;
    }
}

/// Returns a planner that injects faults into two thirds of the connections.
fn create_fault_planner(mut random: fastrand::Rng) -> impl FnMut(u64) -> Vec<Fault> {
    move |_| (0..random.u8(..3)).map(|_| Fault::seeded(random.u64(..), 600_000, &FAULT_EFFECTS)).collect()
}

async fn read_partition(shuffle: Shuffle, partition: u32) -> Result<Records, ShuffleError> {
    let mut reader = shuffle.reader(partition..=partition)?;
    let mut records = Records::new();
    while let Some(batch) = reader.next_batch().await? {
        records.extend(batch.iter().map(|(key, value)| (key.to_vec(), value.to_vec())));
    }
    Ok(records)
}

fn select_partition(records: &Records, partition: u32) -> Records {
    let partitioner = HashPartitioner::new(PARTITION_COUNT);
    let is_in_partition = |key: &[u8]| partitioner.partition(key).unwrap() == partition;
    records.iter().filter(|(key, _)| is_in_partition(key)).cloned().collect()
}

/// Adds `error` to `counts`, and panics if the injected faults cannot explain it.
fn count_error(seed: u64, error: ShuffleError, counts: &mut Counts) {
    let ShuffleError::Fetch(error) = error else { panic!("seed {seed}: {error}") };
    match error.kind {
        FetchErrorKind::Transfer(cause) if cause.is_transient() => counts.retries_exhausted += 1,
        FetchErrorKind::Transfer(_) | FetchErrorKind::Rejected(_) => counts.rejected += 1,
        FetchErrorKind::Corrupt { .. } | FetchErrorKind::Empty { .. } => counts.corrupt += 1,
        _ => panic!("seed {seed}: {error}"),
    }
}
