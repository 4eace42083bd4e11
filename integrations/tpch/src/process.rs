//! A child process that is a scheduler or an executor.
//!
//! The child prints one line when it is ready, responds with one line to each line of its input, and exits when
//! its input is closed. So it cannot outlive a parent that is killed.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};

/// The stack size of every thread that plans or runs a query. Unoptimized DataFusion overflows the default.
pub const STACK_SIZE: usize = 64 << 20;

/// Killed on drop.
#[derive(Debug)]
pub(crate) struct NodeProcess {
    pub(crate) child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    log_path: PathBuf,
}

impl NodeProcess {
    /// Starts `command`, with its standard error in the file `log_path`.
    pub(crate) fn spawn(command: &mut Command, log_path: PathBuf) -> Result<Self> {
        let mut child = command
            .env("RUST_MIN_STACK", STACK_SIZE.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(&log_path)?)
            .spawn()
            .with_context(|| format!("cannot start {}", command.get_program().display()))?;
        let input = child.stdin.take().context("the child has no input")?;
        let output = BufReader::new(child.stdout.take().context("the child has no output")?);
        Ok(Self { child, input, output, log_path })
    }

    pub(crate) fn read_line(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.output.read_line(&mut line)? > 0, "a cluster process exited: {}", self.read_log());
        Ok(line.trim_end().to_owned())
    }

    pub(crate) fn request_line(&mut self) -> Result<String> {
        self.input.write_all(b"\n")?;
        self.read_line()
    }

    pub(crate) fn read_log(&self) -> String {
        std::fs::read_to_string(&self.log_path)
            .unwrap_or_else(|error| format!("cannot read its log: {error}"))
    }
}

impl Drop for NodeProcess {
    fn drop(&mut self) {
        // These fail only if the process has already been reaped.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
