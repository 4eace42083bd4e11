//! A service that uses only the transport: an RPC lists files, and a stream sends one by `sendfile`.

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::Arc;

use bytes::Bytes;
use croupier_transport::{ManagedBuffer, Reply, RpcHandler, StreamManager, TransportContext};

/// Files by name. A name from a peer is used only as a key, never as a path.
#[derive(Clone)]
struct Files(Arc<BTreeMap<String, ManagedBuffer>>);

impl RpcHandler for Files {
    fn receive(&mut self, request: Bytes) -> Reply<Bytes> {
        match &request[..] {
            b"list" => Reply::ok(self.0.keys().cloned().collect::<Vec<_>>().join("\n")),
            _ => Reply::refuse("the only request is `list`"),
        }
    }

    fn stream_manager(&mut self) -> Option<&mut dyn StreamManager> {
        Some(self)
    }
}

impl StreamManager for Files {
    fn open_stream(&mut self, name: &str) -> Reply<ManagedBuffer> {
        self.0.get(name).cloned().map_or_else(|| Reply::refuse("there is no such file"), Reply::ok)
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let program = ManagedBuffer::open(std::env::current_exe()?)?;
    let files = Files(Arc::new([("greeting".into(), "hello".into()), ("program".into(), program)].into()));
    let context = TransportContext::default();
    let server = context.server().bind("127.0.0.1:0", move |_| files.clone()).await?;

    let client = context.client_factory().client(&server.peer_addr()).await?;
    for name in str::from_utf8(&client.send_rpc("list").await?)?.lines() {
        println!("{name}: {} bytes", client.fetch_stream(name).await?.len());
    }
    println!("missing: {}", client.fetch_stream("missing").await.unwrap_err().cause);
    println!("{} bytes were sent by sendfile", context.metrics().bytes_sendfile);
    Ok(())
}
