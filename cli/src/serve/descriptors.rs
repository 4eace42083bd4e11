//! The process's limit on open files, and its division among the service's components.

use anyhow::{Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Descriptors for the standard streams, two runtimes, the listeners and the state files.
const FIXED_DESCRIPTORS: u64 = 24;
/// The minimum number of descriptors for connections and their files.
const MIN_SHARED_DESCRIPTORS: u64 = 8;
/// The soft limits to try, in order: Linux's usual maximum, and what macOS accepts under an unlimited hard limit.
const TARGET_LIMITS: [u64; 2] = [1 << 20, 10_240];
/// The maximum number of connections, and of cached files.
const MAX_SHARE: u64 = 1 << 16;
/// Descriptors that each additional event loop holds.
const DESCRIPTORS_PER_THREAD: u64 = 4;

pub(super) struct DescriptorBudget {
    pub(super) threads: usize,
    pub(super) connections: usize,
    /// All open data files: those of responses in progress, and `cached_files`.
    pub(super) data_files: usize,
    pub(super) cached_files: usize,
}

impl DescriptorBudget {
    /// Raises the soft limit and divides it. The budget has at most `requested_threads` threads, and leaves
    /// `admin_connections` descriptors to the admin endpoint.
    pub(super) fn allocate(requested_threads: usize, admin_connections: usize) -> Result<Self> {
        let limit = raise_limit();
        let reserved = FIXED_DESCRIPTORS + admin_connections as u64;
        let min_limit = reserved + MIN_SHARED_DESCRIPTORS;
        ensure!(
            limit >= min_limit,
            "the limit on open files is {limit}, and at least {min_limit} are needed (ulimit -n)"
        );
        let threads = (requested_threads as u64).min(limit / (16 * DESCRIPTORS_PER_THREAD)).max(1);
        let available = limit - reserved - (threads - 1) * DESCRIPTORS_PER_THREAD;
        let connections = (available / 2).min(MAX_SHARE) as usize;
        let cached_files = (available / 3).min(MAX_SHARE) as usize;
        let data_files = available as usize - connections;
        tracing::info!(
            limit,
            threads,
            connections,
            data_files,
            cached_files,
            "allocated the file descriptors"
        );
        Ok(Self { threads: threads as usize, connections, data_files, cached_files })
    }
}

/// Raises the soft limit on open files as far as the system allows, and returns it.
fn raise_limit() -> u64 {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let current = current.unwrap_or(u64::MAX);
    let mut candidates =
        TARGET_LIMITS.into_iter().map(|limit| limit.min(maximum.unwrap_or(u64::MAX)).max(current));
    let try_set =
        |&limit: &u64| setrlimit(Resource::Nofile, Rlimit { current: Some(limit), maximum }).is_ok();
    candidates.find(try_set).unwrap_or(current)
}
