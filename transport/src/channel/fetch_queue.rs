//! The chunks and streams that the peer has requested, and that have not been passed to the handler.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::time::Instant;

use super::limits::RETAINED_QUEUE_LEN;
use crate::protocol::ChunkId;

/// The part of a request that has not been started. Never empty.
pub(super) enum FetchItems {
    Chunks {
        stream: i64,
        indexes: RangeInclusive<i32>,
    },
    /// One of Spark's stream requests, whose responses must be in request order.
    OrderedStream(String),
    /// Streams whose responses are the chunks from `next`.
    Streams {
        next: ChunkId,
        names: VecDeque<String>,
    },
}

/// One chunk or stream.
pub(super) enum FetchItem {
    Chunk(ChunkId),
    OrderedStream(String),
    Stream { chunk: ChunkId, name: String },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FetchState {
    Active,
    Paused,
    Cancelled,
}

/// What the items of one request share.
#[derive(Clone, Copy)]
pub(super) struct FetchInfo {
    /// Spark's requests have none, so they cannot be paused or cancelled.
    pub(super) request_id: Option<i64>,
    pub(super) state: FetchState,
    pub(super) received_at: Instant,
}

#[derive(Default)]
pub(super) struct FetchQueue(VecDeque<(FetchInfo, FetchItems)>);

/// The part of `Serving::request_bytes` of a request for the stream `name`.
pub(super) fn get_name_memory_len(name: &str) -> usize {
    size_of::<String>() + name.len()
}

impl FetchQueue {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn get_memory_len(&self) -> usize {
        self.0.capacity() * size_of::<(FetchInfo, FetchItems)>()
    }

    pub(super) fn release_buffers(&mut self) {
        if self.0.is_empty() {
            self.0.shrink_to(RETAINED_QUEUE_LEN);
        }
    }

    pub(super) fn push(&mut self, request_id: Option<i64>, items: FetchItems, received_at: Instant) {
        self.0.push_back((FetchInfo { request_id, state: FetchState::Active, received_at }, items));
    }

    /// Queues one of Spark's chunk requests. Consecutive chunks share an entry.
    #[inline]
    pub(super) fn push_chunk(&mut self, chunk: ChunkId, received_at: Instant) {
        let ChunkId { stream, index } = chunk;
        match self.0.back_mut() {
            Some((
                FetchInfo { request_id: None, .. },
                FetchItems::Chunks { stream: last_stream, indexes },
            )) if *last_stream == stream && indexes.end().checked_add(1) == Some(index) => {
                *indexes = *indexes.start()..=index;
            }
            _ => self.push(None, FetchItems::Chunks { stream, indexes: index..=index }, received_at),
        }
    }

    /// Sets the `state` of the requests whose ids satisfy `is_selected`. A cancellation is final.
    pub(super) fn set_state(&mut self, state: FetchState, is_selected: impl Fn(i64) -> bool) {
        for (info, _) in &mut self.0 {
            if info.request_id.is_some_and(&is_selected) && info.state != FetchState::Cancelled {
                info.state = state;
            }
        }
    }

    /// Removes the next item of the first request, from `index`, that is cancelled, or is active and satisfies
    /// `can_start` with the stream id of its responses. Advances `index` past the other requests.
    #[inline]
    pub(super) fn pop_item(
        &mut self,
        index: &mut usize,
        can_start: impl Fn(Option<i64>) -> bool,
    ) -> Option<(FetchInfo, FetchItem)> {
        loop {
            let (info, items) = self.0.get_mut(*index)?;
            let info = *info;
            let is_startable = match info.state {
                FetchState::Active => can_start(items.get_stream_id()),
                FetchState::Paused => false,
                FetchState::Cancelled => true,
            };
            if is_startable {
                let (item, is_last) = items.pop();
                if is_last {
                    self.0.remove(*index);
                }
                return Some((info, item));
            }
            *index += 1;
        }
    }
}

impl FetchItems {
    fn get_stream_id(&self) -> Option<i64> {
        match self {
            Self::Chunks { stream, .. } | Self::Streams { next: ChunkId { stream, .. }, .. } => Some(*stream),
            Self::OrderedStream(_) => None,
        }
    }

    /// Removes the first item. Also returns whether it was the last.
    #[inline]
    fn pop(&mut self) -> (FetchItem, bool) {
        match self {
            Self::Chunks { stream, indexes } => {
                let index = indexes.next().unwrap_or_default();
                (FetchItem::Chunk(ChunkId { stream: *stream, index }), RangeInclusive::is_empty(indexes))
            }
            Self::OrderedStream(name) => (FetchItem::OrderedStream(std::mem::take(name)), true),
            Self::Streams { next, names } => {
                let item = FetchItem::Stream { chunk: *next, name: names.pop_front().unwrap_or_default() };
                next.index += 1;
                (item, names.is_empty())
            }
        }
    }
}
