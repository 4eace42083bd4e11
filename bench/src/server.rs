//! A shuffle service in a child process.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use croupier_transport::PeerAddr;

use crate::programs::{ChildProcess, create_croupier_command};

/// After this period, croupier has closed the files that it is not serving. Until then, their mapped pages cannot be
/// evicted.
pub(crate) const IDLE_FILE_LIFETIME: Duration = Duration::from_millis(1500);

/// A running service. It is killed with `SIGKILL` on drop.
pub(crate) struct Server {
    process: ChildProcess,
    port: u16,
}

impl Server {
    /// Starts `croupier serve` on `root`, with default settings.
    pub(crate) fn start_croupier(root: &Path) -> Result<Self> {
        Self::start(create_serve_command(&[root])?)
    }

    /// Starts `command`, whose first line of output must end in the port that it listens on.
    pub(crate) fn start(mut command: Command) -> Result<Self> {
        let mut process = ChildProcess::spawn(&mut command)?;
        let line = process.read_line().with_context(|| format!("{command:?} did not start"))?;
        let port = line.rsplit(':').next().and_then(|port| port.parse().ok());
        let port = port.with_context(|| format!("{command:?} printed {line:?}, expected a port"))?;
        Ok(Self { process, port })
    }

    pub(crate) fn peer_addr(&self) -> PeerAddr {
        PeerAddr::new("127.0.0.1", self.port)
    }

    pub(crate) fn pid(&self) -> u32 {
        self.process.pid()
    }
}

/// Returns the command `croupier serve` for `roots`. The service keeps its state in the first root.
pub(crate) fn create_serve_command(roots: &[&Path]) -> Result<Command> {
    let mut command = create_croupier_command()?;
    command.args(["serve", "--port", "0", "--log-level", "error", "--root"]).args(roots);
    Ok(command)
}
