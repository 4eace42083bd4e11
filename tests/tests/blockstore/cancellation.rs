//! A fetch that is dropped or times out frees its stream on the server.

use std::time::Duration;

use croupier_blockstore::message::BlockMessage;
use croupier_blockstore::{
    BlockClient, BlockId, BlockServer, Blocks, ExecutorId, OneForOneBlockFetcher, RetryPolicy, Transfer,
};
use croupier_faults::MockServer;
use croupier_faults::leaks::eventually;
use croupier_tests::outputs::{Outputs, RunningServer, assert_block, create_block_id, create_client};
use croupier_transport::protocol::{ChunkId, Message};
use croupier_transport::{
    Cause, ManagedBuffer, Placement, Reply, TransportClient, TransportConfig, TransportContext,
    TransportError,
};
use futures::StreamExt;

use crate::create_single_connection_context;

const TRANSFERS: [Transfer; 2] = [Transfer::Chunks, Transfer::Streams];
const BLOCK_COUNT: u32 = 200;
const BLOCK_LEN: u64 = 4 << 20;

/// Creates map 0, with [`BLOCK_COUNT`] partitions of [`BLOCK_LEN`] bytes.
fn create_large_output() -> Outputs {
    let outputs = Outputs::new(0, &[]);
    outputs.write_sparse(0, &[BLOCK_LEN; BLOCK_COUNT as usize]);
    outputs
}

fn list_block_ids(block_count: u32) -> Vec<BlockId> {
    (0..block_count).map(|reduce| create_block_id(0, reduce)).collect()
}

async fn start_fetcher(
    connection: &TransportClient,
    block_count: u32,
    transfer: Transfer,
) -> Result<OneForOneBlockFetcher, TransportError> {
    let executor = ExecutorId::new("app", "0");
    let ids = list_block_ids(block_count);
    OneForOneBlockFetcher::start(connection, &executor, &ids, transfer, |_, _| Placement::Memory).await
}

/// Waits until the server's only stream is freed, and returns how many of its bodies were sent.
async fn count_sent_bodies(server: &RunningServer, connection: &TransportClient) -> u64 {
    eventually("the stream is opened and freed", || {
        let metrics = server.blocks.metrics();
        metrics.opens.count == 1 && metrics.open_streams == 0 && metrics.open_ids == 0
    })
    .await;
    // This reply follows those of the cancelled fetch, and shows that the connection still works.
    let mut fetcher = start_fetcher(connection, 1, Transfer::Streams).await.unwrap();
    assert_eq!(fetcher.next().await.unwrap().1.unwrap().len(), BLOCK_LEN);
    assert_eq!(server.context.metrics().requests_refused, 0);
    server.blocks.metrics().chunks - 1
}

/// Creates a client whose requests time out quickly and are not retried.
fn create_short_timeout_client() -> BlockClient {
    let config = TransportConfig { request_timeout: Duration::from_millis(300), ..Default::default() };
    let retry_policy = RetryPolicy { max_retries: 0, ..Default::default() };
    BlockClient::new(TransportContext::new(config).client_factory(), "app").retry(retry_policy)
}

#[tokio::test]
async fn a_fetch_dropped_at_any_point_frees_its_stream_and_keeps_the_connection() {
    let outputs = Outputs::new(1, &[100_000; 20]);
    let server = outputs.serve().await;
    let client = create_client(&create_single_connection_context());
    for transfer in TRANSFERS {
        // Yielding without polling lets the stream handle arrive unread.
        for (poll_count, yield_count) in (0..12).flat_map(|poll_count| [(poll_count, 0), (poll_count, 5)]) {
            let mut fetch = client.fetch(&server.peer, "0", list_block_ids(20)).transfer(transfer);
            for _ in 0..poll_count {
                tokio::task::yield_now().await;
                let _ = futures::poll!(fetch.next());
            }
            for _ in 0..yield_count {
                tokio::task::yield_now().await;
            }
            drop(fetch);
            let (_, result) = client.fetch(&server.peer, "0", list_block_ids(1)).next().await.unwrap();
            assert_block(create_block_id(0, 0), &result.unwrap(), 100_000);
            eventually("all streams are freed", || server.blocks.metrics().open_streams == 0).await;
        }
    }
    let metrics = server.context.metrics();
    assert_eq!((metrics.connections_opened, metrics.requests_refused), (1, 0));
}

