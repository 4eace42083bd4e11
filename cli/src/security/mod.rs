//! Converts Spark's security settings to bootstraps. A setting that is unsafe to ignore is an error.

mod config;
mod keys;
mod secret;
mod tls;
mod validation;

pub use config::Security;
