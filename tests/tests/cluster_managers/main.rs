//! The real cluster managers, on loopback: `cargo test --workspace --test cluster_managers`. It needs Java, Python
//! and OpenSSL, and the programs that `tests/kubernetes/install` installs on first use.

mod api_server;
mod kubernetes;
mod process;
mod standalone;
mod yarn;

use std::path::{Path, PathBuf};

use croupier_tests::service::Launch;

const CROUPIER: &str = env!("CARGO_BIN_EXE_croupier-under-test");

/// Serializes the tests. Each starts several JVMs, which would time out if they competed for CPU.
static JVM_LOCK: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

fn create_launch(root: &Path) -> Launch {
    Launch::new(CROUPIER).option("--root", root)
}

fn get_repository_path(relative_path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(relative_path)
}
