//! Messages for the user of a command.

use std::fmt::Display;
use std::io::{self, Write};

/// Prints `message` as one line on standard error. Unlike `eprintln!`, it does not panic if that is a
/// closed pipe, so the command keeps its exit status.
pub(crate) fn print_to_stderr(message: impl Display) {
    let _ = writeln!(io::stderr(), "{message}");
}
