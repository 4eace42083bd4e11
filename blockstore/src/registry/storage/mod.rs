//! Reports the disks of a registry, and what each application stores on them, without waiting for a hung disk.

mod probe;
mod scan;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use croupier_transport::disk::fault::{self, Operation};
use croupier_transport::disk::{Disk, DiskMetrics};
use futures::future::join_all;
use parking_lot::Mutex;

use self::probe::{Observation, Probe};
use self::scan::{RootScan, RootUsage};
use super::mounts::check_file_system;
use super::roots::{HUNG_READ_TIMEOUT, Roots};
use super::store::Store;

/// The maximum number of reported file systems that are mounted beneath a root. Each pod may mount one.
const MAX_NESTED_DISKS: usize = 32;
/// A scan that is shorter than this is repeated for each request.
const MAX_REPEATED_SCAN_DURATION: Duration = Duration::from_millis(100);
/// A longer scan is reused for this multiple of its duration, so scans take at most 5% of a disk's time.
const SCAN_INTERVAL_FACTOR: u32 = 20;

type RootMeasurement = Arc<Observation<BTreeMap<String, RootUsage>>>;

/// Observes the disks of an [`ExecutorRegistry`](crate::ExecutorRegistry), and keeps its state directories locked.
///
/// Each method returns within its `timeout`, and is cancel-safe. It accesses each disk on one background thread, so
/// a hung disk delays no other disk and no request.
///
/// ```
/// use std::time::Duration;
/// use croupier_blockstore::{ExecutorRegistry, OutputCache, RegistryConfig};
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let root = tempfile::tempdir()?;
/// let config = RegistryConfig { roots: vec![root.path().into()], ..Default::default() };
/// let storage = ExecutorRegistry::open(config, &OutputCache::default())?.create_storage_monitor();
///
/// let timeout = Duration::from_secs(10);
/// assert!(storage.check_disks(timeout).await[0].is_healthy);
/// assert!(!storage.may_have_blocks(timeout).await);
/// # Ok(())
/// # }
/// ```
pub struct StorageMonitor {
    roots: Arc<Roots>,
    store: Arc<Store>,
    /// One for each root.
    usage_probes: Vec<Probe<BTreeMap<String, RootUsage>>>,
    /// One for each root.
    block_probes: Vec<Probe<bool>>,
    file_system_probes: Mutex<BTreeMap<PathBuf, Probe<FileSystemStatus>>>,
}

/// The state of a root, or of a file system that is mounted beneath one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DiskStatus {
    /// The root or the mount point.
    pub path: PathBuf,
    /// False if it is missing, unmounted, hung, read-only or full.
    pub is_healthy: bool,
    /// `None` if it is missing, unmounted or hung.
    pub space: Option<DiskSpace>,
    /// The statistics of its reads.
    pub metrics: DiskMetrics,
}

/// The size of a file system.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskSpace {
    /// The capacity.
    pub total_bytes: u64,
    /// The bytes that an unprivileged user can still write.
    pub free_bytes: u64,
}

/// The files in the hashed subdirectories of one application's executors, including their spills, and its merged files.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AppUsage {
    /// The total length of the files beneath each root that has any.
    pub bytes_by_root: BTreeMap<PathBuf, u64>,
    /// The number of files.
    pub files: u64,
    /// The ids of the shuffles that have a map output.
    pub shuffles: BTreeSet<u32>,
    /// When the oldest part was measured. `None` if a part is missing, so that the totals may be too low.
    pub measured_at: Option<SystemTime>,
}

#[derive(Clone, Copy, Default)]
struct FileSystemStatus {
    is_healthy: bool,
    space: Option<DiskSpace>,
}

impl StorageMonitor {
    pub(super) fn new(roots: Arc<Roots>, store: Arc<Store>) -> Self {
        Self {
            usage_probes: roots.as_slice().iter().map(|_| Probe::default()).collect(),
            block_probes: roots.as_slice().iter().map(|_| Probe::default()).collect(),
            file_system_probes: Mutex::default(),
            roots,
            store,
        }
    }

    /// Reports every root, and up to 32 file systems beneath them on which executors have been read. A disk that
    /// does not respond within `timeout` is unhealthy.
    pub async fn check_disks(&self, timeout: Duration) -> Vec<DiskStatus> {
        let mut disks = self.roots.list_read_disks();
        let mut nested_count = 0;
        disks.retain(|path, _| {
            let is_root = self.roots.is_root(path);
            nested_count += usize::from(!is_root);
            is_root || nested_count <= MAX_NESTED_DISKS
        });
        self.file_system_probes.lock().retain(|path, _| disks.contains_key(path));
        join_all(disks.into_iter().map(|(path, disk)| self.check_disk(path, disk, timeout))).await
    }

