//! Confines mounts and child processes, so that none outlives the program, even after `SIGKILL`.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::command::run_command;

/// Set in the environment of a program that runs in the namespaces.
const MARKER_VARIABLE: &str = "CROUPIER_IN_PRIVATE_NAMESPACES";

/// Runs its arguments as the first process of new mount and PID namespaces. When that process ends, the kernel kills
/// the others and removes the mounts. It ignores `SIGINT` and `SIGTERM`, as `unshare` does, so the shell stays outside
/// to receive them: its death kills `unshare`, whose death kills the first process.
const UNSHARE_SCRIPT: &str =
    r#"setpriv --pdeathsig KILL unshare --mount --pid --mount-proc --kill-child "$0" "$@" & wait $!"#;

/// Checks that this process can mount a [`SlowDevice`](crate::SlowDevice).
///
/// # Errors
/// Names the missing privilege, device or program.
pub fn check_requirements() -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "the slow device requires root");
    for device in ["/dev/fuse", "/dev/loop-control"] {
        ensure!(Path::new(device).exists(), "the slow device requires {device}");
    }
    run_command(Command::new("sh").args(["-c", UNSHARE_SCRIPT, "mkfs.ext4", "-V"]))
        .context("the slow device requires util-linux, e2fsprogs and CAP_SYS_ADMIN")
}

/// Restarts this program, with the same arguments, in private mount and PID namespaces. Returns `Ok` only in the
/// restarted program, so call it before any work with side effects.
///
/// # Errors
/// If [`check_requirements`] or the `exec` fails.
pub fn enter_private_namespaces() -> Result<()> {
    if is_in_private_namespaces() {
        return Ok(());
    }
    check_requirements()?;
    let mut command = Command::new("sh");
    command.args(["-c", UNSHARE_SCRIPT]).arg(env::current_exe()?).args(env::args_os().skip(1));
    Err(command.env(MARKER_VARIABLE, "1").exec()).context("cannot run sh")
}

pub(crate) fn is_in_private_namespaces() -> bool {
    env::var_os(MARKER_VARIABLE).is_some()
}
