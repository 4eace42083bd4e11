//! The workloads, which are the same code for both sides.

use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use tokio::task::JoinSet;

use crate::dataset::{DELAYED_ECHO, FILE_LEN, Paths, STREAM_ROW_COUNT};

const SMALL_PAYLOAD_LEN: usize = 64;
const MIB: f64 = (1 << 20) as f64;
/// The number of tasks that fetch blocks.
const FETCHER_COUNT: u32 = 4;

/// One connection to one side's server. Clones share it.
pub(crate) trait BenchClient: Clone + Send + 'static {
    fn send_echo(&mut self, payload: Bytes) -> impl Future<Output = Result<Bytes>> + Send;

    /// Keeps `in_flight` messages outstanding until `deadline`. Returns the number of replies.
    fn stream_echoes(
        &mut self,
        payload: Bytes,
        in_flight: usize,
        deadline: Instant,
    ) -> impl Future<Output = Result<u64>> + Send;

    fn download_file(&mut self, path: &Path) -> impl Future<Output = Result<()>> + Send;

    fn upload_file(&mut self, path: &Path) -> impl Future<Output = Result<()>> + Send;

    /// Fetches and verifies the blocks `indexes`. Returns their number.
    fn fetch_blocks(
        &mut self,
        indexes: Range<u32>,
        block_len: u32,
    ) -> impl Future<Output = Result<u64>> + Send;

    /// Decodes and verifies one stream of batches of `row_count` rows. Returns its total of rows.
    fn read_batches(&mut self, row_count: usize) -> impl Future<Output = Result<usize>> + Send;
}

#[derive(Clone, Copy)]
pub(crate) enum Workload {
    /// The median latency of small calls, one at a time.
    Latency,
    /// Their 99th percentile, while the same connection downloads the file.
    LatencyDuringDownload,
    Echo {
        payload_len: usize,
        in_flight: usize,
    },
    DelayedEcho {
        in_flight: usize,
    },
    StreamedEcho {
        in_flight: usize,
    },
    Download,
    Upload,
    Blocks {
        block_len: u32,
        batch_len: u32,
    },
    Batches {
        row_count: usize,
    },
}

impl Workload {
    pub(crate) fn get_unit(self) -> &'static str {
        match self {
            Self::Latency => "p50 µs",
            Self::LatencyDuringDownload => "p99 µs",
            Self::Echo { .. } | Self::DelayedEcho { .. } | Self::StreamedEcho { .. } => "per s",
            Self::Download | Self::Upload | Self::Blocks { .. } => "MiB/s",
            Self::Batches { .. } => "krows/s",
        }
    }

    pub(crate) fn is_latency(self) -> bool {
        matches!(self, Self::Latency | Self::LatencyDuringDownload)
    }

    /// Runs once over `clients`, for about `duration` unless it transfers one file. Returns a value in its unit.
    pub(crate) async fn measure<C: BenchClient>(
        self,
        clients: Vec<C>,
        paths: Paths,
        duration: Duration,
    ) -> Result<f64> {
        let start = Instant::now();
        let deadline = start + duration;
        let mut client = clients[0].clone();
        let clients = clients.into_iter().cycle();
        let amount = match self {
            Self::Latency => return measure_latency(client, 50, move || Instant::now() >= deadline).await,
            Self::LatencyDuringDownload => return measure_latency_during_download(client, paths).await,
            Self::Echo { payload_len, in_flight } => {
                let payload = Bytes::from(vec![0; payload_len]);
                sum_tasks(
                    clients.take(in_flight).map(move |client| repeat_echo(client, payload.clone(), deadline)),
                )
                .await?
            }
            Self::DelayedEcho { in_flight } => {
                let payload = Bytes::from_static(&[DELAYED_ECHO; SMALL_PAYLOAD_LEN]);
                sum_tasks(
                    clients.take(in_flight).map(move |client| repeat_echo(client, payload.clone(), deadline)),
                )
                .await?
            }
            Self::StreamedEcho { in_flight } => {
                let stream_echoes = move |mut client: C| async move {
                    client.stream_echoes(vec![0; SMALL_PAYLOAD_LEN].into(), in_flight / 2, deadline).await
                };
                sum_tasks(clients.take(2).map(stream_echoes)).await?
            }
            Self::Download => client.download_file(&paths.output).await.map(|()| FILE_LEN as f64 / MIB)?,
            Self::Upload => client.upload_file(&paths.input).await.map(|()| FILE_LEN as f64 / MIB)?,
            Self::Blocks { block_len, batch_len } => {
                let fetch = move |(index, client)| {
                    repeat_fetch(client, index * batch_len, batch_len, block_len, deadline)
                };
                sum_tasks((0..FETCHER_COUNT).zip(clients).map(fetch)).await? * f64::from(block_len) / MIB
            }
            Self::Batches { row_count } => repeat_batches(client, row_count, deadline).await? as f64 / 1000.0,
        };
        Ok(amount / start.elapsed().as_secs_f64())
    }
}

