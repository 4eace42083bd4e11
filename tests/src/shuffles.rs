//! An executor with a temporary directory, and blocking functions that write and read its shuffles.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use croupier_blockstore::files::FileName;
use croupier_faults::leaks::{files_under, open_files_under};
use croupier_shuffle::{
    FairPool, Format, MapOutput, MapStatus, PairBatch, Shuffle, ShuffleConfig, ShuffleError, ShuffleManager,
    ShuffleManagerBuilder, ShuffleReader, ShuffleSpec, ShuffleWriter,
};
use tempfile::TempDir;
use tokio::runtime::Runtime;

/// Key-value pairs.
pub type Records = Vec<(Vec<u8>, Vec<u8>)>;

/// The runtime that synchronous tests share.
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// A shuffle manager whose memory pool and directory a test can inspect.
#[derive(Debug)]
pub struct Executor {
    /// The manager.
    pub manager: ShuffleManager,
    /// Its memory pool.
    pub pool: Arc<FairPool>,
    /// Its only local directory.
    pub directory: TempDir,
}

impl Executor {
    /// Creates an executor with `config` and a memory pool of `pool_size` bytes.
    pub fn new(config: ShuffleConfig, pool_size: usize) -> Self {
        Self::with_builder(pool_size, |builder| builder.config(config).build().unwrap())
    }

    /// Creates an executor with a memory pool of `pool_size` bytes. `build` completes the manager.
    pub fn with_builder(
        pool_size: usize,
        build: impl FnOnce(ShuffleManagerBuilder) -> ShuffleManager,
    ) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let pool = Arc::new(FairPool::new(pool_size));
        let builder = ShuffleManager::builder(directory.path()).memory_pool(pool.clone());
        Self { manager: build(builder.runtime(RUNTIME.handle().clone())), pool, directory }
    }

    /// Registers the shuffle of `spec`.
    pub fn register<F: Format>(&self, spec: ShuffleSpec<F>) -> Shuffle<F> {
        self.manager.register(spec).unwrap()
    }

    /// Commits `writer`, and registers its status with the tracker.
    pub fn commit_and_register<F: Format>(&self, writer: ShuffleWriter<F>) -> MapOutput {
        let output = writer.commit().unwrap();
        assert!(RUNTIME.block_on(self.manager.tracker().register(output.status.clone())).unwrap());
        output
    }

    /// Writes `records` as map `map_index` of `shuffle`, then commits and registers it.
    pub fn write_map(&self, shuffle: &Shuffle, map_index: u32, records: &Records) -> MapOutput {
        let mut writer = shuffle.writer(map_index).unwrap();
        records.iter().for_each(|(key, value)| writer.write(key, value).unwrap());
        self.commit_and_register(writer)
    }

    /// Returns the path of the data file of `status`.
    pub fn get_data_path(&self, status: &MapStatus) -> PathBuf {
        self.manager.blocks().dirs().path(FileName::Data { shuffle: status.shuffle(), map: status.map_id() })
    }

    /// Lists every file in the directory.
    pub fn list_files(&self) -> Vec<PathBuf> {
        files_under(self.directory.path())
    }

    /// Lists the files in the directory that belong to no map output.
    pub fn list_temporary_files(&self) -> Vec<PathBuf> {
        let is_temporary =
            |path: &PathBuf| path.file_name().unwrap().to_str().unwrap().parse::<FileName>().is_err();
        self.list_files().into_iter().filter(is_temporary).collect()
    }

    /// Asserts that no file, descriptor or memory reservation remains.
    #[track_caller]
    pub fn assert_no_leaks(&self) {
        assert_eq!(self.list_files(), [] as [PathBuf; 0]);
        assert_eq!(open_files_under(self.directory.path()), 0, "open descriptors");
        assert_eq!(self.pool.reserved(), 0, "reserved bytes");
    }
}

impl Default for Executor {
    fn default() -> Self {
        Self::new(ShuffleConfig::default(), 256 << 20)
    }
}

/// Reads all batches of `reader`.
pub fn read_batches<B: Send>(reader: &mut ShuffleReader<B>) -> Result<Vec<B>, ShuffleError> {
    std::iter::from_fn(|| reader.next_batch_blocking().transpose()).collect()
}

/// Reads all records of `reader`.
pub fn read_records(reader: &mut ShuffleReader<PairBatch>) -> Result<Records, ShuffleError> {
    let batches = read_batches(reader)?;
    Ok(batches.iter().flat_map(PairBatch::iter).map(|(key, value)| (key.to_vec(), value.to_vec())).collect())
}

/// Reads all partitions of `shuffle`, and sorts the records.
pub fn read_sorted_records(shuffle: &Shuffle) -> Result<Records, ShuffleError> {
    read_records(&mut shuffle.reader(..)?).map(into_sorted)
}

/// Returns `items` in ascending order.
pub fn into_sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}

/// Returns `record_count` records for `seed`, with distinct, ascending keys and incompressible values of
/// `value_len` bytes.
pub fn generate_random_records(seed: u64, record_count: u32, value_len: usize) -> Records {
    let mut random = fastrand::Rng::with_seed(seed);
    let generate_record = |index: u32| {
        let mut value = vec![0; value_len];
        random.fill(&mut value);
        (format!("{seed:04}-{index:08}").into_bytes(), value)
    };
    (0..record_count).map(generate_record).collect()
}

/// Returns the messages of `error` and all its sources, joined by colons.
pub fn format_error_chain(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
