//! A slow device with map outputs on it, and clients that verify their blocks.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use croupier_blockstore::files::{FileName, Index, LocalDirs};
use croupier_blockstore::{BlockClient, BlockId, ExecutorId, OneForOneBlockFetcher, Transfer};
use croupier_shuffle::fetch::{BlockRequest, FetchContext, Location};
use croupier_slow_device::{SlowDevice, Timing, enter_private_namespaces};
use croupier_tests::outputs::{create_block_id, generate_block_bytes};
use croupier_tests::service::{Launch, Service};
use croupier_transport::{PeerAddr, TransportContext};
use futures::{StreamExt, TryStreamExt};
use tempfile::TempDir;
use tokio::sync::{Mutex, MutexGuard};
use tokio::task::JoinHandle;

pub(crate) const EXECUTOR: &str = "executor";
pub(crate) const HARD_DISK: Timing =
    Timing { seek_time: Duration::from_millis(8), mib_per_second: Some(150) };
/// Converts a deadlock into a failure. A passing test never reaches it.
const TIMEOUT: Duration = Duration::from_secs(60);

/// The map outputs of shuffle 0 in the directory `name`, which is also the id of their application.
#[derive(Clone, Copy)]
pub(crate) struct Dataset {
    pub(crate) name: &'static str,
    pub(crate) map_count: u64,
    pub(crate) partition_count: u32,
    pub(crate) block_len: usize,
}

impl Dataset {
    pub(crate) fn get_dirs(self, root: &Path) -> LocalDirs {
        LocalDirs::new([root.join(self.name)], LocalDirs::DEFAULT_SUB_DIRS).unwrap()
    }

    pub(crate) fn write_files(self, root: &Path) {
        let dirs = self.get_dirs(root);
        let write_file = |name: FileName, bytes: &[u8]| {
            let path = dirs.path(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        };
        let index = Index::from_lengths((0..self.partition_count).map(|_| self.block_len as u64));
        for map in 0..self.map_count {
            let blocks = (0..self.partition_count)
                .map(|reduce| generate_block_bytes(create_block_id(map, reduce), self.block_len));
            write_file(FileName::Data { shuffle: 0, map }, &blocks.collect::<Vec<_>>().concat());
            write_file(FileName::Index { shuffle: 0, map }, &index.to_bytes());
        }
    }

    /// Reads `ids` as a reduce task reads its own executor's blocks, and verifies them.
    pub(crate) async fn verify_local_blocks(self, context: FetchContext, ids: Vec<BlockId>) {
        let requests = ids.iter().map(|&id| BlockRequest { id, size_hint: self.block_len as u64 }).collect();
        let mut fetcher = context.fetch(vec![(Location::new(EXECUTOR, None), requests)]);
        let mut block_count = 0;
        while let Some(fetched) = fetcher.try_next().await.unwrap() {
            self.assert_content(fetched.id(), &fetched.buffer().clone().into_bytes().await.unwrap());
            block_count += 1;
        }
        assert_eq!(block_count, ids.len());
    }

    fn assert_content(self, id: BlockId, bytes: &[u8]) {
        assert!(
            bytes == generate_block_bytes(id, self.block_len),
            "{id} of {} has the wrong content",
            self.name
        );
    }
}

/// Returns the blocks of partition `reduce` in `maps`.
pub(crate) fn list_blocks(maps: Range<u64>, reduce: u32) -> Vec<BlockId> {
    maps.map(|map| create_block_id(map, reduce)).collect()
}

/// A host with one slow disk and one healthy disk.
pub(crate) struct Node {
    pub(crate) device: SlowDevice,
    pub(crate) healthy_root: TempDir,
    _exclusive: MutexGuard<'static, ()>,
}

impl Node {
    /// Mounts a slow device that contains `datasets`. The first call restarts the suite in private namespaces.
    pub(crate) async fn create(datasets: &[Dataset]) -> Self {
        /// Tests run one at a time, so that no other test is in progress during that restart.
        static TEST_LOCK: Mutex<()> = Mutex::const_new(());
        let exclusive = TEST_LOCK.lock().await;
        enter_private_namespaces().unwrap();
        let device = SlowDevice::mount(&Command::new(env!("CARGO_BIN_EXE_slow-device")), |root| {
            datasets.iter().for_each(|dataset| dataset.write_files(root));
            Ok(())
        });
        Self { device: device.unwrap(), healthy_root: tempfile::tempdir().unwrap(), _exclusive: exclusive }
    }

