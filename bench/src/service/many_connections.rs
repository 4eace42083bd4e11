//! Many concurrent connections, each of which fetches one partition after another, without retries.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use croupier_blockstore::{BlockClient, ExecutorId, OneForOneBlockFetcher, Transfer};
use croupier_transport::{TransportClient, TransportContext};
use futures::StreamExt;
use futures::future::try_join_all;
use serde::Serialize;

use super::blocks::{BLOCK_LEN, MAP_COUNT, PARTITION_COUNT, create_block_id, verify_block, write_outputs};
use crate::process::read_peak_rss_mib;
use crate::server::Server;
use crate::units::{MIB, round_to_decimals};

#[derive(Serialize)]
pub(super) struct Report {
    connections: usize,
    verified_blocks: u64,
    pub(super) failures: usize,
    mib_per_s: f64,
    slowest_fetch_s: f64,
    server_peak_rss_mib: f64,
}

#[derive(Default)]
struct ConnectionStats {
    block_count: u64,
    /// The longest time that one partition took.
    slowest_fetch: Duration,
}

pub(super) async fn run_benchmark(
    root: &Path,
    connection_count: usize,
    duration: Duration,
) -> Result<Report> {
    let dirs = write_outputs(&root.join("executor"))?;
    let server = Server::start_croupier(root)?;
    let peer = server.peer_addr();
    let context = TransportContext::default();
    let factory = context.client_factory();
    BlockClient::new(factory.clone(), "app").register_executor(&peer, "0", &dirs).await?;
    let clients = try_join_all((0..connection_count).map(|_| factory.connect(&peer))).await?;

    let start = Instant::now();
    let spawn_reader = |(first_partition, client): (u32, &TransportClient)| {
        tokio::spawn(fetch_until(client.clone(), context.clone(), first_partition, start + duration))
    };
    let results = try_join_all((0..).zip(&clients).map(spawn_reader)).await?;
    let seconds = start.elapsed().as_secs_f64();
    if let Some(error) = results.iter().find_map(|result| result.as_ref().err()) {
        eprintln!("first failure: {error:#}");
    }
    let verified_blocks = results.iter().flatten().map(|stats| stats.block_count).sum();
    let slowest_fetch = results.iter().flatten().map(|stats| stats.slowest_fetch).max().unwrap_or_default();
    Ok(Report {
        connections: connection_count,
        verified_blocks,
        failures: results.iter().filter(|result| result.is_err()).count(),
        mib_per_s: ((verified_blocks * BLOCK_LEN as u64) as f64 / MIB / seconds).round(),
        slowest_fetch_s: round_to_decimals(slowest_fetch.as_secs_f64(), 3),
        server_peak_rss_mib: round_to_decimals(read_peak_rss_mib(server.pid())?, 1),
    })
}

/// Fetches and verifies partitions in a cycle from `first_partition`, until one completes after `deadline`.
async fn fetch_until(
    client: TransportClient,
    context: TransportContext,
    first_partition: u32,
    deadline: Instant,
) -> Result<ConnectionStats> {
    let executor = ExecutorId::new("app", "0");
    let mut stats = ConnectionStats::default();
    for reduce in (first_partition..).map(|index| index % PARTITION_COUNT) {
        let start = Instant::now();
        let ids: Vec<_> = (0..MAP_COUNT).map(|map| create_block_id(map, reduce)).collect();
        let mut fetcher =
            OneForOneBlockFetcher::start(&client, &executor, &ids, Transfer::Chunks, context.clone()).await?;
        while let Some((map, result)) = fetcher.next().await {
            verify_block(result?, map as u64, reduce).await?;
            stats.block_count += 1;
        }
        stats.slowest_fetch = stats.slowest_fetch.max(start.elapsed());
        if Instant::now() >= deadline {
            break;
        }
    }
    Ok(stats)
}
