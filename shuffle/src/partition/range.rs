//! Partitioning by key range.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::partitioner::Partitioner;
use crate::error::{BoxError, ShuffleError};
use crate::records::{KeyEncoder, KeyOrder, SortKey, TypedOrder};

/// Assigns smaller keys to lower partitions, so that the concatenation of sorted partitions is sorted.
///
/// The same sample, in any order, gives the same bounds in every process. With about 100 sampled keys per
/// partition, partition sizes differ by about 10%.
///
/// ```
/// use croupier_shuffle::{ByteOrder, Partitioner, RangePartitioner};
///
/// let partitioner = RangePartitioner::from_sample(2, ["d", "a", "c", "b"], ByteOrder);
/// assert_eq!(partitioner.partition(b"apple")?, 0);
/// assert_eq!(partitioner.partition(b"cherry")?, 1);
/// # Ok::<(), croupier_shuffle::BoxError>(())
/// ```
#[derive(Clone)]
pub struct RangePartitioner {
    partition_count: u32,
    /// One for each partition except the last.
    bounds: Arc<[UpperBound]>,
    order: Arc<dyn KeyOrder>,
}

/// The largest key of a partition.
struct UpperBound {
    prefix: u64,
    key: Box<[u8]>,
}

impl RangePartitioner {
    /// Creates a partitioner whose bounds divide `sample`, sorted by `order`, evenly into `partition_count`
    /// partitions. If `sample` has too few distinct keys, the last partitions stay empty.
    pub fn from_sample(
        partition_count: u32,
        sample: impl IntoIterator<Item: AsRef<[u8]>>,
        order: impl KeyOrder,
    ) -> Self {
        let mut sample: Vec<_> = sample.into_iter().collect();
        sample.sort_by(|a, b| order.compare(a.as_ref(), b.as_ref()));
        let mut bounds = Vec::new();
        let mut remaining_keys = &sample[..];
        // Dividing only the remaining keys each time prevents one frequent key from emptying several
        // partitions.
        for remaining_partition_count in (2..=partition_count as usize).rev() {
            let bound_index = (remaining_keys.len() / remaining_partition_count).saturating_sub(1);
            let Some(bound) = remaining_keys.get(bound_index).map(AsRef::as_ref) else { break };
            bounds.push(UpperBound { prefix: order.prefix(bound), key: bound.into() });
            let key_count = remaining_keys.partition_point(|key| order.compare(key.as_ref(), bound).is_le());
            remaining_keys = &remaining_keys[key_count..];
        }
        Self { partition_count, bounds: bounds.into(), order: Arc::new(order) }
    }

    /// Like [`from_sample`](Self::from_sample), for a `sample` of [`Typed`](crate::Typed) keys in their
    /// [`Ord`] order.
    ///
    /// # Errors
    /// [`ShuffleError::Record`] if `sample` has a key that a writer would reject.
    pub fn from_typed_sample<K: SortKey>(partition_count: u32, sample: &[K]) -> Result<Self, ShuffleError> {
        let encoder = KeyEncoder::default();
        let mut encoded_keys = vec![Vec::new(); sample.len()];
        for (bytes, key) in encoded_keys.iter_mut().zip(sample) {
            encoder.encode::<K, K>(bytes, key).map_err(ShuffleError::record("encode"))?;
        }
        Ok(Self::from_sample(partition_count, encoded_keys, TypedOrder::<K>(PhantomData)))
    }
}

impl Partitioner for RangePartitioner {
    fn partitions(&self) -> u32 {
        self.partition_count
    }

    fn partition(&self, key: &[u8]) -> Result<u32, BoxError> {
        let prefix = self.order.prefix(key);
        let is_below_key = |bound: &UpperBound| {
            bound.prefix.cmp(&prefix).then_with(|| self.order.compare(&bound.key, key)).is_lt()
        };
        Ok(self.bounds.partition_point(is_below_key) as u32)
    }
}

impl fmt::Debug for RangePartitioner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RangePartitioner")
            .field("partition_count", &self.partition_count)
            .finish_non_exhaustive()
    }
}
