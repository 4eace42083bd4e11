//! A scheduler and its executors, each in its own process.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use ballista_core::extension::SessionStateExt;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::process::NodeProcess;

/// A cluster on loopback. Dropping it kills its processes and deletes its files.
#[derive(Debug)]
pub struct Cluster {
    /// The executors, in the order in which they were added.
    pub executors: Vec<ExecutorProcess>,
    scheduler: NodeProcess,
    scheduler_port: u16,
    program: PathBuf,
    directory: TempDir,
}

/// One executor of a [`Cluster`].
#[derive(Debug)]
pub struct ExecutorProcess {
    /// The executor's `--work-dir`.
    pub work_directory: PathBuf,
    process: NodeProcess,
}

impl Cluster {
    /// Starts a scheduler with the options `scheduler_args`. `program` is the `tpch` binary.
    ///
    /// # Errors
    ///
    /// If the scheduler cannot start.
    pub fn start(program: &Path, scheduler_args: &[&str]) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let mut command = Command::new(program);
        command.arg("scheduler").args(scheduler_args);
        let mut scheduler = NodeProcess::spawn(&mut command, directory.path().join("scheduler.log"))?;
        let scheduler_port = scheduler.read_line()?.parse()?;
        Ok(Self { executors: Vec::new(), scheduler, scheduler_port, program: program.to_owned(), directory })
    }

    /// Starts an executor with the options `args`, and waits until it has registered. It is a stock executor
    /// unless `args` has `--croupier`.
    ///
    /// # Errors
    ///
    /// If the executor cannot start.
    pub fn add_executor(&mut self, args: &[&str]) -> Result<()> {
        let id = format!("executor-{}", self.executors.len());
        let work_directory = self.directory.path().join(&id);
        std::fs::create_dir(&work_directory)?;
        let mut command = Command::new(&self.program);
        command.args(["executor", "--id", &id, "--scheduler-port", &self.scheduler_port.to_string()]);
        command.arg("--work-dir").arg(&work_directory).args(args);
        let mut process = NodeProcess::spawn(&mut command, work_directory.with_extension("log"))?;
        let status = process.read_line()?;
        ensure!(status == "ready", "{id} printed {status:?}");
        self.executors.push(ExecutorProcess { work_directory, process });
        Ok(())
    }

    /// Returns the port of the scheduler, on 127.0.0.1.
    pub fn scheduler_port(&self) -> u16 {
        self.scheduler_port
    }

    /// Returns the URL of the scheduler.
    pub fn format_scheduler_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.scheduler_port)
    }

    /// Returns what all the cluster's processes have logged.
    pub fn read_logs(&self) -> String {
        let executors = self.executors.iter().map(|executor| &executor.process);
        std::iter::once(&self.scheduler).chain(executors).map(NodeProcess::read_log).collect()
    }
}

impl ExecutorProcess {
    /// Returns the total time that the executor's tasks have spent in shuffle operators. It is zero unless the
    /// executor has `--measure-shuffle-time`.
    ///
    /// # Errors
    ///
    /// If the executor has exited.
    pub fn get_shuffle_time(&mut self) -> Result<Duration> {
        Ok(Duration::from_nanos(self.process.request_line()?.parse()?))
    }

    /// Sends `signal` to the executor.
    ///
    /// # Errors
    ///
    /// If the system rejects the signal.
    pub fn send_signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.process.child), signal)?)
    }
}

/// Returns a client session with `config`, whose queries run on the scheduler at `scheduler_url`.
///
/// # Errors
///
/// If `config` is invalid.
pub fn connect_to_scheduler(scheduler_url: String, config: SessionConfig) -> Result<SessionContext> {
    let state = SessionStateBuilder::new().with_default_features().with_config(config).build();
    Ok(SessionContext::new_with_state(state.upgrade_for_ballista(scheduler_url)?))
}
