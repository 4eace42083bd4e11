//! Spark's recorded handshakes, reproduced with the recorded random bytes.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use croupier_tests::vectors::{decode_hex, load_cases, read_file};
use croupier_transport::protocol::{FieldReader, Frame, Message};
use croupier_transport::security::{AuthClient, AuthServer, Cipher, EngineVersion, Mechanism, Secret};
use croupier_transport::{Bootstrap, ByteStream, Cause, Handshake};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use crate::support::{assert_error_contains, create_key_exchange, read_length_prefixed};

const RPC_HEADER_LEN: usize = 21;

fn load_auth_cases(kind: &str) -> Vec<Value> {
    let matching: Vec<_> = load_cases("auth.json").into_iter().filter(|case| case["kind"] == kind).collect();
    assert!(!matching.is_empty());
    matching
}

fn get_string(field: &Value) -> &str {
    field.as_str().unwrap()
}

fn parse_directives(token: &str) -> BTreeMap<&str, &str> {
    token
        .split(',')
        .filter_map(|pair| pair.split_once('='))
        .map(|(name, value)| (name, value.trim_matches('"')))
        .collect()
}

fn decode_nonce(token: &Value, name: &str) -> Vec<u8> {
    BASE64_STANDARD.decode(parse_directives(get_string(token))[name]).unwrap()
}

fn encode_replies(bodies: &[&Value]) -> Vec<u8> {
    let frame =
        |(request_id, body)| Frame::new(Message::RpcResponse { request_id }, decode_hex(body)).to_vec();
    (1..).zip(bodies.iter().copied()).flat_map(frame).collect()
}

fn encode_requests(bodies: &[&Value]) -> Vec<u8> {
    bodies
        .iter()
        .flat_map(|body| Frame::new(Message::RpcRequest { request_id: 7 }, decode_hex(body)).to_vec())
        .collect()
}

/// Runs `bootstrap` against a peer that sends `script`. Returns the resulting stream, and the peer's end.
async fn run_bootstrap(
    bootstrap: impl Bootstrap,
    script: &[u8],
) -> (Result<Box<dyn ByteStream>, Cause>, DuplexStream) {
    let (local, mut peer) = tokio::io::duplex(usize::MAX);
    peer.write_all(script).await.unwrap();
    peer.shutdown().await.unwrap();
    let handshake = match bootstrap.run(Handshake::over(local, "spark:7337".parse().unwrap())).await {
        Ok(handshake) => handshake,
        Err(cause) => return (Err(cause), peer),
    };
    let mut stream = None;
    let extract_stream = async |layered| {
        stream = Some(layered);
        Ok(tokio::io::empty())
    };
    handshake.layer(extract_stream).await.unwrap();
    (Ok(stream.unwrap()), peer)
}

async fn read_body(peer: &mut DuplexStream) -> Vec<u8> {
    read_length_prefixed(peer).await.split_off(RPC_HEADER_LEN)
}

#[tokio::test]
async fn sasl_client_reproduces_the_vectors() {
    for case in load_auth_cases("sasl").iter().filter(|case| case["qop"] == "auth") {
        let [first, second] = [&case["rounds"][0], &case["rounds"][1]];
        let client = AuthClient::new(
            get_string(&case["appId"]),
            Secret::new(get_string(&case["secret"])),
            Mechanism::Sasl,
        )
        .with_fixed_entropy(decode_nonce(&second["requestToken"], "cnonce"));
        let (stream, mut peer) =
            run_bootstrap(client, &encode_replies(&[&first["reply"], &second["reply"]])).await;
        stream.unwrap();
        assert_eq!(read_body(&mut peer).await, decode_hex(&first["request"]));
        assert_eq!(read_body(&mut peer).await, decode_hex(&second["request"]));
    }
}

