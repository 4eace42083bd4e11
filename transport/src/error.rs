use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::address::PeerAddr;
use crate::disk::DiskError;
use crate::peer_text::PeerText;
use crate::protocol::DecodeError;
use crate::status::{Code, Status};

/// The start of this server's failure text for a chunk that exceeds Spark's 2 GiB limit on a frame.
pub const CHUNK_TOO_LARGE: &str = "the chunk is too large for one frame; ask for it as a stream";

/// A request or a connection failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{peer}: {cause}")]
pub struct TransportError {
    /// The peer's address.
    pub peer: PeerAddr,
    /// The reason for the failure.
    pub cause: Cause,
}

impl TransportError {
    /// The status code of the cause.
    pub fn code(&self) -> Code {
        self.cause.code()
    }
}

/// Keeps the code, so that a handler can pass on the error of a call that it made.
impl From<TransportError> for Status {
    fn from(error: TransportError) -> Self {
        match error.cause {
            Cause::Status(status) => status,
            _ => Self::new(error.code(), error),
        }
    }
}

/// The reason that a request or a connection failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// The peer could not be reached.
    #[error("cannot connect: {0}")]
    Connect(Arc<io::Error>),
    /// The connection ended before the response arrived.
    #[error("the connection closed")]
    Closed,
    /// An I/O operation on the connection failed.
    #[error("the connection failed: {0}")]
    Io(Arc<io::Error>),
    /// A timeout expired.
    #[error("timed out after {0:?} without progress")]
    TimedOut(Duration),
    /// The peer violated the protocol.
    #[error(transparent)]
    Protocol(#[from] DecodeError),
    /// The peer responded with a failure. The text is the peer's; Spark sends a stack trace.
    #[error("refused: {}", PeerText(.0.lines().next().unwrap_or_default()))]
    Refused(String),
    /// The peer responded with a failure that has a status code. Only croupier sends these.
    #[error(transparent)]
    Status(Status),
    /// The timeout of this call, from [`with_timeout`](crate::TransportClient::with_timeout), expired.
    #[error("the deadline expired after {0:?}")]
    DeadlineExceeded(Duration),
    /// The request needs croupier's protocol extensions, and one end of the connection does not have them.
    #[error(
        "this request needs protocol_extensions at both ends; the peer may be Spark or an older croupier"
    )]
    Unsupported,
    /// Authentication or encryption setup failed.
    #[error("the handshake failed: {0}")]
    Handshake(String),
    /// A body of this length is too large for its type of request, or for its placement.
    #[error("a body of {0} bytes is too large for this kind of request")]
    TooLarge(u64),
    /// The metadata of a call exceeds its limits.
    #[error("metadata of {count} entries and {len} bytes exceeds the limit of 256 entries and 65536 bytes")]
    MetadataTooLarge {
        /// The number of entries.
        count: usize,
        /// The length of their keys and values, and of the method's name.
        len: usize,
    },
    /// One call requested too many chunks or streams.
    #[error("{count} chunks or streams in one call exceed the limit of {limit}")]
    TooMany {
        /// The number requested.
        count: usize,
        /// The maximum.
        limit: usize,
    },
    /// The same chunk was requested again before its response arrived.
    #[error("that chunk is already being fetched")]
    Duplicate,
    /// A local file could not be read or written.
    #[error("{}: {error}", PeerText(&path.to_string_lossy()))]
    Disk {
        /// The file, or the directory of a temporary one.
        path: PathBuf,
        /// The system's error.
        error: Arc<io::Error>,
    },
    /// This side's handler closed the connection.
    #[error("closed by this side: {0}")]
    Disconnected(String),
}

impl Cause {
    /// Whether the same request may succeed on a new connection.
    pub fn is_transient(&self) -> bool {
        self.code() == Code::Unavailable
    }

    /// The status code: the peer's, or the one that describes this side's failure. It is [`Code::Unavailable`]
    /// exactly if the cause [is transient](Self::is_transient).
    pub fn code(&self) -> Code {
        match self {
            Self::Connect(_) | Self::Closed | Self::Io(_) | Self::TimedOut(_) | Self::Protocol(_) => {
                Code::Unavailable
            }
            Self::Refused(_) => Code::Unknown,
            Self::Status(status) => status.code(),
            Self::DeadlineExceeded(_) => Code::DeadlineExceeded,
            Self::Unsupported => Code::Unimplemented,
            Self::Handshake(_) => Code::Unauthenticated,
            Self::TooLarge(_) | Self::MetadataTooLarge { .. } | Self::TooMany { .. } => {
                Code::ResourceExhausted
            }
            Self::Duplicate => Code::AlreadyExists,
            Self::Disk { error, .. } => match Code::from(error.kind()) {
                Code::Unavailable => Code::Internal,
                code => code,
            },
            Self::Disconnected(_) => Code::Aborted,
        }
    }

    /// Adds the address of `peer`.
    pub fn with_peer(self, peer: &PeerAddr) -> TransportError {
        TransportError { peer: peer.clone(), cause: self }
    }
}

impl From<DiskError> for Cause {
    fn from(error: DiskError) -> Self {
        Self::Disk { path: error.path().to_owned(), error: error.io_error().clone() }
    }
}

impl From<io::Error> for Cause {
    fn from(error: io::Error) -> Self {
        // A stream layer such as TLS reports a specific cause by wrapping it in an `io::Error`.
        match error.downcast::<Self>() {
            Ok(cause) => cause,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Self::Closed,
            Err(error) => Self::Io(error.into()),
        }
    }
}
