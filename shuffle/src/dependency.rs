//! The description of a shuffle that writers and readers use, independent of its format's types.

use std::fmt;
use std::sync::Arc;

use crate::partition::Partitioner;
use crate::records::{Aggregation, Aggregator, Framing, InputKind, KeyOrder};
use crate::sort::{HashFunction, SortOptions};

/// The default target size of a piece, and thus of a batch. Small enough to stay in the CPU cache.
pub(crate) const DEFAULT_PIECE_SIZE: usize = 60 << 10;

/// The equivalent of Spark's `ShuffleDependency`.
#[derive(Clone)]
pub(crate) struct Dependency {
    pub(crate) shuffle_id: u32,
    pub(crate) map_count: u32,
    pub(crate) partition_count: u32,
    pub(crate) partitioner: Arc<dyn Partitioner>,
    pub(crate) framing: Framing,
    pub(crate) envelope: Envelope,
    /// The result of [`hash_schema`] for the format's schema, which is empty except for Arrow.
    pub(crate) schema_hash: u32,
    /// The approximate number of bytes that a reader decompresses at a time.
    pub(crate) piece_size: usize,
    pub(crate) aggregator: Option<Arc<dyn Aggregator>>,
    pub(crate) map_side_combine: bool,
    pub(crate) key_hasher: Option<HashFunction>,
    pub(crate) key_order: Option<Arc<dyn KeyOrder>>,
}

/// The bytes that a format writes before and after the contents of each non-empty shuffle block.
#[derive(Clone, Default)]
pub(crate) struct Envelope {
    pub(crate) header: Vec<u8>,
    pub(crate) trailer: Vec<u8>,
}

/// Returns the value by which map statuses identify `encoded_schema`.
pub(crate) fn hash_schema(encoded_schema: &[u8]) -> u32 {
    twox_hash::XxHash32::oneshot(0, encoded_schema)
}

impl Dependency {
    pub(crate) fn new(
        shuffle_id: u32,
        map_count: u32,
        partitioner: impl Partitioner,
        framing: Framing,
    ) -> Self {
        Self {
            shuffle_id,
            map_count,
            partition_count: partitioner.partitions(),
            partitioner: Arc::new(partitioner),
            framing,
            envelope: Envelope::default(),
            schema_hash: hash_schema(&[]),
            piece_size: DEFAULT_PIECE_SIZE,
            aggregator: None,
            map_side_combine: true,
            key_hasher: None,
            key_order: None,
        }
    }

    pub(crate) fn combines_on_map_side(&self) -> bool {
        self.aggregator.is_some() && self.map_side_combine
    }

    /// Returns the options of the sort writer.
    pub(crate) fn map_sort_options(&self) -> SortOptions {
        let aggregator = self.aggregator.clone().filter(|_| self.map_side_combine);
        self.create_sort_options(aggregator, InputKind::Values)
    }

    /// Returns the options of a reader's sorter, or `None` if readers neither combine nor sort.
    pub(crate) fn reduce_sort_options(&self) -> Option<SortOptions> {
        let input_kind = if self.map_side_combine { InputKind::Combiners } else { InputKind::Values };
        let needs_sorter = self.aggregator.is_some() || self.key_order.is_some();
        needs_sorter.then(|| self.create_sort_options(self.aggregator.clone(), input_kind))
    }

    fn create_sort_options(
        &self,
        aggregator: Option<Arc<dyn Aggregator>>,
        input_kind: InputKind,
    ) -> SortOptions {
        SortOptions {
            framing: self.framing,
            key_order: self.key_order.clone(),
            aggregation: aggregator.map(|aggregator| Aggregation { aggregator, input_kind }),
            key_hasher: self.key_hasher,
        }
    }
}

impl fmt::Debug for Dependency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dependency")
            .field("shuffle_id", &self.shuffle_id)
            .field("map_count", &self.map_count)
            .field("partition_count", &self.partition_count)
            .field("aggregates", &self.aggregator.is_some())
            .field("sorts", &self.key_order.is_some())
            .finish_non_exhaustive()
    }
}
