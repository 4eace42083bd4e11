//! The settings and connections that an executor's fetchers share.

use std::path::PathBuf;
use std::sync::Arc;

use croupier_blockstore::files::ChecksumAlgorithm;
use croupier_blockstore::{BlockClient, LocalBlocks};
use tokio::runtime::Handle;

use super::config::FetchConfig;
use crate::location::Location;

/// The contents of a [`FetchContext`](super::FetchContext).
#[derive(Clone, Debug)]
pub(super) struct FetchResources {
    pub(super) config: Arc<FetchConfig>,
    pub(super) runtime: Handle,
    pub(super) client: Option<BlockClient>,
    pub(super) local_executor: Option<LocalExecutor>,
    pub(super) checksum_algorithm: ChecksumAlgorithm,
}

/// The executor whose blocks are read directly from its files.
#[derive(Clone, Debug)]
pub(super) struct LocalExecutor {
    pub(super) id: Arc<str>,
    pub(super) blocks: LocalBlocks,
}

impl FetchResources {
    /// Returns the local executor's blocks, if `location` names that executor.
    pub(super) fn get_local_blocks(&self, location: &Location) -> Option<&LocalBlocks> {
        let executor = self.local_executor.as_ref()?;
        (executor.id == location.executor).then_some(&executor.blocks)
    }

    /// Returns the directory for blocks that are fetched to disk. See [`FetchConfig::temp_dir`].
    pub(super) fn resolve_temp_dir(&self) -> PathBuf {
        let get_local_dir = || self.local_executor.as_ref()?.blocks.dirs().dirs().first().cloned();
        self.config.temp_dir.clone().or_else(get_local_dir).unwrap_or_else(std::env::temp_dir)
    }
}
