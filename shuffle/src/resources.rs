//! The resources that spilling, sorting and write buffers use.

use std::sync::Arc;

use croupier_blockstore::files::LocalDirs;
use tokio_util::sync::CancellationToken;

use crate::codec::{Codec, IoKey};
use crate::config::ShuffleConfig;
use crate::error::{Result, ShuffleError};
use crate::memory::MemoryPool;

/// The memory pool, directories, codec, encryption key and cancellation token of one task. Clones share the
/// token.
#[derive(Clone)]
pub(crate) struct TaskResources {
    pub(crate) memory_pool: Arc<dyn MemoryPool>,
    /// The size of the task's first request to `memory_pool`, in bytes.
    pub(crate) initial_memory: usize,
    /// The number of buffered records that forces a spill.
    pub(crate) spill_after_records: u64,
    /// Whether fetched blocks count against `memory_pool`, in addition to the fetch budget.
    pub(crate) reserves_fetched_blocks: bool,
    /// The directories for map outputs.
    pub(crate) dirs: LocalDirs,
    pub(crate) spill_dirs: LocalDirs,
    pub(crate) codec: Codec,
    pub(crate) zstd_level: i32,
    pub(crate) encryption_key: Option<IoKey>,
    pub(crate) cancellation: CancellationToken,
}

impl TaskResources {
    pub(crate) fn new(config: &ShuffleConfig, dirs: LocalDirs, memory_pool: Arc<dyn MemoryPool>) -> Self {
        Self {
            memory_pool,
            initial_memory: config.initial_memory,
            spill_after_records: config.spill_after_records,
            reserves_fetched_blocks: false,
            spill_dirs: dirs.clone(),
            dirs,
            codec: config.codec,
            zstd_level: config.zstd_level,
            encryption_key: config.encryption_key.clone(),
            cancellation: CancellationToken::new(),
        }
    }

    /// Returns [`ShuffleError::Cancelled`] if the task has been cancelled.
    pub(crate) fn check_cancellation(&self) -> Result<()> {
        if self.cancellation.is_cancelled() { Err(ShuffleError::Cancelled) } else { Ok(()) }
    }
}
