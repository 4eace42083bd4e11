//! The executors that a shuffle service serves: Spark's `ExternalShuffleBlockResolver`.
//!
//! `table` holds the registrations in memory. `store` persists it through one `replica` for each state
//! directory, whose `journal` is a file of `record`s. `roots` confines paths and owns the disks.

pub(crate) mod config;
pub(crate) mod delete;
mod error;
pub(crate) mod jobs;
mod journal;
mod merge_support;
pub(crate) mod merged_files;
mod modification;
mod mounts;
mod policy;
mod progress;
mod record;
mod removal;
mod replica;
mod roots;
mod served;
mod storage;
mod store;
mod sweep;
mod table;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use croupier_transport::{Failure, PeerText, Reply};
use futures::future::join;

pub use self::config::RegistryConfig;
use self::config::{DEFAULT_STATE_DIRECTORY, MAX_DIRECTORIES, MAX_ID_LEN, MAX_PATH_LEN, MAX_STATE_LEN};
pub use self::error::RegistryError;
use self::error::{check_limit, to_registry_error};
use self::jobs::run_all_blocking;
use self::merged_files::MergedFiles;
use self::policy::DirectoryPolicy;
use self::roots::{Root, Roots};
use self::served::ServedBlocks;
pub use self::storage::{AppUsage, DiskSpace, DiskStatus, StorageMonitor};
use self::store::Store;
pub use self::table::AppSummary;
use self::table::{Registration, Table};
use crate::executor_id::ExecutorId;
use crate::files::LocalDirs;
use crate::local::OutputCache;
use crate::local::open::{Wait, open_without_links};
use crate::server::{BlockSource, Blocks};

/// How long start-up waits to canonicalize [`RegistryConfig::state_dir`].
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(1);

/// The [`BlockSource`] of a shuffle service. Executors register their directories, and the registry serves
/// their blocks after they exit and after its own restart. Cheap to clone.
///
/// A registration has ids of at most 1 KiB each and at most 256 directories. Call [`sweep`](Self::sweep)
/// every few seconds to drop the registrations of ended applications.
///
/// ```
/// use croupier_blockstore::files::LocalDirs;
/// use croupier_blockstore::{BlockClient, BlockServer, ExecutorRegistry, OutputCache, RegistryConfig};
/// use croupier_transport::TransportContext;
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let root = tempfile::tempdir()?;
/// let config = RegistryConfig { roots: vec![root.path().into()], ..Default::default() };
/// let registry = ExecutorRegistry::open(config, &OutputCache::default())?;
/// let context = TransportContext::default();
/// let server = BlockServer::new(registry.clone()).bind(context.server(), "127.0.0.1:0").await?;
///
/// let client = BlockClient::new(context.client_factory(), "app");
/// client.register_executor(&server.peer_addr(), "1", &LocalDirs::new([root.path()], 64)?).await?;
/// assert_eq!(registry.apps()[0].executors, ["1"]);
///
/// registry.remove_app("app").await?;
/// assert!(registry.apps().is_empty());
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct ExecutorRegistry {
    config: Arc<RegistryConfig>,
    roots: Arc<Roots>,
    store: Arc<Store>,
    cache: OutputCache,
    merged_files: MergedFiles,
    policy: Option<Arc<DirectoryPolicy>>,
}

/// The result of [`ExecutorRegistry::remove_app`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RemovedApp {
    /// The number of executors unregistered.
    pub executors: usize,
    /// The number of files deleted.
    pub files: u64,
}

/// The size of an [`ExecutorRegistry`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RegistryMetrics {
    /// The number of applications that have a registered executor.
    pub apps: u64,
    /// The number of registered executors.
    pub executors: u64,
    /// The number of corrupt bytes in the state files that have been loaded.
    pub unreadable_state_bytes: u64,
}

impl ExecutorRegistry {
    /// Loads the registrations from the state directories of `config`. Blocks are served through `cache`.
    /// Blocks the thread, for a few seconds at most if a disk is hung.
    ///
    /// A disk that is missing, read-only or full fails [`check_health`](Self::check_health) until it recovers,
    /// and its state file is merged then. From a partly corrupt file, every valid record is loaded.
    ///
    /// # Errors
    /// - `config.roots` is empty, or none of them exists and `config.create_roots` is off.
    /// - Another service uses a state directory, or a state file is from a later release.
    /// - No registration was loaded, and a state file is entirely corrupt or this user may not write any.
    pub fn open(config: RegistryConfig, cache: &OutputCache) -> Result<Self, RegistryError> {
        let roots = Roots::open(&config)?;
        let state_directories = match &config.state_dir {
            Some(directory) => vec![resolve_state_directory(directory)?],
            None => roots.distinct_paths().iter().map(|root| root.join(DEFAULT_STATE_DIRECTORY)).collect(),
        };
        let store = Store::open(state_directories, config.state_dir.is_some())?;
        Ok(Self {
            config: Arc::new(config),
            roots: Arc::new(roots),
            store: Arc::new(store),
            cache: cache.clone(),
            merged_files: MergedFiles::default(),
            policy: None,
        })
    }

