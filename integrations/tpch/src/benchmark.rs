//! Runs each query on a stock cluster and on a croupier cluster, in alternating order.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ballista_core::config::{BALLISTA_ADAPTIVE_PLANNER_ENABLED, BALLISTA_SHUFFLE_COMPRESSION_CODEC};
use ballista_core::extension::SessionConfigExt;
use ballista_core::utils::shutdown_signal;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::prelude::{ParquetReadOptions, SessionConfig, SessionContext};
use tpch::{Cluster, connect_to_scheduler};

use crate::data::{TABLES, prepare_tables};
use crate::queries::{QUERY_COUNT, format_query};
use crate::report::{QueryReport, Sample, print_report};

const EXECUTOR_COUNT: usize = 2;
/// At a smaller scale, the generator has too few suppliers for each part.
const MIN_SCALE: f64 = 0.001;
const MAX_SCALE: f64 = 100_000.0;

#[derive(Debug, clap::Args)]
pub(crate) struct BenchmarkArgs {
    /// The scale factor. Scale 1 is 1 GB of text.
    #[arg(long, default_value_t = 1.0, value_parser = parse_scale)]
    scale: f64,
    /// The number of shuffle partitions.
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..))]
    partitions: u16,
    /// Ballista's planner.
    #[arg(long, value_enum, default_value_t = Planner::Adaptive)]
    planner: Planner,
    /// The number of runs of each query on each cluster. The table has their medians.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// The queries to run, separated by commas [default: all]
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u8).range(1..=i64::from(QUERY_COUNT)))]
    queries: Vec<u8>,
    /// The stock cluster's shuffle compression.
    #[arg(long, default_value = "zstd", value_parser = ["zstd", "lz4", "none"])]
    ballista_codec: String,
    /// The croupier cluster's shuffle compression.
    #[arg(long, default_value = "lz4", value_parser = ["zstd", "lz4", "none"])]
    croupier_codec: String,
    /// Keeps the generated tables here, and reuses them [default: a temporary directory]
    #[arg(long, value_name = "PATH")]
    data_directory: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Planner {
    Adaptive,
    Static,
}

fn parse_scale(text: &str) -> Result<f64> {
    let scale = text.parse()?;
    ensure!((MIN_SCALE..=MAX_SCALE).contains(&scale), "the scale must be from {MIN_SCALE} to {MAX_SCALE}");
    Ok(scale)
}

/// A cluster, and a session with the tables.
struct Side {
    name: &'static str,
    cluster: Cluster,
    session: SessionContext,
}

/// Runs the benchmark until it ends or a signal arrives. In both cases its processes and files are removed.
pub(crate) async fn run_benchmark(args: BenchmarkArgs) -> Result<()> {
    tokio::select! {
        result = compare_clusters(args) => result,
        signal = shutdown_signal() => bail!("interrupted by {signal}"),
    }
}

async fn compare_clusters(args: BenchmarkArgs) -> Result<()> {
    let temporary_directory = tempfile::tempdir()?;
    let data_root = args.data_directory.as_deref().unwrap_or(temporary_directory.path());
    let table_directory = prepare_tables(data_root, args.scale).await?;
    let croupier_args = ["--croupier", "--shuffle-codec", &args.croupier_codec];
    let mut sides = [
        Side::start("ballista", &[], &args, &table_directory).await?,
        Side::start("croupier", &croupier_args, &args, &table_directory).await?,
    ];

    let numbers = if args.queries.is_empty() { (1..=QUERY_COUNT).collect() } else { args.queries.clone() };
    let mut reports = Vec::new();
    for number in numbers {
        let report = compare_query(&mut sides, number, &args).await;
        reports.push(report.with_context(|| format!("query {number} failed"))?);
    }
    print_report(&reports);
    let mismatches: Vec<_> =
        reports.iter().filter(|report| !report.is_match).map(|report| report.number).collect();
    if !mismatches.is_empty() {
        bail!("the results of queries {mismatches:?} differ");
    }
    Ok(())
}

async fn compare_query(sides: &mut [Side; 2], number: u8, args: &BenchmarkArgs) -> Result<QueryReport> {
    let query = format_query(number, args.scale)?;
    let mut samples = [Vec::new(), Vec::new()];
    let mut results = Vec::new();
    for round in 0..args.rounds {
        let order = if (round + u16::from(number)).is_multiple_of(2) { [0, 1] } else { [1, 0] };
        for index in order {
            let side = &mut sides[index];
            let (rows, sample) = side.run_query(&query).await.with_context(|| format!("on {}", side.name))?;
            eprintln!(
                "query {number}, round {}: {} took {:.3} s",
                round + 1,
                side.name,
                sample.elapsed.as_secs_f64()
            );
            samples[index].push(sample);
            results.push(rows);
        }
    }
    let is_match = results.iter().all(|rows| *rows == results[0]);
    Ok(QueryReport { number, row_count: results[0].num_rows(), is_match, samples })
}

impl Side {
    async fn start(
        name: &'static str,
        executor_args: &[&str],
        args: &BenchmarkArgs,
        table_directory: &Path,
    ) -> Result<Self> {
        let vcores = (std::thread::available_parallelism()?.get() / EXECUTOR_COUNT).max(1).to_string();
        eprintln!("starting {name}: a scheduler and {EXECUTOR_COUNT} executors with --vcores {vcores}");
        let mut cluster = Cluster::start(&std::env::current_exe()?, &[])?;
        // The executors share this machine's memory.
        let common_args = ["--measure-shuffle-time", "--vcores", &vcores, "--memory-pool-fraction", "0.35"];
        for _ in 0..EXECUTOR_COUNT {
            cluster.add_executor(&[&common_args, executor_args].concat())?;
        }
        let config = SessionConfig::new_with_ballista()
            .with_target_partitions(args.partitions.into())
            .set_bool(BALLISTA_ADAPTIVE_PLANNER_ENABLED, args.planner == Planner::Adaptive)
            .set_str(BALLISTA_SHUFFLE_COMPRESSION_CODEC, &args.ballista_codec);
        let session = connect_to_scheduler(cluster.format_scheduler_url(), config)?;
        for table in &TABLES {
            let path = table_directory.join(table.name);
            session
                .register_parquet(table.name, path.to_string_lossy(), ParquetReadOptions::default())
                .await?;
        }
        Ok(Self { name, cluster, session })
    }

    /// Returns the rows of `query`, and the time from parsing it to receiving the last of them.
    async fn run_query(&mut self, query: &str) -> Result<(RecordBatch, Sample)> {
        let initial_shuffle_time = self.get_shuffle_time()?;
        let start_time = Instant::now();
        let frame = self.session.sql(query).await?;
        let schema = frame.schema().inner().clone();
        let batches = frame.collect().await?;
        let elapsed = start_time.elapsed();
        let sample = Sample { elapsed, shuffle_time: self.get_shuffle_time()? - initial_shuffle_time };
        Ok((concat_batches(&schema, &batches)?, sample))
    }

    fn get_shuffle_time(&mut self) -> Result<Duration> {
        self.cluster.executors.iter_mut().map(|executor| executor.get_shuffle_time()).sum()
    }
}
