//! The directories beneath which executors may store files, and their disks.
//!
//! Every [`Disk`] of the registry is created in this file, and [`Roots::check_health`] checks them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fs, io};

use croupier_transport::disk::Disk;
use croupier_transport::disk::fault::{self, Operation};
use futures::future::{join_all, try_join_all};
use parking_lot::Mutex;

use super::config::RegistryConfig;
use super::error::{RegistryError, to_registry_error};
use super::jobs::{run_all_blocking, run_with_timeout};
use super::journal::get_identity;
use super::mounts::{canonicalize_prefix, check_file_system, resolve_directory};
use super::record::Location;
use crate::files::LocalDirs;

/// How long start-up waits for a root. A slower one is used when it responds.
const OPEN_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a registration waits for the lookup of a directory beneath a root.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);
/// A disk that does not complete a metadata operation in this time is considered hung.
pub(super) const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// A read of a few MiB that takes this long means that its disk is hung.
pub(super) const HUNG_READ_TIMEOUT: Duration = Duration::from_secs(10);
const LOOKUP_THREADS: usize = 2;
const CLEANUP_THREADS: usize = 4;

pub(super) struct Root {
    /// The absolute path as configured, which may contain symbolic links.
    configured_path: PathBuf,
    /// Stands in for `canonical_path` while the root has never been available.
    assumed_path: OnceLock<PathBuf>,
    /// Set only once, so that replacing a root with a symbolic link cannot redirect the service.
    canonical_path: OnceLock<PathBuf>,
    /// The number of components of the root's mount point when it was last available.
    mount_depth: AtomicU32,
    is_created_if_missing: bool,
    /// Runs lookups and probes, so that registrations never queue behind reads or deletions.
    lookup_disk: Disk,
    /// Runs sweeps and deletions.
    pub(super) cleanup_disk: Disk,
}

impl Root {
    fn new(path: &Path, is_created_if_missing: bool) -> Result<Arc<Self>, RegistryError> {
        Ok(Arc::new(Self {
            configured_path: std::path::absolute(path).map_err(to_registry_error("use the root", path))?,
            assumed_path: OnceLock::new(),
            canonical_path: OnceLock::new(),
            mount_depth: AtomicU32::new(1),
            is_created_if_missing,
            lookup_disk: Disk::new(LOOKUP_THREADS),
            cleanup_disk: Disk::new(CLEANUP_THREADS),
        }))
    }

    /// The canonical path, or the closest known approximation if the root has never been available.
    pub(super) fn path(&self) -> &Path {
        self.canonical_path.get().or_else(|| self.assumed_path.get()).unwrap_or(&self.configured_path)
    }

    /// The first probe. Returns the device and inode numbers of the root. Blocks the thread.
    fn open(&self) -> io::Result<(u64, u64)> {
        self.assumed_path.get_or_init(|| canonicalize_prefix(&self.configured_path));
        if self.is_created_if_missing {
            fs::create_dir_all(&self.configured_path)?;
        }
        self.probe()?;
        Ok(get_identity(&self.path().metadata()?))
    }

    /// Fails unless the root is a directory. Resolves it the first time that it is. Blocks the thread.
    fn probe(&self) -> io::Result<()> {
        fault::check(Operation::Read, self.path())?;
        let canonical_path = self.canonical_path.get();
        if canonical_path.is_none() && self.is_created_if_missing {
            // Not recursive: a missing parent is a missing disk. The lookup below reports a failure.
            let _ = fs::create_dir(&self.configured_path);
        }
        let (path, mount_depth) = resolve_directory(canonical_path.unwrap_or(&self.configured_path))?;
        self.canonical_path.get_or_init(|| path);
        self.mount_depth.store(mount_depth, Ordering::Relaxed);
        Ok(())
    }

    /// Returns whether the root exists and its disk responds. Cancel-safe.
    pub(super) async fn is_available(self: &Arc<Self>) -> bool {
        let root = self.clone();
        run_with_timeout(&self.lookup_disk, PROBE_TIMEOUT, move || root.probe()).await.is_ok()
    }

    /// Maps `directory` to its canonical path without I/O, assuming no symbolic link beneath the root.
    fn assume_canonical_path(&self, directory: &Path) -> PathBuf {
        let relative_path =
            directory.strip_prefix(self.path()).or(directory.strip_prefix(&self.configured_path));
        self.path().components().chain(relative_path.into_iter().flat_map(Path::components)).collect()
    }
}

