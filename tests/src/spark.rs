//! Real Spark, through `tests/spark/peer`. It needs Java and Python, so only the `spark` suite uses it.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use croupier_transport::PeerAddr;
use serde_json::Value;

use crate::service::Process;

/// Creates the command `peer` with `args`, for a test that needs more control than [`run_peer`] offers.
pub fn create_peer_command(args: impl IntoIterator<Item: AsRef<OsStr>>) -> Command {
    let mut command = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("spark/peer"));
    command.args(args).stdin(Stdio::null());
    // These JVMs are short-lived, so the optimizing compiler costs more than it saves.
    command.env("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m");
    command
}

/// Runs `peer` with `args` until it exits. Returns its JSON lines, or its complete output if it fails.
pub fn try_run_peer(args: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Vec<Value>, String> {
    let output = create_peer_command(args).output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() {
        return Err(format!("{stderr}\n{stdout}\n{}", output.status));
    }
    Ok(stdout.lines().filter(|line| line.starts_with('{')).map(|line| line.parse().unwrap()).collect())
}

/// Like [`try_run_peer`], but panics on failure.
pub fn run_peer(args: impl IntoIterator<Item: AsRef<OsStr>>) -> Vec<Value> {
    try_run_peer(args).unwrap_or_else(|output| panic!("Spark failed:\n{output}"))
}

/// Writes map outputs of shuffle 0 into `dir`. `shape` is a name such as `small`, or `MAPS,PARTITIONS,BYTES`.
pub fn write_outputs(dir: &Path, shape: &str) {
    run_peer(["outputs", "--dir", dir.to_str().unwrap(), "--shape", shape]);
}

/// Runs Spark's client with `options` against the server on `port`. The client registers `dir` as the executor
/// "exec" and verifies every block. Returns its JSON report.
pub fn fetch_blocks(dir: &Path, port: u16, options: &[&str]) -> Result<Value, String> {
    let args = ["fetch", "--dir", dir.to_str().unwrap(), "--port", &port.to_string()];
    Ok(try_run_peer(args.iter().chain(options))?.pop().expect("the client prints a JSON report"))
}

/// Spark's own shuffle service on loopback, killed on drop.
#[derive(Debug)]
pub struct SparkServer {
    _child: Process,
    port: u16,
}

impl SparkServer {
    /// Runs `peer serve` with `options`, and returns once it listens.
    pub fn start(options: &[&str]) -> Self {
        let mut child =
            Process(create_peer_command(["serve"]).args(options).stdout(Stdio::piped()).spawn().unwrap());
        let line = BufReader::new(child.0.stdout.as_mut().unwrap()).lines().next();
        Self { port: line.expect("Spark's service did not start").unwrap().parse().unwrap(), _child: child }
    }

    /// The listening port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The loopback address with that port.
    pub fn peer_addr(&self) -> PeerAddr {
        PeerAddr::new("127.0.0.1", self.port)
    }
}
