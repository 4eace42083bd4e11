//! The entry point of the crate: one executor's shuffle manager, and its builder.

use std::path::PathBuf;
use std::sync::Arc;

use croupier_blockstore::files::{DiskError, LocalDirs};
use croupier_blockstore::{BlockClient, BlockServer, LocalBlocks, OutputCache};
use croupier_transport::{PeerAddr, ServerBuilder, TransportContext, TransportServer};
use tokio::net::ToSocketAddrs;
use tokio::runtime::Handle;

use crate::config::ShuffleConfig;
use crate::error::{Result, ShuffleError};
use crate::executor::Executor;
use crate::fetch::{FetchConfig, FetchContext};
use crate::format::Format;
use crate::location::Location;
use crate::memory::{FairPool, MemoryPool};
use crate::random::generate_id;
use crate::shuffle::Shuffle;
use crate::spec::ShuffleSpec;
use crate::tracker::{MAX_EXECUTOR_ID_LEN, MapOutputTracker};

/// The maximum length of a host name in DNS.
const MAX_HOST_LEN: usize = 255;

/// The directories, memory pool, tracker and connections that an executor's shuffles share. Cheap to clone.
///
/// The [crate documentation](crate) has an example.
#[derive(Clone, Debug)]
pub struct ShuffleManager(Arc<Executor>);

impl ShuffleManager {
    /// Creates a manager with default settings and files under `directory`, for shuffles within this process.
    /// It uses the current tokio runtime.
    ///
    /// # Errors
    ///
    /// The same as [`ShuffleManagerBuilder::build`].
    pub fn new(directory: impl Into<PathBuf>) -> Result<Self> {
        Self::builder(directory).build()
    }

    /// Returns a builder for a manager that stores its files under `directory` (`spark.local.dir`).
    #[expect(clippy::missing_panics_doc, reason = "the layout is valid for every directory")]
    pub fn builder(directory: impl Into<PathBuf>) -> ShuffleManagerBuilder {
        let dirs = LocalDirs::new([directory], LocalDirs::DEFAULT_SUB_DIRS)
            .expect("one directory is a valid layout");
        Self::builder_with_dirs(dirs)
    }

    /// Returns a builder for a manager that distributes its files over `dirs`, typically one per disk.
    pub fn builder_with_dirs(dirs: LocalDirs) -> ShuffleManagerBuilder {
        ShuffleManagerBuilder {
            dirs,
            config: ShuffleConfig::default(),
            fetch_config: FetchConfig::default(),
            location: Location::new(&format!("{:016x}", generate_id()), None),
            memory_pool: Arc::new(FairPool::default()),
            tracker: MapOutputTracker::new(),
            client: None,
            runtime: None,
        }
    }

    /// Validates `spec`, and selects its writer.
    ///
    /// # Errors
    ///
    /// [`ShuffleError::Invalid`] if the shuffle id exceeds [`i32::MAX`], there are more than 4,194,304 maps,
    /// the number of partitions is not from 1 to 16,777,216, or the requested writer does not support `spec`.
    pub fn register<F: Format>(&self, spec: ShuffleSpec<F>) -> Result<Shuffle<F>> {
        Shuffle::new(self.0.clone(), spec)
    }

    /// Deletes this executor's files of shuffle `shuffle_id`, and returns their number. Blocks the thread.
    ///
    /// Also call [`MapOutputTracker::remove_shuffle`] once, before the id is reused.
    ///
    /// # Errors
    ///
    /// [`ShuffleError::Disk`] if a directory cannot be listed or a file cannot be deleted.
    pub fn remove(&self, shuffle_id: u32) -> Result<usize> {
        Ok(self.0.blocks.dirs().remove_shuffle(shuffle_id)?)
    }

