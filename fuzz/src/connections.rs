//! A server's connection: the negotiation, calls, fetches and transfers, in any order.

use std::time::Duration;

use bytes::Bytes;
use croupier_transport::protocol::ChunkId;
use croupier_transport::protocol::extension::ExtensionMessage;
use croupier_transport::{
    Failure, ManagedBuffer, Placement, Reply, Request, Response, RpcHandler, StreamManager, TransportContext,
};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use super::scripted_peer::RUNTIME;

/// Long enough to be sent as a transfer.
static LARGE_BODY: [u8; 1 << 21] = [0; 1 << 21];

/// Selects an immediate, a large or a pending reply by a number from the request.
struct Handler;

fn create_reply<T: Send + 'static>(selector: usize, small: T, large: T) -> Reply<T> {
    match selector % 3 {
        0 => Reply::ok(small),
        1 => Reply::ok(large),
        _ => Reply::later(async {
            tokio::task::yield_now().await;
            Ok(small)
        }),
    }
}

impl RpcHandler for Handler {
    fn receive(&mut self, request: Bytes) -> Reply<Bytes> {
        create_reply(request.len(), request, Bytes::from_static(&LARGE_BODY))
    }

    fn receive_call(&mut self, request: Request) -> Reply<Response> {
        create_reply(request.method.len(), Response::new(request.body), Response::new(&LARGE_BODY[..]))
    }

    fn accept_upload(&mut self, _: &Bytes, len: u64) -> Result<Placement, Failure> {
        Ok(if len < 1 << 22 { Placement::Memory } else { Placement::Discard })
    }

    fn stream_manager(&mut self) -> Option<&mut dyn StreamManager> {
        Some(self)
    }
}

impl StreamManager for Handler {
    fn chunk(&mut self, chunk: ChunkId) -> Reply<ManagedBuffer> {
        create_reply(chunk.index as usize, "chunk".into(), LARGE_BODY[..].into())
    }

    fn open_stream(&mut self, name: &str) -> Reply<ManagedBuffer> {
        create_reply(name.len(), "stream".into(), LARGE_BODY[..].into())
    }
}

/// Sends `input` to a server after a `Hello`, and disconnects. Checks that the connection ends and frees its memory.
pub fn check(input: &[u8]) {
    let mut wire = Vec::new();
    ExtensionMessage::Hello { max_requests: 8, max_request_bytes: 1 << 20 }.encode(&mut wire);
    wire.extend_from_slice(input);
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    let run = async {
        let context = TransportContext::default();
        let server = context.server().bind_unix(&path, |_| Handler).await.unwrap();
        let mut peer = UnixStream::connect(&path).await.unwrap();
        for chunk in wire.chunks(256) {
            // The server closes the connection at the first violation.
            let _ = peer.write_all(chunk).await;
            tokio::task::yield_now().await;
        }
        drop(peer);
        while context.metrics().connections_opened == 0 || context.metrics().connections_active > 0 {
            tokio::task::yield_now().await;
        }
        assert_eq!((server.monitor().memory_used(), context.metrics().handler_panics), (0, 0));
    };
    RUNTIME.block_on(async { tokio::time::timeout(Duration::from_secs(60), run).await }).unwrap();
}
