//! Block messages and the server's handling of them, block ids, file names and stream names.

use std::sync::LazyLock;

use bytes::Bytes;
use croupier_blockstore::files::FileName;
use croupier_blockstore::message::BlockMessage;
use croupier_blockstore::{BlockId, BlockServer, Blocks};
use croupier_transport::{ManagedBuffer, Reply, RpcHandler, TransportClient, TransportContext};

use super::scripted_peer::RUNTIME;

/// Creating a handler requires a connection, although the inputs are passed to the handler directly.
pub(crate) static CONNECTION: LazyLock<TransportClient> = LazyLock::new(|| {
    RUNTIME.block_on(async {
        let context = TransportContext::default();
        let server = BlockServer::new(EmptyBlocks).bind(context.server(), "127.0.0.1:0").await.unwrap();
        context.client_factory().connect(&server.peer_addr()).await.unwrap()
    })
});

#[derive(Clone)]
struct EmptyBlocks;

impl Blocks for EmptyBlocks {
    fn block(&self, _: BlockId) -> Reply<ManagedBuffer> {
        Reply::ok(ManagedBuffer::default())
    }
}

/// Checks that decoded messages round-trip, that each name has one canonical form, and that a handler leaks no stream.
pub fn check(input: &[u8]) {
    if let Ok(message) = BlockMessage::decode(input) {
        assert_eq!(BlockMessage::decode(&message.encode()), Ok(message));
    }
    let text = String::from_utf8_lossy(input);
    if let Ok(id) = text.parse::<BlockId>() {
        assert_eq!(id.to_string(), text);
    }
    if let Ok(name) = text.parse::<FileName>() {
        assert_eq!(name.to_string(), text);
    }

    let server = BlockServer::new(EmptyBlocks);
    let mut handler = server.handler(&CONNECTION);
    let reply = handler.receive(Bytes::copy_from_slice(input));
    let streams = handler.stream_manager().unwrap();
    drop(streams.open_stream(&text));
    if let Reply::Now(Ok(reply)) = reply
        && let Ok(BlockMessage::StreamHandle { stream_id, num_chunks }) = BlockMessage::decode(&reply)
    {
        for index in -1..=num_chunks {
            let is_served = matches!(streams.open_stream(&format!("{stream_id}_{index}")), Reply::Now(Ok(_)));
            assert!(!is_served || (0..num_chunks).contains(&index));
        }
    }
    drop(handler);
    assert_eq!((server.metrics().open_streams, server.metrics().open_ids), (0, 0));
}
