//! Benchmarks of the `croupier serve` binary: many connections, latency under load, and restarts with many executors.

mod blocks;
mod load;
mod many_connections;
mod restart;

use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::process::raise_descriptor_limit;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  croupier-bench service --connections 2000 --executors 10000")]
pub(crate) struct Args {
    /// The number of connections that fetch concurrently
    #[arg(long, default_value = "2000")]
    connections: NonZero<usize>,
    /// The duration of each measurement
    #[arg(long, default_value = "5")]
    seconds: NonZero<u64>,
    /// The number of executors that are registered before the restarts
    #[arg(long, default_value = "10000")]
    executors: NonZero<usize>,
    /// The directory in which to create the service's root [default: the system's temporary directory]
    #[arg(long)]
    dir: Option<PathBuf>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    raise_descriptor_limit()?;
    let directory = args.dir.clone().unwrap_or_else(std::env::temp_dir);
    let create_root = || tempfile::tempdir_in(&directory);
    let duration = Duration::from_secs(args.seconds.get());
    let runtime = tokio::runtime::Runtime::new()?;
    let connections = runtime.block_on(many_connections::run_benchmark(
        create_root()?.path(),
        args.connections.get(),
        duration,
    ))?;
    let load = runtime.block_on(load::run_benchmark(create_root()?.path(), duration))?;
    let restart = runtime.block_on(restart::run_benchmark(create_root()?.path(), args.executors.get()))?;
    println!("{}", json!({ "many_connections": connections, "load": load, "restart": restart }));
    ensure!(connections.failures == 0, "{} fetches failed", connections.failures);
    Ok(())
}