    /// Returns a manager that stores its files in the subdirectory `path` of each of this manager's directories,
    /// for an engine that deletes the files of a job or a stage as one directory. Does no I/O.
    ///
    /// Its executor id is this manager's, a slash, and `path`, and its shuffle ids are its own. It shares this
    /// manager's settings, memory, tracker, connections and disk queues. Other executors can fetch its blocks
    /// from a server whose [`BlockSource`](croupier_blockstore::BlockSource) maps that id to its
    /// [`blocks`](Self::blocks). The server that [`serve`](ShuffleManagerBuilder::serve) starts does not.
    ///
    /// # Errors
    ///
    /// [`ShuffleError::Invalid`] if `path` is empty, absolute or contains `..`, or the executor id is too long.
    pub fn for_subdirectory(&self, path: &str) -> Result<Self> {
        let parent = &*self.0;
        let location =
            Location::new(&format!("{}/{path}", parent.location.executor), parent.location.server.clone());
        check_location(&location)?;
        let blocks =
            parent.blocks.for_subdirectory(path).map_err(|error| ShuffleError::Invalid(error.to_string()))?;
        let fetch_context = parent.fetch_context.clone().local(&location.executor, blocks.clone());
        Ok(Self(Arc::new(Executor { location, fetch_context, blocks, ..parent.clone() })))
    }

    /// Returns the tracker with which map statuses are registered.
    pub fn tracker(&self) -> &MapOutputTracker {
        &self.0.tracker
    }

    /// Returns this executor's id, and the server from which others fetch its blocks.
    pub fn location(&self) -> &Location {
        &self.0.location
    }

    /// Returns this executor's blocks and directories, for a [`BlockServer`] or a shuffle service.
    pub fn blocks(&self) -> &LocalBlocks {
        &self.0.blocks
    }
}

/// Configures and builds a [`ShuffleManager`].
#[derive(Debug)]
#[must_use]
pub struct ShuffleManagerBuilder {
    dirs: LocalDirs,
    config: ShuffleConfig,
    fetch_config: FetchConfig,
    location: Location,
    memory_pool: Arc<dyn MemoryPool>,
    tracker: MapOutputTracker,
    client: Option<BlockClient>,
    runtime: Option<Handle>,
}

impl ShuffleManagerBuilder {
    /// Uses the codec, checksum, encryption and spill settings in `config`.
    pub fn config(self, config: ShuffleConfig) -> Self {
        Self { config, ..self }
    }

    /// Limits the requests and bytes that readers have in flight to `fetch_config`.
    pub fn fetch_config(self, fetch_config: FetchConfig) -> Self {
        Self { fetch_config, ..self }
    }

    /// Limits writers and sorting readers to a [`FairPool`] of `capacity_bytes`. The default is 512 MiB.
    pub fn memory(self, capacity_bytes: usize) -> Self {
        self.memory_pool(Arc::new(FairPool::new(capacity_bytes)))
    }

    /// Limits writers and sorting readers with `memory_pool`, which may be shared or the engine's own.
    pub fn memory_pool(self, memory_pool: Arc<dyn MemoryPool>) -> Self {
        Self { memory_pool, ..self }
    }

    /// Uses `tracker`, which all executors share. By default the manager has a private tracker.
    pub fn tracker(self, tracker: MapOutputTracker) -> Self {
        Self { tracker, ..self }
    }

    /// Sets the executor's id (`spark.executor.id`). `executor_id` must be unique and have at most 1,024
    /// bytes. The default is random.
    pub fn executor(mut self, executor_id: &str) -> Self {
        self.location.executor = executor_id.into();
        self
    }

    /// Tells other executors to fetch this executor's blocks from `server`: a shuffle service with which it
    /// has registered, or the caller's own server.
    pub fn served_at(mut self, server: PeerAddr) -> Self {
        self.location.server = Some(server);
        self
    }

    /// Fetches remote blocks with `client`, which sets the application id, authentication and retries. The
    /// default client has the application id `croupier`, and does not authenticate.
    pub fn client(self, client: BlockClient) -> Self {
        Self { client: Some(client), ..self }
    }

