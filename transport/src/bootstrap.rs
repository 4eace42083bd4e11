//! The hook that runs on a connection before its first request.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use bytes::{Bytes, BytesMut};
use futures::future::BoxFuture;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::address::PeerAddr;
use crate::error::Cause;
use crate::protocol::{DecodeError, Frame, FrameCodec, Header, Message};
use crate::raw_socket::RawSocket;
use crate::socket::{ByteStream, Socket};

/// The largest frame that a peer may send before it has authenticated.
const MAX_FRAME_LEN: usize = 16 << 10;
/// The length of an RPC frame's header.
const RPC_HEADER_LEN: usize = 21;
/// How long a rejected peer has to read the reason.
const LINGER_TIMEOUT: Duration = Duration::from_secs(1);

/// One step of setting up a connection, such as TLS or authentication. Steps run in the order added.
///
/// ```
/// use croupier_transport::{Bootstrap, Cause, Handshake};
/// use futures::future::BoxFuture;
///
/// /// Reads a name from each client.
/// #[derive(Debug)]
/// struct ReadName;
///
/// impl Bootstrap for ReadName {
///     fn run(&self, mut handshake: Handshake) -> BoxFuture<'_, Result<Handshake, Cause>> {
///         Box::pin(async move {
///             let name = handshake.next_call().await?;
///             handshake.set_identity(&String::from_utf8_lossy(&name));
///             handshake.answer("welcome").await?;
///             Ok(handshake)
///         })
///     }
/// }
/// ```
pub trait Bootstrap: fmt::Debug + Send + Sync + 'static {
    /// Runs the step on `handshake`. The future is dropped if the handshake times out.
    ///
    /// # Errors
    /// An error closes the connection.
    fn run(&self, handshake: Handshake) -> BoxFuture<'_, Result<Handshake, Cause>>;

    /// Whether the step rejects unknown peers. A server needs such a step to listen beyond loopback.
    fn authenticates(&self) -> bool {
        false
    }
}

/// A connection that is being set up: one small RPC at a time. None of its futures is cancel-safe.
#[derive(Debug)]
pub struct Handshake {
    pub(crate) socket: Socket,
    pub(crate) peer: PeerAddr,
    pub(crate) identity: Option<Arc<str>>,
    /// The id of the RPC in progress.
    request_id: i64,
}

impl Handshake {
    pub(crate) async fn run(
        stream: RawSocket,
        peer: PeerAddr,
        bootstraps: &[Arc<dyn Bootstrap>],
    ) -> Result<Self, Cause> {
        let mut handshake = Self { socket: Socket::Plain(stream), peer, identity: None, request_id: 0 };
        for bootstrap in bootstraps {
            handshake = bootstrap.run(handshake).await?;
        }
        Ok(handshake)
    }

    /// A handshake over `stream`, so that a step can be run without a socket. For tests only.
    #[cfg(feature = "fault-injection")]
    #[doc(hidden)]
    pub fn over(stream: impl ByteStream, peer: PeerAddr) -> Self {
        Self { socket: Socket::Layered(Box::new(stream)), peer, identity: None, request_id: 0 }
    }

    /// The peer's address.
    pub fn peer(&self) -> &PeerAddr {
        &self.peer
    }

    /// Records the peer's `identity`, for [`TransportClient::identity`](crate::TransportClient::identity).
    pub fn set_identity(&mut self, identity: &str) {
        self.identity = Some(identity.into());
    }

    /// Sends `request` as an RPC and returns the response.
    ///
    /// # Errors
    /// [`Cause::Refused`] for a failure response, [`Cause::Protocol`] for any other frame, or an I/O error.
    pub async fn call(&mut self, request: impl Into<Bytes>) -> Result<Bytes, Cause> {
        self.request_id = self.request_id.wrapping_add(1);
        self.send_frame(Frame::new(Message::RpcRequest { request_id: self.request_id }, request)).await?;
        let Frame { message, body } = self.receive_frame().await?;
        match message {
            Message::RpcResponse { request_id } if request_id == self.request_id => Ok(body),
            Message::RpcFailure { request_id, error } if request_id == self.request_id => {
                Err(Cause::Refused(error))
            }
            _ => {
                Err(DecodeError::Invalid("expected the response to a handshake RPC, received another frame")
                    .into())
            }
        }
    }

