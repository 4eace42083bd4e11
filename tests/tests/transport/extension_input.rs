//! Extension frames: their encoding, and peers that violate their rules.

use std::time::Duration;

use croupier_faults::leaks::eventually;
use croupier_tests::calls::{CallServer, call_method};
use croupier_transport::protocol::extension::{CallBody, ExtensionMessage};
use croupier_transport::protocol::{Header, Message};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::log::Log;

const HELLO: ExtensionMessage = ExtensionMessage::Hello { max_requests: 10, max_request_bytes: 1 << 20 };

fn encode_frames(messages: &[ExtensionMessage]) -> Vec<u8> {
    let mut wire = Vec::new();
    for message in messages {
        message.encode(&mut wire);
        wire.resize(wire.len() + message.body_len() as usize, 0);
    }
    wire
}

/// Generates a message whose ids are small, so that messages often refer to each other.
fn generate_message(random: &mut fastrand::Rng) -> ExtensionMessage {
    let request_id = random.i64(0..4);
    let transfer_id = random.u64(..4);
    let len = random.choice([0, 1, 5000, 100_000]).unwrap();
    let bodies = [
        CallBody::Inline { len },
        CallBody::Sized { transfer_id, len: len.into() },
        CallBody::Stream { transfer_id },
    ];
    let body = random.choice(bodies).unwrap();
    let name = random.choice(["echo", "wait", "length", "generate", "file"]).unwrap().to_owned();
    let metadata = vec![("key".to_owned(), "value".into())];
    let header = Header { message: Message::RpcRequest { request_id }, body_len: len.into() };
    let timeout = random.bool().then(|| Duration::from_micros(random.u64(..1 << 63) >> random.u32(..64)));
    match random.u8(..14) {
        0 => ExtensionMessage::Ping,
        1 => ExtensionMessage::Cancel { request_id },
        2 => ExtensionMessage::Pause { request_id },
        3 => ExtensionMessage::Resume { request_id },
        4 => ExtensionMessage::FetchChunks {
            request_id,
            stream: 1,
            indexes: i32::MAX - random.i32(0..3)..i32::MAX,
        },
        5 => ExtensionMessage::FetchStreams {
            request_id,
            first_index: 0,
            names: vec![name; random.usize(..3)],
        },
        6 | 7 => ExtensionMessage::Call { request_id, timeout, method: name, metadata, body },
        8 => ExtensionMessage::BeginRequest { transfer_id, header },
        9 | 10 => ExtensionMessage::Data { transfer_id, len },
        11 => ExtensionMessage::End { transfer_id, code: random.u8(..20), text: name },
        12 => ExtensionMessage::Credit { transfer_id, len: len.into() },
        _ => ExtensionMessage::Stop { transfer_id },
    }
}

#[test]
fn frames_round_trip_and_need_all_their_bytes() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let message = generate_message(&mut random);
        let mut wire = Vec::new();
        message.encode(&mut wire);
        assert!((0..wire.len()).all(|len| ExtensionMessage::decode(&wire[..len]) == Ok(None)));
        assert_eq!(ExtensionMessage::decode(&wire), Ok(Some((message, wire.len()))));
    }
}

#[tokio::test]
async fn a_violation_closes_only_its_connection() {
    let create_call = |body| ExtensionMessage::Call {
        request_id: 1,
        timeout: None,
        method: "wait".into(),
        metadata: vec![],
        body,
    };
    let stream = create_call(CallBody::Stream { transfer_id: 1 });
    let sized = create_call(CallBody::Sized { transfer_id: 1, len: 10 });
    let response =
        ExtensionMessage::CallResponse { request_id: 1, metadata: vec![], body: CallBody::Inline { len: 0 } };
    let cases = [
        vec![ExtensionMessage::Ping],
        vec![HELLO, stream.clone(), ExtensionMessage::Data { transfer_id: 1, len: 32 << 10 }],
        vec![HELLO, sized.clone(), ExtensionMessage::Data { transfer_id: 1, len: 11 }],
        vec![HELLO, stream, sized],
        vec![HELLO, ExtensionMessage::FetchChunks { request_id: 1, stream: 1, indexes: i32::MIN..i32::MAX }],
        vec![HELLO, response],
    ];
    let server = CallServer::start().await;
    let healthy = server.connect().await;
    for (count, messages) in (1..).zip(cases) {
        let mut peer = TcpStream::connect(server.server.local_addr()).await.unwrap();
        peer.write_all(&encode_frames(&messages)).await.unwrap();
        eventually(&format!("case {count} fails"), || server.context.metrics().connections_failed == count)
            .await;
        assert_eq!(call_method(&healthy, "echo", "alive").await.unwrap(), "alive");
    }
}

#[tokio::test]
async fn random_frames_cause_no_panic_and_leak_nothing() {
    let log = Log::default();
    let _guards = log.capture(tracing::Level::ERROR);
    let server = CallServer::start_with(Default::default(), vec![0; 5 << 20].into(), |builder| builder).await;
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..200 {
        let mut peer = TcpStream::connect(server.server.local_addr()).await.unwrap();
        let mut message = HELLO;
        // The server closes the connection at the first violation.
        for _ in 0..30 {
            if peer.write_all(&encode_frames(&[message])).await.is_err() {
                break;
            }
            tokio::task::yield_now().await;
            message = generate_message(&mut random);
        }
    }
    eventually("every connection has ended", || server.context.metrics().connections_active == 0).await;
    server.handler.wait_for_active_count(0).await;
    assert_eq!((server.server.monitor().memory_used(), log.take_text()), (0, String::new()));
}
