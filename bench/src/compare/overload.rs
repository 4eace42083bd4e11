//! The service under overload: a hung disk, a disk that another application saturates, and thousands of connections.
//! Both servers are driven by croupier's client, and each measurement has a new server.

use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use croupier_blockstore::{BlockClient, BlockId, ExecutorId, OneForOneBlockFetcher, Transfer};
use croupier_slow_device::{SlowDevice, Timing, evict_page_cache};
use croupier_transport::{PeerAddr, TransportClient, TransportContext};
use futures::StreamExt;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::args::Args;
use super::implementation::Implementation;
use super::row::{Row, Sample, Table, Target};
use super::selection::{Benchmark, Selection};
use crate::expected_blocks::{EXECUTOR, create_local_dirs};
use crate::process::{raise_descriptor_limit, read_peak_rss_mib};
use crate::programs::{mount_slow_device, write_map_outputs};
use crate::server::Server;

const HUNG_DISK: &str = "overload-hung-disk";
const FAIRNESS: &str = "overload-fairness";
const CONNECTIONS: &str = "overload-connections";
pub(super) const BENCHMARKS: [Benchmark; 3] = [
    Benchmark { name: HUNG_DISK, is_main: true, needs_spark: false, needs_slow_device: true },
    Benchmark { name: FAIRNESS, is_main: true, needs_spark: false, needs_slow_device: true },
    Benchmark { name: CONNECTIONS, is_main: true, needs_spark: false, needs_slow_device: false },
];

/// Many small files, which keep a slow device busy.
const BACKLOG: Dataset = Dataset { name: "backlog", map_count: 4000, partition_count: 8, block_len: 16 };
/// The source of the one block whose latency is measured.
const PROBE: Dataset = Dataset { name: "probe", map_count: 10, partition_count: 8, block_len: 16 };
/// What each of the busy connections fetches.
const SHARED: Dataset = Dataset { name: "shared", map_count: 64, partition_count: 1, block_len: 16 << 10 };
/// How long a backlog builds up before the probe.
const BACKLOG_DELAY: Duration = Duration::from_secs(1);

pub(super) fn run_benchmarks(
    args: &Args,
    selection: &Selection,
    directory: &Path,
    table: &mut Table,
) -> Result<()> {
    let runtime = Runtime::new()?;
    let mut compare_servers =
        |label: &str, unit, maximum, measure: &dyn Fn(Implementation) -> Result<f64>| {
            let baseline = (!args.no_spark).then(|| measure(Implementation::Spark)).transpose()?;
            table.print_row(Row {
                label: label.to_owned(),
                unit,
                baseline: baseline.map(Sample::from),
                croupier: measure(Implementation::Croupier)?.into(),
                target: Target::Maximum(maximum),
                is_charted: false,
            });
            anyhow::Ok(())
        };
    let probe_timeout = Duration::from_secs(if args.quick { 2 } else { 10 });
    if selection.contains(HUNG_DISK) || selection.contains(FAIRNESS) {
        let device =
            mount_slow_device(|root| BACKLOG.write_files(root).and_then(|()| PROBE.write_files(root)))?;
        let scenario = SlowDiskScenario { device, directory, probe_timeout };
        if selection.contains(HUNG_DISK) {
            compare_servers("A cached block while another disk hangs", "ms", 200.0, &|server| {
                runtime.block_on(scenario.time_cached_block(server))
            })?;
        }
        if selection.contains(FAIRNESS) {
            compare_servers(
                "One cold block against another application's 50 connections",
                "ms",
                1000.0,
                &|server| runtime.block_on(scenario.time_cold_block(server)),
            )?;
        }
    }
    if selection.contains(CONNECTIONS) {
        raise_descriptor_limit()?;
        compare_servers("Server's peak memory, 5,000 busy connections", "MiB", 128.0, &|server| {
            runtime.block_on(measure_peak_memory(server, directory))
        })?;
    }
    Ok(())
}

struct SlowDiskScenario<'a> {
    device: SlowDevice,
    /// A directory on a healthy disk.
    directory: &'a Path,
    probe_timeout: Duration,
}

