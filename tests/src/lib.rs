//! Fixtures that the test suites share.

#![expect(
    clippy::missing_errors_doc,
    clippy::missing_panics_doc,
    reason = "test support: a failure panics by design, and errors are returned for tests to assert on"
)]

pub mod apps;
pub mod batches;
pub mod calls;
pub mod keys;
pub mod layouts;
pub mod outputs;
pub mod service;
pub mod shuffles;
pub mod spark;
pub mod vectors;

/// Returns the path of the certificate, key or store `name` that `tests/tls/generate` created.
pub fn get_tls_path(name: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tls").join(name)
}

/// Runs the Rust snippets of the manual as doc tests.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/embedding.md")]
#[doc = include_str!("../../docs/transport.md")]
struct Manual;
