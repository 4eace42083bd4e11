//! This crate's error, and the conversion of croupier's errors to those that Ballista's scheduler acts on.

use std::error::Error;
use std::io;
use std::net::SocketAddr;

use croupier_shuffle::ShuffleError;
use datafusion::error::DataFusionError;

/// Why [`install`](crate::install) failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum InstallError {
    /// The bind host is not an IP address.
    #[error("the bind host {0:?} is not an IP address")]
    BindHost(String),
    /// The block server would be reachable from other hosts without a secret.
    #[error(
        "the block server would listen on {0} without authentication: pass --shuffle-secret-file, \
         --allow-unauthenticated, or a loopback --bind-host"
    )]
    Unauthenticated(SocketAddr),
    /// The block server could not bind its address.
    #[error("cannot listen on {address}: {cause}")]
    Listen {
        /// The bind host and the shuffle port.
        address: SocketAddr,
        /// The system's error.
        cause: io::Error,
    },
    /// No work directory is configured, and a temporary one could not be created.
    #[error("cannot create a temporary work directory: {0}")]
    TemporaryDirectory(io::Error),
    /// The work directory is unusable, or the executor id is too long.
    #[error("{}", format_error_chain(.0))]
    Shuffle(ShuffleError),
    /// The configuration already has an execution engine or a Flight service.
    #[error("the executor already overrides its execution engine or its Flight service")]
    AlreadyOverridden,
}

/// Converts `error`, which names no map output. The scheduler retries a task after an I/O error, and fails
/// its job after any other.
pub(crate) fn convert_error(error: ShuffleError) -> DataFusionError {
    let message = format_error_chain(&error);
    match error {
        ShuffleError::Disk(_) | ShuffleError::Cancelled => {
            DataFusionError::IoError(io::Error::other(message))
        }
        ShuffleError::Memory(_) => DataFusionError::ResourcesExhausted(message),
        _ => DataFusionError::Execution(message),
    }
}

/// Joins the messages of `error` and its sources, because Ballista relays only one string.
pub(crate) fn format_error_chain(error: &dyn Error) -> String {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
