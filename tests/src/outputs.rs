//! Map outputs whose bytes are a function of their block ids, and an in-process server for them.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use croupier_blockstore::files::{ChecksumAlgorithm, FileName, Index, LocalDirs, MapOutputWriter};
use croupier_blockstore::{BlockClient, BlockId, BlockServer, LocalBlocks, OutputCache, RetryPolicy};
use croupier_transport::{ManagedBuffer, PeerAddr, TransportConfig, TransportContext, TransportServer};
use tempfile::TempDir;

/// Returns the id of partition `reduce` of `map` in shuffle 0.
pub fn create_block_id(map: u64, reduce: u32) -> BlockId {
    BlockId::Shuffle { shuffle: 0, map, reduce }
}

/// Returns `len` pseudorandom bytes that depend on both `seed` and `len`.
pub fn generate_random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed ^ (len as u64).rotate_left(40)).fill(&mut bytes);
    bytes
}

/// Returns the `len` bytes that [`Outputs::write_map`] writes for block `id`.
pub fn generate_block_bytes(id: BlockId, len: usize) -> Vec<u8> {
    let BlockId::Shuffle { map, reduce, .. } = id else { panic!("{id} is not a single shuffle partition") };
    generate_random_bytes(map << 20 | u64::from(reduce), len)
}

/// Returns all bytes of `buffer`.
pub fn read_buffer(buffer: &ManagedBuffer) -> Vec<u8> {
    let mut bytes = Vec::new();
    buffer.reader().read_to_end(&mut bytes).unwrap();
    bytes
}

/// Asserts that `buffer` holds the `len` bytes of block `id`. A failure does not print the bytes.
#[track_caller]
pub fn assert_block(id: BlockId, buffer: &ManagedBuffer, len: usize) {
    assert_eq!(buffer.len(), len as u64, "the length of {id}");
    assert!(read_buffer(buffer) == generate_block_bytes(id, len), "{id} has the wrong bytes");
}

/// Creates a client on `context` for the application "app", with a retry delay of 5 ms.
pub fn create_client(context: &TransportContext) -> BlockClient {
    let retry = RetryPolicy { wait: Duration::from_millis(5), ..RetryPolicy::default() };
    BlockClient::new(context.client_factory(), "app").retry(retry)
}

/// An executor's temporary directory with map outputs of shuffle 0.
#[derive(Debug)]
pub struct Outputs {
    directory: TempDir,
    /// The directory layout that outputs are written to.
    pub dirs: LocalDirs,
}

impl Outputs {
    /// Writes `map_count` outputs, each with one partition for each of `lengths`.
    pub fn new(map_count: u64, lengths: &[usize]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let outputs = Self { dirs: LocalDirs::new([directory.path()], 64).unwrap(), directory };
        (0..map_count).for_each(|map| outputs.write_map(map, lengths));
        outputs
    }

    /// The path of the temporary directory.
    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    /// Commits the output of `map` with partitions of `lengths`, and replaces any earlier output.
    pub fn write_map(&self, map: u64, lengths: &[usize]) {
        let checksum = Some(ChecksumAlgorithm::Adler32);
        let mut writer = MapOutputWriter::create(&self.dirs, 0, map, lengths.len() as u32, checksum).unwrap();
        for (reduce, &len) in (0..).zip(lengths) {
            writer.write(reduce, &generate_block_bytes(create_block_id(map, reduce), len)).unwrap();
        }
        let _ = fs::remove_file(self.dirs.path(FileName::Index { shuffle: 0, map }));
        assert!(writer.commit().unwrap().won);
    }

    /// Writes `map` as a sparse file of zeros with partitions of `lengths`, and returns the data file.
    pub fn write_sparse(&self, map: u64, lengths: &[u64]) -> File {
        self.write_map(map, &[]);
        let index = Index::from_lengths(lengths.iter().copied());
        fs::write(self.dirs.path(FileName::Index { shuffle: 0, map }), index.to_bytes()).unwrap();
        let data = self.open_data_file(map);
        data.set_len(index.data_len()).unwrap();
        data
    }

    /// Opens the data file of `map` for reading and writing, so that a test can corrupt it.
    pub fn open_data_file(&self, map: u64) -> File {
        File::options()
            .read(true)
            .write(true)
            .open(self.dirs.path(FileName::Data { shuffle: 0, map }))
            .unwrap()
    }

    /// Opens the outputs as a block source with a cache of its own.
    pub fn open_blocks(&self) -> LocalBlocks {
        LocalBlocks::open(&self.dirs, &OutputCache::default()).unwrap()
    }

    /// Serves the outputs on loopback with the default configuration.
    pub async fn serve(&self) -> RunningServer {
        self.serve_with(TransportConfig::default()).await
    }

    /// Serves the outputs on loopback with `config`. The server accepts any executor id.
    pub async fn serve_with(&self, config: TransportConfig) -> RunningServer {
        let context = TransportContext::new(config);
        let blocks = BlockServer::new(self.open_blocks());
        let transport = blocks.bind(context.server(), "127.0.0.1:0").await.unwrap();
        RunningServer { peer: transport.peer_addr(), context, blocks, transport }
    }
}

/// A running block server.
#[derive(Debug)]
pub struct RunningServer {
    /// The listening address.
    pub peer: PeerAddr,
    /// The source of transport metrics.
    pub context: TransportContext,
    /// The source of block metrics.
    pub blocks: BlockServer,
    /// The listener. Dropping it stops the server.
    pub transport: TransportServer,
}
