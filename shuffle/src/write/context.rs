//! The inputs of a map task.

use std::sync::Arc;

use croupier_blockstore::files::ChecksumAlgorithm;
use tokio::runtime::Handle;

use super::choice::WriterChoice;
use crate::dependency::{Dependency, Envelope};
use crate::location::Location;
use crate::resources::TaskResources;
use crate::tracker::Encoding;

/// The settings that all map tasks of one shuffle on one executor share.
pub(crate) struct WriteContext {
    pub(crate) dependency: Dependency,
    pub(crate) writer_choice: WriterChoice,
    /// The envelope of `dependency`, as compressed blocks.
    pub(crate) compressed_envelope: Envelope,
    pub(crate) encoding: Encoding,
    pub(crate) checksum_algorithm: Option<ChecksumAlgorithm>,
    pub(crate) location: Location,
    /// The runtime on whose blocking threads an async writer runs.
    pub(crate) runtime: Handle,
}

/// The identity and resources of one attempt of one map.
pub(crate) struct MapAttempt {
    pub(crate) context: Arc<WriteContext>,
    pub(crate) resources: TaskResources,
    pub(crate) map_index: u32,
    /// The id in the output's block ids and file names.
    pub(crate) map_id: u64,
}