/// One directory of a registration.
struct ResolvedDirectory {
    path: PathBuf,
    mount_depth: u32,
    /// Set if the lookup failed, in which case `path` and `mount_depth` are inferred from the root.
    error: Option<RegistryError>,
}

pub(super) struct Roots {
    /// Never empty.
    roots: Vec<Arc<Root>>,
    /// The roots without aliases of the same directory, with those available at start-up first.
    distinct_paths: Vec<PathBuf>,
    /// Looks up paths that do not start with a root. A symbolic link may still lead into one.
    external_disk: Disk,
    /// The disks that read blocks, keyed by root or by a mount point beneath a root.
    read_disks: Mutex<BTreeMap<PathBuf, Disk>>,
    threads_per_disk: usize,
}

impl Roots {
    /// Blocks the thread for at most [`OPEN_TIMEOUT`].
    pub(super) fn open(config: &RegistryConfig) -> Result<Self, RegistryError> {
        let roots = config.roots.iter().map(|path| Root::new(path, config.create_roots));
        let roots = roots.collect::<Result<Vec<_>, _>>()?;
        let results = run_all_blocking(roots.iter().cloned().map(|root| move || root.open()), OPEN_TIMEOUT);
        let mut identities = BTreeSet::new();
        let mut distinct_paths = Vec::new();
        let mut failures = Vec::new();
        for (root, result) in roots.iter().zip(results) {
            match result.map_err(to_registry_error("use the root", &root.configured_path)) {
                Ok(identity) if identities.insert(identity) => distinct_paths.push(root.path().to_owned()),
                Ok(_) => {}
                Err(error) => failures.push((root, error)),
            }
        }
        if distinct_paths.is_empty() {
            let (_, error) = failures.first().ok_or(RegistryError::NoRoots)?;
            // With no usable root, a mistyped path is more likely than a failure of every disk.
            if !config.create_roots && error.io_kind() != Some(io::ErrorKind::TimedOut) {
                return Err(error.clone());
            }
        }
        for (root, error) in failures {
            tracing::error!(%error, "a root is unavailable, and will be used when it returns");
            if !distinct_paths.iter().any(|path| path == root.path()) {
                distinct_paths.push(root.path().to_owned());
            }
        }
        Ok(Self {
            roots,
            distinct_paths,
            external_disk: Disk::new(LOOKUP_THREADS),
            read_disks: Mutex::default(),
            threads_per_disk: config.threads_per_disk,
        })
    }

    pub(super) fn as_slice(&self) -> &[Arc<Root>] {
        &self.roots
    }

    pub(super) fn distinct_paths(&self) -> &[PathBuf] {
        &self.distinct_paths
    }

    pub(super) fn external_disk(&self) -> &Disk {
        &self.external_disk
    }

    /// Returns a number that changes whenever the path of a root may have changed.
    pub(super) fn get_generation(&self) -> usize {
        self.roots.iter().filter(|root| root.canonical_path.get().is_some()).count()
    }

    /// Returns the index of the innermost root that contains the canonical path `directory`.
    pub(super) fn find_index(&self, directory: &Path) -> Option<usize> {
        let indexes = (0..self.roots.len()).filter(|&index| directory.starts_with(self.roots[index].path()));
        indexes.max_by_key(|&index| self.roots[index].path().as_os_str().len())
    }

    /// Returns the innermost root that contains the canonical path `directory`.
    pub(super) fn find_root(&self, directory: &Path) -> Option<&Arc<Root>> {
        self.find_index(directory).map(|index| &self.roots[index])
    }

    pub(super) fn is_root(&self, directory: &Path) -> bool {
        self.roots.iter().any(|root| root.path() == directory)
    }

    /// Canonicalizes a peer's directories, and rejects them if any is not beneath a root.
    ///
    /// A directory whose lookup fails is accepted unless all of them fail, so that one failed disk does not
    /// reject an executor. That is safe because files are opened without following symbolic links.
    pub(super) async fn resolve_location(&self, dirs: &LocalDirs) -> Result<Location, RegistryError> {
        let resolved = try_join_all(dirs.dirs().iter().map(|directory| self.resolve_path(directory))).await?;
        let errors: Vec<_> = resolved.iter().filter_map(|directory| directory.error.as_ref()).collect();
        let has_timeout = errors.iter().any(|error| error.io_kind() == Some(io::ErrorKind::TimedOut));
        if errors.len() == resolved.len() && !has_timeout {
            return Err(errors[0].clone());
        }
        for error in errors {
            tracing::warn!(%error, "registering an executor with an unavailable directory");
        }
        let mount_depths = resolved.iter().map(|directory| directory.mount_depth).collect();
        let dirs = LocalDirs::new(resolved.into_iter().map(|directory| directory.path), dirs.sub_dirs());
        Ok(Location { dirs: dirs.expect("only the paths differ from a valid layout"), mount_depths })
    }

