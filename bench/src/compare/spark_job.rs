//! A real Spark job, through each shuffle service in turn.

use std::path::Path;

use anyhow::{Result, ensure};
use croupier_slow_device::{SlowDevice, evict_page_cache};

use super::args::Args;
use super::implementation::{Implementation, create_tuned_spark_command};
use super::row::{Row, Sample, Table, Target};
use super::seek::HARD_DISK;
use super::selection::{Benchmark, Selection};
use crate::process::{read_cpu_seconds, sample_peak_anonymous_mib};
use crate::programs::{ChildProcess, Report, mount_slow_device};
use crate::server::{IDLE_FILE_LIFETIME, Server};

pub(super) const BENCHMARKS: [Benchmark; 2] = [
    Benchmark { name: "job-warm", is_main: false, needs_spark: true, needs_slow_device: false },
    Benchmark { name: "job-seek", is_main: false, needs_spark: true, needs_slow_device: true },
];
/// The description, unit and report field of each row.
const MEASURES: [(&str, &str, &str); 5] = [
    ("time", "s", "job_s"),
    ("reduce stage", "s", "reduce_s"),
    ("fetch wait", "s", "fetch_wait_s"),
    ("server CPU", "s", "server_cpu_s"),
    ("server's anonymous memory", "MiB", "server_peak_mib"),
];

pub(super) fn run_benchmarks(
    args: &Args,
    selection: &Selection,
    directory: &Path,
    table: &mut Table,
) -> Result<()> {
    for benchmark in BENCHMARKS.iter().filter(|benchmark| selection.contains(benchmark.name)) {
        let device = benchmark.needs_slow_device.then(|| mount_slow_device(|_| Ok(()))).transpose()?;
        let mut spark_reports = Vec::new();
        let mut croupier_reports = Vec::new();
        for _ in 0..args.round_count() {
            spark_reports.push(time_job(Implementation::Spark, directory, device.as_ref())?);
            croupier_reports.push(time_job(Implementation::Croupier, directory, device.as_ref())?);
        }
        for (description, unit, field) in MEASURES {
            table.print_row(Row {
                label: format!("Spark job `{}`, {description}", benchmark.name),
                unit,
                baseline: Some(Sample::collect(&spark_reports, field)?),
                croupier: Sample::collect(&croupier_reports, field)?,
                target: Target::CostReduction(1.0),
                is_charted: false,
            });
        }
    }
    Ok(())
}

/// Runs the job through the service of `implementation`. With a `device`, reducers find none of its files cached.
fn time_job(implementation: Implementation, directory: &Path, device: Option<&SlowDevice>) -> Result<Report> {
    let state_root = tempfile::tempdir_in(directory)?;
    let mut roots = vec![state_root.path()];
    roots.extend(device.map(SlowDevice::path));
    let server = Server::start(implementation.create_server_command(&roots)?)?;
    let mut command = create_tuned_spark_command("timed-job");
    command.args(["--port", &server.peer_addr().port().to_string()]);
    command.arg("--local-dir").arg(roots[roots.len() - 1]);
    let mut job = ChildProcess::spawn(&mut command)?;
    let line = job.read_line()?;
    ensure!(line == "ready", "{command:?} printed {line:?}, expected \"ready\"");

    std::thread::sleep(IDLE_FILE_LIFETIME);
    if let Some(device) = device {
        evict_page_cache(device.path())?;
        device.set_timing(HARD_DISK)?;
    }
    let initial_cpu_seconds = read_cpu_seconds(server.pid())?;
    job.write_line("start")?;
    let (line, peak_mib) = sample_peak_anonymous_mib(server.pid(), || job.read_line())?;
    let mut report = Report(line.parse()?);
    report.0["server_cpu_s"] = (read_cpu_seconds(server.pid())? - initial_cpu_seconds).into();
    report.0["server_peak_mib"] = peak_mib.into();
    if let Some(device) = device {
        device.set_timing(Default::default())?;
    }
    job.wait()?;
    Ok(report)
}
