//! The public tracker, which applies each operation locally or sends it to a peer.

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, io};

use croupier_transport::{ClientFactory, PeerAddr, ServerBuilder, TransportServer};
use parking_lot::RwLock;
use tokio::net::ToSocketAddrs;

use super::handler::TrackerHandler;
use super::operations::{
    GetEpoch, ListMissingMaps, Operation, RegisterStatus, RemoveExecutor, RemoveOutput, RemoveShuffle,
};
use super::remote::RemoteTracker;
use super::state::TrackerState;
use super::status::MapStatus;
use crate::error::tracker::TrackerError;

/// Stores the [`MapStatus`] of every finished map. Cheap to clone.
///
/// One process owns the state and [serves](Self::serve) it. The others use a [`remote`](Self::remote) tracker,
/// which has the same methods. Their futures are safe to drop, but the operation may still take effect.
///
/// ```
/// use croupier_shuffle::MapOutputTracker;
/// use croupier_transport::TransportContext;
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let transport = TransportContext::default();
/// let server = MapOutputTracker::new().serve(transport.server(), "127.0.0.1:0").await?;
///
/// let tracker = MapOutputTracker::remote(transport.client_factory(), server.peer_addr());
/// assert_eq!(tracker.missing_maps(0, 3).await?, [0, 1, 2]);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct MapOutputTracker(Backend);

#[derive(Clone)]
enum Backend {
    Local(Arc<RwLock<TrackerState>>),
    Remote(RemoteTracker),
}

impl MapOutputTracker {
    /// Creates a tracker in this process with a capacity of 4 GiB, which is about 600 million blocks.
    pub fn new() -> Self {
        Self::with_capacity(u32::MAX as usize)
    }

    /// Creates a tracker in this process. Registration fails once its statuses would exceed `capacity_bytes`.
    pub fn with_capacity(capacity_bytes: usize) -> Self {
        Self(Backend::Local(Arc::new(RwLock::new(TrackerState::new(capacity_bytes)))))
    }

    /// Creates a client of the tracker that `peer` serves. It connects through `client_factory` on first use.
    pub fn remote(client_factory: ClientFactory, peer: PeerAddr) -> Self {
        Self(Backend::Remote(RemoteTracker { client_factory, peer }))
    }