impl SlowDiskScenario<'_> {
    /// Times a cached block of a healthy disk while 100 connections wait for the hung device.
    async fn time_cached_block(&self, implementation: Implementation) -> Result<f64> {
        let healthy_root = tempfile::tempdir_in(self.directory)?;
        PROBE.write_files(healthy_root.path())?;
        let server = self.start_server(implementation, healthy_root.path())?;
        let backlog = Application::register(&server, self.device.path(), BACKLOG).await?;
        let probe = Application::register(&server, healthy_root.path(), PROBE).await?;
        let _hang = self.device.hang()?;
        let _fetches = backlog.spawn_fetches(split_maps(BACKLOG, 100)).await?;
        self.time_probe(&probe).await
    }

    /// Times an uncached block while 50 connections of another application read the same device, with 5 ms seeks.
    async fn time_cold_block(&self, implementation: Implementation) -> Result<f64> {
        let healthy_root = tempfile::tempdir_in(self.directory)?;
        let server = self.start_server(implementation, healthy_root.path())?;
        let backlog = Application::register(&server, self.device.path(), BACKLOG).await?;
        let probe = Application::register(&server, self.device.path(), PROBE).await?;
        self.device.set_timing(Timing { seek_time: Duration::from_millis(5), mib_per_second: None })?;
        let _fetches = backlog.spawn_fetches(split_maps(BACKLOG, 50)).await?;
        let milliseconds = self.time_probe(&probe).await;
        self.device.set_timing(Timing::default())?;
        milliseconds
    }

    fn start_server(&self, implementation: Implementation, healthy_root: &Path) -> Result<Server> {
        evict_page_cache(self.device.path())?;
        Server::start(implementation.create_server_command(&[healthy_root, self.device.path()])?)
    }

    /// Returns the milliseconds to connect and fetch one block, or infinity after `probe_timeout`.
    async fn time_probe(&self, application: &Application) -> Result<f64> {
        sleep(BACKLOG_DELAY).await;
        let start = Instant::now();
        let fetch = async { application.fetch_blocks(&application.connect().await?, 1..2).await };
        match timeout(self.probe_timeout, fetch).await {
            Ok(result) => result.map(|()| start.elapsed().as_secs_f64() * 1e3),
            Err(_) => Ok(f64::INFINITY),
        }
    }
}

/// Returns the server's peak MiB after 5,000 connections have concurrently fetched 64 blocks of 16 KiB each.
async fn measure_peak_memory(implementation: Implementation, directory: &Path) -> Result<f64> {
    let root = tempfile::tempdir_in(directory)?;
    SHARED.write_files(root.path())?;
    let server = Server::start(implementation.create_server_command(&[root.path()])?)?;
    let application = Application::register(&server, root.path(), SHARED).await?;
    let fetches = application.spawn_fetches(std::iter::repeat_n(0..SHARED.map_count, 5000)).await?;
    let _connections = fetches.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
    read_peak_rss_mib(server.pid())
}

/// Map outputs in the directory `name`, which is also the id of their application.
#[derive(Clone, Copy)]
struct Dataset {
    name: &'static str,
    map_count: u64,
    partition_count: u32,
    block_len: u64,
}

impl Dataset {
    fn write_files(self, root: &Path) -> Result<()> {
        let Self { name, map_count, partition_count, block_len } = self;
        write_map_outputs(
            &root.join(name),
            &format!("--shape {map_count},{partition_count},{block_len} --spread 0"),
        )
    }
}

/// Divides the maps of `dataset` into `range_count` equal ranges.
fn split_maps(dataset: Dataset, range_count: u64) -> impl Iterator<Item = Range<u64>> {
    let range_len = dataset.map_count / range_count;
    (0..range_count).map(move |index| index * range_len..(index + 1) * range_len)
}

/// An application whose dataset is registered with a server.
#[derive(Clone)]
struct Application {
    dataset: Dataset,
    peer: PeerAddr,
    context: TransportContext,
}

impl Application {
    async fn register(server: &Server, root: &Path, dataset: Dataset) -> Result<Self> {
        let context = TransportContext::default();
        let peer = server.peer_addr();
        let dirs = create_local_dirs(&root.join(dataset.name))?;
        BlockClient::new(context.client_factory(), dataset.name)
            .register_executor(&peer, EXECUTOR, &dirs)
            .await?;
        Ok(Self { dataset, peer, context })
    }

    async fn connect(&self) -> Result<TransportClient> {
        Ok(self.context.client_factory().connect(&self.peer).await?)
    }

    /// Opens a connection for each of `map_ranges`, then starts all fetches. Each task returns its open connection.
    async fn spawn_fetches(
        &self,
        map_ranges: impl Iterator<Item = Range<u64>>,
    ) -> Result<JoinSet<Result<TransportClient>>> {
        let mut fetches = Vec::new();
        for maps in map_ranges {
            let connection = self.connect().await?;
            let application = self.clone();
            fetches
                .push(async move { application.fetch_blocks(&connection, maps).await.map(|()| connection) });
        }
        Ok(fetches.into_iter().collect())
    }

    /// Fetches the first partition of `maps` in one request, without retries, and checks the lengths.
    async fn fetch_blocks(&self, connection: &TransportClient, maps: Range<u64>) -> Result<()> {
        let Dataset { name, block_len, .. } = self.dataset;
        let ids: Vec<_> = maps.map(|map| BlockId::Shuffle { shuffle: 0, map, reduce: 0 }).collect();
        let executor = ExecutorId::new(name, EXECUTOR);
        let mut fetcher =
            OneForOneBlockFetcher::start(connection, &executor, &ids, Transfer::Chunks, self.context.clone())
                .await?;
        while let Some((index, result)) = fetcher.next().await {
            let len = result?.len();
            ensure!(len == block_len, "{} has {len} bytes, expected {block_len}", ids[index]);
        }
        Ok(())
    }
}
