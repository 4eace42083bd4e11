//! The chunks that have been requested and not received, as disjoint ranges of indexes.
//!
//! A request is one range. A response in order shortens the range; one out of order splits it.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::protocol::ChunkId;

/// Maps each pending chunk to the `T` of its request, and to its position in that request.
pub(super) struct PendingChunks<T> {
    /// Keyed by stream and last index, which a response in order does not change.
    ranges: BTreeMap<(i64, i32), ChunkRange<T>>,
    len: usize,
}

/// Consecutive pending chunks of one request. Never empty.
#[derive(Clone)]
pub(super) struct ChunkRange<T> {
    indexes: Range<i32>,
    /// The index of the chunk at position 0 of the request.
    base_index: i32,
    pub(super) request: T,
}

/// A part of the range that was passed to [`PendingChunks::insert`].
pub(super) enum Insertion {
    New(Range<i32>),
    /// These chunks were already pending for another request, and are unchanged.
    Duplicate(Range<i32>),
}

impl<T: Clone> PendingChunks<T> {
    /// The number of chunks.
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn range_count(&self) -> usize {
        self.ranges.len()
    }

    /// Adds the chunks `indexes` of `stream` for `request`. Returns the parts of `indexes`, in order.
    pub(super) fn insert(&mut self, stream: i64, indexes: Range<i32>, request: &T) -> Vec<Insertion> {
        let mut insertions = Vec::new();
        let mut start = indexes.start;
        while start < indexes.end {
            let next = self.find_range(stream, start).map(|range| range.indexes.clone());
            let next = next.unwrap_or(indexes.end..indexes.end);
            let end = if next.contains(&start) {
                let end = next.end.min(indexes.end);
                insertions.push(Insertion::Duplicate(start..end));
                end
            } else {
                let end = next.start.min(indexes.end);
                let range =
                    ChunkRange { indexes: start..end, base_index: indexes.start, request: request.clone() };
                self.len += range.indexes.len();
                self.ranges.insert((stream, end - 1), range);
                insertions.push(Insertion::New(start..end));
                end
            };
            start = end;
        }
        insertions
    }

    /// Removes `chunk`, and returns its request and its position there. Returns `None` if it is not pending.
    pub(super) fn remove(&mut self, chunk: ChunkId) -> Option<(T, usize)> {
        let ChunkId { stream, index } = chunk;
        let range = self.find_range(stream, index).filter(|range| range.indexes.contains(&index))?;
        let removed = (range.request.clone(), range.get_position(index));
        let preceding = (range.indexes.start < index)
            .then(|| ChunkRange { indexes: range.indexes.start..index, ..range.clone() });
        range.indexes.start = index + 1;
        if range.indexes.is_empty() {
            self.ranges.remove(&(stream, index));
        }
        if let Some(preceding) = preceding {
            self.ranges.insert((stream, index - 1), preceding);
        }
        self.len -= 1;
        Some(removed)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut ChunkRange<T>> {
        self.ranges.values_mut()
    }

    /// Returns the range of `stream` that contains `index`, or else the first one after it.
    fn find_range(&mut self, stream: i64, index: i32) -> Option<&mut ChunkRange<T>> {
        let (&(found_stream, _), range) = self.ranges.range_mut((stream, index)..).next()?;
        (found_stream == stream).then_some(range)
    }
}

impl<T> ChunkRange<T> {
    /// The positions of these chunks in their request.
    pub(super) fn positions(&self) -> Range<usize> {
        self.get_position(self.indexes.start)..self.get_position(self.indexes.end)
    }

    fn get_position(&self, index: i32) -> usize {
        index.abs_diff(self.base_index) as usize
    }
}

impl<T> Default for PendingChunks<T> {
    fn default() -> Self {
        Self { ranges: BTreeMap::new(), len: 0 }
    }
}
