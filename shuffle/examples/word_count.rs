//! A complete shuffle: three maps count words, and four reducers sum the counts.

use croupier_shuffle::{BoxError, HashPartitioner, ShuffleManager, ShuffleSpec};

const TEXTS: [&str; 3] = ["place your bets", "no more bets", "the house pays your bets"];

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let directory = tempfile::tempdir()?;
    let manager = ShuffleManager::new(directory.path())?;
    let spec = ShuffleSpec::typed::<String, u64>(0, 3, HashPartitioner::new(4));
    let shuffle = manager.register(spec.reduce(|a, b| a + b))?;

    for (map_index, text) in (0..).zip(TEXTS) {
        let mut writer = shuffle.writer(map_index)?;
        // A writer blocks its thread, so it must not run on a runtime worker.
        let output = tokio::task::spawn_blocking(move || {
            text.split(' ').try_for_each(|word| writer.write(word, &1))?;
            writer.commit()
        });
        manager.tracker().register(output.await??.status).await?;
    }

    for partition in 0..shuffle.partitions() {
        let mut reader = shuffle.reader(partition..=partition)?;
        while let Some(batch) = reader.next_batch().await? {
            for (word, count) in batch {
                println!("partition {partition}: {word} {count}");
            }
        }
    }
    Ok(())
}
