//! The settings and fixed limits of a registry.

use std::path::PathBuf;
use std::time::Duration;

/// The name of the state directory in each root, unless [`RegistryConfig::state_dir`] is set.
pub(super) const DEFAULT_STATE_DIRECTORY: &str = "croupier-state";
/// The maximum length in bytes of an application id or an executor id.
pub(super) const MAX_ID_LEN: usize = 1 << 10;
/// The maximum number of directories in one registration.
pub(crate) const MAX_DIRECTORIES: usize = 256;
/// The maximum length in bytes of a registered directory's path.
pub(super) const MAX_PATH_LEN: usize = 4 << 10;
/// The maximum total length in bytes of all registrations, as encoded in a state file.
pub(super) const MAX_STATE_LEN: usize = 64 << 20;

/// Settings of an [`ExecutorRegistry`](super::ExecutorRegistry).
#[derive(Clone, Debug)]
pub struct RegistryConfig {
    /// Only these directories and their descendants can be registered, read or deleted. A root that is
    /// unavailable is used as soon as it returns. `spark.local.dir`; empty by default, which is an error.
    pub roots: Vec<PathBuf>,
    /// Creates missing roots, as Spark does for its local directories. Otherwise at least one root must exist.
    /// No Spark key; off.
    pub create_roots: bool,
    /// The only directory in which registrations are stored. No Spark key; by default every root holds a
    /// replica in `croupier-state`, so that the loss of one disk loses no registration.
    pub state_dir: Option<PathBuf>,
    /// Allows an application to register another application's directories, and so to read and remove its
    /// blocks. Spark's executors never need it. No Spark key; off.
    pub share_dirs: bool,
    /// The maximum number of registered executors. No Spark key; 200,000.
    pub max_executors: usize,
    /// The number of threads that read from each disk. No Spark key; 8.
    pub threads_per_disk: usize,
    /// How long after the deletion of an executor's directories its registration is restored if one of them
    /// reappears. No Spark key; 1 hour.
    pub restore_period: Duration,
}

impl Default for RegistryConfig {
    fn default() -> Self {
        Self {
            roots: Vec::new(),
            create_roots: false,
            state_dir: None,
            share_dirs: false,
            max_executors: 200_000,
            threads_per_disk: 8,
            restore_period: Duration::from_hours(1),
        }
    }
}
