//! The inputs of a reduce task, other than its plan.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::dependency::Dependency;
use crate::fetch::FetchContext;
use crate::metrics::ReadMetrics;
use crate::resources::TaskResources;
use crate::tracker::Encoding;

/// The settings that all readers of one shuffle on one executor share.
#[derive(Clone)]
pub(crate) struct ReadContext {
    pub(crate) dependency: Dependency,
    pub(crate) encoding: Encoding,
    pub(crate) fetch_context: FetchContext,
    pub(crate) runtime: Handle,
}

/// The state that the stages of one reader share.
pub(super) struct ReduceTask {
    pub(super) context: Arc<ReadContext>,
    pub(super) resources: TaskResources,
    pub(super) metrics: Mutex<ReadMetrics>,
}
