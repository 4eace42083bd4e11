//! The `croupier` executable.

fn main() -> std::process::ExitCode {
    croupier::main()
}