    /// Accepts a directory in a later registration only if `is_allowed` returns true for the application's id and
    /// the canonical path relative to its root. Earlier clones of the registry are not affected.
    ///
    /// Without such a rule, a directory belongs to the first application that registers it.
    ///
    /// ```
    /// # use croupier_blockstore::{ExecutorRegistry, OutputCache, RegistryConfig};
    /// # let root = tempfile::tempdir()?;
    /// # let config = RegistryConfig { roots: vec![root.path().into()], ..Default::default() };
    /// let registry = ExecutorRegistry::open(config, &OutputCache::default())?
    ///     .restrict_directories(|app, path| path.iter().next().is_some_and(|name| name == app));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn restrict_directories(
        self,
        is_allowed: impl Fn(&str, &Path) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self { policy: Some(Arc::new(DirectoryPolicy(Box::new(is_allowed)))), ..self }
    }

    /// Registers executor `id` with the directories `dirs`, replacing any earlier registration of `id`.
    ///
    /// It waits up to 2.5 s for the state files to be written and synced, and succeeds even if they cannot be.
    /// If the future is dropped, the executor may still be registered.
    ///
    /// # Errors
    /// A directory is outside the roots or belongs to another application, none of the directories exists, or
    /// the registration exceeds a limit.
    pub async fn register_executor(&self, id: ExecutorId, dirs: &LocalDirs) -> Result<(), RegistryError> {
        check_limit("the length of an id", id.app.len().max(id.executor.len()), MAX_ID_LEN)?;
        check_limit("the number of an executor's directories", dirs.dirs().len(), MAX_DIRECTORIES)?;
        for directory in dirs.dirs() {
            check_limit("the length of a directory's path", directory.as_os_str().len(), MAX_PATH_LEN)?;
        }
        let location = self.roots.resolve_location(dirs).await?;
        location.dirs.dirs().iter().try_for_each(|directory| self.check_directory(&id.app, directory))?;
        let registration = Arc::new(Registration::new(id, location, None));
        self.insert_registration(&registration)?;
        self.store.flush_changes().await;
        let dirs = registration.location.dirs.dirs();
        let ExecutorId { app, executor } = &registration.id;
        tracing::info!(app = %PeerText(app), executor = %PeerText(executor), ?dirs, "registered an executor");
        Ok(())
    }

    /// Applies the rule of [`Self::restrict_directories`] to the canonical path `directory`.
    fn check_directory(&self, app: &str, directory: &Path) -> Result<(), RegistryError> {
        self.policy.as_ref().map_or(Ok(()), |policy| policy.check_directory(&self.roots, app, directory))
    }

    fn insert_registration(&self, registration: &Arc<Registration>) -> Result<(), RegistryError> {
        let mut table = self.store.table().write();
        // Inactive executors yield their capacity and their directories to a new registration.
        if self.check_capacity(&table, registration).is_err() {
            table.remove_inactive(|_| true);
            self.check_capacity(&table, registration)?;
        }
        for directory in registration.location.dirs.dirs() {
            if self.is_state_path(directory) {
                return Err(RegistryError::StateDir(directory.clone()));
            }
            let is_claimed = |table: &Table| {
                table.has_overlap(directory, &registration.id.app, |path| self.roots.is_root(path))
            };
            if !self.config.share_dirs && is_claimed(&table) {
                let overlaps = |other: &PathBuf| other.starts_with(directory) || directory.starts_with(other);
                table.remove_inactive(|location| location.dirs.dirs().iter().any(overlaps));
                if is_claimed(&table) {
                    return Err(RegistryError::Claimed(directory.clone()));
                }
            }
        }
        // A repeated registration keeps its cache entries, which would otherwise be loaded twice.
        if let Some(previous) = table.get(&registration.id).map(|entry| &entry.registration)
            && previous.location == registration.location
        {
            registration.blocks.lock().clone_from(&previous.blocks.lock());
        }
        table.insert(registration.clone());
        Ok(())
    }

    fn check_capacity(&self, table: &Table, registration: &Registration) -> Result<(), RegistryError> {
        let replaced_len = table.get(&registration.id).map(|entry| entry.registration.record_len);
        if replaced_len.is_none() {
            check_limit("the number of executors", table.executor_count() + 1, self.config.max_executors)?;
        }
        let records_len = table.records_len() - replaced_len.unwrap_or(0) + registration.record_len;
        check_limit("the size of all registrations, in bytes,", records_len, MAX_STATE_LEN)
    }

    /// Returns whether the canonical `path` is a state directory or is inside one.
    fn is_state_path(&self, path: &Path) -> bool {
        // A root that appeared after start-up may have resolved to another path than the store uses.
        let is_in_root_state = |root: &Arc<Root>| {
            path.strip_prefix(root.path()).is_ok_and(|relative| relative.starts_with(DEFAULT_STATE_DIRECTORY))
        };
        self.store.contains_path(path) || self.roots.as_slice().iter().any(is_in_root_state)
    }

    /// Unregisters the executors whose directories have all been deleted, and returns their number. It
    /// deletes no file. Cancel-safe.
    ///
    /// Such an executor is restored if a directory reappears within [`RegistryConfig::restore_period`]. One
    /// whose disk is unmounted or hung stays registered for 24 hours. A sweep also merges state files that
    /// have appeared, and writes those that have disappeared.
    ///
    /// # Errors
    /// None at present. [`check_health`](Self::check_health) reports the failures of disks.
    pub async fn sweep(&self) -> Result<usize, RegistryError> {
        let count = sweep::sweep_executors(&self.roots, &self.store, self.config.restore_period).await;
        self.store.flush_changes().await;
        if count > 0 {
            tracing::info!(count, "unregistered executors whose directories were deleted");
        }
        let table = self.store.table().read();
        self.roots.retain_read_disks(|path| table.is_used(path));
        Ok(count as usize)
    }

    /// Returns when a file was last created or deleted in the directories of `app` or their subdirectories, or
    /// `None` if it has no directory. If none of their disks responds, returns the current time. Cancel-safe.
    pub async fn get_last_modification(&self, app: &str) -> Option<SystemTime> {
        let directories = {
            let table = self.store.table().read();
            table.iter_app(app).flat_map(|entry| entry.registration.location.dirs.dirs()).cloned().collect()
        };
        modification::find_last_modification(&self.roots, directories).await
    }

    /// Checks every root and every state directory, in at most 5 s. Cancel-safe.
    ///
    /// # Errors
    /// A root is missing, unmounted, hung, read-only or full, or a state file cannot be read, written or synced.
    pub async fn check_health(&self) -> Result<(), RegistryError> {
        let check_roots = self.roots.check_health(|root| self.store.table().read().find_mount_point(root));
        let (roots_result, store_result) = join(check_roots, self.store.check_health()).await;
        roots_result.and(store_result)
    }

    /// Lists the applications, sorted by id.
    pub fn apps(&self) -> Vec<AppSummary> {
        self.store.table().read().summarize_apps()
    }

    /// Creates a monitor of the roots' disks, and of the files that the applications have on them.
    pub fn create_storage_monitor(&self) -> StorageMonitor {
        StorageMonitor::new(self.roots.clone(), self.store.clone())
    }

    /// Returns the current counts.
    pub fn metrics(&self) -> RegistryMetrics {
        let table = self.store.table().read();
        RegistryMetrics {
            apps: table.count_active_apps() as u64,
            executors: table.iter().filter(|entry| entry.is_active()).count() as u64,
            unreadable_state_bytes: self.store.corrupt_len(),
        }
    }

    /// Returns the configured state directory, or else that of the first root that was available at start-up.
    pub fn state_dir(&self) -> &Path {
        &self.state_dirs()[0]
    }

    /// Returns the directory of every replica of the state. Some may be unavailable.
    pub fn state_dirs(&self) -> &[PathBuf] {
        self.store.directories()
    }
}

