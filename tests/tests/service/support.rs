//! Fixtures of the service tests.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use croupier_blockstore::files::LocalDirs;
use croupier_blockstore::{
    BlockClient, BlockId, ExecutorId, ExecutorRegistry, OutputCache, RegistryConfig, RegistryError,
    RetryPolicy, Transfer,
};
use croupier_faults::BadDisk;
use croupier_tests::outputs::{Outputs, assert_block, create_block_id};
use croupier_tests::service::{Launch, Service};
use croupier_transport::disk::fault::Operation;
use croupier_transport::{Cause, ManagedBuffer, PeerAddr, TransportContext, TransportError};
use futures::StreamExt;
use parking_lot::{Condvar, Mutex};
use tempfile::TempDir;

/// The partition lengths of every map output that [`Node::write_executor`] writes.
pub(crate) const PARTITION_LENGTHS: [usize; 3] = [1000, 0, 100_000];
pub(crate) const MAP_COUNT: u64 = 4;

pub(crate) fn create_launch() -> Launch {
    Launch::new(env!("CARGO_BIN_EXE_croupier-under-test"))
}

/// A temporary directory, `root_parent`, that contains the service's `root`.
pub(crate) struct Node {
    _directory: TempDir,
    pub(crate) root_parent: PathBuf,
    pub(crate) root: PathBuf,
}

impl Node {
    pub(crate) fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let root_parent = directory.path().canonicalize().unwrap();
        fs::create_dir(root_parent.join("root")).unwrap();
        Self { root: root_parent.join("root"), root_parent, _directory: directory }
    }

    pub(crate) fn launch(&self) -> Launch {
        create_launch().option("--root", &self.root)
    }

    pub(crate) fn config(&self) -> RegistryConfig {
        RegistryConfig { roots: vec![self.root.clone()], ..Default::default() }
    }

    pub(crate) fn open_registry(&self) -> ExecutorRegistry {
        open_registry(self.config()).unwrap()
    }

    pub(crate) fn state_file(&self) -> PathBuf {
        self.root.join("croupier-state/executors.log")
    }

    /// Creates the empty directory `name`, relative to the root.
    pub(crate) fn create_dirs(&self, name: &str) -> LocalDirs {
        fs::create_dir_all(self.root.join(name)).unwrap();
        create_layout(&self.root.join(name))
    }

    /// Creates the directory `name`, relative to the root, with `MAP_COUNT` map outputs.
    pub(crate) fn write_executor(&self, name: &str) -> Outputs {
        let mut outputs = Outputs::new(0, &[]);
        outputs.dirs = self.create_dirs(name);
        (0..MAP_COUNT).for_each(|map| outputs.write_map(map, &PARTITION_LENGTHS));
        outputs
    }
}

pub(crate) fn open_registry(config: RegistryConfig) -> Result<ExecutorRegistry, RegistryError> {
    ExecutorRegistry::open(config, &OutputCache::default())
}

/// Opens a registry with the roots of `nodes`.
pub(crate) fn open_with_roots<const N: usize>(nodes: [&Node; N]) -> ExecutorRegistry {
    let roots = nodes.map(|node| node.root.clone()).into();
    open_registry(RegistryConfig { roots, ..Default::default() }).unwrap()
}

/// Registers `executor` of the application `app`.
pub(crate) async fn register_executor(
    registry: &ExecutorRegistry,
    executor: &str,
    dirs: &LocalDirs,
) -> Result<(), RegistryError> {
    registry.register_executor(ExecutorId::new("app", executor), dirs).await
}

pub(crate) async fn get_health_error(registry: &ExecutorRegistry) -> String {
    registry.check_health().await.unwrap_err().to_string()
}

/// Blocks selected operations beneath a directory until it is dropped.
pub(crate) struct BlockedDisk {
    _disk: BadDisk,
    /// The number of operations that have blocked, or `None` once released.
    state: Arc<(Mutex<Option<usize>>, Condvar)>,
}

