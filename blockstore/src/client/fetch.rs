//! A fetch with retries: Spark's `RetryingBlockTransferor`.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, mem};

use croupier_transport::{Cause, ManagedBuffer, PeerAddr, Placer, TransportError};
use futures::future::BoxFuture;
use futures::{FutureExt, Stream, StreamExt};

use super::one_for_one::{OneForOneBlockFetcher, Transfer, get_shuffle_id};
use super::retry::Backoff;
use super::rpc::RpcClient;
use crate::block_id::BlockId;
use crate::executor_id::ExecutorId;
use crate::message::BlockMessage;

/// Far below the server's limit, so that no single request is expensive to handle.
const MAX_IDS_PER_REQUEST: usize = 1 << 16;

/// A stream of blocks from one executor, each with its index in the requested list.
///
/// Every index is yielded exactly once. After a lost connection, only the missing blocks are requested
/// again. It does nothing until it is polled, and polling is cancel-safe. Dropping it cancels the fetch
/// and frees its stream on the server.
#[must_use = "nothing is fetched until it is polled"]
pub struct BlockFetch {
    target: Arc<FetchTarget>,
    transfer: Transfer,
    /// The indexes that have not been requested yet, in groups that can share a request.
    queued_groups: VecDeque<Vec<usize>>,
    attempt: Attempt,
    state: State,
    backoff: Backoff,
    retry_count: u32,
    is_client_rejected: bool,
}

/// What to fetch, from which server, and where to store it.
struct FetchTarget {
    client: RpcClient,
    peer: PeerAddr,
    executor: ExecutorId,
    ids: Vec<BlockId>,
    placer: Box<dyn Placer>,
}

/// The request in progress.
#[derive(Default)]
struct Attempt {
    /// The requested blocks, as indexes into [`FetchTarget::ids`].
    indexes: Arc<[usize]>,
    transfer: Transfer,
    /// The subset of `indexes` to request again.
    failed_indexes: Vec<usize>,
    /// The last error that is subject to the retry policy.
    error: Option<TransportError>,
    has_rejected_chunk: bool,
}

enum State {
    /// No attempt is in progress.
    Idle,
    Starting(BoxFuture<'static, Result<OneForOneBlockFetcher, StartError>>),
    Receiving(OneForOneBlockFetcher),
    /// Yields the error for each of the indexes, last first.
    Failing(Vec<usize>, TransportError),
}

struct StartError {
    error: TransportError,
    is_client_rejected: bool,
}

impl BlockFetch {
    pub(super) fn new(
        client: RpcClient,
        peer: PeerAddr,
        executor: ExecutorId,
        ids: Vec<BlockId>,
        placer: impl Placer,
    ) -> Self {
        let mut indexes: Vec<_> = (0..ids.len()).collect();
        indexes.sort_by_key(|&index| get_shuffle_id(ids[index]));
        let queued_groups = indexes
            .chunk_by(|&left, &right| get_shuffle_id(ids[left]) == get_shuffle_id(ids[right]))
            .flat_map(|group| group.chunks(MAX_IDS_PER_REQUEST))
            .map(<[_]>::to_vec)
            .collect();
        Self {
            target: Arc::new(FetchTarget { client, peer, executor, ids, placer: Box::new(placer) }),
            transfer: Transfer::Chunks,
            queued_groups,
            attempt: Attempt::default(),
            state: State::Idle,
            backoff: Backoff::default(),
            retry_count: 0,
            is_client_rejected: false,
        }
    }

    /// Sets the `transfer` mode. The default is [`Transfer::Chunks`].
    ///
    /// A server rejects a chunk over 2 GiB, and the protocol has no error codes. So a block that is
    /// rejected as a chunk is requested once more, as a stream, before its error is yielded.
    pub fn transfer(mut self, transfer: Transfer) -> Self {
        self.transfer = transfer;
        self
    }

    /// Returns the number of retries so far that followed a lost connection or a timeout.
    pub fn retries(&self) -> u32 {
        self.retry_count
    }

    /// Returns whether the latest request was rejected regardless of its blocks, as it is when the client
    /// is not authenticated or its application is not authorized. If this is `false`, a
    /// [`Cause::Refused`] means that the server cannot provide the block.
    pub fn is_client_rejected(&self) -> bool {
        self.is_client_rejected
    }

    fn start_attempt(&mut self, indexes: Vec<usize>, transfer: Transfer, delay: Duration) -> State {
        let indexes = Arc::<[usize]>::from(indexes);
        self.attempt = Attempt { indexes: indexes.clone(), transfer, ..Attempt::default() };
        self.is_client_rejected = false;
        let target = self.target.clone();
        State::Starting(Box::pin(async move {
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            let first_id = target.ids[indexes[0]];
            let error = match target.start_fetcher(indexes, transfer).await {
                Ok(fetcher) => return Ok(fetcher),
                Err(error) => error,
            };
            let is_client_rejected =
                matches!(error.cause, Cause::Refused(_)) && target.rejects_empty_request(first_id).await;
            Err(StartError { error, is_client_rejected })
        }))
    }

