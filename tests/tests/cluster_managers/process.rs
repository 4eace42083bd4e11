//! The child processes of these tests.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use croupier_tests::spark::create_peer_command;
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::NamedTempFile;

/// Long enough for a JVM on a loaded machine.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(180);

/// A child in its own process group, which is killed on drop. Its log is printed if the test fails.
pub(crate) struct Process {
    child: Child,
    name: String,
    lines: Receiver<String>,
    log: NamedTempFile,
}

impl Process {
    pub(crate) fn spawn(name: &str, command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.reopen().unwrap());
        let mut child = command.spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            stdout.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { child, name: name.to_owned(), lines, log }
    }

    /// Returns the rest of the next line of standard output that starts with `prefix`.
    pub(crate) fn read_value(&self, prefix: &str) -> String {
        loop {
            let line = self.lines.recv_timeout(OUTPUT_TIMEOUT);
            let line = line.unwrap_or_else(|error| panic!("{} did not print {prefix:?}: {error}", self.name));
            if let Some(value) = line.strip_prefix(prefix) {
                return value.trim().to_owned();
            }
        }
    }

    /// Sends `command` on standard input, and returns what follows `done` in the reply.
    pub(crate) fn send_command(&self, command: &str) -> String {
        writeln!(self.child.stdin.as_ref().unwrap(), "{command}").unwrap();
        self.read_value("done")
    }

    pub(crate) fn read_log(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap()
    }

    /// Kills only the child, and leaves its descendants running. It is reaped on drop, which reserves its group id.
    pub(crate) fn kill_leader(&mut self) {
        self.child.kill().unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.read_log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "The end of the log of {}:\n{}",
                self.name,
                lines[lines.len().saturating_sub(40)..].join("\n")
            );
        }
    }
}

/// Runs `command` to its end, and returns its trimmed standard output.
pub(crate) fn run_command(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

/// Creates `peer` with `args`, then `settings`. Spark's Kubernetes client does not look for a cluster of its own.
pub(crate) fn create_spark_command(args: &[&str], settings: &[String]) -> Command {
    let mut command = create_peer_command(args);
    command.args(settings.iter().flat_map(|setting| ["--conf", setting]));
    command.env("KUBERNETES_AUTH_TRYSERVICEACCOUNT", "false").env("KUBERNETES_AUTH_TRYKUBECONFIG", "false");
    command.env("SPARK_LOCAL_HOSTNAME", "127.0.0.1").env("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1");
    command
}

/// Returns distinct ports that were free a moment ago, for programs that cannot report a port of their choice.
pub(crate) fn find_free_ports<const N: usize>() -> [u16; N] {
    let listeners = [(); N].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    listeners.map(|listener| listener.local_addr().unwrap().port())
}