#[tokio::test]
async fn sasl_server_reproduces_the_vectors_and_rejects_sasl_encryption() {
    for case in load_auth_cases("sasl") {
        let [first, second] = [&case["rounds"][0], &case["rounds"][1]];
        let server = AuthServer::new(Secret::new(get_string(&case["secret"])), Mechanism::Sasl)
            .with_fixed_entropy(decode_nonce(&first["replyToken"], "nonce"));
        let (stream, mut peer) =
            run_bootstrap(server, &encode_requests(&[&first["request"], &second["request"]])).await;
        if case["qop"] != "auth" {
            assert_error_contains(stream.map(drop), "use spark.network.crypto.enabled");
            continue;
        }
        stream.unwrap();
        let challenge = String::from_utf8(read_body(&mut peer).await).unwrap();
        let actual = parse_directives(&challenge);
        let expected = parse_directives(get_string(&first["replyToken"]));
        assert_eq!(actual["qop"], "auth");
        for name in ["realm", "nonce", "charset", "algorithm"] {
            assert_eq!(actual[name], expected[name]);
        }
        assert_eq!(read_body(&mut peer).await, decode_hex(&second["reply"]));
    }
}

fn get_mechanism(case: &Value) -> Mechanism {
    let version = if case["version"] == 1 { EngineVersion::V1 } else { EngineVersion::V2 };
    create_key_exchange(version, if case["cipher"] == "GCM" { Cipher::Gcm } else { Cipher::Ctr })
}

/// Runs the handshake of the recorded client. The peer then sends `wire`.
async fn connect_recorded_client(case: &Value, wire: &[u8]) -> (Box<dyn ByteStream>, DuplexStream) {
    let challenge = decode_hex(&case["challenge"]);
    let mut fields = FieldReader::new(&challenge[1..]);
    let [_, salt, encrypted_key] = [(); 3].map(|()| fields.bytes().unwrap());
    let client = AuthClient::new(
        get_string(&case["appId"]),
        Secret::new(get_string(&case["secret"])),
        get_mechanism(case),
    )
    .with_fixed_entropy([&decode_hex(&case["clientPrivateKey"]), salt, &encrypted_key[..12]].concat());
    let (stream, mut peer) =
        run_bootstrap(client, &[&encode_replies(&[&case["response"]]), wire].concat()).await;
    assert_eq!(read_body(&mut peer).await, challenge);
    (stream.unwrap(), peer)
}

fn read_plaintext(files: &Value) -> Vec<u8> {
    files.as_array().unwrap().iter().flat_map(read_file).collect()
}

async fn read_all(mut stream: impl ByteStream) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).await.map(|_| bytes)
}

#[tokio::test]
async fn key_exchange_client_reproduces_the_vectors() {
    for case in load_auth_cases("authEngine") {
        let (mut stream, peer) = connect_recorded_client(&case, &read_file(&case["serverWire"])).await;
        stream.write_all(&read_plaintext(&case["clientPlain"])).await.unwrap();
        assert_eq!(read_all(stream).await.unwrap(), read_plaintext(&case["serverPlain"]));
        if case["cipher"] == "CTR" {
            assert_eq!(read_all(peer).await.unwrap(), read_file(&case["clientWire"]));
        } else {
            // Our salts differ from Spark's. Its GCM has one key for both directions, so read its client too.
            let (stream, _peer) = connect_recorded_client(&case, &read_file(&case["clientWire"])).await;
            assert_eq!(read_all(stream).await.unwrap(), read_plaintext(&case["clientPlain"]));
        }
    }
}

#[tokio::test]
async fn key_exchange_server_accepts_the_vectors_only_with_their_secret() {
    for case in load_auth_cases("authEngine") {
        let script = encode_requests(&[&case["challenge"]]);
        let server = |secret: &str| AuthServer::new(Secret::new(secret), get_mechanism(&case));
        run_bootstrap(server(get_string(&case["secret"])), &script).await.0.unwrap();
        assert_error_contains(run_bootstrap(server("another"), &script).await.0.map(drop), "wrong secret");
    }
}

#[tokio::test]
async fn gcm_vectors_sent_twice_are_detected_as_a_replay() {
    for case in load_auth_cases("authEngine").iter().filter(|case| case["cipher"] == "GCM") {
        let (stream, _peer) = connect_recorded_client(case, &read_file(&case["serverWire"]).repeat(2)).await;
        assert_error_contains(read_all(stream).await, "was replayed");
    }
}