    /// Binds `server` to `address`, and serves this tracker until the result is dropped. Cancel-safe.
    ///
    /// # Errors
    ///
    /// Fails if `address` cannot be bound, or with [`io::ErrorKind::InvalidInput`] if this tracker is remote.
    pub async fn serve(
        &self,
        server: ServerBuilder,
        address: impl ToSocketAddrs,
    ) -> io::Result<TransportServer> {
        let Some(handler) = self.handler() else {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "a remote tracker cannot be served"));
        };
        server.bind(address, move |_| handler.clone()).await
    }

    /// Returns the RPC handler, for a server that also has other RPCs. Returns `None` for a remote tracker.
    pub fn handler(&self) -> Option<TrackerHandler> {
        match &self.0 {
            Backend::Local(state) => Some(TrackerHandler(state.clone())),
            Backend::Remote(_) => None,
        }
    }

    /// Returns a counter that increases whenever an executor is removed, or an output is removed or replaced.
    ///
    /// # Errors
    ///
    /// Fails if the RPC to a remote tracker fails.
    pub async fn epoch(&self) -> Result<u64, TrackerError> {
        self.run_operation(GetEpoch).await
    }

    /// Registers `status` as the output of its map, and returns whether readers will use it.
    ///
    /// Returns false if another attempt of the map is registered. That attempt stays until it is removed, so
    /// that all readers see the same one. The exception is a status with the same executor and map id: its
    /// commit has replaced the files, so it replaces the registered status.
    ///
    /// # Errors
    ///
    /// [`TrackerError::Refused`] if the tracker is full, or another map of the shuffle has the same map id.
    /// Also fails if the RPC to a remote tracker fails.
    pub async fn register(&self, status: MapStatus) -> Result<bool, TrackerError> {
        self.register_started_at(status, u64::MAX).await
    }

    /// Like [`register`](Self::register), for a map that started at the [`epoch`](Self::epoch) `start_epoch`.
    /// Also returns false if the executor of `status` has been removed since then.
    ///
    /// # Errors
    ///
    /// The same as [`register`](Self::register).
    pub async fn register_started_at(
        &self,
        status: MapStatus,
        start_epoch: u64,
    ) -> Result<bool, TrackerError> {
        let operation = RegisterStatus { status, start_epoch };
        match &self.0 {
            Backend::Local(state) => Ok(operation.apply(state)?),
            Backend::Remote(remote) => remote.send_status(operation).await,
        }
    }

    /// Returns the status of each of `maps` in shuffle `shuffle_id`, in order. Blocks outside `partitions` may
    /// be omitted.
    ///
    /// # Errors
    ///
    /// [`TrackerError::MissingOutput`] if one of `maps` has no status. Also fails if the RPC to a remote
    /// tracker fails.
    pub async fn statuses(
        &self,
        shuffle_id: u32,
        maps: Range<u32>,
        partitions: Range<u32>,
    ) -> Result<Vec<MapStatus>, TrackerError> {
        match &self.0 {
            Backend::Local(state) => {
                state.read().iter_statuses(shuffle_id, maps).map(|status| Ok(status?.clone())).collect()
            }
            Backend::Remote(remote) => remote.fetch_statuses(shuffle_id, maps, partitions).await,
        }
    }

    /// Returns the indexes below `map_count` of the maps of shuffle `shuffle_id` that have no output.
    ///
    /// # Errors
    ///
    /// [`TrackerError::Refused`] if `map_count` exceeds 4,194,304. Also fails if the RPC to a remote tracker
    /// fails.
    pub async fn missing_maps(&self, shuffle_id: u32, map_count: u32) -> Result<Vec<u32>, TrackerError> {
        self.run_operation(ListMissingMaps { shuffle_id, map_count }).await
    }

    /// Removes the output `map_id` of shuffle `shuffle_id`, which a failed fetch names, and returns the index
    /// of the map to run again.
    ///
    /// Returns `None` if no output has that id, so a late report cannot remove a replacement with a new map
    /// id. If a rerun reuses the map id, a late report costs one more rerun.
    ///
    /// # Errors
    ///
    /// Fails if the RPC to a remote tracker fails.
    pub async fn remove_output(&self, shuffle_id: u32, map_id: u64) -> Result<Option<u32>, TrackerError> {
        self.run_operation(RemoveOutput { shuffle_id, map_id }).await
    }

    /// Removes all outputs of the lost executor `executor_id`. Returns the shuffle id and the index of each
    /// map to run again.
    ///
    /// # Errors
    ///
    /// [`TrackerError::Refused`] if `executor_id` exceeds 1,024 bytes. Also fails if the RPC to a remote
    /// tracker fails.
    pub async fn remove_executor(&self, executor_id: &str) -> Result<Vec<(u32, u32)>, TrackerError> {
        self.run_operation(RemoveExecutor { executor_id: executor_id.to_owned() }).await
    }

    /// Removes all statuses of shuffle `shuffle_id`. [`ShuffleManager::remove`](crate::ShuffleManager::remove)
    /// deletes its files.
    ///
    /// # Errors
    ///
    /// Fails if the RPC to a remote tracker fails.
    pub async fn remove_shuffle(&self, shuffle_id: u32) -> Result<(), TrackerError> {
        self.run_operation(RemoveShuffle { shuffle_id }).await
    }

    pub(crate) fn is_remote(&self) -> bool {
        matches!(self.0, Backend::Remote(_))
    }

    async fn run_operation<O: Operation>(&self, operation: O) -> Result<O::Output, TrackerError> {
        match &self.0 {
            Backend::Local(state) => Ok(operation.apply(state)?),
            Backend::Remote(remote) => remote.send_request(operation).await,
        }
    }
}

impl Default for MapOutputTracker {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MapOutputTracker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Backend::Local(_) => f.debug_struct("MapOutputTracker").finish_non_exhaustive(),
            Backend::Remote(remote) => f.debug_tuple("MapOutputTracker").field(&remote.peer).finish(),
        }
    }
}
