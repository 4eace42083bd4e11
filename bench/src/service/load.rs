//! The effect of large transfers and stalled clients on the server's other clients.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use croupier_blockstore::files::{LocalDirs, MapOutputWriter};
use croupier_blockstore::message::BlockMessage;
use croupier_blockstore::{BlockClient, BlockId, ExecutorId};
use croupier_transport::protocol::{ChunkId, Frame, FrameCodec, Message};
use croupier_transport::{ManagedBuffer, PeerAddr, TransportContext};
use futures::future::try_join_all;
use futures::{SinkExt, StreamExt};
use serde::Serialize;
use tokio::net::TcpStream;
use tokio_util::codec::Framed;

use super::blocks::{MAP_COUNT, PARTITION_COUNT, create_block_id, verify_block, write_outputs};
use crate::process::read_peak_rss_mib;
use crate::server::Server;
use crate::units::{MIB, round_to_decimals};

const LARGE_BLOCK: BlockId = BlockId::Shuffle { shuffle: 0, map: MAP_COUNT, reduce: 0 };
const LARGE_BLOCK_MIB: usize = 8;
const CONCURRENT_TRANSFERS: usize = 8;
const STALLED_CLIENT_COUNT: usize = 50;
/// Each stalled client requests 1 GiB.
const STALLED_BLOCK_COUNT: usize = 1024 / LARGE_BLOCK_MIB;

#[derive(Serialize)]
pub(super) struct Report {
    idle: Latencies,
    /// While another client's large transfers saturate the server.
    loaded: Latencies,
    /// On the connections that carry those transfers.
    loaded_same_connections: Latencies,
    large_mib_per_s: f64,
    large_mib_per_s_with_stalled_clients: f64,
    server_peak_rss_mib: f64,
}

#[derive(Serialize)]
struct Latencies {
    rpc_p50_ms: f64,
    rpc_p99_ms: f64,
    fetch_p50_ms: f64,
    fetch_p99_ms: f64,
}

pub(super) async fn run_benchmark(root: &Path, duration: Duration) -> Result<Report> {
    let dirs = write_outputs(&root.join("executor"))?;
    write_large_block(&dirs)?;
    let server = Server::start_croupier(root)?;
    let peer = server.peer_addr();
    let create_client = || BlockClient::new(TransportContext::default().client_factory(), "app");
    let bulk_client = create_client();
    let probe_client = create_client();
    bulk_client.register_executor(&peer, "0", &dirs).await?;
    let run_load = || run_large_transfers(&bulk_client, &peer, duration);

    let idle = measure_latencies(&probe_client, &peer, duration).await?;
    let (loaded, _) = tokio::try_join!(measure_latencies(&probe_client, &peer, duration), run_load())?;
    let (loaded_same_connections, _) =
        tokio::try_join!(measure_latencies(&bulk_client, &peer, duration), run_load())?;
    let large_mib_per_s = run_load().await?;
    let _stalled_clients =
        try_join_all((0..STALLED_CLIENT_COUNT).map(|_| open_stalled_connection(&peer))).await?;
    Ok(Report {
        idle,
        loaded,
        loaded_same_connections,
        large_mib_per_s,
        large_mib_per_s_with_stalled_clients: run_load().await?,
        server_peak_rss_mib: round_to_decimals(read_peak_rss_mib(server.pid())?, 1),
    })
}

fn write_large_block(dirs: &LocalDirs) -> Result<()> {
    let mut writer = MapOutputWriter::create(dirs, 0, MAP_COUNT, 1, None)?;
    writer.write(0, &vec![1; LARGE_BLOCK_MIB << 20])?;
    writer.commit()?;
    Ok(())
}

async fn fetch_block(client: &BlockClient, peer: &PeerAddr, id: BlockId) -> Result<ManagedBuffer> {
    let (_, result) =
        client.fetch(peer, "0", vec![id]).next().await.with_context(|| format!("no response for {id}"))?;
    Ok(result?)
}

/// Times a small RPC and then a small fetch, about once a millisecond, for `duration`.
async fn measure_latencies(client: &BlockClient, peer: &PeerAddr, duration: Duration) -> Result<Latencies> {
    let deadline = Instant::now() + duration;
    let mut rpc_times = Vec::new();
    let mut fetch_times = Vec::new();
    for reduce in (0..PARTITION_COUNT).cycle().take_while(|_| Instant::now() < deadline) {
        let rpc_start = Instant::now();
        client.local_dirs(peer, &["0"]).await?;
        rpc_times.push(rpc_start.elapsed());
        let fetch_start = Instant::now();
        let buffer = fetch_block(client, peer, create_block_id(0, reduce)).await?;
        fetch_times.push(fetch_start.elapsed());
        verify_block(buffer, 0, reduce).await?;
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    Ok(Latencies {
        rpc_p50_ms: select_percentile_ms(&mut rpc_times, 50),
        rpc_p99_ms: select_percentile_ms(&mut rpc_times, 99),
        fetch_p50_ms: select_percentile_ms(&mut fetch_times, 50),
        fetch_p99_ms: select_percentile_ms(&mut fetch_times, 99),
    })
}

fn select_percentile_ms(times: &mut [Duration], percent: usize) -> f64 {
    let (_, time, _) = times.select_nth_unstable(times.len() * percent / 100);
    round_to_decimals(time.as_secs_f64() * 1e3, 2)
}

/// Keeps [`CONCURRENT_TRANSFERS`] large fetches in progress for `duration`, and returns their total MiB/s.
async fn run_large_transfers(client: &BlockClient, peer: &PeerAddr, duration: Duration) -> Result<f64> {
    let start = Instant::now();
    let repeat_transfer = move |client: BlockClient, peer: PeerAddr| async move {
        let mut bytes = 0;
        while start.elapsed() < duration {
            bytes += fetch_block(&client, &peer, LARGE_BLOCK).await?.len();
        }
        anyhow::Ok(bytes)
    };
    let tasks =
        (0..CONCURRENT_TRANSFERS).map(|_| tokio::spawn(repeat_transfer(client.clone(), peer.clone())));
    let total_bytes = try_join_all(tasks).await?.into_iter().sum::<Result<u64>>()?;
    Ok((total_bytes as f64 / MIB / start.elapsed().as_secs_f64()).round())
}

/// Returns a connection that has requested [`STALLED_BLOCK_COUNT`] large blocks and reads none of them.
async fn open_stalled_connection(peer: &PeerAddr) -> Result<Framed<TcpStream, FrameCodec>> {
    let socket = TcpStream::connect((peer.host(), peer.port())).await?;
    let mut connection = Framed::new(socket, FrameCodec::new(1 << 10));
    let block_ids = vec![LARGE_BLOCK.to_string(); STALLED_BLOCK_COUNT];
    let request = BlockMessage::OpenBlocks { executor: ExecutorId::new("app", "0"), block_ids };
    connection.send(Frame::new(Message::RpcRequest { request_id: 1 }, request.encode())).await?;
    let frame = connection.next().await.context("the server closed the connection")??;
    let response = BlockMessage::decode(&frame.body)?;
    let BlockMessage::StreamHandle { stream_id, num_chunks } = response else {
        bail!("received {}, expected StreamHandle", response.name())
    };
    for index in 0..num_chunks {
        let chunk = ChunkId { stream: stream_id, index };
        connection.send(Frame::new(Message::ChunkFetchRequest { chunk }, Bytes::new())).await?;
    }
    Ok(connection)
}
