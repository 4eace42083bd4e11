//! What all the applications of a merger share.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::config::MergeConfig;
use super::memory::MergeBudget;
use super::metrics::MergeMetrics;
use super::store::Store;
use crate::registry::ExecutorRegistry;

#[derive(Debug)]
pub(super) struct MergeContext {
    pub(super) config: MergeConfig,
    pub(super) registry: ExecutorRegistry,
    /// Runs the tasks that must outlive a connection.
    pub(super) runtime: Handle,
    pub(super) budget: Arc<MergeBudget>,
    pub(super) store: Store,
    /// Only the totals. The current values are computed from the applications.
    pub(super) metrics: Mutex<MergeMetrics>,
}
