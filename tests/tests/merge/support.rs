//! A node with a merging service, and a client that acts as Spark's mappers, driver and reducers.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bytes::Bytes;
use croupier_blockstore::files::LocalDirs;
use croupier_blockstore::message::{BlockMessage, RoaringBitmap};
use croupier_blockstore::{ExecutorId, ExecutorRegistry, MergeConfig, Merger, OutputCache, RegistryConfig};
use croupier_tests::service::{Launch, MERGING_SETTING};
use croupier_transport::protocol::ChunkId;
use croupier_transport::{
    Cause, ClientFactory, MergedBlock, PeerAddr, TransportClient, TransportContext, TransportError,
    TransportServer,
};
use tempfile::TempDir;

pub(crate) const SUB_DIRS: u32 = 4;
pub(crate) const SUCCESS: u8 = 0;
pub(crate) const TOO_LATE: u8 = 1;
pub(crate) const SKIPPED: u8 = 2;
pub(crate) const STALE: u8 = 3;
pub(crate) const OLD_ATTEMPT: u8 = 4;
const TIMEOUT: Duration = Duration::from_secs(60);

/// The maps of each partition that a finalization has reported, and the length of its data.
pub(crate) type Statuses = BTreeMap<i32, (Vec<u32>, i64)>;

/// A root, in which each application has the directory `APP` with its executor's and its merge directory.
pub(crate) struct Node {
    _directory: TempDir,
    pub(crate) root: PathBuf,
}

/// A merging server in this process, where faults can be injected.
pub(crate) struct EmbeddedService {
    pub(crate) merger: Merger,
    pub(crate) server: TransportServer,
}

impl Node {
    pub(crate) fn new() -> Self {
        Self::create_in(&std::env::temp_dir())
    }

    pub(crate) fn create_in(parent: &Path) -> Self {
        let directory = tempfile::tempdir_in(parent).unwrap();
        Self { root: directory.path().canonicalize().unwrap(), _directory: directory }
    }

    pub(crate) fn launch_without_merging(&self) -> Launch {
        Launch::new(env!("CARGO_BIN_EXE_croupier-under-test")).option("--root", &self.root)
    }

    /// Chunks have at least `min_chunk_len` bytes.
    pub(crate) fn launch(&self, min_chunk_len: u64) -> Launch {
        let chunk_setting =
            format!("spark.shuffle.push.server.minChunkSizeInMergedShuffleFile={min_chunk_len}");
        self.launch_without_merging().option("--conf", MERGING_SETTING).option("--conf", chunk_setting)
    }

    pub(crate) async fn start_embedded(&self, config: MergeConfig) -> EmbeddedService {
        let registry_config = RegistryConfig { roots: vec![self.root.clone()], ..Default::default() };
        let merger =
            Merger::open(config, &ExecutorRegistry::open(registry_config, &OutputCache::default()).unwrap());
        let server =
            merger.create_server().bind(TransportContext::default().server(), "127.0.0.1:0").await.unwrap();
        EmbeddedService { merger, server }
    }

    /// Connects to `peer`, and registers an executor of `app` that pushes.
    pub(crate) async fn register_app(&self, peer: &PeerAddr, app: &str) -> Client {
        let client = Client::connect(peer, app).await;
        client.register(&self.root.join(app)).await;
        client
    }

    /// The path of the file `extension` of the partition `reduce` of `client`'s merge.
    pub(crate) fn get_path(&self, client: &Client, reduce: i32, extension: &str) -> PathBuf {
        let Client { app, shuffle_id, merge_id, .. } = client;
        let dirs = LocalDirs::new([self.root.join(app).join("merge_manager")], SUB_DIRS).unwrap();
        dirs.path(format!("shuffleMerged_{app}_{shuffle_id}_{merge_id}_{reduce}.{extension}"))
    }

