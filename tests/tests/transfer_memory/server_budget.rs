//! The heap of a block server under many legal requests.

use bytes::Bytes;
use croupier_blockstore::message::{BlockMessage, MAX_IDS};
use croupier_blockstore::{BlockClient, BlockServer, ExecutorId};
use croupier_faults::leaks::eventually;
use croupier_tests::outputs::{
    Outputs, RunningServer, assert_block, create_block_id, create_client, generate_block_bytes,
};
use croupier_transport::protocol::{ChunkId, Frame, Header, Message};
use croupier_transport::security::{AuthClient, AuthServer, Cipher, KeyExchange, Mechanism, Secret};
use croupier_transport::{TransportConfig, TransportContext};
use futures::StreamExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use crate::{HEAP, MIB, reset_peak, run_exclusively};

/// The length of the header of an RPC response or a chunk.
const HEADER_LEN: usize = 21;
/// Small socket buffers keep unread responses in the server, and out of the kernel.
const SOCKET_BUFFER_LEN: usize = 16 << 10;

fn encode_fetch(app: &str, map_count: usize, reduce_ids: Vec<i32>, batch: bool) -> Bytes {
    let executor = ExecutorId::new(app, "0");
    let map_ids = (0..map_count as i64).collect();
    let reduce_ids = vec![reduce_ids; map_count];
    BlockMessage::FetchShuffleBlocks { executor, shuffle_id: 0, map_ids, reduce_ids, batch }.encode()
}

/// Opens a connection that uses no heap on this side.
async fn connect(server: &RunningServer) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(SOCKET_BUFFER_LEN as u32).unwrap();
    socket.connect(server.transport.local_addr()).await.unwrap()
}

async fn receive_body(connection: &mut TcpStream) -> Vec<u8> {
    let mut header = [0; HEADER_LEN];
    connection.read_exact(&mut header).await.unwrap();
    let (header, _) = Header::decode(&header).unwrap().expect("the response is not a failure");
    let mut body = vec![0; header.body_len as usize];
    connection.read_exact(&mut body).await.unwrap();
    body
}

/// Sends `request`, and returns the id of the stream that it opens.
async fn open_stream(connection: &mut TcpStream, request: &Bytes) -> i64 {
    let frame = Frame::new(Message::RpcRequest { request_id: 1 }, request.clone());
    connection.write_all(&frame.to_vec()).await.unwrap();
    match BlockMessage::decode(&receive_body(connection).await) {
        Ok(BlockMessage::StreamHandle { stream_id, .. }) => stream_id,
        other => panic!("expected a stream handle, received {other:?}"),
    }
}

#[test]
fn open_streams_use_at_most_twice_their_size_on_the_wire() {
    run_exclusively(async {
        let outputs = Outputs::new(0, &[]);
        let server = outputs.serve_with(TransportConfig { buffer_pool_len: 0, ..Default::default() }).await;
        let block_ids = vec!["rdd_0_0".to_owned(); MAX_IDS];
        let requests = [
            encode_fetch("app", 1, vec![0; MAX_IDS], false),
            encode_fetch("app", MAX_IDS, vec![0], false),
            encode_fetch("app", MAX_IDS, vec![0, 1], true),
            BlockMessage::OpenBlocks { executor: ExecutorId::new("app", "0"), block_ids }.encode(),
        ];
        for request in &requests {
            let initial_usage = HEAP.current_usage();
            let mut connection = connect(&server).await;
            open_stream(&mut connection, request).await;
            let growth = HEAP.current_usage() - initial_usage;
            assert!(growth <= 2 * request.len(), "{growth} bytes for a request of {}", request.len());
            assert!(server.transport.monitor().memory_used().abs_diff(growth) < MIB);
            drop(connection);
            eventually("the stream is freed", || server.transport.monitor().memory_used() == 0).await;
        }
    });
}

#[test]
fn open_streams_and_incomplete_rpcs_do_not_block_another_application() {
    run_exclusively(async {
        let outputs = Outputs::new(1, &[16]);
        let server = outputs.serve().await;
        let request = encode_fetch("other", 1, vec![0; MAX_IDS], false);
        let mut incomplete_rpc = Vec::new();
        Header { message: Message::RpcRequest { request_id: 1 }, body_len: 32 << 20 }
            .encode(&mut incomplete_rpc);
        let initial_usage = reset_peak();
        let mut connections = Vec::new();
        for _ in 0..8 {
            let mut connection = connect(&server).await;
            open_stream(&mut connection, &request).await;
            open_stream(&mut connection, &request).await;
            connections.push(connection);
        }
        for _ in 0..40 {
            let mut connection = connect(&server).await;
            connection.write_all(&incomplete_rpc).await.unwrap();
            connections.push(connection);
        }
        eventually("most of the RPCs wait", || server.context.metrics().memory_waits >= 38).await;

        // Enough ids to exceed a connection's allowance.
        let fetch = create_client(&TransportContext::default()).fetch(
            &server.peer,
            "0",
            vec![create_block_id(0, 0); 10_000],
        );
        assert_eq!(
            fetch.map(|(_, body)| assert_block(create_block_id(0, 0), &body.unwrap(), 16)).count().await,
            10_000
        );
        let growth = HEAP.peak_usage() - initial_usage;
        assert!(growth < server.context.config().server_memory_limit, "the heap grew by {growth}");
    });
}

