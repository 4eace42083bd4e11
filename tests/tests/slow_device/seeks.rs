//! Adjacent blocks that concurrent reducers request cost about one seek for each file, not one for each block.

use croupier_blockstore::{BlockId, LocalBlocks, OutputCache};
use croupier_shuffle::fetch::{FetchConfig, FetchContext};
use croupier_slow_device::evict_page_cache;
use tokio::runtime::Handle;

use crate::support::{Application, Dataset, EXECUTOR, HARD_DISK, Node, join_fetches, list_blocks};

const REDUCER_COUNT: u32 = 16;
/// The first is copied and the second is sent by `sendfile`.
const DATASETS: [Dataset; 2] = [
    Dataset { name: "block-16kib", map_count: 60, partition_count: 3 * REDUCER_COUNT, block_len: 16 << 10 },
    Dataset { name: "block-256kib", map_count: 16, partition_count: 3 * REDUCER_COUNT, block_len: 256 << 10 },
];

/// Returns the blocks of reducers that read the middle third of each file, each in its own order of maps. Readahead
/// would hide the cost of reads at the start of a file.
fn plan_reducers(dataset: Dataset) -> impl Iterator<Item = Vec<BlockId>> {
    (REDUCER_COUNT..2 * REDUCER_COUNT).map(move |reduce| {
        let mut ids = list_blocks(0..dataset.map_count, reduce);
        fastrand::Rng::with_seed(reduce.into()).shuffle(&mut ids);
        ids
    })
}

async fn create_cold_node() -> Node {
    let node = Node::create(&DATASETS).await;
    evict_page_cache(node.device.path()).unwrap();
    node.device.set_timing(HARD_DISK).unwrap();
    node
}

fn assert_reads_were_merged(node: &Node, dataset: Dataset) {
    let counters = node.device.get_counters().unwrap();
    println!("{}: {counters:?} for {} maps", dataset.name, dataset.map_count);
    // Each map has an index and a data file. Reads that start before all requests have arrived add a few seeks.
    let file_count = 2 * dataset.map_count;
    let max_seeks = file_count * 3 / 2;
    assert!(
        counters.seeks <= max_seeks,
        "{}: {counters:?}, expected at most {max_seeks} seeks",
        dataset.name
    );
    let requested_bytes = dataset.map_count * u64::from(REDUCER_COUNT) * dataset.block_len as u64;
    // Readahead extends a read to at most 512 KiB. An index takes one page.
    let max_bytes = requested_bytes + dataset.map_count * ((512 + 4) << 10);
    assert!(
        (requested_bytes..=max_bytes).contains(&counters.bytes),
        "{}: {counters:?} for {requested_bytes} requested bytes",
        dataset.name
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn service_merges_the_reads_of_concurrent_connections() {
    let node = create_cold_node().await;
    let service = node.start_service();
    for dataset in DATASETS {
        let application = Application::register(&service, node.device.path(), dataset).await;
        node.device.reset_counters().unwrap();
        let fetches = plan_reducers(dataset).map(|ids| application.start_fetch(ids));
        join_fetches(futures::future::join_all(fetches).await).await;
        assert_reads_were_merged(&node, dataset);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn library_merges_the_local_reads_of_concurrent_reducers() {
    let node = create_cold_node().await;
    for dataset in DATASETS {
        let blocks =
            LocalBlocks::open(&dataset.get_dirs(node.device.path()), &OutputCache::default()).unwrap();
        let context = FetchContext::new(FetchConfig::default(), Handle::current()).local(EXECUTOR, blocks);
        node.device.reset_counters().unwrap();
        let start_reader = |ids| tokio::spawn(dataset.verify_local_blocks(context.clone(), ids));
        join_fetches(plan_reducers(dataset).map(start_reader).collect()).await;
        assert_reads_were_merged(&node, dataset);
    }
}
