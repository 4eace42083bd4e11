//! The state that all connections of a block server share.

use std::sync::Arc;

use parking_lot::Mutex;

use super::activity::ActivityTable;
use super::merging::MergeService;
use super::metrics::BlockServerMetrics;
use super::source::BlockSource;

pub(super) struct ServerState {
    pub(super) source: Box<dyn BlockSource>,
    pub(super) merge: Option<Arc<dyn MergeService>>,
    pub(super) metrics: Mutex<BlockServerMetrics>,
    pub(super) activity: ActivityTable,
}