/// Spawns `tasks`, and returns the sum of their results.
fn sum_tasks<F>(tasks: impl Iterator<Item = F>) -> impl Future<Output = Result<f64>> + Send
where
    F: Future<Output = Result<u64>> + Send + 'static,
{
    let tasks: JoinSet<_> = tasks.collect();
    async { Ok(tasks.join_all().await.into_iter().sum::<Result<u64>>()? as f64) }
}

/// Calls one at a time until `deadline`. Returns the number of calls.
pub(crate) async fn repeat_echo(
    mut client: impl BenchClient,
    payload: Bytes,
    deadline: Instant,
) -> Result<u64> {
    let mut call_count = 0;
    while Instant::now() < deadline {
        ensure!(
            client.send_echo(payload.clone()).await?.len() == payload.len(),
            "an echo has the wrong length"
        );
        call_count += 1;
    }
    Ok(call_count)
}

async fn repeat_fetch(
    mut client: impl BenchClient,
    mut first_index: u32,
    batch_len: u32,
    block_len: u32,
    deadline: Instant,
) -> Result<u64> {
    let mut block_count = 0;
    while Instant::now() < deadline {
        block_count += client.fetch_blocks(first_index..first_index + batch_len, block_len).await?;
        first_index += FETCHER_COUNT * batch_len;
    }
    Ok(block_count)
}

async fn repeat_batches(mut client: impl BenchClient, row_count: usize, deadline: Instant) -> Result<usize> {
    let mut total_row_count = 0;
    while Instant::now() < deadline {
        ensure!(
            client.read_batches(row_count).await? == STREAM_ROW_COUNT,
            "a stream of batches is incomplete"
        );
        total_row_count += STREAM_ROW_COUNT;
    }
    Ok(total_row_count)
}

/// Calls until `is_done`, and returns the `percentile` of the latencies in microseconds.
async fn measure_latency(
    mut client: impl BenchClient,
    percentile: usize,
    is_done: impl Fn() -> bool,
) -> Result<f64> {
    let payload = Bytes::from(vec![0; SMALL_PAYLOAD_LEN]);
    let mut latencies = Vec::new();
    while latencies.is_empty() || !is_done() {
        let start = Instant::now();
        ensure!(client.send_echo(payload.clone()).await? == payload, "an echo differs from its request");
        latencies.push(start.elapsed());
    }
    latencies.sort();
    Ok(latencies[latencies.len() * percentile / 100].as_secs_f64() * 1e6)
}

async fn measure_latency_during_download(client: impl BenchClient, paths: Paths) -> Result<f64> {
    let mut downloader = client.clone();
    let download = tokio::spawn(async move { downloader.download_file(&paths.output).await });
    tokio::time::sleep(Duration::from_millis(5)).await;
    let latency = measure_latency(client, 99, || download.is_finished()).await?;
    download.await??;
    Ok(latency)
}
