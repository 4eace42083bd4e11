//! The `croupier` command. Programs that embed croupier should use `croupier-shuffle`,
//! `croupier-blockstore` or `croupier-transport` instead.

mod admin;
mod demo;
mod fetch;
mod inspect;
#[doc(hidden)]
pub mod security;
mod serve;
#[doc(hidden)]
pub mod settings;
mod terminal;
#[doc(hidden)]
pub mod units;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::terminal::print_to_stderr;

const EXAMPLES: &str = "Examples:
  croupier demo
  croupier serve --root /mnt/spark
  croupier admin apps
  croupier help serve";

/// Transfers shuffle blocks with Apache Spark's wire protocol and file formats.
#[derive(Parser)]
#[command(name = "croupier", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Count words through a real shuffle between servers on loopback
    Demo(demo::Args),
    /// Run the shuffle service, as a replacement for Spark's external shuffle service
    Serve(serve::Args),
    /// List or remove the applications of a running service, or check its health
    Admin(admin::Args),
    /// Save blocks from a shuffle service as files
    Fetch(fetch::Args),
    /// Show the sizes and skew of a map output or of a whole shuffle, and verify its checksums
    Inspect(inspect::Args),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(croupier completions bash)")]
    Completions {
        /// The shell that will read the script
        shell: clap_complete::Shell,
    },
}

/// Runs the command with the arguments of this process, and returns its exit status.
pub fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Admin(args) => admin::run(args),
        Command::Demo(args) => demo::run(args),
        Command::Fetch(args) => fetch::run(args),
        Command::Inspect(args) => inspect::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Completions { shell } => print_completions(shell),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    // A consumer such as `head` closes the pipe when it has read enough, which is not a failure.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    // A command returns a `clap::Error` for a usage error that the parser cannot detect. Its message
    // already has the prefix.
    let has_prefix = error.chain().next().is_some_and(|outermost| outermost.is::<clap::Error>());
    let prefix = if has_prefix { "" } else { "error: " };
    print_to_stderr(format_args!("{prefix}{error:#}"));
    if error.is::<clap::Error>() { ExitCode::from(2) } else { ExitCode::FAILURE }
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "croupier", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
