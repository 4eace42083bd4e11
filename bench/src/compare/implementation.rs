//! The two implementations that are compared, and their settings.

use std::fmt;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::programs::create_peer_command;
use crate::server::create_serve_command;

/// The fastest known settings for Spark. The last one disables a check that croupier always performs.
const TUNED_SPARK_SETTINGS: [&str; 3] = [
    "spark.shuffle.io.mode=EPOLL",
    "spark.shuffle.io.numConnectionsPerPeer=2",
    "spark.shuffle.service.verifyBlockPathsAtRead=false",
];

/// The implementation of a client or a server. croupier runs with its default settings.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Implementation {
    Spark,
    Croupier,
}

impl Implementation {
    /// Returns the command that starts this implementation's shuffle service for executors under `roots`.
    pub(super) fn create_server_command(self, roots: &[&Path]) -> Result<Command> {
        match self {
            Self::Spark => Ok(create_tuned_spark_command("serve")),
            Self::Croupier => create_serve_command(roots),
        }
    }
}

impl fmt::Display for Implementation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Spark => "Spark",
            Self::Croupier => "croupier",
        })
    }
}

/// Returns the command `peer SUBCOMMAND`, with the tuned settings.
pub(super) fn create_tuned_spark_command(subcommand: &str) -> Command {
    let mut command = create_peer_command();
    command.arg(subcommand);
    add_settings(&mut command, &TUNED_SPARK_SETTINGS);
    command
}

pub(super) fn add_settings(command: &mut Command, settings: &[&str]) {
    command.args(settings.iter().flat_map(|setting| ["--conf", setting]));
}
