//! The shuffle through croupier, with default settings except for the codec. Checksums are on.

use anyhow::Result;
use croupier_shuffle::{Arrow, ArrowEncoding, Shuffle, ShuffleConfig, ShuffleManager, ShuffleSpec};
use croupier_transport::TransportContext;

use crate::stages::{Job, Sample, run_stage};

pub(crate) async fn run_job(job: &Job<'_>, encoding: ArrowEncoding) -> Result<Sample> {
    let config = ShuffleConfig::default().codec(job.case.codec);
    let create_builder = |name| ShuffleManager::builder(job.directory.join(name)).config(config.clone());
    let server = TransportContext::default().server();
    let (mapper, _server) = create_builder("mapper").serve(server, "127.0.0.1:0").await?;
    let reducer = create_builder("reducer").tracker(mapper.tracker().clone()).build()?;

    let table = job.table.clone();
    let map_count = table.maps.len().try_into()?;
    let spec = ShuffleSpec::arrow(
        0,
        map_count,
        job.case.partition_count,
        table.schema.clone(),
        &[table.key_name()],
    )?;
    let spec = spec.encoding(encoding);
    let local_shuffle = mapper.register(spec.clone())?;
    let remote_shuffle = reducer.register(spec)?;

    let shuffle = local_shuffle.clone();
    let tracker = mapper.tracker().clone();
    let map_tasks = (0..map_count).map(move |map_index| {
        let writer = shuffle.writer(map_index);
        let table = table.clone();
        let tracker = tracker.clone();
        async move {
            let output = tokio::task::spawn_blocking(move || {
                let mut writer = writer?;
                table.maps[map_index as usize].iter().try_for_each(|batch| writer.write(batch))?;
                writer.commit()
            });
            Ok(tracker.register(output.await??.status).await?)
        }
    });
    let (_, write) = run_stage(map_tasks).await?;

    let create_opener = |shuffle: Shuffle<Arrow>| move |partition| Ok(shuffle.reader(partition..=partition)?);
    job.measure_reads(write, create_opener(local_shuffle), create_opener(remote_shuffle)).await
}
