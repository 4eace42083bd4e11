//! Fetch benchmarks, with the client and the server in separate processes.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::args::Args;
use super::fetch_shapes::{Flag, SHAPES, Shape};
use super::implementation::{Implementation, add_settings, create_tuned_spark_command};
use super::row::{Row, Sample, Table, Target};
use super::selection::Selection;
use crate::process::sample_peak_anonymous_mib;
use crate::programs::{Report, compile_floor, create_bench_command, run_for_report, write_map_outputs};
use crate::server::{IDLE_FILE_LIFETIME, Server};

const GCM_SETTINGS: [&str; 6] = [
    "spark.authenticate=true",
    "spark.authenticate.secret=benchmark",
    "spark.network.crypto.enabled=true",
    "spark.network.crypto.authEngineVersion=2",
    "spark.network.crypto.cipher=AES/GCM/NoPadding",
    "spark.network.crypto.saslFallback=false",
];
/// The modes of `floor.c` that can be the fastest for large blocks.
const FLOOR_MODES: [&str; 4] = ["sendfile", "splice", "mmap", "pread"];
const RATE_FIELD: &str = "mib_per_s";

pub(super) fn run_benchmarks(
    args: &Args,
    selection: &Selection,
    directory: &Path,
    table: &mut Table,
) -> Result<()> {
    for shape in SHAPES.iter().filter(|shape| selection.contains(shape.name)) {
        let root = tempfile::tempdir_in(directory)?;
        let executor_directory = root.path().join("executor");
        write_map_outputs(&executor_directory, shape.output_options)?;
        // Writeback would compete with the implementation that runs first.
        rustix::fs::sync();
        let comparison =
            Comparison { args, shape, root: root.path(), executor_directory: &executor_directory };
        comparison.print_rows(&comparison.run_rounds()?, table)?;
    }
    Ok(())
}

struct Comparison<'a> {
    args: &'a Args,
    shape: &'a Shape,
    root: &'a Path,
    executor_directory: &'a Path,
}

/// Each list has one report for each round.
#[derive(Default)]
struct Reports {
    spark: Vec<Report>,
    croupier: Vec<Report>,
    /// Spark's client with croupier's server.
    mixed: Vec<Report>,
    floors: [Vec<Report>; FLOOR_MODES.len()],
}

