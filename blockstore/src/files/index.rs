//! The index file: the offset of each partition in the data file.

use std::ops::Range;

/// The most partitions that a map output may have: 16,777,216, the limit of Spark's serialized writer.
pub const MAX_PARTITIONS: u32 = 1 << 24;

/// The offsets of a map output's partitions. They start at zero and never decrease.
///
/// ```
/// use croupier_blockstore::files::Index;
///
/// let index = Index::parse(&Index::from_lengths([10, 0, 5]).to_bytes())?;
/// assert_eq!(index.range(1, 3), Some(10..15));
/// assert_eq!(index.range(3, 4), None);
/// # Ok::<(), croupier_blockstore::files::IndexError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Index {
    offsets: Box<[u64]>,
}

/// Why bytes are not an [`Index`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum IndexError {
    /// The file is empty, or ends inside an offset.
    #[error("an index holds one or more 8-byte offsets, but this one has {0} bytes")]
    Length(usize),
    /// The first offset is not zero.
    #[error("an index starts at offset 0, but this one starts at {0}")]
    Start(i64),
    /// This partition ends before it begins.
    #[error("the index gives partition {0} a negative length")]
    NegativeLength(usize),
}

impl Index {
    /// Parses `bytes`, the contents of an index file.
    ///
    /// # Errors
    /// If `bytes` is not a list of 8-byte offsets that start at zero and never decrease.
    pub fn parse(bytes: &[u8]) -> Result<Self, IndexError> {
        let (words @ [first, ..], []) = bytes.as_chunks::<8>() else {
            return Err(IndexError::Length(bytes.len()));
        };
        if *first != [0; 8] {
            return Err(IndexError::Start(i64::from_be_bytes(*first)));
        }
        let offsets: Box<[u64]> = words.iter().map(|word| u64::from_be_bytes(*word)).collect();
        match offsets.array_windows().position(|[start, end]| end.cast_signed() < start.cast_signed()) {
            Some(partition) => Err(IndexError::NegativeLength(partition)),
            None => Ok(Self { offsets }),
        }
    }

    /// The index of partitions with these `lengths`.
    pub fn from_lengths(lengths: impl IntoIterator<Item = u64>) -> Self {
        let mut end = 0u64;
        let ends = lengths.into_iter().map(|length| {
            end = end.saturating_add(length);
            end
        });
        Self { offsets: std::iter::once(0).chain(ends).collect() }
    }

    /// The contents of the index file.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.offsets.iter().flat_map(|offset| offset.to_be_bytes()).collect()
    }

    /// The byte range of the partitions `start..end` in the data file, or `None` if they do not all exist.
    #[inline]
    pub fn range(&self, start: u32, end: u32) -> Option<Range<u64>> {
        let range = *self.offsets.get(start as usize)?..*self.offsets.get(end as usize)?;
        (start <= end).then_some(range)
    }

    /// Each partition's length, in order.
    pub fn lengths(&self) -> impl ExactSizeIterator<Item = u64> + Clone {
        self.offsets.array_windows().map(|[start, end]| end - start)
    }

    /// The number of partitions.
    pub fn partitions(&self) -> usize {
        self.offsets.len() - 1
    }

    /// The expected length of the data file.
    pub fn data_len(&self) -> u64 {
        self.offsets[self.partitions()]
    }

    /// The size of its heap allocation, in bytes.
    pub fn heap_size(&self) -> usize {
        size_of_val(&*self.offsets)
    }
}
