//! Benchmarks that compare croupier with Apache Spark, on loopback, through public APIs only.

mod compare;
mod expected_blocks;
mod fetch;
mod process;
mod programs;
mod server;
mod service;
mod shuffle;
mod units;

use std::path::PathBuf;

use anyhow::Context;
use clap::Parser;

/// Benchmarks of croupier. `cargo build --release` builds them and the `croupier` binary that they run.
#[derive(Parser)]
#[command(name = "croupier-bench", version)]
enum Command {
    /// Run croupier and tuned Spark alternately, and print a table of ratios
    Compare(compare::Args),
    /// Fetch every block of a directory of map outputs, as `peer fetch` does
    Fetch(fetch::Args),
    /// Time a complete shuffle in one process, as `peer shuffle` does
    Shuffle(shuffle::Args),
    /// Time `croupier serve` with many connections, under load, with stalled clients and across restarts
    Service(service::Args),
    /// Evict a directory's files from the page cache
    Evict { directory: PathBuf },
    /// Serve a slow device; `compare` starts this process
    #[command(hide = true)]
    SlowDevice,
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Compare(args) => compare::run(&args),
        Command::Fetch(args) => fetch::run(&args),
        Command::Shuffle(args) => shuffle::run(&args),
        Command::Service(args) => service::run(&args),
        Command::Evict { directory } => croupier_slow_device::evict_page_cache(&directory)
            .with_context(|| format!("cannot evict {}", directory.display())),
        Command::SlowDevice => croupier_slow_device::run_device_process(),
    }
}
