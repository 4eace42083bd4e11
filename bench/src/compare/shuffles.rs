//! Complete shuffles. Each implementation runs in one process with two task threads.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::args::Args;
use super::row::{Row, Sample, Table, Target};
use super::selection::{Benchmark, Selection};
use crate::programs::{Report, create_bench_command, create_peer_command, run_for_report};

/// `--quick` runs only the first, unless `--only` names the workload.
const PARTITION_COUNTS: [u32; 2] = [200, 2000];

/// The workloads that `croupier-bench shuffle` and `peer shuffle` both have, each with the runs at 200 partitions
/// that give Spark about 25 s to warm up. With more partitions its runs are longer, and it gets half as many.
const WORKLOADS: [(&str, usize); 5] = [("narrow", 6), ("wide", 10), ("sort", 6), ("sum", 4), ("sum-rdd", 2)];
const MIN_WARMUP_COUNT: usize = 2;
const TARGET_SPEEDUP: f64 = 5.0;

pub(super) fn list_benchmarks() -> impl Iterator<Item = Benchmark> {
    WORKLOADS.into_iter().map(|(name, _)| Benchmark {
        name,
        is_main: true,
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
    let workloads: Vec<_> = WORKLOADS.into_iter().filter(|(name, _)| selection.contains(name)).collect();
    let partition_counts =
        if args.quick && args.only.is_empty() { &PARTITION_COUNTS[..1] } else { &PARTITION_COUNTS };
    for &partition_count in partition_counts {
        let run_shuffle = |mut command: Command, workload_name: &str, warmup_count: usize| {
            command.args([
                "shuffle",
                "--workload",
                workload_name,
                "--partitions",
                &partition_count.to_string(),
            ]);
            let warmup_count = if args.quick { 1 } else { warmup_count.max(MIN_WARMUP_COUNT) };
            command.args(["--warmups", &warmup_count.to_string()]);
            command.args(["--runs", &args.round_count().to_string()]);
            run_for_report(command.env("TMPDIR", directory).env("SPARK_LOCAL_DIRS", directory))
        };
        for &(workload, warmup_count) in &workloads {
            let divisor = if partition_count == PARTITION_COUNTS[0] { 1 } else { 2 };
            let spark = run_shuffle(create_peer_command(), workload, warmup_count / divisor)?;
            let croupier = run_shuffle(create_bench_command()?, workload, MIN_WARMUP_COUNT)?;
            print_rows(workload, partition_count, &spark, &croupier, table)?;
        }
    }
    Ok(())
}

fn print_rows(
    workload: &str,
    partition_count: u32,
    spark: &Report,
    croupier: &Report,
    table: &mut Table,
) -> Result<()> {
    for field in ["result_rows", "checksum"] {
        ensure!(
            croupier.0[field] == spark.0[field],
            "{field} differs:\ncroupier: {}\nSpark: {}",
            croupier.0,
            spark.0
        );
    }
    let label = format!("`{workload}`, {partition_count} partitions");
    table.print_row(Row {
        label: format!("Shuffle {label}"),
        unit: "s",
        baseline: Some(get_run_seconds(spark)?),
        croupier: get_run_seconds(croupier)?,
        target: Target::CostReduction(TARGET_SPEEDUP),
        is_charted: partition_count == PARTITION_COUNTS[0],
    });
    table.print_row(Row {
        label: format!("Bytes written, {label}"),
        unit: "MB",
        baseline: Some(get_written_megabytes(spark)?),
        croupier: get_written_megabytes(croupier)?,
        target: Target::MaxSizeMultiple(1.05),
        is_charted: false,
    });
    Ok(())
}

fn get_run_seconds(report: &Report) -> Result<Sample> {
    let values = serde_json::from_value(report.0["runs_s"].clone());
    Ok(Sample::new(values.with_context(|| format!("no array runs_s in {}", report.0))?))
}

fn get_written_megabytes(report: &Report) -> Result<Sample> {
    Ok(Sample::from(report.get_number("shuffle_bytes")? / 1e6))
}
