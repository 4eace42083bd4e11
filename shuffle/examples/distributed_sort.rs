//! Sorts three million numbers across three processes.
//!
//! The driver serves the tracker and starts the workers. Each worker runs one map, serves its blocks, and
//! sorts one range of the numbers. Lines on standard input and output synchronize the stages.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::{env, iter};

use croupier_shuffle::{BoxError, MapOutputTracker, RangePartitioner, ShuffleManager, ShuffleSpec};
use croupier_transport::{PeerAddr, TransportContext};
use tokio::task::spawn_blocking;

const WORKER_COUNT: u32 = 3;
const NUMBERS_PER_WORKER: usize = 1_000_000;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    match &env::args().collect::<Vec<_>>()[..] {
        [_, tracker_address, index] => run_worker(tracker_address.parse()?, index.parse()?).await,
        _ => run_driver().await,
    }
}

async fn run_driver() -> Result<(), BoxError> {
    let tracker = MapOutputTracker::new();
    let server = tracker.serve(TransportContext::default().server(), "127.0.0.1:0").await?;
    let address = server.peer_addr();
    spawn_blocking(move || schedule_workers(&address)).await?
}

fn schedule_workers(tracker_address: &PeerAddr) -> Result<(), BoxError> {
    let mut workers = Vec::new();
    for index in 0..WORKER_COUNT {
        let mut command = Command::new(env::current_exe()?);
        command.args([tracker_address.to_string(), index.to_string()]);
        let mut worker = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let reports = BufReader::new(worker.stdout.take().ok_or("stdout is not piped")?).lines();
        workers.push((worker, reports));
    }
    // No worker may start reducing before all maps finish, or exit before all reducers finish.
    for _stage in ["map", "reduce"] {
        for (_, reports) in &mut workers {
            println!("{}", reports.next().ok_or("a worker exited early")??);
        }
        for (worker, _) in &mut workers {
            writeln!(worker.stdin.as_mut().ok_or("stdin is not piped")?)?;
        }
    }
    workers.iter_mut().try_for_each(|(worker, _)| worker.wait().map(drop))?;
    Ok(())
}

async fn run_worker(tracker_address: PeerAddr, index: u32) -> Result<(), BoxError> {
    let transport = TransportContext::default();
    let directory = tempfile::tempdir()?;
    let (manager, _server) = ShuffleManager::builder(directory.path())
        .tracker(MapOutputTracker::remote(transport.client_factory(), tracker_address))
        .serve(transport.server(), "127.0.0.1:0")
        .await?;

    // Every worker takes the same sample, so all compute the same bounds.
    let sample: Vec<u64> =
        (0..WORKER_COUNT).flat_map(|map_index| generate_input(map_index).take(1000)).collect();
    let partitioner = RangePartitioner::from_typed_sample(WORKER_COUNT, &sample)?;
    let shuffle = manager.register(ShuffleSpec::typed::<u64, ()>(0, WORKER_COUNT, partitioner).sorted())?;

    let mut writer = shuffle.writer(index)?;
    let output = spawn_blocking(move || {
        generate_input(index).try_for_each(|key| writer.write(&key, &()))?;
        writer.commit()
    });
    let output = output.await??;
    manager.tracker().register(output.status).await?;
    finish_stage(format!("worker {index} wrote {} bytes", output.metrics.bytes)).await?;

    let mut reader = shuffle.reader(index..=index)?;
    let mut keys = Vec::new();
    while let Some(batch) = reader.next_batch().await? {
        keys.extend(batch.into_iter().map(|(key, ())| key));
    }
    assert!(keys.is_sorted());
    let fetched_bytes = reader.metrics().fetch.remote_bytes;
    let [first, .., last] = keys[..] else { return Err("the partition has fewer than two keys".into()) };
    let count = keys.len();
    finish_stage(format!(
        "worker {index} fetched {fetched_bytes} bytes and sorted {count} numbers, {first} to {last}"
    ))
    .await
}

fn generate_input(map_index: u32) -> impl Iterator<Item = u64> {
    let mut random = fastrand::Rng::with_seed(map_index.into());
    iter::repeat_with(move || random.u64(..1_000_000_000)).take(NUMBERS_PER_WORKER)
}

/// Reports the end of a stage to the driver with `message`, and waits until all workers have finished it.
async fn finish_stage(message: String) -> Result<(), BoxError> {
    println!("{message}");
    spawn_blocking(|| io::stdin().read_line(&mut String::new())).await??;
    Ok(())
}
