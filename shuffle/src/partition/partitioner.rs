//! The interface of a partitioner.

use crate::error::BoxError;

/// Assigns each key to one of a fixed number of partitions. The assignment must be the same in every map task
/// of a shuffle.
///
/// ```
/// use croupier_shuffle::{BoxError, Partitioner};
///
/// struct ByFirstByte;
///
/// impl Partitioner for ByFirstByte {
///     fn partitions(&self) -> u32 {
///         256
///     }
///
///     fn partition(&self, key: &[u8]) -> Result<u32, BoxError> {
///         Ok(u32::from(*key.first().ok_or("the key is empty")?))
///     }
/// }
/// ```
pub trait Partitioner: Send + Sync + 'static {
    /// Returns the number of partitions.
    fn partitions(&self) -> u32;

    /// Returns the partition of `key`. The writer rejects the record if the result is out of range.
    ///
    /// # Errors
    /// If `key` is not valid for this partitioner. The writer then rejects the record.
    fn partition(&self, key: &[u8]) -> Result<u32, BoxError>;
}