    /// Returns the sorted names of all merged files, without their common prefix.
    pub(crate) fn list_merged_files(&self) -> Vec<String> {
        let mut names = Vec::new();
        let mut directories = vec![self.root.clone()];
        while let Some(directory) = directories.pop() {
            for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
                let name = entry.file_name().into_string().unwrap();
                names.extend(name.strip_prefix("shuffleMerged_").map(str::to_owned));
                directories.extend(entry.file_type().unwrap().is_dir().then(|| entry.path()));
            }
        }
        names.sort();
        names
    }

    /// Waits until the merged files are exactly those of the finalized partitions `stems`, such as `app_0_0_7`.
    pub(crate) async fn wait_for_partitions(&self, stems: &[&str]) {
        let expected: Vec<_> = stems
            .iter()
            .flat_map(|stem| ["data", "index", "meta"].map(|extension| format!("{stem}.{extension}")))
            .collect();
        wait_until(&format!("the files of {stems:?}"), || self.list_merged_files() == expected).await;
    }
}

/// One connection, and the merge that its requests name.
#[derive(Clone)]
pub(crate) struct Client {
    pub(crate) connection: TransportClient,
    pub(crate) app: String,
    pub(crate) attempt_id: i32,
    pub(crate) shuffle_id: i32,
    pub(crate) merge_id: i32,
}

impl Client {
    pub(crate) async fn connect(peer: &PeerAddr, app: &str) -> Self {
        Self::connect_through(&TransportContext::default().client_factory(), peer, app).await
    }

    pub(crate) async fn connect_through(factory: &ClientFactory, peer: &PeerAddr, app: &str) -> Self {
        let connection = factory.connect(peer).await.unwrap();
        Self { connection, app: app.to_owned(), attempt_id: -1, shuffle_id: 0, merge_id: 0 }
    }

    pub(crate) fn with_merge(&self, shuffle_id: i32, merge_id: i32) -> Self {
        Self { shuffle_id, merge_id, ..self.clone() }
    }