impl Comparison<'_> {
    fn run_rounds(&self) -> Result<Reports> {
        let floor_program = self.shape.has_flag(Flag::Limit).then(|| compile_floor(self.root)).transpose()?;
        let spark_server = self.start_server(Implementation::Spark)?;
        let croupier_server = self.start_server(Implementation::Croupier)?;
        let mut reports = Reports::default();
        for _ in 0..self.args.round_count() {
            reports.spark.push(self.run_client(Implementation::Spark, &spark_server)?);
            reports.croupier.push(self.run_client(Implementation::Croupier, &croupier_server)?);
            if self.shape.get_cpu_target().is_some() {
                reports.mixed.push(self.run_client(Implementation::Spark, &croupier_server)?);
            }
            if let Some(program) = &floor_program {
                for (mode, floor_reports) in FLOOR_MODES.iter().zip(&mut reports.floors) {
                    let mut command = Command::new(program);
                    floor_reports
                        .push(run_for_report(command.arg(self.executor_directory).args([mode, "2"]))?);
                }
            }
        }
        Ok(reports)
    }

    fn start_server(&self, implementation: Implementation) -> Result<Server> {
        let mut command = implementation.create_server_command(&[self.root])?;
        self.add_encryption_options(&mut command, implementation);
        if !self.shape.has_flag(Flag::FewDescriptors) {
            return Server::start(command);
        }
        let mut limited_command = Command::new("sh");
        limited_command.args(["-c", r#"ulimit -n 1024 && exec "$0" "$@""#]);
        limited_command.arg(command.get_program()).args(command.get_args());
        Server::start(limited_command)
    }

    fn run_client(&self, implementation: Implementation, server: &Server) -> Result<Report> {
        let mut command;
        match implementation {
            Implementation::Spark => {
                command = create_tuned_spark_command("fetch");
                command.args(["--warmup", if self.args.quick { "4" } else { "8" }]);
            }
            Implementation::Croupier => {
                command = create_bench_command()?;
                command.args(["fetch", "--warmup", "1"]);
            }
        }
        self.add_encryption_options(&mut command, implementation);
        command.arg("--dir").arg(self.executor_directory);
        command.args(["--port", &server.peer_addr().port().to_string()]);
        command.args(["--server-pid", &server.pid().to_string(), "--seconds", "3"]);
        let sleep = format!("sleep {}", IDLE_FILE_LIFETIME.as_secs_f64());
        if self.shape.has_flag(Flag::Cold) {
            command.env("BENCH", std::env::current_exe()?).env("OUTPUTS", self.executor_directory);
            command.args(["--last-pass-after", &format!(r#"{sleep} && "$BENCH" evict "$OUTPUTS""#)]);
        } else if self.shape.has_flag(Flag::SinglePass) {
            command.args(["--last-pass-after", &sleep]);
        }
        let (mut report, peak_mib) =
            sample_peak_anonymous_mib(server.pid(), || run_for_report(&mut command))?;
        report.0["server_peak_anonymous_mib"] = peak_mib.into();
        Ok(report)
    }

    fn add_encryption_options(&self, command: &mut Command, implementation: Implementation) {
        if !self.shape.has_flag(Flag::Encrypted) {
            return;
        }
        add_settings(command, &GCM_SETTINGS);
        if implementation == Implementation::Spark {
            command.args(["--secret", "benchmark"]);
        }
    }

    fn print_rows(&self, reports: &Reports, table: &mut Table) -> Result<()> {
        table.print_row(self.create_speed_row(reports)?);
        if self.shape.has_flag(Flag::Limit) {
            table.print_row(self.create_limit_row(reports)?);
        }
        if let Some(factor) = self.shape.get_cpu_target() {
            table.print_row(self.create_cpu_row(reports, factor)?);
        }
        if self.shape.has_flag(Flag::SinglePass) {
            table.print_row(self.create_single_pass_row(reports)?);
        }
        table.print_row(self.create_memory_row(reports)?);
        Ok(())
    }

    fn create_speed_row(&self, reports: &Reports) -> Result<Row> {
        let shape = self.shape;
        let (unit, field, target) = if shape.has_flag(Flag::Cold) {
            ("s", "last_pass_s", Target::CostReduction(shape.target_speedup))
        } else {
            ("MiB/s", RATE_FIELD, Target::RateMultiple(shape.target_speedup))
        };
        Ok(Row {
            label: format!("Fetch `{}`, {}", shape.name, shape.description),
            unit,
            baseline: Some(Sample::collect(&reports.spark, field)?),
            croupier: Sample::collect(&reports.croupier, field)?,
            target,
            is_charted: shape.has_flag(Flag::Main) || shape.has_flag(Flag::Encrypted),
        })
    }

    fn create_single_pass_row(&self, reports: &Reports) -> Result<Row> {
        Ok(Row {
            label: format!("Fetch `{}`, one pass with no file open", self.shape.name),
            unit: "s",
            baseline: Some(Sample::collect(&reports.spark, "last_pass_s")?),
            croupier: Sample::collect(&reports.croupier, "last_pass_s")?,
            target: Target::CostReduction(self.shape.target_speedup),
            is_charted: false,
        })
    }

    fn create_limit_row(&self, reports: &Reports) -> Result<Row> {
        let samples = reports.floors.iter().map(|floor_reports| Sample::collect(floor_reports, RATE_FIELD));
        let samples = samples.collect::<Result<Vec<_>>>()?;
        let (fastest_mode, limit) = (FLOOR_MODES.iter().zip(samples))
            .max_by(|(_, left), (_, right)| left.median().total_cmp(&right.median()))
            .expect("FLOOR_MODES is not empty");
        Ok(Row {
            label: format!("Fetch `{}`, against the limit (`{fastest_mode}`)", self.shape.name),
            unit: "MiB/s",
            baseline: Some(limit),
            croupier: Sample::collect(&reports.croupier, RATE_FIELD)?,
            target: Target::FractionOfLimitRate(0.85),
            is_charted: false,
        })
    }

    fn create_cpu_row(&self, reports: &Reports, factor: f64) -> Result<Row> {
        let field = "server_cpu_s_per_gib";
        Ok(Row {
            label: format!("Server CPU under Spark's client, `{}`", self.shape.name),
            unit: "s/GiB",
            baseline: Some(Sample::collect(&reports.spark, field)?),
            croupier: Sample::collect(&reports.mixed, field)?,
            target: Target::CostReduction(factor),
            is_charted: true,
        })
    }

    fn create_memory_row(&self, reports: &Reports) -> Result<Row> {
        let field = "server_peak_anonymous_mib";
        Ok(Row {
            label: format!("Server's anonymous memory, `{}`", self.shape.name),
            unit: "MiB",
            baseline: Some(Sample::collect(&reports.spark, field)?),
            croupier: Sample::collect(&reports.croupier, field)?,
            target: Target::CostReduction(10.0),
            is_charted: self.shape.name == "small",
        })
    }
}
