//! Starts Ballista clusters on loopback, for the `tpch` program and the cluster tests.

mod cluster;
mod process;

pub use cluster::{Cluster, ExecutorProcess, connect_to_scheduler};
pub use process::STACK_SIZE;
