//! The three ways to read a wave: croupier's client, Spark's client, and one local thread.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use croupier_blockstore::BlockClient;
use croupier_blockstore::files::{FileName, Index};
use croupier_shuffle::fetch::{FetchConfig, FetchContext, Location};
use croupier_transport::{PeerAddr, TransportContext};
use futures::future::try_join_all;
use tokio::runtime::Runtime;

use super::shapes::{REDUCERS_PER_WAVE, Reducer};
use crate::compare::implementation::{add_settings, create_tuned_spark_command};
use crate::expected_blocks::{EXECUTOR, ExpectedBlocks, Verification, create_local_dirs};
use crate::programs::ChildProcess;

pub(super) trait WaveReader {
    /// Returns when every block of `wave` has been read.
    fn read_wave(&mut self, wave: &[Reducer]) -> Result<()>;
}

/// Runs reducers through `ShuffleBlockFetcher`, and verifies every checksum. Each has its own connections, as if it
/// ran in a separate executor.
pub(super) struct CroupierClient {
    contexts: Vec<FetchContext>,
    location: Location,
    blocks: ExpectedBlocks,
    runtime: Runtime,
}

impl CroupierClient {
    /// Registers the map outputs in `directory` with the service at `peer`.
    pub(super) fn connect(peer: PeerAddr, directory: &Path) -> Result<Self> {
        let runtime = Runtime::new()?;
        let dirs = create_local_dirs(directory)?;
        let mut contexts = Vec::new();
        for _ in 0..REDUCERS_PER_WAVE {
            let client = BlockClient::new(TransportContext::default().client_factory(), "app");
            runtime.block_on(client.register_executor(&peer, EXECUTOR, &dirs))?;
            contexts.push(FetchContext::new(FetchConfig::default(), runtime.handle().clone()).client(client));
        }
        Ok(Self {
            contexts,
            location: Location::new(EXECUTOR, peer),
            blocks: ExpectedBlocks::load(&dirs)?,
            runtime,
        })
    }

    async fn run_reducer(&self, context: &FetchContext, reducer: &Reducer) -> Result<()> {
        tokio::time::sleep(reducer.start_delay).await;
        let maps = reducer.map_order.iter().copied();
        let verification = Verification::LengthAndChecksum;
        self.blocks.fetch_partition(context, &self.location, reducer.partition, maps, verification).await
    }
}

impl WaveReader for CroupierClient {
    fn read_wave(&mut self, wave: &[Reducer]) -> Result<()> {
        let reducers =
            self.contexts.iter().zip(wave).map(|(context, reducer)| self.run_reducer(context, reducer));
        self.runtime.block_on(try_join_all(reducers)).map(drop)
    }
}

/// `peer waves`, which does the same work with Spark's `ExternalBlockStoreClient`.
pub(super) struct SparkClient(ChildProcess);

impl SparkClient {
    /// Registers the map outputs in `directory` with the service at `peer`.
    pub(super) fn connect(peer: &PeerAddr, directory: &Path) -> Result<Self> {
        let mut command = create_tuned_spark_command("waves");
        // Each reducer has its own client, and so its own event loop group.
        add_settings(&mut command, &["spark.shuffle.io.clientThreads=1"]);
        command.args(["--port", &peer.port().to_string(), "--tasks", &REDUCERS_PER_WAVE.to_string()]);
        let mut process = ChildProcess::spawn(command.arg("--dir").arg(directory))?;
        process.read_line().context("`peer waves` did not start")?;
        Ok(Self(process))
    }
}

impl WaveReader for SparkClient {
    fn read_wave(&mut self, wave: &[Reducer]) -> Result<()> {
        let format_reducer = |reducer: &Reducer| {
            let maps: Vec<_> = reducer.map_order.iter().map(u64::to_string).collect();
            format!("{}:{}:{}", reducer.partition, reducer.start_delay.as_millis(), maps.join(","))
        };
        self.0.write_line(&wave.iter().map(format_reducer).collect::<Vec<_>>().join(" "))?;
        self.0.read_line().context("`peer waves` failed").map(drop)
    }
}

/// The limit: one thread reads a wave's range of each data file with a single call. It reads no index from the
/// device, uses no network, and does not wait for staggered reducers.
pub(super) struct RangeReader {
    data_files: Vec<(PathBuf, Index)>,
    buffer: Vec<u8>,
}

impl RangeReader {
    pub(super) fn open(directory: &Path, map_count: u64) -> Result<Self> {
        let dirs = create_local_dirs(directory)?;
        let load_index = |map| {
            let index = Index::parse(&fs::read(dirs.path(FileName::Index { shuffle: 0, map }))?)?;
            Ok((dirs.path(FileName::Data { shuffle: 0, map }), index))
        };
        Ok(Self { data_files: (0..map_count).map(load_index).collect::<Result<_>>()?, buffer: Vec::new() })
    }
}

impl WaveReader for RangeReader {
    fn read_wave(&mut self, wave: &[Reducer]) -> Result<()> {
        let (first, last) = wave.first().zip(wave.last()).context("the wave is empty")?;
        for (path, index) in &self.data_files {
            let range = index
                .range(first.partition, last.partition + 1)
                .context("a partition is not in the index")?;
            let file = File::open(path)?;
            // Readahead would read beyond the range.
            #[cfg(target_os = "linux")]
            rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random)?;
            self.buffer.resize((range.end - range.start) as usize, 0);
            file.read_exact_at(&mut self.buffer, range.start)?;
        }
        Ok(())
    }
}
