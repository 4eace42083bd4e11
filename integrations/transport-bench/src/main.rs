//! Compares croupier-transport with tuned tonic and Arrow Flight over loopback. This process is the client, and each
//! server is a child process.

mod cases;
mod croupier_side;
mod dataset;
mod flight;
mod tonic_codec;
mod tonic_side;
mod workload;

use std::io::{BufRead, BufReader};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use tokio::runtime::{Builder, Runtime};

use crate::cases::{Case, list_cases};
use crate::croupier_side::CroupierClient;
use crate::dataset::{Paths, verify_output, write_input};
use crate::tonic_side::TonicClient;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const CONNECTION_COUNT: usize = 2;

/// Compares croupier-transport with tuned tonic and Arrow Flight. Ratios above 1 favour croupier.
#[derive(Parser)]
struct Options {
    /// Runs only the rows whose names contain one of these.
    filters: Vec<String>,
    /// The worker threads of each process. 1 selects the current-thread runtime.
    #[arg(long, default_value = "2")]
    threads: NonZero<usize>,
    /// The measurements of each side in each row. The median is reported.
    #[arg(long, default_value = "5")]
    rounds: NonZero<usize>,
    /// The length of each measurement.
    #[arg(long, default_value = "600")]
    duration_ms: NonZero<u64>,
    /// Runs as this side's server, until standard input closes.
    #[arg(long, hide = true, requires = "directory")]
    serve: Option<Side>,
    #[arg(long, hide = true)]
    directory: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Side {
    Croupier,
    Tonic,
}

/// A child process, which exits when its standard input closes.
struct ServerProcess {
    child: Child,
    port: u16,
}

impl ServerProcess {
    fn spawn(side: &str, directory: &Path, thread_count: NonZero<usize>) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--serve", side, "--threads", &thread_count.to_string(), "--directory"]).arg(directory);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut line = String::new();
        BufReader::new(child.stdout.take().context("the server has no output")?).read_line(&mut line)?;
        let port = line.trim().parse().with_context(|| format!("the {side} server printed no port"))?;
        Ok(Self { child, port })
    }
}

struct Comparison {
    runtime: Runtime,
    croupier_clients: Vec<CroupierClient>,
    tonic_clients: Vec<TonicClient>,
    paths: Paths,
    options: Options,
}

impl Comparison {
    /// Measures `case` on alternating sides, and prints its row.
    fn run_case(&self, case: &Case) -> Result<()> {
        let mut croupier_values = Vec::new();
        let mut tonic_values = Vec::new();
        for round in 0..self.options.rounds.get() {
            let mut sides = [(Side::Croupier, &mut croupier_values), (Side::Tonic, &mut tonic_values)];
            sides.rotate_left(round % 2);
            for (side, values) in sides {
                values.push(self.measure_side(case, side)?);
                self.remove_output(round == 0)?;
            }
        }
        let compute_ratio = |croupier: f64, tonic: f64| {
            if case.workload.is_latency() { tonic / croupier } else { croupier / tonic }
        };
        let mut ratios: Vec<_> = croupier_values
            .iter()
            .zip(&tonic_values)
            .map(|(&croupier, &tonic)| compute_ratio(croupier, tonic))
            .collect();
        ratios.sort_by(f64::total_cmp);
        let range = format!("{:.2}-{:.2}", ratios[0], ratios[ratios.len() - 1]);
        let [croupier, tonic] = [croupier_values, tonic_values].map(compute_median);
        let ratio = compute_ratio(croupier, tonic);
        println!(
            "{:46}{:>8}{croupier:10.0}{tonic:10.0}{ratio:7.2}{range:>13}",
            case.name,
            case.workload.get_unit()
        );
        Ok(())
    }

    fn measure_side(&self, case: &Case, side: Side) -> Result<f64> {
        let duration = Duration::from_millis(self.options.duration_ms.get());
        let paths = self.paths.clone();
        // Spawned, because `block_on` would run the workload outside the worker threads.
        let task = match side {
            Side::Croupier => {
                let clients =
                    self.croupier_clients.iter().map(|client| client.with_interface(case.interface));
                self.runtime.spawn(case.workload.measure(clients.collect(), paths, duration))
            }
            Side::Tonic => {
                self.runtime.spawn(case.workload.measure(self.tonic_clients.clone(), paths, duration))
            }
        };
        self.runtime.block_on(task)?
    }

    fn remove_output(&self, should_verify: bool) -> Result<()> {
        if self.paths.output.exists() {
            if should_verify {
                verify_output(&self.paths)?;
            }
            std::fs::remove_file(&self.paths.output)?;
        }
        Ok(())
    }
}

fn compute_median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn build_runtime(thread_count: NonZero<usize>) -> std::io::Result<Runtime> {
    match thread_count.get() {
        1 => Builder::new_current_thread().enable_all().build(),
        thread_count => Builder::new_multi_thread().worker_threads(thread_count).enable_all().build(),
    }
}

fn run_server(runtime: &Runtime, side: Side, directory: &Path) -> Result<()> {
    std::thread::spawn(|| {
        let result = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        std::process::exit(result.is_err().into())
    });
    match side {
        Side::Croupier => runtime.block_on(croupier_side::run_server(Paths::new(directory))),
        Side::Tonic => runtime.block_on(tonic_side::run_server(Paths::new(directory))),
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    let runtime = build_runtime(options.threads)?;
    if let (Some(side), Some(directory)) = (options.serve, &options.directory) {
        return run_server(&runtime, side, directory);
    }
    let mut cases = list_cases();
    cases.retain(|case| {
        options.filters.is_empty() || options.filters.iter().any(|text| case.name.contains(text))
    });
    ensure!(!cases.is_empty(), "no row's name contains any of {:?}", options.filters);

    let directory = tempfile::tempdir()?;
    let paths = Paths::new(directory.path());
    write_input(&paths.input)?;
    let croupier_server = ServerProcess::spawn("croupier", directory.path(), options.threads)?;
    let tonic_server = ServerProcess::spawn("tonic", directory.path(), options.threads)?;
    let mut comparison =
        Comparison { runtime, croupier_clients: Vec::new(), tonic_clients: Vec::new(), paths, options };
    for _ in 0..CONNECTION_COUNT {
        comparison
            .croupier_clients
            .push(comparison.runtime.block_on(CroupierClient::connect(croupier_server.port))?);
        comparison.tonic_clients.push(comparison.runtime.block_on(TonicClient::connect(tonic_server.port))?);
    }

    let Options { threads, rounds, .. } = comparison.options;
    println!("{threads} threads in each process, {CONNECTION_COUNT} connections, median of {rounds} rounds");
    println!("{:46}{:>8}{:>10}{:>10}{:>7}{:>13}", "", "unit", "croupier", "tonic", "ratio", "range");
    cases.iter().try_for_each(|case| comparison.run_case(case))?;
    for mut server in [croupier_server, tonic_server] {
        server.child.wait()?;
    }
    Ok(())
}