    /// Returns the body of the peer's next RPC. Respond with [`answer`](Self::answer) or [`refuse`](Self::refuse).
    ///
    /// # Errors
    /// [`Cause::Handshake`] if the next frame is not an RPC, [`Cause::Protocol`] if it is invalid, or an I/O error.
    pub async fn next_call(&mut self) -> Result<Bytes, Cause> {
        let Frame { message: Message::RpcRequest { request_id }, body } = self.receive_frame().await? else {
            return Err(Cause::Handshake("the peer sent a request before it authenticated".to_owned()));
        };
        self.request_id = request_id;
        Ok(body)
    }

    /// Responds to the peer's last RPC with `reply`.
    ///
    /// # Errors
    /// If the connection fails.
    pub async fn answer(&mut self, reply: impl Into<Bytes>) -> Result<(), Cause> {
        self.send_frame(Frame::new(Message::RpcResponse { request_id: self.request_id }, reply)).await
    }

    /// Responds to the peer's last RPC with a failure whose text is `reason`.
    ///
    /// # Errors
    /// If the connection fails.
    pub async fn refuse(&mut self, reason: &str) -> Result<(), Cause> {
        let message = Message::RpcFailure { request_id: self.request_id, error: reason.to_owned() };
        self.send_frame(Frame::new(message, Bytes::new())).await
    }

    /// Fails the peer's last RPC with `reason` and closes the connection. Returns the error for the step to return.
    pub async fn reject(&mut self, reason: &str) -> Cause {
        let shutdown = async {
            self.refuse(reason).await?;
            // Closing with unread input resets the connection, which can discard the failure response.
            self.socket.stream().shutdown().await?;
            Ok::<_, Cause>(tokio::io::copy(self.socket.stream(), &mut tokio::io::sink()).await?)
        };
        // The peer is rejected whether or not it receives the reason.
        let _ = tokio::time::timeout(LINGER_TIMEOUT, shutdown).await;
        Cause::Handshake(reason.to_owned())
    }

    /// Passes all later bytes through the layer that `wrap` returns, such as a cipher. Files are then copied, in
    /// constant memory.
    ///
    /// The layer may buffer written bytes until it is flushed.
    ///
    /// # Errors
    /// The error of `wrap`.
    pub async fn layer<S: ByteStream, F: Future<Output = io::Result<S>>>(
        self,
        wrap: impl FnOnce(Box<dyn ByteStream>) -> F,
    ) -> io::Result<Self> {
        let layered = wrap(self.socket.into_stream()).await?;
        Ok(Self { socket: Socket::Layered(Box::new(layered)), ..self })
    }

    async fn send_frame(&mut self, frame: Frame) -> Result<(), Cause> {
        self.socket.stream().write_all(&frame.to_vec()).await?;
        Ok(self.socket.stream().flush().await?)
    }

    /// Reads exactly one frame, because the bytes after it may belong to a layer.
    async fn receive_frame(&mut self) -> Result<Frame, Cause> {
        let codec = FrameCodec::new(MAX_FRAME_LEN);
        let frame_len = self.socket.stream().read_u64().await?;
        let mut wire = BytesMut::from(&frame_len.to_be_bytes()[..]);
        // The codec reports the likely cause of an invalid length.
        codec.decode_frame(&mut wire)?;
        if let Err(error) = DecodeError::check_limit("handshake frame length", frame_len, MAX_FRAME_LEN) {
            // A client with no secret may start with a long request, and should receive the reason.
            wire.resize(RPC_HEADER_LEN, 0);
            if let Ok(Ok(_)) =
                tokio::time::timeout(LINGER_TIMEOUT, self.socket.stream().read_exact(&mut wire[8..])).await
                && let Ok(Some((Header { message: Message::RpcRequest { request_id }, .. }, _))) =
                    Header::decode(&wire)
            {
                self.request_id = request_id;
                self.reject(&format!("authentication must come first (spark.authenticate): {error}")).await;
            }
            return Err(error.into());
        }
        wire.resize(frame_len as usize, 0);
        self.socket.stream().read_exact(&mut wire[8..]).await?;
        codec
            .decode_frame(&mut wire)?
            .ok_or(DecodeError::Invalid("received a stream during the handshake").into())
    }
}
