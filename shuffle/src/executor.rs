//! The state that a manager shares with its shuffles.

use std::ops::Range;
use std::sync::Arc;

use croupier_blockstore::LocalBlocks;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use crate::config::ShuffleConfig;
use crate::error::{Result, ShuffleError};
use crate::fetch::FetchContext;
use crate::location::Location;
use crate::memory::MemoryPool;
use crate::read::ReadPlan;
use crate::resources::TaskResources;
use crate::tracker::MapOutputTracker;

#[derive(Clone, Debug)]
pub(crate) struct Executor {
    pub(crate) config: ShuffleConfig,
    pub(crate) location: Location,
    pub(crate) memory_pool: Arc<dyn MemoryPool>,
    pub(crate) fetch_context: FetchContext,
    pub(crate) runtime: Handle,
    pub(crate) blocks: LocalBlocks,
    pub(crate) tracker: MapOutputTracker,
}

impl Executor {
    pub(crate) fn create_task_resources(&self) -> TaskResources {
        TaskResources::new(&self.config, self.blocks.dirs().clone(), self.memory_pool.clone())
    }

    /// Builds the plan for `partitions` of `maps` from the tracker's statuses.
    pub(crate) async fn plan_read(
        self: Arc<Self>,
        shuffle_id: u32,
        maps: Range<u32>,
        partitions: Range<u32>,
    ) -> Result<ReadPlan> {
        let tracker = self.tracker.clone();
        let plan = async move {
            let statuses = tracker.statuses(shuffle_id, maps, partitions.clone()).await?;
            ReadPlan::from_statuses(&statuses, partitions)
        };
        if !self.tracker.is_remote() {
            return plan.await;
        }
        // The RPC is spawned because a reader may be polled outside the runtime, or may stop being polled
        // while other readers wait for the same connection.
        AbortOnDropHandle::new(self.runtime.spawn(plan)).await.map_err(|_| ShuffleError::Cancelled)?
    }
}
