//! The encoding of block messages, compared with bytes recorded from Spark.

use bytes::Bytes;
use croupier_blockstore::message::{BlockMessage as M, RoaringBitmap};
use croupier_blockstore::{CorruptionCause, ExecutorId};
use croupier_tests::vectors::{decode_hex, load_cases};
use serde::de::DeserializeOwned;
use serde_json::Value;

struct Fields<'a>(&'a Value);

impl Fields<'_> {
    fn get<T: DeserializeOwned>(&self, key: &str) -> T {
        serde_json::from_value(self.0[key].clone()).unwrap_or_else(|error| panic!("{key}: {error}"))
    }

    fn get_bytes(&self, key: &str) -> Bytes {
        decode_hex(&self.0[key]).into()
    }
}

#[rustfmt::skip]
fn build_expected_message(name: &str, fields: Fields) -> M {
    use CorruptionCause::*;
    let executor = || ExecutorId::new(fields.get::<String>("appId"), fields.get::<String>("execId"));
    let app = || fields.get("appId");
    let attempt = || fields.get("appAttemptId");
    let shuffle = || fields.get("shuffleId");
    let merge = || fields.get("shuffleMergeId");
    match name {
        "OpenBlocks" => M::OpenBlocks { executor: executor(), block_ids: fields.get("blockIds") },
        "UploadBlock" => M::UploadBlock {
            executor: executor(), block_id: fields.get("blockId"), metadata: fields.get_bytes("metadata"), data: fields.get_bytes("blockData"),
        },
        "RegisterExecutor" => M::RegisterExecutor {
            executor: executor(), local_dirs: fields.get("localDirs"), sub_dirs: fields.get("subDirsPerLocalDir"),
            shuffle_manager: fields.get("shuffleManager"),
        },
        "StreamHandle" => M::StreamHandle { stream_id: fields.get("streamId"), num_chunks: fields.get("numChunks") },
        "UploadBlockStream" => M::UploadBlockStream { block_id: fields.get("blockId"), metadata: fields.get_bytes("metadata") },
        "RemoveBlocks" => M::RemoveBlocks { executor: executor(), block_ids: fields.get("blockIds") },
        "BlocksRemoved" => M::BlocksRemoved { count: fields.get("numRemovedBlocks") },
        "FetchShuffleBlocks" => M::FetchShuffleBlocks {
            executor: executor(), shuffle_id: shuffle(), map_ids: fields.get("mapIds"), reduce_ids: fields.get("reduceIds"),
            batch: fields.get("batchFetchEnabled"),
        },
        "GetLocalDirsForExecutors" => M::GetLocalDirsForExecutors { app_id: app(), exec_ids: fields.get("execIds") },
        "LocalDirsForExecutors" => M::LocalDirsForExecutors {
            exec_ids: fields.get("execIds"), dirs_per_executor: fields.get("numLocalDirsByExec"), all_dirs: fields.get("allLocalDirs"),
        },
        "PushBlockStream" => M::PushBlockStream {
            app_id: app(), attempt_id: attempt(), shuffle_id: shuffle(), merge_id: merge(),
            map_index: fields.get("mapIndex"), reduce_id: fields.get("reduceId"), index: fields.get("index"),
        },
        "FinalizeShuffleMerge" => M::FinalizeShuffleMerge {
            app_id: app(), attempt_id: attempt(), shuffle_id: shuffle(), merge_id: merge(),
        },
        "MergeStatuses" => M::MergeStatuses {
            shuffle_id: shuffle(), merge_id: merge(), reduce_ids: fields.get("reduceIds"), sizes: fields.get("sizes"),
            bitmaps: fields.get::<Vec<Vec<u32>>>("bitmaps").into_iter().map(RoaringBitmap::from_iter).collect(),
        },
        "FetchShuffleBlockChunks" => M::FetchShuffleBlockChunks {
            executor: executor(), shuffle_id: shuffle(), merge_id: merge(), reduce_ids: fields.get("reduceIds"),
            chunk_ids: fields.get("chunkIds"),
        },
        "DiagnoseCorruption" => M::DiagnoseCorruption {
            executor: executor(), shuffle_id: shuffle(), map_id: fields.get("mapId"), reduce_id: fields.get("reduceId"),
            checksum: fields.get("checksum"), algorithm: fields.get("algorithm"),
        },
        "CorruptionCause" => M::CorruptionCause {
            cause: [Disk, Network, Unknown, ChecksumsAgree, UnknownAlgorithm][fields.get::<usize>("cause")],
        },
        "BlockPushReturnCode" => M::BlockPushReturnCode { code: fields.get("returnCode"), block_id: fields.get("failureBlockId") },
        "RemoveShuffleMerge" => M::RemoveShuffleMerge {
            app_id: app(), attempt_id: attempt(), shuffle_id: shuffle(), merge_id: merge(),
        },
        unknown => panic!("unknown message name {unknown}"),
    }
}

#[test]
fn block_message_vectors_match_in_both_directions_and_no_prefix_decodes() {
    let recorded: Vec<_> =
        load_cases("messages.json").into_iter().filter(|case| case["layer"] == "block").collect();
    assert!(recorded.len() >= 18);
    for case in recorded {
        let name = case["name"].as_str().unwrap();
        let encoded = decode_hex(&case["hex"]);
        let expected = build_expected_message(name, Fields(&case["fields"]));
        let decoded = M::decode(&encoded).unwrap();
        assert_eq!(decoded, expected);
        assert_eq!(decoded.name(), name);
        assert_eq!(decoded.encode(), encoded, "{name}");
        // One set of numbers has several valid encodings as a bitmap.
        if name != "MergeStatuses" {
            assert_eq!(expected.encode(), encoded, "{name}");
        }
        assert!((0..encoded.len()).all(|len| M::decode(&encoded[..len]).is_err()), "{name}");
    }
}
