//! The AES-GCM and AES-CTR streams.
//!
//! A fuzzer cannot forge a tag, so the input is a script: settings, frames to encrypt, and corruptions to apply.

use std::sync::LazyLock;

use croupier_transport::protocol::{FieldReader, Frame, Message};
use croupier_transport::security::{
    AuthClient, AuthServer, Cipher, EngineVersion, KeyExchange, Mechanism, Secret,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::scripted_peer::{RUNTIME, ScriptedHandshake};

const MAX_EDITS: usize = 8;

/// The client's request and the server's response in the key exchange, which are the same for all settings.
static EXCHANGE: LazyLock<(Vec<u8>, Vec<u8>)> = LazyLock::new(|| {
    RUNTIME.block_on(async {
        let (client, server) = create_bootstraps(KeyExchange::default());
        let request = ScriptedHandshake::run(&client, &[]).await.into_sent_bytes().await;
        let response = ScriptedHandshake::run(&server, &request).await.into_sent_bytes().await;
        (request, response)
    })
});

/// Checks that an intact stream decrypts completely, and a corrupted GCM stream only to a prefix of its plaintext.
pub fn check(input: &[u8]) {
    let Some((&[flags, write_len, read_len], script)) = input.split_first_chunk() else { return };
    let version = if flags & 1 == 0 { EngineVersion::V2 } else { EngineVersion::V1 };
    let cipher = if flags & 6 == 6 { Cipher::Ctr } else { Cipher::Gcm };
    let (client, server) = create_bootstraps(KeyExchange { version, cipher, sasl_fallback: false });
    let mut script = FieldReader::new(script);
    let frames = (0..flags >> 6).map_while(|request_id| {
        let body = vec![request_id; script.i32().ok()?.unsigned_abs() as usize % 70_000];
        Some(Frame::new(Message::RpcRequest { request_id: request_id.into() }, body).to_vec())
    });
    let plaintext = frames.collect::<Vec<_>>().concat();
    let (request, response) = &*EXCHANGE;

    RUNTIME.block_on(async {
        let mut sender = ScriptedHandshake::run(&client, response).await;
        for chunk in plaintext.chunks(21 + usize::from(write_len).pow(2) * 3) {
            sender.stream.as_mut().unwrap().write_all(chunk).await.unwrap();
        }
        sender.stream.as_mut().unwrap().flush().await.unwrap();
        let ciphertext = sender.into_sent_bytes().await.split_off(request.len());
        let wire = corrupt_bytes(ciphertext.clone(), script);

        let mut receiver = ScriptedHandshake::run(&server, &[request, &wire[..]].concat()).await;
        let mut decrypted = Vec::new();
        let mut chunk = vec![0; 16 + usize::from(read_len).pow(2)];
        while let Ok(len @ 1..) = receiver.stream.as_mut().unwrap().read(&mut chunk).await {
            decrypted.extend_from_slice(&chunk[..len]);
        }
        assert!(wire != ciphertext || decrypted == plaintext);
        assert!(cipher == Cipher::Ctr || plaintext.starts_with(&decrypted));
    });
}

fn create_bootstraps(settings: KeyExchange) -> (AuthClient, AuthServer) {
    let secret = Secret::new("secret");
    let mechanism = Mechanism::KeyExchange(settings);
    let client = AuthClient::new("app", secret.clone(), mechanism).with_fixed_entropy(vec![1; 60]);
    (client, AuthServer::new(secret, mechanism).with_fixed_entropy(vec![2; 60]))
}

fn corrupt_bytes(mut wire: Vec<u8>, mut script: FieldReader<'_>) -> Vec<u8> {
    for _ in 0..MAX_EDITS {
        let (Ok(edit), Ok(offset), Ok(operand)) = (script.u8(), script.i32(), script.i32()) else { break };
        let start = offset.unsigned_abs() as usize % (wire.len() + 1);
        let end = wire.len().min(start + operand.unsigned_abs() as usize % 80_000);
        match edit % 5 {
            0 => wire[start..].iter_mut().zip(operand.to_be_bytes()).for_each(|(byte, mask)| *byte ^= mask),
            1 => drop(wire.drain(start..end)),
            2 => wire.extend_from_within(start..end),
            3 => wire[start..].rotate_left(end - start),
            _ => drop(wire.splice(start..start, script.rest().iter().copied())),
        }
    }
    wire
}