#[tokio::test]
async fn a_fetch_dropped_during_its_opening_rpc_is_sent_no_bodies() {
    let outputs = create_large_output();
    for transfer in TRANSFERS {
        let server = outputs.serve().await;
        let connection = TransportContext::default().client_factory().connect(&server.peer).await.unwrap();
        let mut start = Box::pin(start_fetcher(&connection, BLOCK_COUNT, transfer));
        assert!(futures::poll!(&mut start).is_pending());
        eventually("the stream is open", || server.blocks.metrics().open_streams == 1).await;
        drop(start);
        assert_eq!(count_sent_bodies(&server, &connection).await, 0);
    }
}

#[tokio::test]
async fn a_fetch_dropped_with_queued_requests_is_sent_few_of_its_bodies() {
    let outputs = create_large_output();
    for transfer in TRANSFERS {
        // With no block received the requests are queued on the client, and otherwise on the server.
        for received_count in [0, 2] {
            let server = outputs.serve().await;
            let connection =
                TransportContext::default().client_factory().connect(&server.peer).await.unwrap();
            let fetcher = start_fetcher(&connection, BLOCK_COUNT, transfer).await.unwrap();
            assert_eq!(fetcher.take(received_count).count().await, received_count);
            let sent_count = count_sent_bodies(&server, &connection).await;
            assert!(sent_count < u64::from(BLOCK_COUNT) / 2, "{sent_count} bodies were sent");
        }
    }
}

#[tokio::test]
async fn a_spark_server_receives_every_chunk_request_in_order_and_no_other_message() {
    const STREAM_ID: i64 = 2_000_000_000_000;
    for drops_during_rpc in [true, false] {
        let server = MockServer::start().await;
        let connection =
            TransportContext::default().client_factory().connect(&server.peer_addr()).await.unwrap();
        let mut peer = server.accept().await;
        let mut start = Box::pin(start_fetcher(&connection, 3, Transfer::Chunks));
        assert!(futures::poll!(&mut start).is_pending());
        let (request_id, _) = peer.receive_rpc().await;
        let handle = BlockMessage::StreamHandle { stream_id: STREAM_ID, num_chunks: 3 };
        peer.send(Message::RpcResponse { request_id }, handle.encode()).await;
        if !drops_during_rpc {
            drop(start.as_mut().await.unwrap());
        }
        drop(start);
        drop(connection);
        for index in 0..3 {
            let chunk = ChunkId { stream: STREAM_ID, index };
            assert_eq!(peer.receive().await.unwrap().message, Message::ChunkFetchRequest { chunk });
        }
        let chunk = ChunkId { stream: STREAM_ID, index: 0 };
        peer.send(Message::ChunkFetchSuccess { chunk }, "discarded").await;
        assert!(peer.receive().await.is_none());
    }
}

#[tokio::test]
async fn a_fetch_whose_chunks_time_out_frees_its_stream() {
    #[derive(Clone)]
    struct StalledBlocks;

    impl Blocks for StalledBlocks {
        fn block(&self, _: BlockId) -> Reply<ManagedBuffer> {
            Reply::later(std::future::pending())
        }
    }

    let context = TransportContext::default();
    let block_server = BlockServer::new(StalledBlocks);
    let server = block_server.bind(context.server(), "127.0.0.1:0").await.unwrap();
    let client = create_short_timeout_client();
    let results: Vec<_> = client.fetch(&server.peer_addr(), "0", list_block_ids(BLOCK_COUNT)).collect().await;
    assert_eq!(results.len(), BLOCK_COUNT as usize);
    for (_, result) in results {
        assert!(matches!(result.unwrap_err().cause, Cause::TimedOut(_)));
    }
    eventually("the stream is freed", || block_server.metrics().open_streams == 0).await;
    assert_eq!(block_server.metrics().opens.count, 1);
}

#[tokio::test]
async fn a_timeout_of_the_opening_rpc_closes_the_pooled_connection() {
    let server = MockServer::start().await;
    let client = create_short_timeout_client();
    let (_, result) = client.fetch(&server.peer_addr(), "0", list_block_ids(1)).next().await.unwrap();
    assert!(matches!(result.unwrap_err().cause, Cause::TimedOut(_)));
    let mut peer = server.accept().await;
    peer.receive_rpc().await;
    // Far shorter than the idle timeout, which would close the connection too.
    assert!(tokio::time::timeout(Duration::from_secs(30), peer.receive()).await.unwrap().is_none());
}
