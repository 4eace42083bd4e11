//! Tests a custom service: its client must get the correct response wherever the connection is closed.
//! In a real project, `main` would be a `#[tokio::test]`.

use bytes::Bytes;
use croupier_faults::{Fault, Harm, Proxy};
use croupier_transport::{ClientFactory, PeerAddr, Reply, RpcHandler, TransportContext, TransportError};

/// The service under test.
struct UppercaseService;

impl RpcHandler for UppercaseService {
    fn receive(&mut self, request: Bytes) -> Reply<Bytes> {
        Reply::ok(request.to_ascii_uppercase())
    }
}

/// The service's client, which retries once after a transient error.
async fn request_uppercase(
    clients: &ClientFactory,
    peer: &PeerAddr,
    text: &'static str,
) -> Result<Bytes, TransportError> {
    let send_request = async || clients.client(peer).await?.send_rpc(text).await;
    match send_request().await {
        Err(error) if error.cause.is_transient() => send_request().await,
        result => result,
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // A 21-byte header and the 5-byte body.
    const FRAME_LEN: u64 = 26;
    let context = TransportContext::default();
    let server = context.server().bind("127.0.0.1:0", |_| UppercaseService).await?;
    for offset in 0..FRAME_LEN {
        for fault in [Fault::to_server(offset, Harm::Cut), Fault::to_client(offset, Harm::Cut)] {
            let proxy = Proxy::once(server.peer_addr(), fault).await;
            assert_eq!(
                request_uppercase(&context.client_factory(), &proxy.peer_addr(), "hello").await?,
                "HELLO"
            );
            assert_eq!(proxy.strikes(), 1);
        }
    }
    println!("the client recovered from a disconnection at each of {} offsets", 2 * FRAME_LEN);
    Ok(())
}
