//! The `croupier` command, built here so that Cargo keeps it fresh for the tests that run it.

fn main() -> std::process::ExitCode {
    croupier::main()
}
