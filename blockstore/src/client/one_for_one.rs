//! One fetch attempt on one connection: an RPC that opens a stream, then a request for each chunk.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use croupier_transport::protocol::DecodeError;
use croupier_transport::{
    Cause, ClientFactory, ManagedBuffer, Placer, Replies, TransportClient, TransportError,
};
use futures::{FutureExt, Stream, StreamExt};

use super::cancellation::{Cancellation, send_cancel_message};
use super::rpc::send_request;
use crate::block_id::{BlockId, PartitionRange};
use crate::executor_id::ExecutorId;
use crate::message::{BlockMessage, MAX_IDS};

/// How blocks are transferred. In both modes, the [`Placer`] chooses between memory and disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transfer {
    /// As chunks, which may arrive out of order and hold up to 2 GiB.
    #[default]
    Chunks,
    /// As streams, which arrive in order and have no size limit.
    Streams,
}

/// One attempt to fetch blocks over one connection, with one chunk for each block and no retries.
///
/// Yields each index into the list of ids exactly once. Polling is cancel-safe. Dropping it cancels the
/// fetch, and a task on the tokio runtime that started it then frees the server's stream.
/// [`BlockClient::fetch`](crate::BlockClient::fetch) adds pooling and retries.
#[derive(Debug)]
#[must_use = "dropping the fetcher cancels it"]
pub struct OneForOneBlockFetcher {
    connection: TransportClient,
    stream_id: i64,
    /// `None` only during `drop`.
    replies: Option<Replies>,
    /// The number of chunks for which no reply has been yielded. A timeout is not a reply.
    outstanding_count: usize,
    cancellation: Cancellation,
}

impl OneForOneBlockFetcher {
    /// Opens the blocks `ids` of `executor` over `client`, and requests all of them in mode `transfer`.
    /// `placer` chooses where each body is stored. Dropping the future cancels the fetch.
    ///
    /// # Errors
    ///
    /// Fails if the server rejects the request, or the connection fails or times out. After a timeout
    /// the stream's id is unknown, so the server frees it only when `client` closes.
    ///
    /// `ids` must number at most [`MAX_IDS`], and be all of one shuffle or all cached blocks: Spark has
    /// no message for a mix.
    pub async fn start(
        client: &TransportClient,
        executor: &ExecutorId,
        ids: &[BlockId],
        transfer: Transfer,
        placer: impl Placer,
    ) -> Result<Self, TransportError> {
        Self::start_on_connection(client.clone(), None, executor, ids, transfer, placer).await
    }

    /// Like [`start`](Self::start). `pool` is the factory that pools `connection`, if there is one.
    pub(super) async fn start_on_connection(
        connection: TransportClient,
        pool: Option<ClientFactory>,
        executor: &ExecutorId,
        ids: &[BlockId],
        transfer: Transfer,
        placer: impl Placer,
    ) -> Result<Self, TransportError> {
        let message =
            build_open_message(executor.clone(), ids).map_err(|cause| cause.with_peer(connection.peer()))?;
        let outstanding_count = ids.len();
        let chunk_count = ids.len() as i32;
        let guard = Cancellation::new();
        let cancellation = guard.clone();
        let start = async move {
            let stream_id = open_stream(&connection, pool, message, chunk_count).await?;
            if cancellation.is_cancelled() {
                send_cancel_message(&connection, stream_id).await;
            }
            let placer = cancellation.wrap_placer(placer);
            let replies = match transfer {
                Transfer::Chunks => connection.fetch_chunks(stream_id, 0..chunk_count, placer).await,
                Transfer::Streams => {
                    let names = (0..chunk_count).map(|index| format!("{stream_id}_{index}")).collect();
                    connection.fetch_streams(names, placer).await
                }
            };
            Ok(Self { connection, stream_id, replies: Some(replies), outstanding_count, cancellation })
        };
        guard.complete_on_drop(start.boxed()).await
    }
}

impl Stream for OneForOneBlockFetcher {
    type Item = (usize, Result<ManagedBuffer, TransportError>);

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(replies) = &mut self.replies else { return Poll::Ready(None) };
        let item = ready!(replies.poll_next_unpin(cx));
        if item.as_ref().is_some_and(|(_, result)| !is_timeout(result)) {
            self.outstanding_count -= 1;
        }
        Poll::Ready(item)
    }
}

impl Drop for OneForOneBlockFetcher {
    fn drop(&mut self) {
        if self.outstanding_count > 0
            && self.connection.is_active()
            && let Some(replies) = self.replies.take()
        {
            self.cancellation.cancel_requests(self.connection.clone(), self.stream_id, replies);
        }
    }
}

/// Sends `message`, and returns the id of the stream of `chunk_count` chunks that it opens.
async fn open_stream(
    connection: &TransportClient,
    pool: Option<ClientFactory>,
    message: BlockMessage,
    chunk_count: i32,
) -> Result<i64, TransportError> {
    let result = send_request(connection, message.encode(), |response| match response? {
        BlockMessage::StreamHandle { stream_id, num_chunks } if num_chunks == chunk_count => Some(stream_id),
        _ => None,
    })
    .await;
    // The server may still open the stream. Without its id, only closing the connection frees it.
    if is_timeout(&result)
        && let Some(pool) = pool
    {
        pool.evict_client(connection);
    }
    result
}

fn is_timeout<T>(result: &Result<T, TransportError>) -> bool {
    matches!(result, Err(TransportError { cause: Cause::TimedOut(_), .. }))
}

/// Returns the shuffle of `id`. Only blocks with equal results can share a request.
///
/// It is `None` for a cached block or an invalid range. Those are requested by name, and the server rejects
/// an invalid name.
pub(super) fn get_shuffle_id(id: BlockId) -> Option<u32> {
    id.partition_range().map(|range| range.shuffle)
}

/// Builds the message that opens `ids`. It may list a map more than once, so ids are never reordered
/// and chunk `n` is always `ids[n]`.
fn build_open_message(executor: ExecutorId, ids: &[BlockId]) -> Result<BlockMessage, Cause> {
    if ids.len() > MAX_IDS {
        return Err(Cause::TooMany { count: ids.len(), limit: MAX_IDS });
    }
    let shuffle = ids.first().copied().and_then(get_shuffle_id);
    if ids.iter().any(|&id| get_shuffle_id(id) != shuffle) {
        return Err(
            DecodeError::Invalid("one request cannot mix shuffles, or shuffle and cached blocks").into()
        );
    }
    let Some(shuffle) = shuffle else {
        let block_ids = ids.iter().map(BlockId::to_string).collect();
        return Ok(BlockMessage::OpenBlocks { executor, block_ids });
    };
    let batch = ids.iter().any(|id| matches!(id, BlockId::ShuffleBatch { .. }));
    let mut map_ids = Vec::new();
    let mut reduce_ids = Vec::<Vec<i32>>::new();
    for PartitionRange { map, partitions, .. } in ids.iter().filter_map(|id| id.partition_range()) {
        // A value outside Java's signed range becomes negative, and the server rejects it.
        let map = map.cast_signed();
        let start = partitions.start.cast_signed();
        let end = partitions.end.cast_signed();
        match reduce_ids.last_mut() {
            Some(map_reduce_ids) if !batch && map_ids.last() == Some(&map) => map_reduce_ids.push(start),
            _ => {
                map_ids.push(map);
                reduce_ids.push(if batch { vec![start, end] } else { vec![start] });
            }
        }
    }
    let shuffle_id = shuffle.cast_signed();
    Ok(BlockMessage::FetchShuffleBlocks { executor, shuffle_id, map_ids, reduce_ids, batch })
}