    /// Creates the directories of an executor in `parent` and registers it, as Spark does.
    pub(crate) async fn register(&self, parent: &Path) {
        let (name, attempt_field) = match self.attempt_id {
            -1 => ("merge_manager".to_owned(), String::new()),
            attempt => (format!("merge_manager_{attempt}"), format!(r#","attemptId":"{attempt}""#)),
        };
        for index in 0..SUB_DIRS {
            fs::create_dir_all(parent.join(format!("{name}/{index:02x}"))).unwrap();
        }
        let json = format!(r#"{{"mergeDir":"{name}"{attempt_field}}}}}}}"#);
        self.register_with(&parent.join(format!("blockmgr-{}", self.app)), &json).await.unwrap();
    }

    /// Creates `local_dir`, and registers it with `json` after the name of the shuffle manager.
    pub(crate) async fn register_with(&self, local_dir: &Path, json: &str) -> Result<Bytes, TransportError> {
        fs::create_dir_all(local_dir).unwrap();
        let message = BlockMessage::RegisterExecutor {
            executor: ExecutorId::new(&self.app, "1"),
            local_dirs: vec![local_dir.to_str().unwrap().to_owned()],
            sub_dirs: SUB_DIRS as i32,
            shuffle_manager: format!("org.apache.spark.shuffle.sort.SortShuffleManager:{json}"),
        };
        self.connection.send_rpc(message.encode()).await
    }

    pub(crate) fn encode_push(&self, map_index: u32, reduce_id: i32) -> Bytes {
        let Self { attempt_id, shuffle_id, merge_id, .. } = *self;
        let app_id = self.app.clone();
        let map_index = map_index.cast_signed();
        BlockMessage::PushBlockStream {
            app_id,
            attempt_id,
            shuffle_id,
            merge_id,
            map_index,
            reduce_id,
            index: 0,
        }
        .encode()
    }

    /// Pushes `block`, checks the block id in the response, and returns its code.
    pub(crate) async fn push_bytes(
        &self,
        map_index: u32,
        reduce_id: i32,
        block: Vec<u8>,
    ) -> Result<u8, TransportError> {
        let response = self.connection.upload(self.encode_push(map_index, reduce_id), block.into()).await?;
        let Ok(BlockMessage::BlockPushReturnCode { code, block_id }) = BlockMessage::decode(&response) else {
            panic!("unexpected response {response:?}");
        };
        let failed_id = format!("shufflePush_{}_{}_{map_index}_{reduce_id}", self.shuffle_id, self.merge_id);
        assert_eq!(block_id, if code == SUCCESS { "" } else { &failed_id });
        Ok(code)
    }

    /// Pushes the block of [`create_block`].
    pub(crate) async fn push(
        &self,
        map_index: u32,
        reduce_id: i32,
        len: usize,
    ) -> Result<u8, TransportError> {
        self.push_bytes(map_index, reduce_id, create_block(map_index, reduce_id, len)).await
    }

    /// Pushes a block of 100 bytes from each of `maps` to the partition `reduce_id`.
    pub(crate) async fn push_all(&self, maps: impl IntoIterator<Item = u32>, reduce_id: i32) {
        for map_index in maps {
            assert_eq!(self.push(map_index, reduce_id, 100).await.unwrap(), SUCCESS);
        }
    }

    pub(crate) async fn send_finalize(&self) -> Result<Bytes, TransportError> {
        let Self { attempt_id, shuffle_id, merge_id, .. } = *self;
        let message =
            BlockMessage::FinalizeShuffleMerge { app_id: self.app.clone(), attempt_id, shuffle_id, merge_id };
        self.connection.send_rpc(message.encode()).await
    }

    pub(crate) async fn finalize(&self) -> Statuses {
        let response = BlockMessage::decode(&self.send_finalize().await.unwrap()).unwrap();
        let BlockMessage::MergeStatuses { shuffle_id, merge_id, bitmaps, reduce_ids, sizes } = response
        else {
            panic!("unexpected response {response:?}");
        };
        assert_eq!((shuffle_id, merge_id), (self.shuffle_id, self.merge_id));
        assert!(bitmaps.len() == reduce_ids.len() && sizes.len() == reduce_ids.len());
        reduce_ids.into_iter().zip(bitmaps.iter().map(|bitmap| bitmap.iter().collect()).zip(sizes)).collect()
    }

    /// Spark sends this one-way. As an RPC, it has taken effect when this returns.
    pub(crate) async fn remove(&self) -> Result<Bytes, TransportError> {
        self.connection.send_rpc(self.encode_remove()).await
    }

    pub(crate) fn encode_remove(&self) -> Bytes {
        let Self { attempt_id, shuffle_id, merge_id, .. } = *self;
        BlockMessage::RemoveShuffleMerge { app_id: self.app.clone(), attempt_id, shuffle_id, merge_id }
            .encode()
    }

    /// Returns the maps of each chunk of the partition `reduce_id`.
    pub(crate) async fn read_meta(&self, reduce_id: i32) -> Result<Vec<Vec<u32>>, TransportError> {
        let Self { shuffle_id, merge_id, .. } = *self;
        let block = MergedBlock { app_id: self.app.clone(), shuffle_id, merge_id, reduce_id };
        let meta = self.connection.merged_block_meta(block).await?;
        let mut bytes = &meta.bitmaps[..];
        let bitmaps =
            (0..meta.chunks).map(|_| RoaringBitmap::deserialize_from(&mut bytes).unwrap().iter().collect());
        let bitmaps = bitmaps.collect();
        assert!(bytes.is_empty());
        Ok(bitmaps)
    }

    pub(crate) async fn fetch_chunks(
        &self,
        reduce_ids: Vec<i32>,
        chunk_ids: Vec<Vec<i32>>,
    ) -> Result<Vec<Bytes>, TransportError> {
        let Self { shuffle_id, merge_id, .. } = *self;
        let executor = ExecutorId::new(&self.app, "shuffle-push-merger");
        self.fetch_stream(BlockMessage::FetchShuffleBlockChunks {
            executor,
            shuffle_id,
            merge_id,
            reduce_ids,
            chunk_ids,
        })
        .await
    }

    /// Opens a stream with `request`, and fetches all its chunks.
    pub(crate) async fn fetch_stream(&self, request: BlockMessage) -> Result<Vec<Bytes>, TransportError> {
        let response = self.connection.send_rpc(request.encode()).await?;
        let Ok(BlockMessage::StreamHandle { stream_id, num_chunks }) = BlockMessage::decode(&response) else {
            panic!("unexpected response {response:?}");
        };
        let mut chunks = Vec::new();
        for index in 0..num_chunks {
            let chunk = self.connection.fetch_chunk(ChunkId { stream: stream_id, index }).await?;
            chunks.push(chunk.into_bytes().await.unwrap());
        }
        Ok(chunks)
    }

    pub(crate) async fn get_merge_dirs(&self, exec_ids: &[&str]) -> Result<BlockMessage, TransportError> {
        let exec_ids = exec_ids.iter().map(|&id| id.to_owned()).collect();
        let request = BlockMessage::GetLocalDirsForExecutors { app_id: self.app.clone(), exec_ids };
        Ok(BlockMessage::decode(&self.connection.send_rpc(request.encode()).await?).unwrap())
    }

    /// Reads every partition of `statuses`, and checks that each chunk has exactly the blocks that its bitmap lists.
    pub(crate) async fn verify_partitions(&self, statuses: &Statuses) {
        for (&reduce_id, (expected_maps, expected_len)) in statuses {
            let bitmaps = self.read_meta(reduce_id).await.unwrap();
            let chunks =
                self.fetch_chunks(vec![reduce_id], vec![(0..bitmaps.len() as i32).collect()]).await.unwrap();
            let chunk_maps: Vec<_> = chunks.iter().map(|chunk| list_maps(chunk, reduce_id)).collect();
            assert_eq!(chunk_maps, bitmaps, "partition {reduce_id}");
            let mut maps = bitmaps.concat();
            maps.sort_unstable();
            assert_eq!(maps, *expected_maps, "partition {reduce_id}");
            assert_eq!(chunks.iter().map(Bytes::len).sum::<usize>() as i64, *expected_len);
        }
    }
}

/// Returns a block of `len` bytes, at least 8: that length, `map_index`, and random bytes that depend on both ids.
pub(crate) fn create_block(map_index: u32, reduce_id: i32, len: usize) -> Vec<u8> {
    let mut block = [(len as u32).to_be_bytes(), map_index.to_be_bytes()].concat();
    block.resize(len, 0);
    fastrand::Rng::with_seed(u64::from(map_index) << 32 | u64::from(reduce_id.cast_unsigned()))
        .fill(&mut block[8..]);
    block
}

/// Checks that `chunk` consists of complete blocks of the partition `reduce_id`, and returns their sorted maps.
fn list_maps(mut chunk: &[u8], reduce_id: i32) -> Vec<u32> {
    let mut maps = Vec::new();
    while let ([len, map_index, ..], _) = chunk.as_chunks::<4>() {
        let map_index = u32::from_be_bytes(*map_index);
        let block = chunk.split_off(..u32::from_be_bytes(*len) as usize).expect("a block is incomplete");
        assert!(
            block == create_block(map_index, reduce_id, block.len()),
            "the block of map {map_index} is corrupt"
        );
        maps.push(map_index);
    }
    assert!(chunk.is_empty());
    maps.sort_unstable();
    maps
}

/// Panics with `description` after one minute.
pub(crate) async fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let start_time = Instant::now();
    while !condition() {
        assert!(start_time.elapsed() < TIMEOUT, "timed out waiting for {description}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

#[track_caller]
pub(crate) fn assert_rejected<T: std::fmt::Debug>(result: Result<T, TransportError>, expected: &str) {
    let is_expected =
        matches!(&result, Err(TransportError { cause: Cause::Refused(text), .. }) if text.contains(expected));
    assert!(is_expected, "expected a rejection with {expected:?}, got {result:?}");
}
