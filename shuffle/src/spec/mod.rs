//! The public description of a shuffle.

#[cfg(feature = "arrow")]
mod arrow;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use crate::dependency::Dependency;
use crate::format::{
    ByteKeys, Format, FormatFactory, Opaque, OpaqueFactory, Pairs, RecordFactory, Rows, Typed,
};
use crate::partition::{HashPartitioner, Partitioner};
use crate::records::{
    Aggregator, Framing, KeyOrder, Reduce, Serializable, SortKey, TypedOrder, create_aggregator,
};
use crate::write::WriterKind;

/// Describes a shuffle, as Spark's `ShuffleDependency` does. Every participating executor registers the same
/// spec.
///
/// Each constructor takes the shuffle id, the number of maps, and the partitioning.
///
/// ```
/// use croupier_shuffle::{ByteOrder, HashPartitioner, ShuffleSpec};
///
/// let counts = ShuffleSpec::typed::<String, u64>(0, 8, HashPartitioner::new(200)).reduce(|a, b| a + b);
/// let sorted = ShuffleSpec::pairs(1, 8, HashPartitioner::new(200)).order(ByteOrder);
/// ```
#[must_use]
pub struct ShuffleSpec<F: Format = Pairs> {
    pub(crate) dependency: Dependency,
    pub(crate) requested_writer: Option<WriterKind>,
    pub(crate) factory: Arc<dyn FormatFactory<F>>,
}

impl ShuffleSpec {
    /// Describes shuffle `shuffle_id` of byte keys and values, written by `map_count` maps and partitioned by
    /// `partitioner`.
    pub fn pairs(shuffle_id: u32, map_count: u32, partitioner: impl Partitioner) -> ShuffleSpec<Pairs> {
        ShuffleSpec::new(Dependency::new(shuffle_id, map_count, partitioner, Framing::Pairs), RecordFactory)
    }

    /// Describes shuffle `shuffle_id` of serde types, written by `map_count` maps and partitioned by
    /// `partitioner`.
    pub fn typed<K: Serializable, V: Serializable>(
        shuffle_id: u32,
        map_count: u32,
        partitioner: impl Partitioner,
    ) -> ShuffleSpec<Typed<K, V>> {
        ShuffleSpec::new(Dependency::new(shuffle_id, map_count, partitioner, Framing::Pairs), RecordFactory)
    }

    /// Describes shuffle `shuffle_id` of rows in Spark SQL's framing, written by `map_count` maps and
    /// partitioned by `partitioner`.
    pub fn rows(shuffle_id: u32, map_count: u32, partitioner: impl Partitioner) -> ShuffleSpec<Rows> {
        ShuffleSpec::new(Dependency::new(shuffle_id, map_count, partitioner, Framing::Rows), RecordFactory)
    }

    /// Describes shuffle `shuffle_id` of `partition_count` partitions that the caller encodes, written by
    /// `map_count` maps.
    pub fn opaque(shuffle_id: u32, map_count: u32, partition_count: u32) -> ShuffleSpec<Opaque> {
        let partitioner = HashPartitioner::new(partition_count);
        ShuffleSpec::new(Dependency::new(shuffle_id, map_count, partitioner, Framing::None), OpaqueFactory)
    }

    /// Combines the values of each key with `aggregator`.
    pub fn aggregate(mut self, aggregator: impl Aggregator) -> Self {
        self.dependency.aggregator = Some(Arc::new(aggregator));
        self
    }

    /// Combines the values of each key with `merge`, which merges its second argument into its first. It must
    /// be associative and commutative.
    pub fn reduce(self, merge: impl Fn(&mut Vec<u8>, &[u8]) + Send + Sync + 'static) -> Self {
        self.aggregate(Reduce(merge))
    }
}

impl<F: Format> ShuffleSpec<F> {
    fn new(dependency: Dependency, factory: impl FormatFactory<F> + 'static) -> Self {
        Self { dependency, requested_writer: None, factory: Arc::new(factory) }
    }

    /// Sets whether maps also combine values, which is the default. Set `is_enabled` to false if combiners are
    /// no smaller than their values, as in grouping.
    pub fn map_side_combine(mut self, is_enabled: bool) -> Self {
        self.dependency.map_side_combine = is_enabled;
        self
    }

    /// Replaces the combining table's hash function, a randomly seeded foldhash, with `hash_function`. It does
    /// not affect partitions or results. Use a keyed SipHash if an adversary controls the keys.
    pub fn key_hasher(mut self, hash_function: fn(&[u8]) -> u64) -> Self {
        self.dependency.key_hasher = Some(hash_function);
        self
    }

    /// Uses the writer `kind` instead of selecting one. Registration fails if it does not support the shuffle.
    pub fn writer(mut self, kind: WriterKind) -> Self {
        self.requested_writer = Some(kind);
        self
    }
}

impl<F: ByteKeys> ShuffleSpec<F> {
    /// Sorts each reader's records by `order`. The order of records with equal keys is unspecified.
    pub fn order(mut self, order: impl KeyOrder) -> Self {
        self.dependency.key_order = Some(Arc::new(order));
        self
    }
}

impl<K: Serializable, V: Serializable> ShuffleSpec<Typed<K, V>> {
    /// Combines the values of each key with `merge`, which must be associative and commutative. This is
    /// Spark's `reduceByKey`.
    pub fn reduce(self, merge: impl Fn(V, V) -> V + Send + Sync + 'static) -> Self {
        let merge_values = Arc::new(merge);
        let merge_combiners = merge_values.clone();
        self.aggregate(
            |value| value,
            move |left, right| merge_values(left, right),
            move |left, right| merge_combiners(left, right),
        )
    }

    /// Folds the values of each key into a combiner, which readers yield. This is Spark's `combineByKey`:
    /// `create` converts the first value, `merge_value` adds another, and `merge_combiners` merges two combiners.
    pub fn aggregate<C: Serializable>(
        self,
        create: impl Fn(V) -> C + Send + Sync + 'static,
        merge_value: impl Fn(C, V) -> C + Send + Sync + 'static,
        merge_combiners: impl Fn(C, C) -> C + Send + Sync + 'static,
    ) -> ShuffleSpec<Typed<K, V, C>> {
        let Self { mut dependency, requested_writer, .. } = self;
        dependency.aggregator = Some(Arc::new(create_aggregator(create, merge_value, merge_combiners)));
        ShuffleSpec { dependency, requested_writer, factory: Arc::new(RecordFactory) }
    }
}

impl<K: SortKey, V: Serializable, C: Serializable> ShuffleSpec<Typed<K, V, C>> {
    /// Sorts each reader's records by the [`Ord`] of `K`. The order of records with equal keys is unspecified.
    pub fn sorted(mut self) -> Self {
        self.dependency.key_order = Some(Arc::new(TypedOrder::<K>(PhantomData)));
        self
    }
}

impl<F: Format> Clone for ShuffleSpec<F> {
    fn clone(&self) -> Self {
        Self { dependency: self.dependency.clone(), factory: self.factory.clone(), ..*self }
    }
}

impl<F: Format> fmt::Debug for ShuffleSpec<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ShuffleSpec").field(&self.dependency).finish()
    }
}
