//! The resources that an engine assigns to one task, in place of the manager's.

use std::fmt;
use std::sync::Arc;

use croupier_blockstore::files::LocalDirs;

use crate::fetch::{FetchConfig, FetchContext};
use crate::memory::{MemoryConsumer, MemoryPool};
use crate::resources::TaskResources;

type RegisterConsumer = dyn Fn(MemoryConsumer) -> Arc<dyn MemoryPool> + Send + Sync;

/// The memory pool, spill directories and fetch limits of one task, for
/// [`Shuffle::for_task`](crate::Shuffle::for_task). A resource that is not set is the manager's. Cheap to clone.
///
/// ```
/// use std::sync::Arc;
///
/// use croupier_shuffle::{FairPool, LocalDirs, TaskConfig};
///
/// let config = TaskConfig::default()
///     .memory_pool(Arc::new(FairPool::new(64 << 20)))
///     .spill_dirs(LocalDirs::new(["/scratch/query-7"], 1)?);
/// # Ok::<(), croupier_shuffle::BoxError>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct TaskConfig {
    register_consumer: Option<Arc<RegisterConsumer>>,
    spill_dirs: Option<LocalDirs>,
    fetch_config: Option<FetchConfig>,
}

impl TaskConfig {
    /// Reserves the memory of the task's writers and readers from `memory_pool`.
    ///
    /// Fetched blocks count against `memory_pool` as well as against [`FetchConfig::budget`]. A block for which
    /// either has no memory is fetched to disk.
    pub fn memory_pool(self, memory_pool: Arc<dyn MemoryPool>) -> Self {
        self.register_consumers(move |_| memory_pool.clone())
    }

    /// Like [`memory_pool`](Self::memory_pool), for an engine that accounts for each consumer separately.
    ///
    /// `register` is called once for each writer and each reader, when that is created. It returns the pool
    /// that only this consumer uses, and which is dropped when the consumer has released all its memory.
    pub fn register_consumers(
        self,
        register: impl Fn(MemoryConsumer) -> Arc<dyn MemoryPool> + Send + Sync + 'static,
    ) -> Self {
        Self { register_consumer: Some(Arc::new(register)), ..self }
    }

    /// Writes spills to `spill_dirs`. Blocks that are fetched to disk go to the first of them, which must
    /// exist. Map outputs stay in the manager's directories.
    pub fn spill_dirs(self, spill_dirs: LocalDirs) -> Self {
        Self { spill_dirs: Some(spill_dirs), ..self }
    }

    /// Limits the requests and bytes that each of the task's readers has in flight to `fetch_config`.
    pub fn fetch_config(self, fetch_config: FetchConfig) -> Self {
        Self { fetch_config: Some(fetch_config), ..self }
    }

    /// Returns the manager's `resources` with the overrides for `consumer`.
    pub(crate) fn override_resources(
        &self,
        mut resources: TaskResources,
        consumer: MemoryConsumer,
    ) -> TaskResources {
        if let Some(register) = &self.register_consumer {
            resources.memory_pool = register(consumer);
            resources.reserves_fetched_blocks = true;
        }
        if let Some(spill_dirs) = &self.spill_dirs {
            resources.spill_dirs = spill_dirs.clone();
        }
        resources
    }

    /// Returns the manager's `context` with this task's limits and temporary directory.
    pub(crate) fn override_fetch_context(&self, context: &FetchContext) -> FetchContext {
        let mut config = self.fetch_config.as_ref().unwrap_or(context.config()).clone();
        if let Some(spill_dirs) = &self.spill_dirs {
            config.temp_dir = spill_dirs.dirs().first().cloned();
        }
        context.with_config(config)
    }
}

impl fmt::Debug for TaskConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskConfig")
            .field("has_memory_pool", &self.register_consumer.is_some())
            .field("spill_dirs", &self.spill_dirs)
            .field("fetch_config", &self.fetch_config)
            .finish()
    }
}
