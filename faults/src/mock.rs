//! A server and a connection that a test drives frame by frame.

use std::net::SocketAddr;

use bytes::Bytes;
use croupier_transport::PeerAddr;
use croupier_transport::protocol::extension::PROBE_STREAM_NAME;
use croupier_transport::protocol::{Frame, FrameCodec, Message};
use futures::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::codec::FramedRead;

const MAX_BODY_LEN: usize = 256 << 20;

/// A listener on loopback. It accepts, reads and writes only when the test calls it.
///
/// ```
/// use croupier_faults::MockServer;
/// use croupier_transport::{Cause, TransportContext};
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let server = MockServer::start().await;
/// let client = TransportContext::default().client_factory().connect(&server.peer_addr()).await?;
/// let disconnect = async { drop(server.accept().await.receive_rpc().await) };
///
/// let (reply, ()) = tokio::join!(client.send_rpc("request"), disconnect);
/// assert!(matches!(reply.unwrap_err().cause, Cause::Closed));
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct MockServer(TcpListener);

impl MockServer {
    /// Listens on a free port. Clients can connect before [`accept`](Self::accept) is called.
    ///
    /// # Panics
    /// If no port can be bound.
    pub async fn start() -> Self {
        Self(TcpListener::bind("127.0.0.1:0").await.expect("cannot bind a loopback port"))
    }

    /// The listener's address.
    ///
    /// # Panics
    /// If `getsockname` fails.
    pub fn peer_addr(&self) -> PeerAddr {
        self.0.local_addr().expect("cannot get the listener's address").into()
    }

    /// Returns the next connection. Cancel-safe.
    ///
    /// # Panics
    /// If accepting fails.
    pub async fn accept(&self) -> MockPeer {
        MockPeer::new(self.0.accept().await.expect("cannot accept a connection").0)
    }
}

/// One end of a connection, which sends and receives single frames. Dropping it closes the connection.
///
/// Receiving is cancel-safe; sending is not.
#[derive(Debug)]
pub struct MockPeer(FramedRead<TcpStream, FrameCodec>);

impl MockPeer {
    /// Connects to `server` as a client.
    ///
    /// # Panics
    /// If connecting fails.
    pub async fn connect(server: SocketAddr) -> Self {
        Self::new(TcpStream::connect(server).await.expect("cannot connect to the server"))
    }

    fn new(stream: TcpStream) -> Self {
        stream.set_nodelay(true).expect("cannot set TCP_NODELAY");
        Self(FramedRead::new(stream, FrameCodec::new(MAX_BODY_LEN)))
    }

    /// Returns the next frame, or `None` after the end of the stream, an I/O error or an invalid frame.
    ///
    /// A mock speaks only Spark's protocol, so it rejects a probe for croupier's extensions, and does not return it.
    pub async fn receive(&mut self) -> Option<Frame> {
        loop {
            match self.0.next().await?.ok()? {
                Frame { message: Message::StreamRequest { stream_id }, .. }
                    if stream_id == PROBE_STREAM_NAME =>
                {
                    self.send(Message::StreamFailure { stream_id, error: "unknown stream".to_owned() }, "")
                        .await;
                }
                frame => return Some(frame),
            }
        }
    }

    /// Returns the request id and the body of the next frame.
    ///
    /// # Panics
    /// If the connection ends, or the frame is not an `RpcRequest`.
    pub async fn receive_rpc(&mut self) -> (i64, Bytes) {
        match self.receive().await {
            Some(Frame { message: Message::RpcRequest { request_id }, body }) => (request_id, body),
            other => panic!("expected an RpcRequest, received {other:?}"),
        }
    }

    /// Sends a frame of `message` and `body`. Returns false if the write fails, as when the peer has disconnected.
    pub async fn send(&mut self, message: Message, body: impl Into<Bytes>) -> bool {
        self.send_bytes(&Frame::new(message, body).to_vec()).await
    }

    /// Sends `bytes`, which may be a partial or invalid frame. Returns false if the write fails.
    pub async fn send_bytes(&mut self, bytes: &[u8]) -> bool {
        self.0.get_mut().write_all(bytes).await.is_ok()
    }
}
