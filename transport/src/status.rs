//! Status codes, which let a caller handle an error without reading its text.

use std::{fmt, io};

use crate::peer_text::PeerText;

macro_rules! codes {
    ($($(#[$doc:meta])* $name:ident = $number:literal,)*) => {
        /// The class of an error. The names, numbers and meanings are gRPC's.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum Code {
            $($(#[$doc])* $name = $number,)*
        }

        /// A number that no code has becomes [`Code::Unknown`].
        impl From<u8> for Code {
            fn from(number: u8) -> Self {
                match number {
                    $($number => Self::$name,)*
                    _ => Self::Unknown,
                }
            }
        }
    };
}

codes! {
    /// The caller cancelled the request.
    Cancelled = 1,
    /// The failure has no code. Every failure that Spark sends is of this kind.
    Unknown = 2,
    /// The request is invalid in any state of the server.
    InvalidArgument = 3,
    /// The deadline expired. The request may have taken effect.
    DeadlineExceeded = 4,
    /// The requested entity does not exist.
    NotFound = 5,
    /// The entity to create exists.
    AlreadyExists = 6,
    /// The caller is not allowed to make this request.
    PermissionDenied = 7,
    /// A size limit, a quota or a disk's capacity is exceeded.
    ResourceExhausted = 8,
    /// The server is not in the state that the request requires.
    FailedPrecondition = 9,
    /// The operation was abandoned before it completed.
    Aborted = 10,
    /// An offset or an index is beyond the end.
    OutOfRange = 11,
    /// The peer does not support the method, or this type of request.
    Unimplemented = 12,
    /// An invariant is broken, as when a handler panics.
    Internal = 13,
    /// A transient failure, such as a lost connection. A retry may succeed.
    Unavailable = 14,
    /// Data is lost or corrupt.
    DataLoss = 15,
    /// The caller has no valid credentials.
    Unauthenticated = 16,
}

/// The codes that have an equivalent kind of I/O error. The first entry of a code is its canonical kind.
const IO_KINDS: [(io::ErrorKind, Code); 12] = [
    (io::ErrorKind::NotFound, Code::NotFound),
    (io::ErrorKind::AlreadyExists, Code::AlreadyExists),
    (io::ErrorKind::PermissionDenied, Code::PermissionDenied),
    (io::ErrorKind::InvalidInput, Code::InvalidArgument),
    (io::ErrorKind::TimedOut, Code::DeadlineExceeded),
    (io::ErrorKind::Unsupported, Code::Unimplemented),
    (io::ErrorKind::ConnectionAborted, Code::Unavailable),
    (io::ErrorKind::ConnectionRefused, Code::Unavailable),
    (io::ErrorKind::ConnectionReset, Code::Unavailable),
    (io::ErrorKind::QuotaExceeded, Code::ResourceExhausted),
    (io::ErrorKind::StorageFull, Code::ResourceExhausted),
    (io::ErrorKind::OutOfMemory, Code::ResourceExhausted),
];

impl From<io::ErrorKind> for Code {
    fn from(kind: io::ErrorKind) -> Self {
        IO_KINDS.iter().find(|entry| entry.0 == kind).map_or(Self::Internal, |entry| entry.1)
    }
}

/// An error with a [`Code`] and a message. It converts to and from [`io::Error`] without loss.
///
/// ```
/// use croupier_transport::{Code, Status};
///
/// let status = Status::from(std::fs::read("/no/such/file").unwrap_err());
/// assert_eq!(status.code(), Code::NotFound);
/// assert_eq!(Status::from(std::io::Error::from(status.clone())), status);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Status {
    code: Code,
    message: Box<str>,
}

impl Status {
    /// Creates a status of `code`, with the text `message`.
    pub fn new(code: Code, message: impl fmt::Display) -> Self {
        Self { code, message: message.to_string().into() }
    }

    /// The code.
    pub fn code(&self) -> Code {
        self.code
    }

    /// The text, unescaped. It may be a peer's.
    pub fn message(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.code, PeerText(&self.message))
    }
}

impl std::error::Error for Status {}

impl From<io::Error> for Status {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|error: io::Error| Self::new(error.kind().into(), error))
    }
}

impl From<Status> for io::Error {
    fn from(status: Status) -> Self {
        let entry = IO_KINDS.iter().find(|entry| entry.1 == status.code);
        Self::new(entry.map_or(io::ErrorKind::Other, |entry| entry.0), status)
    }
}
