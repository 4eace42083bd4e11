//! Serving blocks, and rejecting invalid requests.

use std::fs;
use std::time::Duration;

use croupier_blockstore::files::FileName;
use croupier_blockstore::message::BlockMessage;
use croupier_blockstore::{BlockId, BlockServer, LocalBlocks, OutputCache, OutputCacheConfig, Transfer};
use croupier_faults::leaks::{eventually, open_files_under};
use croupier_faults::{BadDisk, MockPeer};
use croupier_tests::outputs::{
    Outputs, assert_block, create_block_id, create_client, generate_block_bytes, read_buffer,
};
use croupier_transport::protocol::{ChunkId, Message};
use croupier_transport::{CHUNK_TOO_LARGE, Cause, Placement, TransportContext};
use futures::StreamExt;

const LENGTHS: [usize; 5] = [100, 0, 70_000, 1, 3 << 20];

fn encode_open_blocks(block_ids: &[&str]) -> bytes::Bytes {
    let executor = croupier_blockstore::ExecutorId::new("app", "0");
    BlockMessage::OpenBlocks { executor, block_ids: block_ids.iter().map(|&id| id.to_owned()).collect() }
        .encode()
}

#[tokio::test]
async fn single_blocks_ranges_and_cached_blocks_are_served_as_chunks_and_as_streams() {
    let outputs = Outputs::new(3, &LENGTHS);
    let rdd = outputs.dirs.path(FileName::Rdd { rdd: 4, partition: 5 });
    fs::create_dir_all(rdd.parent().unwrap()).unwrap();
    fs::write(rdd, "cached").unwrap();
    let server = outputs.serve().await;
    let concat_partitions = |reduces: std::ops::Range<u32>| {
        reduces
            .flat_map(|reduce| generate_block_bytes(create_block_id(1, reduce), LENGTHS[reduce as usize]))
            .collect()
    };
    let singles = (0..5).flat_map(|reduce| {
        (0..3).map(move |map| {
            (
                create_block_id(map, reduce),
                generate_block_bytes(create_block_id(map, reduce), LENGTHS[reduce as usize]),
            )
        })
    });
    let mut expected: Vec<(BlockId, Vec<u8>)> = singles.collect();
    let others = [
        ("rdd_4_5", b"cached".to_vec()),
        ("shuffle_0_1_0_5", concat_partitions(0..5)),
        ("shuffle_0_1_2_4", concat_partitions(2..4)),
    ];
    expected.splice(2..2, others.map(|(id, bytes)| (id.parse().unwrap(), bytes)));

    for (transfer, expected) in [
        (Transfer::Chunks, &expected[..]),
        (Transfer::Streams, &expected[..]),
        (Transfer::Chunks, &expected[5..]),
    ] {
        let ids = expected.iter().map(|(id, _)| *id).collect();
        let fetch = create_client(&server.context).fetch(&server.peer, "0", ids).transfer(transfer);
        let mut bodies: Vec<_> =
            fetch.map(|(index, body)| (index, read_buffer(&body.unwrap()))).collect().await;
        bodies.sort();
        assert!(bodies.iter().map(|(_, bytes)| bytes).eq(expected.iter().map(|(_, bytes)| bytes)));
    }
    assert_eq!(server.blocks.metrics().open_streams, 0);
}

#[tokio::test]
async fn each_invalid_block_is_rejected_with_its_reason_and_the_others_are_served() {
    let outputs = Outputs::new(6, &[10, 20]);
    let index_path = |map| outputs.dirs.path(FileName::Index { shuffle: 0, map });
    let data_path = |map| outputs.dirs.path(FileName::Data { shuffle: 0, map });
    fs::write(index_path(1), [0; 13]).unwrap();
    outputs.open_data_file(2).set_len(29).unwrap();
    fs::rename(data_path(3), outputs.path().join("link-target")).unwrap();
    std::os::unix::fs::symlink("../link-target", data_path(3)).unwrap();
    fs::remove_file(index_path(4)).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(index_path(4)).status().unwrap().success());
    // Spark creates no data file for a map that wrote nothing.
    outputs.write_map(5, &[0, 0]);
    fs::remove_file(data_path(5)).unwrap();
    let server = outputs.serve().await;
    let expected = [
        (create_block_id(0, 2), "its map has 2 partitions"),
        (create_block_id(1, 0), "this one has 13 bytes"),
        (create_block_id(2, 0), "it has 29 bytes, and its index says 30"),
        (create_block_id(3, 0), "symbolic links"),
        (create_block_id(4, 0), "not a regular file"),
        (create_block_id(9, 0), "shuffle_0_9_0.index"),
        (create_block_id(5, 1), "0 bytes received"),
        (create_block_id(0, 1), "20 bytes received"),
    ];
    let results: Vec<_> = create_client(&server.context)
        .fetch(&server.peer, "0", expected.map(|(id, _)| id).to_vec())
        .collect()
        .await;
    assert_eq!(results.len(), expected.len());
    for (index, result) in results {
        let outcome =
            result.map_or_else(|error| error.to_string(), |body| format!("{} bytes received", body.len()));
        assert!(outcome.contains(expected[index].1), "{outcome}");
    }
    assert_eq!(server.blocks.metrics().opens.count, 2, "rejected chunks are requested once more, as streams");
}