#[test]
fn five_thousand_busy_connections_use_less_than_100_mebibytes() {
    const CONNECTION_COUNT: usize = 5000;
    const BLOCK_COUNT: usize = 16;
    const BLOCK_LEN: usize = 16 << 10;
    let limits = getrlimit(Resource::Nofile);
    let required_count = 2 * CONNECTION_COUNT as u64 + 200;
    let current = limits.current.map(|current| current.max(required_count));
    setrlimit(Resource::Nofile, Rlimit { current, ..limits })
        .expect("the hard limit allows 10,200 descriptors");
    for zero_copy in [true, false] {
        run_exclusively(async {
            let outputs = Outputs::new(BLOCK_COUNT as u64, &[BLOCK_LEN]);
            let config =
                TransportConfig { send_buffer: Some(SOCKET_BUFFER_LEN), zero_copy, ..Default::default() };
            let server = outputs.serve_with(config).await;
            let request = encode_fetch("app", BLOCK_COUNT, vec![0], false);
            let initial_usage = reset_peak();
            let mut connections = Vec::with_capacity(CONNECTION_COUNT);
            for _ in 0..CONNECTION_COUNT {
                let mut connection = connect(&server).await;
                let stream = open_stream(&mut connection, &request).await;
                let encode_request = |index| {
                    Frame::new(Message::ChunkFetchRequest { chunk: ChunkId { stream, index } }, "").to_vec()
                };
                let requests: Vec<_> = (0..BLOCK_COUNT as i32).flat_map(encode_request).collect();
                connection.write_all(&requests).await.unwrap();
                connections.push(connection);
            }
            let mut expected: Vec<_> = (0..BLOCK_COUNT as u64)
                .map(|map| generate_block_bytes(create_block_id(map, 0), BLOCK_LEN))
                .collect();
            expected.sort();
            for connection in connections.iter_mut().rev().step_by(50) {
                let mut bodies = Vec::new();
                for _ in 0..BLOCK_COUNT {
                    bodies.push(receive_body(connection).await);
                }
                bodies.sort();
                assert!(bodies == expected);
            }
            let growth = HEAP.peak_usage() - initial_usage;
            assert!(growth < 100 * MIB, "the heap grew by {growth}");
        });
    }
}

#[test]
fn a_connection_holds_no_buffers_after_its_transfer() {
    const CONNECTION_COUNT: usize = 200;
    let create_mechanism = |cipher| Mechanism::KeyExchange(KeyExchange { cipher, ..Default::default() });
    for mechanism in [Mechanism::Sasl, create_mechanism(Cipher::Ctr), create_mechanism(Cipher::Gcm)] {
        run_exclusively(async {
            let outputs = Outputs::new(16, &[30_000, MIB]);
            let context = TransportContext::new(TransportConfig { buffer_pool_len: 0, ..Default::default() });
            let builder = context.server().bootstrap(AuthServer::new(Secret::new("secret"), mechanism));
            let server = BlockServer::new(outputs.open_blocks()).bind(builder, "127.0.0.1:0").await.unwrap();
            let initial_usage = HEAP.current_usage();
            let mut clients = Vec::new();
            for _ in 0..CONNECTION_COUNT {
                let factory = context.client_factory().bootstrap(AuthClient::new(
                    "app",
                    Secret::new("secret"),
                    mechanism,
                ));
                let client = BlockClient::new(factory, "app");
                let ids = (0..16).map(|map| create_block_id(map, 0)).chain([create_block_id(0, 1)]).collect();
                assert_eq!(
                    client.fetch(&server.peer_addr(), "0", ids).map(|(_, body)| body.unwrap()).count().await,
                    17
                );
                clients.push(client);
            }
            // Both ends of each connection, and the buffers that the thread caches.
            let growth = HEAP.current_usage() - initial_usage;
            assert!(context.metrics().connections_active >= 2 * CONNECTION_COUNT as u64);
            assert!(growth < CONNECTION_COUNT * (32 << 10) + 3 * MIB, "the heap grew by {growth}");
        });
    }
}
