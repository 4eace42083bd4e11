//! `croupier demo` and `croupier inspect`.

mod demo;
mod inspect;
mod inspect_directory;

use std::process::{Command, Output};

fn create_command(subcommand: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_croupier-under-test"));
    command.arg(subcommand);
    command
}

/// Runs `command`, checks that it exits with `expected_code`, and returns its standard output and error.
#[track_caller]
fn run_command(command: &mut Command, expected_code: i32) -> (Vec<u8>, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let stderr = String::from_utf8(stderr).unwrap();
    assert_eq!(status.code(), Some(expected_code), "{stderr}");
    (stdout, stderr)
}
