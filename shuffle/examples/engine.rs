//! A query engine's use of the shuffle: its own partitioning, scheduler, memory pool and spill directory.
//! Requires `--features arrow`.

use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use croupier_shuffle::{
    BoxError, FairPool, LocalDirs, MemoryPool, ReadPlan, ShuffleManager, ShuffleSpec, TaskConfig,
};
use croupier_transport::TransportContext;

const MAP_COUNT: u32 = 2;
const PARTITION_COUNT: u32 = 4;
const ROWS_PER_MAP: u32 = 10_000;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let directory = tempfile::tempdir()?;
    let mapper = ShuffleManager::builder(directory.path().join("mapper"));
    let (mapper, _server) = mapper.serve(TransportContext::default().server(), "127.0.0.1:0").await?;
    let reducer = ShuffleManager::new(directory.path().join("reducer"))?;

    let query_pool = Arc::new(FairPool::new(64 << 20));
    let spill_directory = tempfile::tempdir()?;
    let task_config = TaskConfig::default()
        .spill_dirs(LocalDirs::new([spill_directory.path()], 1)?)
        .register_consumers(move |consumer| -> Arc<dyn MemoryPool> {
            println!("{consumer} joins the query's pool");
            query_pool.clone()
        });

    let ids = 0..ROWS_PER_MAP;
    let batch = RecordBatch::try_from_iter([
        ("id", Arc::new(Int64Array::from_iter_values(ids.clone().map(i64::from))) as ArrayRef),
        ("name", Arc::new(StringArray::from_iter_values(ids.clone().map(|id| format!("player {id}"))))),
    ])?;
    let spec = ShuffleSpec::arrow(0, MAP_COUNT, PARTITION_COUNT, batch.schema(), &[])?;

    // The engine's scheduler collects the statuses, in place of a tracker.
    let mut statuses = Vec::new();
    let shuffle = mapper.register(spec.clone())?.for_task(task_config.clone());
    for map_index in 0..MAP_COUNT {
        let mut writer = shuffle.writer(map_index)?.into_async();
        let partitions = ids.clone().map(|id| id % PARTITION_COUNT).collect();
        writer.write_to(partitions, batch.clone()).await?;
        let output = writer.commit().await?;
        for (partition, stats) in (0..).zip(&output.partition_stats) {
            println!(
                "map {map_index}, partition {partition}: {} rows, {} bytes in memory, {} on disk",
                stats.rows,
                stats.bytes,
                output.status.size(partition)
            );
        }
        statuses.push(output.status);
    }

    // The partitions are small, so one task reads them all, as one range from each map.
    let plan = ReadPlan::from_statuses(&statuses, 0..PARTITION_COUNT)?;
    let mut reader = reducer.register(spec)?.for_task(task_config).reader_of_plan(plan);
    let mut row_count = 0;
    while let Some(batch) = reader.next_batch().await? {
        row_count += batch.num_rows();
    }
    println!("read {row_count} rows in {} ranges", reader.metrics().fetch.remote_blocks);
    Ok(())
}
