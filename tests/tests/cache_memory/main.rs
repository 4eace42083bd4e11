//! The heap usage of the index cache. The allocator counts for the process, so this binary has one test.

use croupier_blockstore::{Blocks, LocalBlocks, OutputCache, OutputCacheConfig};
use croupier_faults::leaks::CountingAllocator;
use croupier_tests::outputs::{Outputs, create_block_id};

#[global_allocator]
static HEAP: CountingAllocator = CountingAllocator;

#[tokio::test]
async fn half_a_million_tiny_indexes_stay_within_the_cache_capacity() {
    const CAPACITY: usize = 16 << 20;
    const MAP_COUNT: u64 = 250;
    let outputs = Outputs::new(MAP_COUNT, &[1]);
    HEAP.reset_peak_usage();
    let before = HEAP.current_usage();
    let cache = OutputCache::new(OutputCacheConfig { index_bytes: CAPACITY as u64, ..Default::default() });
    // The cache has separate entries for each executor, so the same files can be reused.
    for _ in 0..500_000 / MAP_COUNT {
        let executor = LocalBlocks::open(&outputs.dirs, &cache).unwrap();
        for map in 0..MAP_COUNT {
            assert_eq!(executor.block(create_block_id(map, 0)).await.unwrap().len(), 1);
        }
    }
    let growth = HEAP.peak_usage() - before;
    assert!(cache.index_bytes() > CAPACITY as u64 * 9 / 10, "the cache should be full");
    assert!(growth <= CAPACITY * 5 / 4, "the heap grew by {growth} bytes");
}
