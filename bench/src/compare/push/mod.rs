//! Push-based merge: 64 mappers push to croupier's service and to Spark's, alternately.

mod mappers;

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use self::mappers::{Application, Workload};
use super::args::Args;
use super::implementation::{Implementation, add_settings};
use super::row::{Row, Sample, Table, Target};
use super::selection::{Benchmark, Selection};
use crate::process::{read_cpu_seconds, sample_peak_anonymous_mib};
use crate::server::Server;
use crate::units::{GIB, MIB};

const MERGING_SETTING: &str = "spark.shuffle.push.server.mergedShuffleFileManagerImpl=org.apache.spark.network.shuffle.RemoteBlockPushResolver";
const WORKLOADS: [(&str, Workload); 3] = [
    ("push-1kib", Workload { block_len: 1 << 10, partition_count: 200, maps_per_mapper: 32 }),
    ("push-16kib", Workload { block_len: 16 << 10, partition_count: 200, maps_per_mapper: 5 }),
    ("push-256kib", Workload { block_len: 256 << 10, partition_count: 64, maps_per_mapper: 1 }),
];
/// Each service merges untimed shuffles for this long, so that the JVM has compiled its hot code.
const WARMUP_DURATION: Duration = Duration::from_secs(4);
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn list_benchmarks() -> impl Iterator<Item = Benchmark> {
    WORKLOADS.iter().map(|&(name, _)| Benchmark {
        name,
        is_main: false,
        needs_spark: true,
        needs_slow_device: false,
    })
}

pub(super) fn run_benchmarks(
    args: &Args,
    selection: &Selection,
    directory: &Path,
    table: &mut Table,
) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    for (name, workload) in WORKLOADS.into_iter().filter(|(name, _)| selection.contains(name)) {
        let rows = compare_services(&runtime, name, workload, args.round_count(), directory)?;
        rows.into_iter().for_each(|row| table.print_row(row));
    }
    Ok(())
}

fn compare_services(
    runtime: &Runtime,
    name: &str,
    workload: Workload,
    round_count: usize,
    directory: &Path,
) -> Result<[Row; 5]> {
    let mut spark = runtime.block_on(MergingService::start(Implementation::Spark, workload, directory))?;
    let mut croupier =
        runtime.block_on(MergingService::start(Implementation::Croupier, workload, directory))?;
    let mut spark_rounds = Vec::new();
    let mut croupier_rounds = Vec::new();
    let mut disk_rates = Vec::new();
    for _ in 0..round_count {
        spark_rounds.push(spark.run_round(runtime, workload)?);
        croupier_rounds.push(croupier.run_round(runtime, workload)?);
        disk_rates.push(measure_disk_rate(directory, workload.get_total_len())?);
    }
    let collect_sample =
        |rounds: &[Round], get_value: fn(&Round) -> f64| Sample::new(rounds.iter().map(get_value).collect());
    let create_row = |description: &str, unit, get_value, target| Row {
        label: format!("`{name}`, {description}"),
        unit,
        baseline: Some(collect_sample(&spark_rounds, get_value)),
        croupier: collect_sample(&croupier_rounds, get_value),
        target,
        is_charted: false,
    };
    let synced_row = create_row(
        "synced, against the disk",
        "MiB/s",
        |round| round.synced_mib_per_s,
        Target::FractionOfLimitRate(0.8),
    );
    Ok([
        create_row("pushed and finalized", "MiB/s", |round| round.mib_per_s, Target::RateMultiple(3.0)),
        Row { baseline: Some(Sample::new(disk_rates)), ..synced_row },
        create_row("server CPU", "s/GiB", |round| round.cpu_s_per_gib, Target::CostReduction(3.0)),
        create_row(
            "server's anonymous memory",
            "MiB",
            |round| round.peak_anonymous_mib,
            Target::CostReduction(10.0),
        ),
        create_row("blocks merged", "blocks", |round| round.merged_block_count, Target::RateMultiple(1.0)),
    ])
}

struct Round {
    /// From the first connection to the response of the finalization.
    mib_per_s: f64,
    /// The same, until the files have also reached the device.
    synced_mib_per_s: f64,
    cpu_s_per_gib: f64,
    peak_anonymous_mib: f64,
    merged_block_count: f64,
}

struct MergingService {
    server: Server,
    application: Application,
    root: TempDir,
}

impl MergingService {
    /// Returns once the service has warmed up with `workload`.
    async fn start(implementation: Implementation, workload: Workload, directory: &Path) -> Result<Self> {
        let root = tempfile::tempdir_in(directory)?;
        let mut command = implementation.create_server_command(&[root.path()])?;
        add_settings(&mut command, &[MERGING_SETTING]);
        let server = Server::start(command)?;
        let application = Application::register(server.peer_addr(), root.path()).await?;
        let mut service = Self { server, application, root };
        let start_time = Instant::now();
        while start_time.elapsed() < WARMUP_DURATION {
            service.application.merge_shuffle(workload).await?;
            service.remove_shuffle().await?;
        }
        Ok(service)
    }

    fn run_round(&mut self, runtime: &Runtime, workload: Workload) -> Result<Round> {
        rustix::fs::sync();
        let initial_cpu_seconds = read_cpu_seconds(self.server.pid())?;
        let start_time = Instant::now();
        let merge_shuffle = || {
            let block_count = runtime.block_on(self.application.merge_shuffle(workload))?;
            Ok((block_count as f64, start_time.elapsed().as_secs_f64()))
        };
        let ((merged_block_count, merge_seconds), peak_anonymous_mib) =
            sample_peak_anonymous_mib(self.server.pid(), merge_shuffle)?;
        let cpu_seconds = read_cpu_seconds(self.server.pid())? - initial_cpu_seconds;
        rustix::fs::sync();
        let synced_seconds = start_time.elapsed().as_secs_f64();
        runtime.block_on(self.remove_shuffle())?;
        let total_len = workload.get_total_len() as f64;
        Ok(Round {
            mib_per_s: total_len / MIB / merge_seconds,
            synced_mib_per_s: total_len / MIB / synced_seconds,
            cpu_s_per_gib: cpu_seconds / (total_len / GIB),
            peak_anonymous_mib,
            merged_block_count,
        })
    }

    /// Returns once the service has deleted the files of the last shuffle.
    async fn remove_shuffle(&self) -> Result<()> {
        self.application.remove_shuffle().await?;
        let start_time = Instant::now();
        for subdirectory in fs::read_dir(self.root.path().join("merge_manager"))? {
            let path = subdirectory?.path();
            while fs::read_dir(&path)?.next().is_some() {
                ensure!(
                    start_time.elapsed() < REMOVAL_TIMEOUT,
                    "the merged files in {} were not deleted",
                    path.display()
                );
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
        Ok(())
    }
}

/// Returns the MiB/s at which one thread writes `len` bytes to one file in `directory`, and syncs it.
fn measure_disk_rate(directory: &Path, len: usize) -> Result<f64> {
    let mut buffer = vec![0; 1 << 20];
    fastrand::fill(&mut buffer);
    let mut file: File = tempfile::tempfile_in(directory)?;
    let write_count = len / buffer.len();
    rustix::fs::sync();
    let start_time = Instant::now();
    (0..write_count).try_for_each(|_| file.write_all(&buffer))?;
    file.sync_data()?;
    Ok(write_count as f64 / start_time.elapsed().as_secs_f64())
}
