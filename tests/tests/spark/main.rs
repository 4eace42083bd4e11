//! Interoperability with Apache Spark, in both directions. It needs Java and Python, and installs Spark on first use:
//! `cargo test --workspace --test spark`. `SPARK_VERSION` selects the release.

mod blocks;
mod files;
mod jobs;
mod keys;
mod push;
mod security;

use std::path::Path;

use croupier_tests::service::Launch;

/// Serializes the tests. Each starts several JVMs, which would time out if they competed for CPU.
static JVM_LOCK: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

fn create_launch(root: &Path) -> Launch {
    Launch::new(env!("CARGO_BIN_EXE_croupier-under-test")).option("--root", root)
}
