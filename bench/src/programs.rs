//! The programs that benchmarks run.

use std::env::current_exe;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use croupier_slow_device::SlowDevice;
use serde_json::Value;

/// Returns a command that runs the `croupier` binary in this program's directory.
pub(crate) fn create_croupier_command() -> Result<Command> {
    let path = current_exe()?.with_file_name("croupier");
    ensure!(path.exists(), "{} is missing: run `cargo build --release`", path.display());
    Ok(Command::new(path))
}

/// Returns a command that runs this program.
pub(crate) fn create_bench_command() -> Result<Command> {
    Ok(Command::new(current_exe()?))
}

/// Returns a command that runs `tests/spark/peer`, which installs Spark on first use.
pub(crate) fn create_peer_command() -> Command {
    Command::new(get_source_path("../tests/spark/peer"))
}

/// Writes map outputs into `directory`. `options` are those of `peer outputs`, separated by spaces.
pub(crate) fn write_map_outputs(directory: &Path, options: &str) -> Result<()> {
    run_command(create_peer_command().arg("outputs").args(options.split(' ')).arg("--dir").arg(directory))?;
    Ok(())
}

/// Mounts a slow device that contains what `populate` writes.
pub(crate) fn mount_slow_device(populate: impl FnOnce(&Path) -> Result<()>) -> Result<SlowDevice> {
    SlowDevice::mount(create_bench_command()?.arg("slow-device"), populate)
}

/// Compiles `floor.c` into `directory`, and returns the path of the binary.
pub(crate) fn compile_floor(directory: &Path) -> Result<PathBuf> {
    let program = directory.join("floor");
    run_command(
        Command::new("cc").args(["-O2", "-pthread", "-o"]).arg(&program).arg(get_source_path("floor.c")),
    )?;
    Ok(program)
}

/// Runs `command` to completion, and returns its standard output.
fn run_command(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// Runs `command` to completion, and parses the last line of its standard output as JSON.
pub(crate) fn run_for_report(command: &mut Command) -> Result<Report> {
    let output = run_command(command)?;
    let line = output.lines().next_back().with_context(|| format!("{command:?} printed nothing"))?;
    Ok(Report(line.parse()?))
}

/// The JSON object that a benchmark program prints.
pub(crate) struct Report(pub(crate) Value);

impl Report {
    pub(crate) fn get_number(&self, field: &str) -> Result<f64> {
        self.0[field].as_f64().with_context(|| format!("no numeric field {field} in {}", self.0))
    }
}

fn get_source_path(relative_path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(relative_path)
}

/// A child process that is killed with `SIGKILL` on drop.
pub(crate) struct ChildProcess {
    child: Child,
    stdout: BufReader<ChildStdout>,
}

impl ChildProcess {
    /// Starts `command` with pipes as its standard input and output.
    pub(crate) fn spawn(command: &mut Command) -> Result<Self> {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot run {command:?}"))?;
        let stdout = BufReader::new(child.stdout.take().expect("standard output is a pipe"));
        Ok(Self { child, stdout })
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn write_line(&mut self, line: &str) -> Result<()> {
        Ok(writeln!(self.child.stdin.as_mut().expect("standard input is a pipe"), "{line}")?)
    }

    /// Waits for the process to exit successfully.
    pub(crate) fn wait(mut self) -> Result<()> {
        let status = self.child.wait()?;
        ensure!(status.success(), "process {} failed: {status}", self.pid());
        Ok(())
    }

    /// Returns the next line of standard output, without its terminator.
    pub(crate) fn read_line(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.stdout.read_line(&mut line)? > 0, "process {} closed its standard output", self.pid());
        Ok(line.trim_end().to_owned())
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        // These fail only if the process has already been reaped.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