    /// Ends the current attempt. Its failed blocks are either requested again or yielded as errors.
    fn finish_attempt(&mut self) -> State {
        let mut failed_indexes = mem::take(&mut self.attempt.failed_indexes);
        if failed_indexes.is_empty() {
            return State::Idle;
        }
        failed_indexes.sort_unstable();
        let transfer =
            if self.attempt.has_rejected_chunk { Transfer::Streams } else { self.attempt.transfer };
        let Some(error) = self.attempt.error.take() else {
            return self.start_attempt(failed_indexes, transfer, Duration::ZERO);
        };
        if let Some(delay) = self.backoff.next_delay(&error.cause, &self.target.client.retry_policy) {
            tracing::info!(%error, blocks = failed_indexes.len(), ?delay, "retrying a fetch");
            self.retry_count += 1;
            return self.start_attempt(failed_indexes, transfer, delay);
        }
        // Fail the queued groups too, so that an unreachable peer costs one round of retries in total.
        if error.cause.is_transient() {
            failed_indexes.extend(self.queued_groups.drain(..).flatten());
        }
        failed_indexes.reverse();
        State::Failing(failed_indexes, error)
    }
}

impl FetchTarget {
    async fn start_fetcher(
        self: &Arc<Self>,
        indexes: Arc<[usize]>,
        transfer: Transfer,
    ) -> Result<OneForOneBlockFetcher, TransportError> {
        let connection = self.client.factory.client(&self.peer).await?;
        let ids: Vec<_> = indexes.iter().map(|&index| self.ids[index]).collect();
        let target = self.clone();
        let placer = move |chunk_index: usize, len| target.placer.place(indexes[chunk_index], len);
        let pool = Some(self.client.factory.clone());
        OneForOneBlockFetcher::start_on_connection(connection, pool, &self.executor, &ids, transfer, placer)
            .await
    }

    /// Returns whether the server rejects a request for no blocks of the shuffle of `id`.
    ///
    /// A shuffle service reports a missing block in its chunk, but a Spark executor rejects the request
    /// that opens the stream. Only the message text or this probe tells that from an authorization failure.
    async fn rejects_empty_request(&self, id: BlockId) -> bool {
        let message = BlockMessage::FetchShuffleBlocks {
            executor: self.executor.clone(),
            shuffle_id: get_shuffle_id(id).unwrap_or_default().cast_signed(),
            map_ids: Vec::new(),
            reduce_ids: Vec::new(),
            batch: false,
        };
        let result = self.client.send_with_retries(&self.peer, message, |_| Some(())).await;
        matches!(result, Err(TransportError { cause: Cause::Refused(_), .. }))
    }
}

impl Stream for BlockFetch {
    type Item = (usize, Result<ManagedBuffer, TransportError>);

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = &mut *self;
        loop {
            this.state = match &mut this.state {
                State::Idle => match this.queued_groups.pop_front() {
                    Some(indexes) => this.start_attempt(indexes, this.transfer, Duration::ZERO),
                    None => return Poll::Ready(None),
                },
                State::Starting(start) => match ready!(start.poll_unpin(cx)) {
                    Ok(fetcher) => State::Receiving(fetcher),
                    Err(StartError { error, is_client_rejected }) => {
                        this.is_client_rejected = is_client_rejected;
                        this.attempt.failed_indexes = this.attempt.indexes.to_vec();
                        this.attempt.error = Some(error);
                        this.finish_attempt()
                    }
                },
                State::Receiving(fetcher) => {
                    let Some((chunk_index, result)) = ready!(fetcher.poll_next_unpin(cx)) else {
                        this.state = this.finish_attempt();
                        continue;
                    };
                    let attempt = &mut this.attempt;
                    let index = attempt.indexes[chunk_index];
                    match result {
                        Err(error) if error.cause.is_transient() => attempt.error = Some(error),
                        Err(TransportError { cause: Cause::Refused(_), .. })
                            if attempt.transfer == Transfer::Chunks =>
                        {
                            attempt.has_rejected_chunk = true;
                        }
                        result => {
                            this.backoff = Backoff::default();
                            return Poll::Ready(Some((index, result)));
                        }
                    }
                    attempt.failed_indexes.push(index);
                    continue;
                }
                State::Failing(indexes, error) => match indexes.pop() {
                    Some(index) => return Poll::Ready(Some((index, Err(error.clone())))),
                    None => State::Idle,
                },
            };
        }
    }
}

impl fmt::Debug for BlockFetch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let FetchTarget { peer, executor, ids, .. } = &*self.target;
        f.debug_struct("BlockFetch")
            .field("peer", peer)
            .field("executor", executor)
            .field("blocks", &ids.len())
            .finish_non_exhaustive()
    }
}
