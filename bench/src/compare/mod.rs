//! Runs croupier and tuned Spark alternately on the same files, and prints a table of ratios.

mod args;
mod chart;
mod fetch_shapes;
mod fetches;
mod implementation;
mod overload;
mod push;
mod row;
mod seek;
mod selection;
mod shuffles;
mod spark_job;

use std::fs;

use anyhow::{Context, Result};
pub(crate) use args::Args;
use row::Table;
use selection::Selection;

pub(crate) fn run(args: &Args) -> Result<()> {
    let benchmarks = fetch_shapes::list_benchmarks()
        .chain(shuffles::list_benchmarks())
        .chain(push::list_benchmarks())
        .chain(seek::list_benchmarks())
        .chain(overload::BENCHMARKS)
        .chain(spark_job::BENCHMARKS);
    let selection = Selection::new(args, benchmarks.collect())?;
    if selection.needs_slow_device() {
        croupier_slow_device::enter_private_namespaces()?;
    }
    let directory = tempfile::tempdir_in(args.dir.clone().unwrap_or_else(std::env::temp_dir))?;
    let mut table = Table::print_header();
    fetches::run_benchmarks(args, &selection, directory.path(), &mut table)?;
    shuffles::run_benchmarks(args, &selection, directory.path(), &mut table)?;
    push::run_benchmarks(args, &selection, directory.path(), &mut table)?;
    seek::run_benchmarks(args, &selection, directory.path(), &mut table)?;
    overload::run_benchmarks(args, &selection, directory.path(), &mut table)?;
    spark_job::run_benchmarks(args, &selection, directory.path(), &mut table)?;

    let rows = table.rows();
    let svg_path = args.svg.clone().unwrap_or(std::env::current_exe()?.with_file_name("compare.svg"));
    fs::write(&svg_path, chart::draw_chart(rows))
        .with_context(|| format!("cannot write {}", svg_path.display()))?;
    let miss_count = rows.iter().filter(|row| !row.meets_target()).count();
    eprintln!("{miss_count} of {} rows miss their targets; the chart is {}", rows.len(), svg_path.display());
    for notice in &selection.skip_notices {
        eprintln!("{notice}");
    }
    Ok(())
}
