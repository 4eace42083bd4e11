//! Shuffles Arrow tables with croupier and with Ballista's sort shuffle, and prints their times and sizes.
//!
//! Both run two tasks at a time on one runtime with two threads. Remote reads go through each side's own server
//! over loopback, in this process.

mod args;
mod ballista;
mod croupier;
mod digest;
mod report;
mod stages;
mod tables;

use std::sync::Arc;

use anyhow::Result;
use clap::Parser;

use crate::args::{Args, Case};
use crate::report::{print_header, print_row};
use crate::stages::{Job, Sample};
use crate::tables::Table;

/// Ballista's executors use it too.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<()> {
    let args = Args::parse();
    print_header();
    for cases in args.cases.chunk_by(|left, right| left.table == right.table) {
        let table = Arc::new(Table::generate(cases[0].table, args.scale)?);
        for &case in cases {
            run_case(&args, case, &table).await?;
        }
    }
    Ok(())
}

async fn run_case(args: &Args, case: Case, table: &Arc<Table>) -> Result<()> {
    let mut croupier_samples = Vec::<Sample>::new();
    let mut ballista_samples = Vec::<Sample>::new();
    for round in 0..args.rounds {
        // The order alternates, so that neither side always runs first.
        for is_croupier in [round % 2 == 0, round % 2 != 0] {
            let directory = tempfile::tempdir()?;
            let job = Job { case, table, directory: directory.path(), verifies_all_columns: round == 0 };
            if is_croupier {
                croupier_samples.push(croupier::run_job(&job, args.encoding()).await?);
            } else if !args.croupier_only {
                ballista_samples.push(ballista::run_job(&job).await?);
            }
        }
    }
    print_row(case, &croupier_samples, &ballista_samples);
    Ok(())
}
