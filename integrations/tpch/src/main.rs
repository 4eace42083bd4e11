//! Runs TPC-H on stock Ballista and on croupier, and compares their results and times.

mod benchmark;
mod data;
mod node;
mod queries;
mod report;

use anyhow::Result;
use clap::Parser;
use tpch::STACK_SIZE;

/// The allocator of Ballista's executor.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Generates TPC-H data, and runs the 22 queries on a stock Ballista cluster and on one that shuffles through
/// croupier. Each has a scheduler and two executors, as separate processes on loopback.
#[derive(Debug, Parser)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
struct Args {
    #[command(flatten)]
    benchmark: benchmark::BenchmarkArgs,
    #[command(subcommand)]
    node: Option<Node>,
}

#[derive(Debug, clap::Subcommand)]
enum Node {
    #[command(hide = true)]
    Scheduler(Box<ballista_scheduler::config::Config>),
    #[command(hide = true)]
    Executor(Box<node::ExecutorArgs>),
}

fn main() -> Result<()> {
    let args = Args::parse();
    let runtime =
        tokio::runtime::Builder::new_multi_thread().enable_all().thread_stack_size(STACK_SIZE).build()?;
    // The main thread's stack is too small to plan a query in an unoptimized build.
    let thread = std::thread::Builder::new().stack_size(STACK_SIZE).spawn(move || match args.node {
        Some(Node::Scheduler(args)) => runtime.block_on(node::run_scheduler(*args)),
        Some(Node::Executor(args)) => runtime.block_on(node::run_executor(*args)),
        None => runtime.block_on(benchmark::run_benchmark(args.benchmark)),
    })?;
    thread.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload))
}
