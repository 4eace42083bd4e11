//! Runs a bootstrap in memory, against a peer that sends a fixed sequence of bytes.

use std::sync::LazyLock;

use croupier_transport::{Bootstrap, ByteStream, Handshake};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::runtime::{Builder, Runtime};

pub(crate) static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_all().build().unwrap());

/// The outcome of running a bootstrap against a scripted peer.
pub(crate) struct ScriptedHandshake {
    /// The resulting stream, if the bootstrap succeeded.
    pub(crate) stream: Option<Box<dyn ByteStream>>,
    peer: DuplexStream,
}

impl ScriptedHandshake {
    pub(crate) async fn run(bootstrap: &dyn Bootstrap, peer_bytes: &[u8]) -> Self {
        let (local, mut peer) = tokio::io::duplex(usize::MAX);
        peer.write_all(peer_bytes).await.unwrap();
        peer.shutdown().await.unwrap();
        let mut stream = None;
        if let Ok(handshake) = bootstrap.run(Handshake::over(local, "peer:1".parse().unwrap())).await {
            let extract_stream = async |layered| {
                stream = Some(layered);
                Ok(tokio::io::empty())
            };
            handshake.layer(extract_stream).await.unwrap();
        }
        Self { stream, peer }
    }

    /// Closes the connection, and returns every byte that was sent to the peer.
    pub(crate) async fn into_sent_bytes(mut self) -> Vec<u8> {
        drop(self.stream);
        let mut wire = Vec::new();
        self.peer.read_to_end(&mut wire).await.unwrap();
        wire
    }
}
