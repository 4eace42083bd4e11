//! The errors of a block fetch, and the recovery action for each.

use std::io;

use croupier_blockstore::{BlockId, CorruptionCause};
use croupier_transport::protocol::DecodeError;
use croupier_transport::{Cause, Failure};

use crate::location::Location;

/// A block could not be fetched. Its id names the shuffle, the map and the partition.
#[derive(Debug, thiserror::Error)]
#[error("cannot fetch {block} from {location}: {kind}")]
#[non_exhaustive]
pub struct FetchError {
    /// The id of the block.
    pub block: BlockId,
    /// The location that it was requested from.
    pub location: Location,
    /// The reason for the failure.
    pub kind: FetchErrorKind,
}

/// The reason why a block could not be fetched.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FetchErrorKind {
    /// The transfer failed after any retries, or the server cannot provide the block.
    #[error(transparent)]
    Transfer(Cause),
    /// The server rejects this client's requests regardless of their blocks: for example, the client is
    /// not authenticated, or its application is not authorized.
    #[error(transparent)]
    Rejected(Cause),
    /// The local executor's own files could not be read.
    #[error(transparent)]
    Local(Failure),
    /// The block was empty, although its size hint is not zero.
    #[error("the block is empty, but about {size_hint} bytes were expected")]
    Empty {
        /// The size that the map reported.
        size_hint: u64,
    },
    /// The block failed verification or decoding.
    #[error("the block is corrupt ({problem}); {cause}")]
    Corrupt {
        /// The reader's error.
        problem: Box<dyn std::error::Error + Send + Sync>,
        /// Where the corruption occurred.
        cause: CorruptionCause,
    },
    /// The block belongs to another executor, and its location has no server or the fetcher has no client.
    #[error("the block is not local, and its location has no server or the fetcher has no client")]
    Unreachable,
}

/// The action that a scheduler should take for a [`FetchError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Remedy {
    /// The map output is probably intact. Run the reading task again, perhaps on another executor.
    Retry,
    /// The map output is missing or corrupt. Run the map again.
    RunMapAgain,
    /// Running either task again gives the same error, as with a wrong secret, certificate, codec or key.
    /// Stop, and report the error.
    FailJob,
}

impl FetchError {
    /// Returns the action that recovers from this error, or [`Remedy::FailJob`] if there is none.
    ///
    /// Connection errors return [`Remedy::Retry`]. The caller sets the retry limit, then calls
    /// `remove_executor`. Limit the reruns of a map too: without checksums, a wrong codec or key cannot be
    /// distinguished from corruption on disk.
    pub fn remedy(&self) -> Remedy {
        match &self.kind {
            FetchErrorKind::Transfer(cause) => get_transfer_remedy(cause),
            FetchErrorKind::Rejected(_) | FetchErrorKind::Unreachable => Remedy::FailJob,
            // A transient failure, such as having no file descriptors left.
            FetchErrorKind::Local(Failure::Disconnect(_)) => Remedy::Retry,
            FetchErrorKind::Local(_) | FetchErrorKind::Empty { .. } => Remedy::RunMapAgain,
            FetchErrorKind::Corrupt { problem, cause } => {
                get_corruption_remedy(*cause, problem.downcast_ref())
            }
        }
    }
}

fn get_transfer_remedy(cause: &Cause) -> Remedy {
    match cause {
        Cause::Refused(_) => Remedy::RunMapAgain,
        Cause::Status(_) if !cause.is_transient() => Remedy::RunMapAgain,
        Cause::Handshake(_) | Cause::TooLarge(_) | Cause::TooMany { .. } => Remedy::FailJob,
        Cause::Protocol(DecodeError::FrameLength(length)) if is_other_protocol(*length) => Remedy::FailJob,
        // A failed or garbled connection, the reader's own disk, or the shutdown of its runtime.
        _ => Remedy::Retry,
    }
}

/// Whether `frame_length` is really the start of another protocol, such as TLS or HTTP. A valid length
/// begins with two zero bytes, and one corrupted byte does not change both.
fn is_other_protocol(frame_length: i64) -> bool {
    !frame_length.to_be_bytes()[..2].contains(&0)
}

/// `read_error` is the reader's error, if that is an I/O error.
fn get_corruption_remedy(cause: CorruptionCause, read_error: Option<&io::Error>) -> Remedy {
    match cause {
        CorruptionCause::Network => Remedy::Retry,
        CorruptionCause::Disk | CorruptionCause::Unknown | CorruptionCause::UnknownAlgorithm => {
            Remedy::RunMapAgain
        }
        CorruptionCause::ChecksumsAgree => match read_error {
            // A read of the intact block failed, and the diagnosis's read of it then succeeded.
            Some(error) if error.raw_os_error().is_some() => Remedy::Retry,
            Some(error) if error.get_ref().is_some_and(|inner| inner.is::<StatusMismatch>()) => {
                Remedy::RunMapAgain
            }
            _ => Remedy::FailJob,
        },
    }
}

/// A block's length or checksum differs from its map status.
///
/// If the block still matches its checksum file, another attempt has replaced the output and the status
/// is stale. Unlike a decoding error in an intact block, that is repaired by running the map again.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct StatusMismatch(String);

/// Creates the error for a block whose length or checksum differs from its map status.
pub(crate) fn status_mismatch(description: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, StatusMismatch(description))
}
