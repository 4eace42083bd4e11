//! Runs system programs.

use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Runs `command` to completion. If it fails, the error contains its standard error.
pub(crate) fn run_command(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed: {}", stderr.trim());
    Ok(())
}
