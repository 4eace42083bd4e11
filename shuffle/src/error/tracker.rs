//! Errors of the map output tracker.

use croupier_transport::{PeerAddr, TransportError};

/// The error of a [`MapOutputTracker`](crate::MapOutputTracker) operation.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TrackerError {
    /// A map has not finished, or its output was removed. Run the map, then read again.
    #[error("map {map} of shuffle {shuffle} has no registered output")]
    MissingOutput {
        /// The shuffle id.
        shuffle: u32,
        /// The index of the first map without an output.
        /// [`missing_maps`](crate::MapOutputTracker::missing_maps) lists all of them.
        map: u32,
    },
    /// The request is invalid, or exceeds one of the tracker's limits.
    #[error("the tracker rejected the request: {0:?}")]
    Refused(String),
    /// The peer is not a tracker, or uses an incompatible protocol.
    #[error("{0} sent an invalid map output tracker response")]
    BadReply(PeerAddr),
    /// The RPC failed. Every operation is safe to retry.
    #[error("the request to the map output tracker failed")]
    Transport(#[from] TransportError),
}
