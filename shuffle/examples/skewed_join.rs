//! One side of a join in which a single customer has 90% of the orders.
//!
//! The map statuses show the skew before anything is fetched. The reader then sorts that partition, about
//! 100 MB, with 8 MiB of memory: the blocks are fetched into files, and the sort spills.

use croupier_shuffle::fetch::FetchConfig;
use croupier_shuffle::{BoxError, ByteOrder, HashPartitioner, ShuffleManager, ShuffleSpec};
use croupier_transport::TransportContext;

const MAP_COUNT: u32 = 4;
const PARTITION_COUNT: u32 = 8;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let directory = tempfile::tempdir()?;
    let server = TransportContext::default().server();
    let (mapper, _server) =
        ShuffleManager::builder(directory.path().join("a")).serve(server, "127.0.0.1:0").await?;
    let reducer = ShuffleManager::builder(directory.path().join("b"))
        .tracker(mapper.tracker().clone())
        .memory(8 << 20)
        .fetch_config(FetchConfig { max_block_in_memory: 4 << 20, ..FetchConfig::default() })
        .build()?;

    // A sort-merge join requires each side to be sorted by key.
    let spec = ShuffleSpec::pairs(0, MAP_COUNT, HashPartitioner::new(PARTITION_COUNT)).order(ByteOrder);
    let orders = mapper.register(spec.clone())?;
    for map_index in 0..MAP_COUNT {
        let mut writer = orders.writer(map_index)?;
        let output = tokio::task::spawn_blocking(move || {
            let mut random = fastrand::Rng::with_seed(map_index.into());
            let mut order = [0; 256];
            for _ in 0..100_000 {
                let customer = if random.u8(..10) > 0 { 7 } else { random.u32(..1000) };
                random.fill(&mut order);
                writer.write(&customer.to_be_bytes(), &order)?;
            }
            writer.commit()
        });
        mapper.tracker().register(output.await??.status).await?;
    }

    let statuses = reducer.tracker().statuses(0, 0..MAP_COUNT, 0..PARTITION_COUNT).await?;
    let get_size = |partition: &u32| statuses.iter().map(|status| status.size(*partition)).sum::<u64>();
    (0..PARTITION_COUNT)
        .for_each(|partition| println!("partition {partition}: {} bytes", get_size(&partition)));
    let skewed_partition = (0..PARTITION_COUNT).max_by_key(get_size).ok_or("no partitions")?;

    // With `reader_of_maps`, several tasks could each join a subset of the maps instead.
    let mut reader = reducer.register(spec)?.reader(skewed_partition..=skewed_partition)?;
    let mut order_count = 0;
    while let Some(batch) = reader.next_batch().await? {
        order_count += batch.iter().filter(|(customer, _)| *customer == 7u32.to_be_bytes()).count();
    }
    let metrics = reader.metrics();
    println!(
        "customer 7 has {order_count} orders; {} bytes were fetched to disk",
        metrics.fetch.bytes_to_disk
    );
    println!(
        "the sort spilled {} times, and used at most {} bytes",
        metrics.memory.spills, metrics.memory.peak
    );
    assert!(metrics.fetch.bytes_to_disk > 0 && metrics.memory.peak <= 8 << 20);
    Ok(())
}
