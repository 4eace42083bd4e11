//! Push-based merge: its registration, its requests, its merged files and its state file.

use std::fs;
use std::path::Path;

use bytes::Bytes;
use croupier_blockstore::files::ChecksumAlgorithm;
use croupier_blockstore::message::BlockMessage;
use croupier_blockstore::{ExecutorId, ExecutorRegistry, MergeConfig, Merger, OutputCache, RegistryConfig};
use croupier_transport::protocol::{ChunkId, PutFields};
use croupier_transport::{ManagedBuffer, MergedBlock, RpcHandler};

use super::messages::CONNECTION;
use super::scripted_peer::RUNTIME;

const APP: &str = "app";
const PUSH_TYPE: u8 = 12;
/// `OpenBlocks`, `GetLocalDirsForExecutors`, `FetchShuffleBlockChunks`, `FinalizeShuffleMerge`, `RemoveShuffleMerge`.
const RPC_TYPES: [u8; 5] = [0, 10, 15, 13, 19];
/// The attempt -1, and zero for every other field.
const VALID_PUSH_FIELDS: &[u8] = b"\xff\xff\xff\xff\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

/// Uses `input` in each of those roles. Checks that a chunk lies within its file, and that no merged file
/// outlives its application.
pub fn check(input: &[u8]) {
    let connection = &*CONNECTION;
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path();
    for name in ["executor", "merge/00", "croupier-state/merges"] {
        fs::create_dir_all(root.join(name)).unwrap();
    }
    // A fuzzer cannot guess a checksum.
    let mut state = [b"CRMERGES\0\0\0\x01", input].concat();
    state.extend(ChecksumAlgorithm::Crc32c.checksum(&state).to_be_bytes());
    fs::write(root.join("croupier-state/merges/app.state"), state).unwrap();

    RUNTIME.block_on(async {
        let config = RegistryConfig { roots: vec![root.into()], ..Default::default() };
        let registry = ExecutorRegistry::open(config, &OutputCache::default()).unwrap();
        let merger = Merger::open(MergeConfig::default(), &registry);
        let mut handler = merger.create_server().handler(connection);
        handler.receive(encode_registration(root, r#"{"mergeDir":"merge"}"#)).await.unwrap();
        push_block(&mut handler, VALID_PUSH_FIELDS).await;
        push_block(&mut handler, input).await;
        drop(handler.receive(encode_request(13, &VALID_PUSH_FIELDS[..12])).await);
        for extension in ["index", "meta"] {
            let path = root.join(format!("merge/00/shuffleMerged_{APP}_0_0_0.{extension}"));
            if let Ok(original) = fs::read(&path) {
                fs::write(&path, input).unwrap();
                read_partition(&mut handler).await;
                fs::write(&path, original).unwrap();
            }
        }
        for message_type in RPC_TYPES {
            send_request(&mut handler, encode_request(message_type, input)).await;
        }
        drop(handler.receive(encode_registration(root, &String::from_utf8_lossy(input))).await);

        registry.remove_app(APP).await.unwrap();
        assert_eq!(fs::read_dir(root.join("merge/00")).map_or(0, Iterator::count), 0);
        assert_eq!(merger.metrics().apps, 0);
    });
}

fn encode_registration(root: &Path, json: &str) -> Bytes {
    let local_dirs = vec![root.join("executor").display().to_string()];
    let shuffle_manager = format!("sort:{json}");
    BlockMessage::RegisterExecutor {
        executor: ExecutorId::new(APP, "1"),
        local_dirs,
        sub_dirs: 1,
        shuffle_manager,
    }
    .encode()
}

/// Returns a message of `message_type` with the registered application's id, and then `fields`.
fn encode_request(message_type: u8, fields: &[u8]) -> Bytes {
    let mut request = vec![message_type];
    request.put_str(APP);
    request.extend_from_slice(fields);
    request.into()
}

async fn push_block(handler: &mut impl RpcHandler, fields: &[u8]) {
    let meta = encode_request(PUSH_TYPE, fields);
    if handler.accept_upload(&meta, 5).is_ok() {
        assert!(BlockMessage::decode(&meta).is_ok());
        drop(handler.receive_upload(meta, ManagedBuffer::from("block")).await);
    }
}

async fn read_partition(handler: &mut impl RpcHandler) {
    let block = MergedBlock { app_id: APP.to_owned(), shuffle_id: 0, merge_id: 0, reduce_id: 0 };
    if let Ok(meta) = handler.merged_block_meta(block).await {
        assert!(meta.chunks > 0);
    }
    let block_ids = (0..3).map(|chunk| format!("shuffleChunk_0_0_0_{chunk}")).collect();
    send_request(
        handler,
        BlockMessage::OpenBlocks { executor: ExecutorId::new(APP, "1"), block_ids }.encode(),
    )
    .await;
}

/// Sends `request`, and reads every chunk of the stream that it opens, if any.
async fn send_request(handler: &mut impl RpcHandler, request: Bytes) {
    let response = handler.receive(request).await.unwrap_or_default();
    let Ok(BlockMessage::StreamHandle { stream_id, num_chunks }) = BlockMessage::decode(&response) else {
        return;
    };
    for index in 0..num_chunks {
        let reply = handler.stream_manager().unwrap().chunk(ChunkId { stream: stream_id, index });
        if let Ok(chunk) = reply.await {
            chunk.into_bytes().await.unwrap();
        }
    }
}
