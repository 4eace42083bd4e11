//! The link through which the removal of an application reaches its merged files.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;

/// How long a removal waits for the merged files. Their deletion then continues in the background.
const DELETE_TIMEOUT: Duration = Duration::from_secs(60);

/// The merger, as the registry sees it.
pub(crate) trait MergedFileOwner: Send + Sync {
    /// Ends the merges of `app` and deletes their files. Returns the number deleted.
    fn delete_files(&self, app: &str) -> BoxFuture<'static, u64>;
}

/// Clones share the owner.
#[derive(Clone, Default)]
pub(super) struct MergedFiles(Arc<Mutex<Option<Weak<dyn MergedFileOwner>>>>);

impl MergedFiles {
    pub(super) fn set_owner(&self, owner: Weak<dyn MergedFileOwner>) {
        *self.0.lock() = Some(owner);
    }

    /// Returns the number of merged files of `app` that were deleted.
    pub(super) async fn delete_files(&self, app: &str) -> u64 {
        let Some(owner) = self.0.lock().as_ref().and_then(Weak::upgrade) else { return 0 };
        tokio::time::timeout(DELETE_TIMEOUT, owner.delete_files(app)).await.unwrap_or(0)
    }
}