impl BlockSource for ExecutorRegistry {
    fn executor(&self, executor: &ExecutorId) -> Option<Arc<dyn Blocks>> {
        let table = self.store.table().read();
        let (entry, app_bytes) = table.get_with_counter(executor)?;
        // A directory that has just returned is in the kernel's path cache, so it need not wait for a sweep.
        let exists = |directory: &PathBuf| open_without_links(directory, Wait::No).is_ok();
        if !entry.is_active() && !entry.registration.location.dirs.dirs().iter().any(exists) {
            return None;
        }
        Some(Arc::new(ServedBlocks::new(&entry.registration, app_bytes.clone(), &self.roots, &self.cache)))
    }

    fn register(&self, executor: ExecutorId, dirs: LocalDirs) -> Reply<()> {
        let registry = self.clone();
        Reply::later(async move {
            let result = registry.register_executor(executor.clone(), &dirs).await;
            result.map_err(|error| Failure::Refuse(format!("cannot register ({executor}): {error}")))
        })
    }
}

impl fmt::Debug for ExecutorRegistry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExecutorRegistry").field("config", &self.config).finish_non_exhaustive()
    }
}

/// Canonicalizes as much of `directory` as exists. If its disk is hung, the path is only made absolute.
fn resolve_state_directory(directory: &Path) -> Result<PathBuf, RegistryError> {
    let path =
        std::path::absolute(directory).map_err(to_registry_error("use the state directory", directory))?;
    let job_path = path.clone();
    let job = move || Ok(mounts::canonicalize_prefix(&job_path));
    Ok(run_all_blocking([job].into_iter(), RESOLVE_TIMEOUT).into_iter().flatten().next().unwrap_or(path))
}