    /// Measures the files of each application that has an executor. For a root whose scan is not complete within
    /// `timeout`, the previous measurement is used. A scan of over 100 ms is reused for 20 times its duration.
    pub async fn measure_apps(&self, timeout: Duration) -> BTreeMap<String, AppUsage> {
        let scans = (0..self.usage_probes.len()).map(|root_index| self.measure_root(root_index, timeout));
        let measurements = join_all(scans).await;
        let apps: BTreeSet<_> = measurements.iter().flatten().flat_map(|root| root.value.keys()).collect();
        apps.into_iter().map(|app| (app.clone(), self.sum_usage(app, &measurements))).collect()
    }

    /// Returns false only if every root was searched within `timeout`, and no registered executor has a map output
    /// or a cached block there. The search stops at the first such file.
    pub async fn may_have_blocks(&self, timeout: Duration) -> bool {
        let searches = self.block_probes.iter().enumerate().map(|(root_index, probe)| {
            let scan = self.create_scan(root_index);
            probe.run_query(timeout, move || scan.may_have_blocks())
        });
        join_all(searches).await.into_iter().any(|search| search.is_none_or(|search| search.value))
    }

    async fn check_disk(&self, path: PathBuf, disk: Disk, timeout: Duration) -> DiskStatus {
        let probe = self.file_system_probes.lock().entry(path.clone()).or_default().clone();
        let mount_point = self.store.table().read().find_mount_point(&path);
        let directory = path.clone();
        let query = move || get_file_system_status(&directory, mount_point.as_deref());
        let status = probe.run_query(timeout, query).await.map(|status| status.value).unwrap_or_default();
        DiskStatus {
            path,
            is_healthy: status.is_healthy && disk.get_oldest_read_age() < HUNG_READ_TIMEOUT,
            space: status.space,
            metrics: disk.metrics(),
        }
    }

    async fn measure_root(&self, root_index: usize, timeout: Duration) -> Option<RootMeasurement> {
        let probe = &self.usage_probes[root_index];
        let is_reusable = |latest: &RootMeasurement| {
            latest.duration > MAX_REPEATED_SCAN_DURATION
                && latest.start_time.elapsed() < latest.duration * SCAN_INTERVAL_FACTOR
        };
        if !probe.get_latest().as_ref().is_some_and(is_reusable) {
            let scan = self.create_scan(root_index);
            probe.run_query(timeout, move || scan.measure_apps()).await;
        }
        probe.get_latest()
    }

    /// Sums the usage of `app` over `measurements`, which has an entry for each root.
    fn sum_usage(&self, app: &str, measurements: &[Option<RootMeasurement>]) -> AppUsage {
        let mut total = AppUsage::default();
        let mut is_complete = true;
        let mut oldest_time = Instant::now();
        for (root, measurement) in self.roots.as_slice().iter().zip(measurements) {
            let found = measurement.as_ref().and_then(|scan| Some((scan.value.get(app)?, scan.start_time)));
            let Some((usage, start_time)) = found else {
                is_complete = false;
                continue;
            };
            is_complete &= !usage.has_error;
            oldest_time = oldest_time.min(start_time);
            total.files += usage.file_count;
            total.shuffles.extend(&usage.shuffles);
            if usage.file_count > 0 {
                total.bytes_by_root.insert(root.path().to_owned(), usage.bytes);
            }
        }
        total.measured_at = is_complete.then(|| SystemTime::now() - oldest_time.elapsed());
        total
    }

    fn create_scan(&self, root_index: usize) -> RootScan {
        RootScan { roots: self.roots.clone(), store: self.store.clone(), root_index }
    }
}

impl fmt::Debug for StorageMonitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StorageMonitor").finish_non_exhaustive()
    }
}

/// Blocks the thread. Executors expect `directory` to be on `mount_point`.
fn get_file_system_status(directory: &Path, mount_point: Option<&Path>) -> FileSystemStatus {
    let health =
        fault::check(Operation::Read, directory).and_then(|()| check_file_system(directory, mount_point));
    // The space of an unmounted disk would be that of the file system beneath it.
    let is_mounted = !health.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    let statistics = rustix::fs::statvfs(directory).ok().filter(|_| is_mounted);
    let space = statistics.map(|statistics| DiskSpace {
        total_bytes: statistics.f_blocks.saturating_mul(statistics.f_frsize),
        free_bytes: statistics.f_bavail.saturating_mul(statistics.f_frsize),
    });
    FileSystemStatus { is_healthy: health.is_ok(), space }
}