    /// Runs the readers' I/O and decoding, and async writers, on `runtime` instead of the current runtime.
    pub fn runtime(self, runtime: Handle) -> Self {
        Self { runtime: Some(runtime), ..self }
    }

    /// Creates the directories, deletes the temporary files of killed writers, and builds the manager. Blocks
    /// the thread.
    ///
    /// # Errors
    ///
    /// - [`ShuffleError::Disk`] if a directory cannot be created.
    /// - [`ShuffleError::Invalid`] if there is no runtime, or the executor id or server host is too long.
    pub fn build(self) -> Result<ShuffleManager> {
        check_location(&self.location)?;
        let blocks = self.open_blocks()?;
        self.build_with_blocks(blocks)
    }

    /// Builds the manager, binds `server` to `address`, and serves the manager's blocks until the returned
    /// server is dropped. Cancel-safe.
    ///
    /// Other executors fetch from the bound address, unless [`served_at`](Self::served_at) set another.
    ///
    /// # Errors
    ///
    /// - [`ShuffleError::Listen`] if `address` cannot be bound.
    /// - [`ShuffleError::Invalid`] if `address` is a wildcard and `served_at` was not called.
    /// - The errors of [`build`](Self::build).
    pub async fn serve(
        mut self,
        server: ServerBuilder,
        address: impl ToSocketAddrs,
    ) -> Result<(ShuffleManager, TransportServer)> {
        check_location(&self.location)?;
        let blocks = self.open_blocks()?;
        let server =
            BlockServer::new(blocks.clone()).bind(server, address).await.map_err(ShuffleError::Listen)?;
        if self.location.server.is_none() && server.local_addr().ip().is_unspecified() {
            return Err(ShuffleError::Invalid(format!(
                "other executors cannot connect to {}: set this host's address with `served_at`",
                server.local_addr()
            )));
        }
        self.location.server.get_or_insert_with(|| server.peer_addr());
        Ok((self.build_with_blocks(blocks)?, server))
    }

    fn open_blocks(&self) -> Result<LocalBlocks> {
        let blocks = LocalBlocks::open(&self.dirs, &OutputCache::default())
            .map_err(|error| DiskError::new("open the shuffle directory", &self.dirs.dirs()[0], error))?;
        // A directory that cannot be listed, such as `lost+found`, must not prevent start-up.
        if let Err(error) = blocks.dirs().sweep() {
            tracing::warn!(%error, "cannot delete stale temporary files");
        }
        Ok(blocks)
    }

    fn build_with_blocks(self, blocks: LocalBlocks) -> Result<ShuffleManager> {
        let Self { config, fetch_config, location, memory_pool, tracker, client, runtime, .. } = self;
        let Some(runtime) = runtime.or_else(|| Handle::try_current().ok()) else {
            return Err(ShuffleError::Invalid(
                "a shuffle manager must be built in a tokio runtime, or be given one with `runtime`".into(),
            ));
        };
        let client = client
            .unwrap_or_else(|| BlockClient::new(TransportContext::default().client_factory(), "croupier"));
        let fetch_context = FetchContext::new(fetch_config, runtime.clone())
            .client(client)
            .local(&location.executor, blocks.clone())
            .checksum(config.checksum.unwrap_or_default());
        let executor = Executor { config, location, memory_pool, fetch_context, runtime, blocks, tracker };
        Ok(ShuffleManager(Arc::new(executor)))
    }
}

/// Rejects a location whose outputs could be committed, but not fetched or removed from the tracker.
fn check_location(location: &Location) -> Result<()> {
    let host_len = location.server.as_ref().map_or(0, |server| server.host().len());
    let lengths = [
        ("the executor id", location.executor.len(), MAX_EXECUTOR_ID_LEN),
        ("the `served_at` host", host_len, MAX_HOST_LEN),
    ];
    for (name, len, max_len) in lengths {
        if len > max_len {
            return Err(ShuffleError::Invalid(format!("{name} has {len} bytes, maximum {max_len}")));
        }
    }
    Ok(())
}