    async fn resolve_path(&self, directory: &Path) -> Result<ResolvedDirectory, RegistryError> {
        let outside_error = || RegistryError::OutsideRoots(directory.to_owned());
        // A peer must not learn what exists outside the roots, so `..` is never looked up.
        if directory.is_relative()
            || directory.components().any(|component| component == Component::ParentDir)
        {
            return Err(outside_error());
        }
        let root = self
            .find_root(directory)
            .or_else(|| self.roots.iter().find(|root| directory.starts_with(&root.configured_path)));
        let unresolved_root = root.filter(|root| root.canonical_path.get().is_none()).cloned();
        let requested_path = directory.to_owned();
        let look_up = move || {
            unresolved_root.map_or(Ok(()), |root| root.probe())?;
            resolve_directory(&requested_path)
        };
        let result = match root {
            Some(root) => run_with_timeout(&root.lookup_disk, LOOKUP_TIMEOUT, look_up).await,
            None => run_with_timeout(&self.external_disk, PROBE_TIMEOUT, look_up).await,
        };
        match (result, root) {
            (Ok((path, mount_depth)), _) if self.find_root(&path).is_some() => {
                Ok(ResolvedDirectory { path, mount_depth, error: None })
            }
            (Err(error), Some(root)) => Ok(ResolvedDirectory {
                path: root.assume_canonical_path(directory),
                mount_depth: root.mount_depth.load(Ordering::Relaxed),
                error: Some(to_registry_error("use the directory", directory)(error)),
            }),
            _ => Err(outside_error()),
        }
    }

    /// Returns the disk that reads `directory`, which is on `mount_point`, or `None` if no root contains it.
    pub(super) fn get_read_disk(&self, directory: &Path, mount_point: &Path) -> Option<Disk> {
        let root = self.find_root(directory)?.path();
        let key = if mount_point.starts_with(root) { mount_point } else { root };
        let mut disks = self.read_disks.lock();
        Some(disks.entry(key.to_owned()).or_insert_with(|| Disk::new(self.threads_per_disk)).clone())
    }

    /// Returns the read disk of every root, and those of the mount points beneath them.
    pub(super) fn list_read_disks(&self) -> BTreeMap<PathBuf, Disk> {
        let mut disks = self.read_disks.lock();
        for root in &self.roots {
            disks.entry(root.path().to_owned()).or_insert_with(|| Disk::new(self.threads_per_disk));
        }
        disks.clone()
    }

    /// Drops the read disks beneath the roots whose path fails `is_used`. Each pod may mount a file system of its own.
    pub(super) fn retain_read_disks(&self, is_used: impl Fn(&Path) -> bool) {
        self.read_disks.lock().retain(|path, _| self.is_root(path) || is_used(path));
    }

    /// Fails if a root is missing, hung, read-only, full or unmounted. `find_mount_point` returns the mount
    /// point that registrations have recorded for a root. Cancel-safe.
    pub(super) async fn check_health(
        &self,
        find_mount_point: impl Fn(&Path) -> Option<PathBuf>,
    ) -> Result<(), RegistryError> {
        self.check_reads()?;
        let checks = self.roots.iter().map(|root| {
            let mount_point = find_mount_point(root.path());
            let checked_root = root.clone();
            run_with_timeout(&root.lookup_disk, PROBE_TIMEOUT, move || {
                checked_root.probe()?;
                check_file_system(checked_root.path(), mount_point.as_deref())
            })
        });
        let mut results = join_all(checks).await.into_iter().zip(&self.roots);
        results.try_for_each(|(result, root)| result.map_err(to_registry_error("use the root", root.path())))
    }

    /// Fails if a read is hung. A probe of the root can succeed from the kernel's caches even then.
    fn check_reads(&self) -> Result<(), RegistryError> {
        for (path, disk) in self.read_disks.lock().iter() {
            let age = disk.get_oldest_read_age();
            if age >= HUNG_READ_TIMEOUT {
                let reason = format!("a read has not completed in {} s", age.as_secs());
                let error = io::Error::new(io::ErrorKind::TimedOut, reason);
                return Err(to_registry_error("read from the disk of", path)(error));
            }
        }
        Ok(())
    }
}