    /// Starts `croupier serve` on both disks. Its state is on the healthy one.
    pub(crate) fn start_service(&self) -> Service {
        Launch::new(env!("CARGO_BIN_EXE_croupier-under-test"))
            .option("--root", self.healthy_root.path())
            .option("--root", self.device.path())
            .start()
    }

    /// Waits until the device has received `read_count` reads since its counters were reset.
    pub(crate) async fn wait_for_reads(&self, read_count: u64) {
        let description = format!("{read_count} device reads");
        run_with_timeout(&description, async {
            while self.device.get_counters().unwrap().reads < read_count {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
        })
        .await;
    }
}

/// An application whose dataset is registered with a service.
#[derive(Clone)]
pub(crate) struct Application {
    pub(crate) client: BlockClient,
    pub(crate) peer: PeerAddr,
    dataset: Dataset,
    context: TransportContext,
}

impl Application {
    pub(crate) async fn register(service: &Service, root: &Path, dataset: Dataset) -> Self {
        let context = TransportContext::default();
        let client = BlockClient::new(context.client_factory(), dataset.name);
        let peer = service.peer_addr();
        client.register_executor(&peer, EXECUTOR, &dataset.get_dirs(root)).await.unwrap();
        Self { client, peer, dataset, context }
    }

    /// Requests `ids` on a new connection, without retries. The returned task verifies the blocks.
    pub(crate) async fn start_fetch(&self, ids: Vec<BlockId>) -> JoinHandle<()> {
        let dataset = self.dataset;
        let executor = ExecutorId::new(dataset.name, EXECUTOR);
        let connection = self.context.client_factory().connect(&self.peer).await.unwrap();
        let start = OneForOneBlockFetcher::start(
            &connection,
            &executor,
            &ids,
            Transfer::Chunks,
            self.context.clone(),
        );
        let mut fetcher = run_with_timeout("a stream to open", start).await.unwrap();
        tokio::spawn(async move {
            let _connection = connection;
            while let Some((index, result)) = fetcher.next().await {
                dataset.assert_content(ids[index], &result.unwrap().into_bytes().await.unwrap());
            }
        })
    }

    /// Starts `connection_count` fetches that together request the first partition of every map.
    pub(crate) async fn start_load(&self, connection_count: u64) -> Vec<JoinHandle<()>> {
        let maps_per_connection = self.dataset.map_count / connection_count;
        let mut fetches = Vec::new();
        for first_map in (0..connection_count).map(|index| index * maps_per_connection) {
            fetches.push(self.start_fetch(list_blocks(first_map..first_map + maps_per_connection, 0)).await);
        }
        fetches
    }

    /// Fetches and verifies `id` on a new connection.
    pub(crate) async fn verify_block(&self, id: BlockId) {
        let description = format!("{id} of {}", self.dataset.name);
        run_with_timeout(&description, self.start_fetch(vec![id]).await).await.unwrap();
    }
}

pub(crate) async fn run_with_timeout<T>(description: &str, future: impl Future<Output = T>) -> T {
    let result = tokio::time::timeout(TIMEOUT, future).await;
    result.unwrap_or_else(|_| panic!("timed out after {TIMEOUT:?} waiting for {description}"))
}

/// Waits for `fetches`, and propagates their failures.
pub(crate) async fn join_fetches(fetches: Vec<JoinHandle<()>>) {
    run_with_timeout("the fetches", futures::future::try_join_all(fetches)).await.unwrap();
}