#[tokio::test]
async fn a_stream_serves_each_chunk_once_and_only_to_its_own_connection() {
    let outputs = Outputs::new(1, &[10, 20]);
    let server = outputs.serve().await;
    let connect = async || server.context.client_factory().connect(&server.peer).await.unwrap();
    let owner = connect().await;
    let other = connect().await;
    let handle = BlockMessage::decode(
        &owner.send_rpc(encode_open_blocks(&["shuffle_0_0_1", "shuffle_0_0_0"])).await.unwrap(),
    );
    let Ok(BlockMessage::StreamHandle { stream_id: stream, num_chunks: 2 }) = handle else {
        panic!("{handle:?}")
    };

    assert!(other.fetch_chunk(ChunkId { stream, index: 0 }).await.is_err());
    assert_block(create_block_id(0, 1), &owner.fetch_chunk(ChunkId { stream, index: 0 }).await.unwrap(), 20);
    for index in [0, 2, -1] {
        assert!(matches!(
            owner.fetch_chunk(ChunkId { stream, index }).await.unwrap_err().cause,
            Cause::Refused(_)
        ));
    }
    assert_block(create_block_id(0, 0), &owner.fetch_stream(&format!("{stream}_1")).await.unwrap(), 10);
    assert!(
        owner
            .send_rpc(encode_open_blocks(&["../../etc/passwd"]))
            .await
            .unwrap_err()
            .to_string()
            .contains("not a block id")
    );
}

#[tokio::test]
async fn a_block_too_large_for_a_frame_is_rejected_as_a_chunk_and_the_connection_stays_open() {
    let outputs = Outputs::new(0, &[]);
    outputs.write_sparse(0, &[5 << 30, 3]);
    let server = outputs.serve().await;
    let connection = server.context.client_factory().connect(&server.peer).await.unwrap();
    let handle = BlockMessage::decode(
        &connection.send_rpc(encode_open_blocks(&["shuffle_0_0_0", "shuffle_0_0_1"])).await.unwrap(),
    );
    let Ok(BlockMessage::StreamHandle { stream_id: stream, .. }) = handle else { panic!("{handle:?}") };
    let error = connection.fetch_chunk(ChunkId { stream, index: 0 }).await.unwrap_err();
    assert!(error.to_string().contains(CHUNK_TOO_LARGE), "{error}");
    assert_eq!(read_buffer(&connection.fetch_chunk(ChunkId { stream, index: 1 }).await.unwrap()), [0; 3]);
}

#[tokio::test]
async fn a_client_requests_a_block_too_large_for_a_frame_as_a_stream() {
    const LEN: u64 = 5 << 30;
    let outputs = Outputs::new(0, &[]);
    outputs.write_sparse(0, &[LEN]);
    let server = outputs.serve().await;
    let discard = |_, _| Placement::Discard;
    let mut fetch =
        create_client(&server.context).fetch_into(&server.peer, "0", vec![create_block_id(0, 0)], discard);
    // The length shows that the server has started to send the body.
    assert!(matches!(fetch.next().await.unwrap().1.unwrap_err().cause, Cause::TooLarge(LEN)));
    assert_eq!(fetch.retries(), 0);
}

#[tokio::test]
async fn more_outputs_than_the_cache_holds_are_served_with_and_without_the_page_cache() {
    let outputs = Outputs::new(300, &[5, 6]);
    let cache = OutputCache::new(OutputCacheConfig { index_bytes: 40_000, open_files: 10 });
    let context = TransportContext::default();
    let blocks = BlockServer::new(LocalBlocks::open(&outputs.dirs, &cache).unwrap());
    let server = blocks.bind(context.server(), "127.0.0.1:0").await.unwrap();
    for is_cold in [false, false, true] {
        let _disk = is_cold.then(|| BadDisk::slow(outputs.path(), Duration::ZERO));
        let fetch = create_client(&context).fetch(
            &server.peer_addr(),
            "0",
            (0..300).map(|map| create_block_id(map, 1)).collect(),
        );
        let count = fetch
            .map(|(map, body)| assert_block(create_block_id(map as u64, 1), &body.unwrap(), 6))
            .count()
            .await;
        assert!(count == 300 && cache.index_bytes() <= 40_000 && open_files_under(outputs.path()) <= 10);
    }
}

#[tokio::test]
async fn streams_and_descriptors_are_freed_after_ten_thousand_abandoned_fetches() {
    let outputs = Outputs::new(1, &[10, 20]);
    let server = outputs.serve().await;
    for iteration in 0..10_000 {
        if iteration % 100 == 0 {
            outputs.write_map(0, &[10, 20]);
        }
        let mut peer = MockPeer::connect(server.transport.local_addr()).await;
        peer.send(
            Message::RpcRequest { request_id: 1 },
            encode_open_blocks(&["shuffle_0_0_0", "shuffle_0_0_1"]),
        )
        .await;
        let handle = BlockMessage::decode(&peer.receive().await.unwrap().body);
        let Ok(BlockMessage::StreamHandle { stream_id: stream, .. }) = handle else { panic!("{handle:?}") };
        peer.send(Message::ChunkFetchRequest { chunk: ChunkId { stream, index: 0 } }, "").await;
    }
    outputs.dirs.remove_shuffle(0).unwrap();
    eventually("every connection has ended", || server.context.metrics().connections_active == 0).await;
    let metrics = server.blocks.metrics();
    assert_eq!((metrics.opens.count, metrics.open_streams, metrics.open_ids), (10_000, 0, 0));
    eventually("the deleted files are closed", || open_files_under(outputs.path()) == 0).await;
}