impl BlockedDisk {
    pub(crate) fn new(
        directory: &Path,
        is_selected: impl Fn(Operation, &Path) -> bool + Send + Sync + 'static,
    ) -> Self {
        let state = Arc::new((Mutex::new(Some(0)), Condvar::new()));
        let hook_state = state.clone();
        let disk = BadDisk::failing(directory, std::io::ErrorKind::Other, move |operation, path| {
            if is_selected(operation, path) {
                let (count, released) = &*hook_state;
                let mut count = count.lock();
                *count = count.map(|count| count + 1);
                released.wait_while(&mut count, |count| count.is_some());
            }
            false
        });
        Self { _disk: disk, state }
    }

    pub(crate) fn get_blocked_count(&self) -> usize {
        self.state.0.lock().unwrap()
    }
}

impl Drop for BlockedDisk {
    fn drop(&mut self) {
        *self.state.0.lock() = None;
        self.state.1.notify_all();
    }
}

pub(crate) fn create_layout(directory: &Path) -> LocalDirs {
    LocalDirs::new([directory], 64).unwrap()
}

/// A client of one service for one application.
#[derive(Clone)]
pub(crate) struct App {
    pub(crate) client: BlockClient,
    pub(crate) peer: PeerAddr,
}

impl App {
    pub(crate) fn new(service: &Service, id: &str) -> Self {
        Self::with_peer(service.peer_addr(), id)
    }

    pub(crate) fn with_peer(peer: PeerAddr, id: &str) -> Self {
        let retry = RetryPolicy { wait: Duration::from_millis(5), ..RetryPolicy::default() };
        Self { client: BlockClient::new(TransportContext::default().client_factory(), id).retry(retry), peer }
    }

    pub(crate) async fn register(&self, executor: &str, dirs: &LocalDirs) -> Result<(), TransportError> {
        self.client.register_executor(&self.peer, executor, dirs).await
    }

    pub(crate) async fn fetch(&self, executor: &str, id: BlockId) -> Result<ManagedBuffer, TransportError> {
        self.client.fetch(&self.peer, executor, vec![id]).next().await.unwrap().1
    }

    /// Requests `id` exactly once, and expects a rejection. A rejected chunk would be requested again as a stream.
    pub(crate) async fn fetch_rejected_block(&self, executor: &str, id: BlockId) {
        let mut fetch = self.client.fetch(&self.peer, executor, vec![id]).transfer(Transfer::Streams);
        assert_rejected(fetch.next().await.unwrap().1, "");
    }

    /// Fetches and checks every block that [`Node::write_executor`] wrote.
    pub(crate) async fn verify_blocks(&self, executor: &str) {
        let ids: Vec<_> =
            (0..MAP_COUNT).flat_map(|map| (0..3).map(move |reduce| create_block_id(map, reduce))).collect();
        let blocks: Vec<_> = self.client.fetch(&self.peer, executor, ids.clone()).collect().await;
        assert_eq!(blocks.len(), ids.len());
        for (index, fetched) in blocks {
            assert_block(ids[index], &fetched.unwrap(), PARTITION_LENGTHS[index % 3]);
        }
    }
}

#[track_caller]
pub(crate) fn assert_rejected<T: std::fmt::Debug>(result: Result<T, TransportError>, expected: &str) {
    match result {
        Err(TransportError { cause: Cause::Refused(text), .. }) => assert_contains(&text, expected),
        other => panic!("expected a rejection with {expected:?}, got {other:?}"),
    }
}

#[track_caller]
pub(crate) fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "{expected:?} is not in:\n{text}");
}

/// Returns each registration as `app/executor`, in order.
pub(crate) fn list_executors(registry: &ExecutorRegistry) -> Vec<String> {
    let apps = registry.apps();
    apps.iter()
        .flat_map(|app| app.executors.iter().map(|executor| format!("{}/{executor}", app.id)))
        .collect()
}
