//! The client of a block server, croupier's or Spark's.

mod cancellation;
mod fetch;
mod one_for_one;
mod retry;
mod rpc;

use std::collections::BTreeMap;
use std::path::PathBuf;

use croupier_transport::{ClientFactory, PeerAddr, Placer, TransportError};

pub use self::fetch::BlockFetch;
pub use self::one_for_one::{OneForOneBlockFetcher, Transfer};
pub use self::retry::RetryPolicy;
use self::rpc::RpcClient;
use crate::block_id::BlockId;
use crate::corruption::CorruptionCause;
use crate::files::{ChecksumAlgorithm, FileName, LocalDirs};
use crate::message::BlockMessage;

/// The only file layout that Spark's service reads.
const SORT_SHUFFLE_MANAGER: &str = "org.apache.spark.shuffle.sort.SortShuffleManager";

/// One application's client for block servers: Spark's `ExternalBlockStoreClient`. Cheap to clone.
///
/// Every call is retried according to its [`RetryPolicy`]. Dropping a future cancels the call, although
/// the server may already have executed it. See the [crate's example](crate).
#[derive(Clone, Debug)]
pub struct BlockClient(RpcClient);

impl BlockClient {
    /// Creates a client for the application `app` that uses the connections of `factory`.
    pub fn new(factory: ClientFactory, app: &str) -> Self {
        Self(RpcClient { factory, app: app.into(), retry_policy: RetryPolicy::default() })
    }

    /// Sets the retry policy to `retry_policy`.
    #[must_use]
    pub fn retry(self, retry_policy: RetryPolicy) -> Self {
        Self(RpcClient { retry_policy, ..self.0 })
    }

    /// Fetches the blocks `ids` of `executor` from `peer`. They may be of any mix of shuffles and kinds.
    ///
    /// Each block is stored in memory or in a file according to its own size. Their total size is not
    /// limited: `croupier-shuffle` has the fetcher that limits it.
    pub fn fetch(&self, peer: &PeerAddr, executor: &str, ids: Vec<BlockId>) -> BlockFetch {
        self.fetch_into(peer, executor, ids, self.0.factory.context().clone())
    }

    /// Like [`fetch`](Self::fetch), but `placer` chooses where each block is stored. It is called again
    /// for a block that is retried.
    pub fn fetch_into(
        &self,
        peer: &PeerAddr,
        executor: &str,
        ids: Vec<BlockId>,
        placer: impl Placer,
    ) -> BlockFetch {
        BlockFetch::new(self.0.clone(), peer.clone(), self.0.to_executor_id(executor), ids, placer)
    }

    /// Tells the shuffle service at `peer` that `executor`, on the same host, stores its files in `dirs`.
    ///
    /// # Errors
    ///
    /// Fails if the service rejects the registration, or cannot be reached within the retry policy.
    pub async fn register_executor(
        &self,
        peer: &PeerAddr,
        executor: &str,
        dirs: &LocalDirs,
    ) -> Result<(), TransportError> {
        let to_absolute = |dir: &PathBuf| std::path::absolute(dir).unwrap_or_else(|_| dir.clone());
        let message = BlockMessage::RegisterExecutor {
            executor: self.0.to_executor_id(executor),
            local_dirs: dirs
                .dirs()
                .iter()
                .map(|dir| to_absolute(dir).to_string_lossy().into_owned())
                .collect(),
            sub_dirs: dirs.sub_dirs().cast_signed(),
            shuffle_manager: SORT_SHUFFLE_MANAGER.to_owned(),
        };
        self.0.send_with_retries(peer, message, |response| response.is_none().then_some(())).await
    }

    /// Deletes `files` of `executor` through the shuffle service at `peer`, and returns how many existed.
    ///
    /// # Errors
    ///
    /// Fails if `executor` is not registered, or the service rejects the request or cannot be reached
    /// within the retry policy.
    pub async fn remove_blocks(
        &self,
        peer: &PeerAddr,
        executor: &str,
        files: &[FileName],
    ) -> Result<u32, TransportError> {
        let block_ids = files.iter().map(FileName::to_string).collect();
        let message = BlockMessage::RemoveBlocks { executor: self.0.to_executor_id(executor), block_ids };
        let parse_response = |response: Option<BlockMessage>| match response? {
            BlockMessage::BlocksRemoved { count } => count.try_into().ok(),
            _ => None,
        };
        self.0.send_with_retries(peer, message, parse_response).await
    }

    /// Returns the directories of `executors` on the host of `peer`, for reading their files directly.
    ///
    /// # Errors
    ///
    /// Fails if one of `executors` is not registered, or the service rejects the request or cannot be
    /// reached within the retry policy.
    pub async fn local_dirs(
        &self,
        peer: &PeerAddr,
        executors: &[&str],
    ) -> Result<BTreeMap<String, Vec<PathBuf>>, TransportError> {
        let exec_ids = executors.iter().map(|&id| id.to_owned()).collect();
        let message = BlockMessage::GetLocalDirsForExecutors { app_id: self.0.app.to_string(), exec_ids };
        self.0.send_with_retries(peer, message, parse_local_dirs).await
    }

    /// Requests from `peer` the cause of the corruption of block `id` of `executor`. `checksum` is that
    /// of the received bytes, computed with `algorithm`. Unless `id` is a single shuffle partition, the
    /// cause is [`CorruptionCause::Unknown`].
    ///
    /// # Errors
    ///
    /// Fails if the server rejects the request, or cannot be reached within the retry policy.
    pub async fn diagnose(
        &self,
        peer: &PeerAddr,
        executor: &str,
        id: BlockId,
        algorithm: ChecksumAlgorithm,
        checksum: u32,
    ) -> Result<CorruptionCause, TransportError> {
        let BlockId::Shuffle { shuffle, map, reduce } = id else { return Ok(CorruptionCause::Unknown) };
        let message = BlockMessage::DiagnoseCorruption {
            executor: self.0.to_executor_id(executor),
            shuffle_id: shuffle.cast_signed(),
            map_id: map.cast_signed(),
            reduce_id: reduce.cast_signed(),
            checksum: checksum.into(),
            algorithm: algorithm.to_string(),
        };
        let parse_response = |response: Option<BlockMessage>| match response? {
            BlockMessage::CorruptionCause { cause } => Some(cause),
            _ => None,
        };
        self.0.send_with_retries(peer, message, parse_response).await
    }
}

/// Splits the flat directory list of a `LocalDirsForExecutors` by executor.
fn parse_local_dirs(response: Option<BlockMessage>) -> Option<BTreeMap<String, Vec<PathBuf>>> {
    let BlockMessage::LocalDirsForExecutors { exec_ids, dirs_per_executor, all_dirs } = response? else {
        return None;
    };
    let mut remaining_dirs = &all_dirs[..];
    let mut dirs_by_executor = BTreeMap::new();
    for (exec_id, dir_count) in exec_ids.into_iter().zip(dirs_per_executor) {
        let dirs = remaining_dirs.split_off(..usize::try_from(dir_count).ok()?)?;
        dirs_by_executor.insert(exec_id, dirs.iter().map(PathBuf::from).collect());
    }
    Some(dirs_by_executor)
}
