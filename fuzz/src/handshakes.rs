//! SASL and the key exchange, as server and as client.

use croupier_transport::protocol::{Frame, Message, PutFields};
use croupier_transport::security::{AuthClient, AuthServer, KeyExchange, Mechanism, Secret};

use super::scripted_peer::{RUNTIME, ScriptedHandshake};

/// Checks that a peer without the secret fails, with `input` as its raw bytes, as a message and as a token.
pub fn check(input: &[u8]) {
    let secret = Secret::new("not in any recorded handshake");
    let exchange = Mechanism::KeyExchange(KeyExchange { sasl_fallback: true, ..KeyExchange::default() });
    let encode_request =
        |body: &[u8]| Frame::new(Message::RpcRequest { request_id: 1 }, body.to_vec()).to_vec();
    let encode_reply =
        |request_id, body: &[u8]| Frame::new(Message::RpcResponse { request_id }, body.to_vec()).to_vec();
    let encode_sasl_request = |token| {
        let mut body = vec![0xEA];
        body.put_str("app");
        body.put_counted(token);
        encode_request(&body)
    };

    RUNTIME.block_on(async {
        let server = AuthServer::new(secret.clone(), exchange).with_fixed_entropy(Vec::new());
        for wire in [
            input.to_vec(),
            encode_request(input).repeat(2),
            [encode_sasl_request(b""), encode_sasl_request(input)].concat(),
        ] {
            assert!(ScriptedHandshake::run(&server, &wire).await.stream.is_none());
        }
        for (mechanism, wire) in [
            (Mechanism::Sasl, input.to_vec()),
            (Mechanism::Sasl, [encode_reply(1, input), encode_reply(2, input)].concat()),
            (exchange, encode_reply(1, input)),
        ] {
            let client = AuthClient::new("app", secret.clone(), mechanism).with_fixed_entropy(Vec::new());
            assert!(ScriptedHandshake::run(&client, &wire).await.stream.is_none());
        }
    });
}
