//! Repartitions Arrow batches by a key column, as Spark SQL would. Requires `--features arrow`.

use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use croupier_shuffle::{BoxError, ShuffleManager, ShuffleSpec};

const GAMES: [&str; 5] = ["baccarat", "blackjack", "craps", "poker", "roulette"];

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let bets = RecordBatch::try_from_iter([
        ("game", Arc::new(StringArray::from_iter_values(GAMES.repeat(200))) as ArrayRef),
        ("stake", Arc::new(Int64Array::from_iter_values(0..1000))),
    ])?;

    let directory = tempfile::tempdir()?;
    let manager = ShuffleManager::new(directory.path())?;
    let shuffle = manager.register(ShuffleSpec::arrow(0, 2, 3, bets.schema(), &["game"])?)?;

    for map_index in 0..shuffle.maps() {
        let mut writer = shuffle.writer(map_index)?;
        let bets = bets.clone();
        let output = tokio::task::spawn_blocking(move || {
            writer.write(&bets)?;
            writer.commit()
        });
        manager.tracker().register(output.await??.status).await?;
    }

    for partition in 0..shuffle.partitions() {
        let mut reader = shuffle.reader(partition..=partition)?;
        while let Some(batch) = reader.next_batch().await? {
            println!("partition {partition}: a batch of {} rows", batch.num_rows());
        }
    }
    Ok(())
}
