//! The encoding of frames, compared with bytes recorded from Spark.

use bytes::{Bytes, BytesMut};
use croupier_tests::vectors::{decode_hex, load_cases};
use croupier_transport::protocol::{ChunkId, Frame, FrameCodec, Header, Message};
use serde_json::Value;
use tokio_util::codec::Decoder;

fn build_expected_frame(name: &str, fields: &Value) -> Frame {
    let long = |key: &str| fields[key].as_i64().unwrap();
    let int = |key: &str| i32::try_from(long(key)).unwrap();
    let text = |key: &str| fields[key].as_str().unwrap().to_owned();
    let chunk = || ChunkId { stream: long("streamId"), index: int("chunkIndex") };
    let message = match name {
        "ChunkFetchRequest" => Message::ChunkFetchRequest { chunk: chunk() },
        "ChunkFetchSuccess" => Message::ChunkFetchSuccess { chunk: chunk() },
        "ChunkFetchFailure" => Message::ChunkFetchFailure { chunk: chunk(), error: text("error") },
        "RpcRequest" => Message::RpcRequest { request_id: long("requestId") },
        "RpcResponse" => Message::RpcResponse { request_id: long("requestId") },
        "RpcFailure" => Message::RpcFailure { request_id: long("requestId"), error: text("error") },
        "StreamRequest" => Message::StreamRequest { stream_id: text("streamId") },
        "StreamResponse" => Message::StreamResponse { stream_id: text("streamId") },
        "StreamFailure" => Message::StreamFailure { stream_id: text("streamId"), error: text("error") },
        "OneWayMessage" => Message::OneWayMessage,
        "UploadStream" => {
            Message::UploadStream { request_id: long("requestId"), meta: decode_hex(&fields["meta"]).into() }
        }
        "MergedBlockMetaRequest" => Message::MergedBlockMetaRequest {
            request_id: long("requestId"),
            app_id: text("appId"),
            shuffle_id: int("shuffleId"),
            merge_id: int("shuffleMergeId"),
            reduce_id: int("reduceId"),
        },
        "MergedBlockMetaSuccess" => {
            Message::MergedBlockMetaSuccess { request_id: long("requestId"), num_chunks: int("numChunks") }
        }
        unknown => panic!("unknown frame type {unknown}"),
    };
    Frame::new(message, fields.get("body").map_or_else(Bytes::new, |body| decode_hex(body).into()))
}

fn load_frame_vectors() -> Vec<(Frame, Vec<u8>)> {
    let frames = load_cases("messages.json").into_iter().filter(|case| case["layer"] == "transport");
    let frames: Vec<_> = frames
        .map(|case| {
            (build_expected_frame(case["name"].as_str().unwrap(), &case["fields"]), decode_hex(&case["hex"]))
        })
        .collect();
    assert!(frames.len() >= 13);
    frames
}

#[test]
fn frame_vectors_encode_to_sparks_bytes() {
    for (frame, wire) in load_frame_vectors() {
        assert_eq!(frame.to_vec(), wire, "{frame:?}");
    }
}

#[test]
fn frame_vectors_decode_when_split_at_every_offset() {
    for (frame, wire) in load_frame_vectors() {
        let mut codec = FrameCodec::new(1 << 20);
        for split in 0..wire.len() {
            let mut input = BytesMut::from(&wire[..split]);
            assert_eq!(codec.decode(&mut input).unwrap(), None, "{frame:?} split at offset {split}");
            input.extend_from_slice(&wire[split..]);
            input.extend_from_slice(b"next");
            assert_eq!(codec.decode(&mut input).unwrap().as_ref(), Some(&frame));
            assert_eq!(input, "next");
        }
    }
}

#[test]
fn corrupt_frame_vectors_are_errors_or_survive_a_round_trip() {
    let frames = load_frame_vectors();
    let mut random = fastrand::Rng::with_seed(1);
    let mut rejected_count = 0;
    for _ in 0..100_000 {
        let mut wire = random.choice(&frames).unwrap().1.clone();
        for _ in 0..random.usize(1..4) {
            let offset = random.usize(..wire.len());
            wire[offset] = [0, 0xff, random.u8(..)][random.usize(..3)];
        }
        match Header::decode(&wire) {
            Ok(Some((header, len))) => {
                let mut reencoded = Vec::new();
                header.encode(&mut reencoded);
                assert_eq!(Header::decode(&reencoded), Ok(Some((header, len))));
            }
            Ok(None) => {}
            Err(_) => rejected_count += 1,
        }
    }
    assert!(rejected_count > 0);
}
