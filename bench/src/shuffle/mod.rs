//! A complete shuffle in one process, with the options, workload and JSON output of `tests/spark/peer shuffle`.

mod args;
mod jobs;
mod rows;
mod stages;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
pub(crate) use args::Args;
use args::Workload;
use clap::ValueEnum;
use croupier_shuffle::{ShuffleConfig, ShuffleManager};
use jobs::{BytesJob, TypedJob};
use rows::{Digest, WIDE_VALUE_COUNT};
use stages::{Job, JobRunner, RunResult};

pub(crate) fn run(args: &Args) -> Result<()> {
    match (args.workload, args.uses_typed_records()) {
        (Workload::Wide | Workload::Sort, true) => measure_job(args, TypedJob::<WIDE_VALUE_COUNT>::new(args)),
        (Workload::Wide | Workload::Sort, false) => {
            measure_job(args, BytesJob::<WIDE_VALUE_COUNT>::new(args))
        }
        (_, true) => measure_job(args, TypedJob::<1>::new(args)),
        (_, false) => measure_job(args, BytesJob::<1>::new(args)),
    }
}

fn measure_job(args: &Args, job: impl Job) -> Result<()> {
    let directory = tempfile::tempdir_in(args.dir.clone().unwrap_or_else(std::env::temp_dir))?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let config = ShuffleConfig::default().codec(args.codec).checksum(Some(args.checksum));
    let mut builder =
        ShuffleManager::builder(directory.path()).config(config).runtime(runtime.handle().clone());
    if let Some(bytes) = args.memory {
        builder = builder.memory(bytes.try_into()?);
    }
    let runner = JobRunner { args, job, manager: builder.build()? };
    let shuffle_runs = repeat_runs(args, |shuffle_id| runner.run_shuffle(shuffle_id))?;
    let generator_runs = repeat_runs(args, |_| runner.run_generator())?;
    let output_digest = shuffle_runs[0].digest;
    let input_digest = generator_runs[0].digest;
    ensure!(
        args.is_aggregation() || output_digest == input_digest,
        "the output has {output_digest:?}, but the input has {input_digest:?}"
    );
    print_report(args, &shuffle_runs, &generator_runs)
}

/// Calls `run_once` with the index of each warm-up and timed run, and returns the results of the timed runs.
fn repeat_runs(args: &Args, run_once: impl Fn(u32) -> Result<RunResult>) -> Result<Vec<RunResult>> {
    let mut runs: Vec<_> = (0..args.warmups + args.runs).map(run_once).collect::<Result<_>>()?;
    ensure!(runs.iter().all(|run| run.digest == runs[0].digest), "the runs have different digests");
    Ok(runs.split_off(args.warmups as usize))
}

fn print_report(args: &Args, shuffle_runs: &[RunResult], generator_runs: &[RunResult]) -> Result<()> {
    let RunResult { digest: Digest { row_count, checksum }, shuffle_bytes, spilled_bytes, .. } =
        shuffle_runs[0];
    let find_min_seconds = |runs: &[RunResult], get_time: fn(&RunResult) -> Duration| {
        runs.iter().map(get_time).min().unwrap_or_default().as_secs_f64()
    };
    let workload = args.workload.to_possible_value().context("the workload has no name")?;
    println!(
        "{{\"workload\":\"{}\",\"rows\":{},\"maps\":{},\"partitions\":{},\"map_s\":{:.4},\"reduce_s\":{:.4},\
         \"generate_s\":{:.4},\"cpu_s\":{:.2},\"generate_cpu_s\":{:.2},\"shuffle_bytes\":{shuffle_bytes},\
         \"spilled_bytes\":{spilled_bytes},\"result_rows\":{row_count},\"checksum\":\"{checksum:016x}\",\
         \"runs_s\":{:.4?}}}",
        workload.get_name(),
        args.row_count(),
        args.maps,
        args.partitions,
        find_min_seconds(shuffle_runs, |run| run.map_time),
        find_min_seconds(shuffle_runs, |run| run.reduce_time),
        find_min_seconds(generator_runs, |run| run.map_time),
        find_min_seconds(shuffle_runs, |run| run.cpu_time),
        find_min_seconds(generator_runs, |run| run.cpu_time),
        shuffle_runs.iter().map(|run| (run.map_time + run.reduce_time).as_secs_f64()).collect::<Vec<_>>(),
    );
    Ok(())
}
