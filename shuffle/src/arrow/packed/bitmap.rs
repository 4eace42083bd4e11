//! Bitmaps: the validity of any column, and the values of a boolean column.

use std::ops::Range;

use arrow_buffer::bit_chunk_iterator::{BitChunks, UnalignedBitChunk};
use arrow_buffer::bit_iterator::BitIndexIterator;
use arrow_buffer::bit_util::set_bit;
use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder, NullBuffer, NullBufferBuilder};

use super::chunk::{ChunkCursor, ChunkWriter, Result, Section, Selection, count_selected, create_error};
use super::types::Footprint;

// The tags of a stored bitmap.
const ALL_SET: u64 = 0;
const NONE_SET: u64 = 1;
const MIXED: u64 = 2;

const WORD_BITS: usize = u64::BITS as usize;

/// Bits in insertion order. It allocates nothing while all are set.
pub(super) struct BitBuffer(NullBufferBuilder);

impl BitBuffer {
    pub(super) fn new() -> Self {
        Self(NullBufferBuilder::new(0))
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Appends `range` of `bits`. `None` means that all are set.
    pub(super) fn append(&mut self, bits: Option<&BooleanBuffer>, range: Range<usize>) {
        match bits {
            Some(bits) => self.0.append_buffer(&NullBuffer::new(bits.slice(range.start, range.len()))),
            None => self.0.append_n_non_nulls(range.len()),
        }
    }

    pub(super) fn has_unset_bits(&self) -> bool {
        self.0.as_slice().is_some()
    }

    pub(super) fn add_footprint(&self, footprint: &mut Footprint) {
        if self.has_unset_bits() {
            footprint.buffered += self.0.allocated_size();
            footprint.add_sorted(self.len().div_ceil(WORD_BITS) * (size_of::<u64>() + size_of::<u32>()));
        }
    }

    /// Returns the bits, each at its index in `ranks`.
    pub(super) fn sort(&self, ranks: &[u32]) -> SortedBits {
        let Some(bits) = self.0.as_slice() else { return SortedBits::AllSet };
        // The extra word allows counting the bits before the end.
        let mut words = vec![[0; 8]; ranks.len() / WORD_BITS + 1];
        for index in BitIndexIterator::new(bits, 0, ranks.len()) {
            set_bit(words.as_flattened_mut(), ranks[index] as usize);
        }
        let mut total = 0;
        let count_preceding = |word: &[u8; 8]| {
            let count = total;
            total += u64::from_le_bytes(*word).count_ones();
            count
        };
        SortedBits::Mixed { preceding_counts: words.iter().map(count_preceding).collect(), words }
    }

    /// Returns the ranks of the values that exist only where a bit is set, or `None` if those equal `ranks`.
    /// `sorted` is the result of [`Self::sort`] for `ranks`.
    pub(super) fn rank_set_bits(&self, sorted: &SortedBits, ranks: &[u32]) -> Option<Vec<u32>> {
        let set_indexes = BitIndexIterator::new(self.0.as_slice()?, 0, ranks.len());
        let mut set_ranks = Vec::with_capacity(sorted.count_set_before(ranks.len()));
        set_ranks.extend(set_indexes.map(|index| sorted.count_set_before(ranks[index] as usize) as u32));
        Some(set_ranks)
    }
}

pub(super) enum SortedBits {
    AllSet,
    Mixed {
        words: Vec<[u8; 8]>,
        /// The number of set bits before each word.
        preceding_counts: Vec<u32>,
    },
}

impl SortedBits {
    /// Writes `range` to `chunk`. Returns the corresponding range of the values that exist only where a bit is
    /// set.
    pub(super) fn write_range(&self, chunk: &mut ChunkWriter, range: Range<usize>) -> Range<usize> {
        let set_range = self.count_set_before(range.start)..self.count_set_before(range.end);
        match self {
            Self::Mixed { words, .. } if (1..range.len()).contains(&set_range.len()) => {
                chunk.write_varint(MIXED);
                let output = chunk.section_mut(Section::Bitmaps);
                let end = output.len() + range.len().div_ceil(8);
                for word in BitChunks::new(words.as_flattened(), range.start, range.len()).iter_padded() {
                    output.extend_from_slice(&word.to_le_bytes());
                }
                output.truncate(end);
            }
            _ => chunk.write_varint(if set_range.len() == range.len() { ALL_SET } else { NONE_SET }),
        }
        set_range
    }

    #[inline]
    fn count_set_before(&self, index: usize) -> usize {
        let Self::Mixed { words, preceding_counts } = self else { return index };
        let low_bits = u64::from_le_bytes(words[index / WORD_BITS]) & ((1 << (index % WORD_BITS)) - 1);
        (preceding_counts[index / WORD_BITS] + low_bits.count_ones()) as usize
    }
}

/// Calls `visit` for each of `rows` that is valid according to `nulls`.
#[inline]
pub(super) fn visit_valid_rows(nulls: Option<&NullBuffer>, rows: Range<usize>, mut visit: impl FnMut(usize)) {
    // With only one call of `visit`, the compiler inlines it.
    let mut valid_indexes =
        nulls.map(|nulls| BitIndexIterator::new(nulls.validity(), nulls.offset() + rows.start, rows.len()));
    let mut all_indexes = 0..rows.len();
    while let Some(index) = valid_indexes.as_mut().map_or_else(|| all_indexes.next(), Iterator::next) {
        visit(rows.start + index);
    }
}

/// Reads a bitmap from each of `cursors`, and concatenates their `selections`. Returns the bits, or `None` if
/// all are set, and the selections of the values that exist only where a bit is set.
pub(super) fn decode_bitmaps(
    cursors: &mut [ChunkCursor<'_>],
    selections: &[Selection],
) -> Result<(Option<BooleanBuffer>, Vec<Selection>)> {
    let mut builder: Option<BooleanBufferBuilder> = None;
    let mut set_selections = Vec::with_capacity(selections.len());
    for (index, (cursor, selection)) in cursors.iter_mut().zip(selections).enumerate() {
        let Selection { value_count, range } = selection.clone();
        let tag = cursor.read_varint()?;
        if tag == ALL_SET {
            builder.iter_mut().for_each(|builder| builder.append_n(range.len(), true));
            set_selections.push(selection.clone());
            continue;
        }
        let builder = builder.get_or_insert_with(|| {
            let mut builder = BooleanBufferBuilder::new(count_selected(selections));
            builder.append_n(count_selected(&selections[..index]), true);
            builder
        });
        set_selections.push(match tag {
            NONE_SET => {
                builder.append_n(range.len(), false);
                Selection { value_count: 0, range: 0..0 }
            }
            MIXED => {
                let bits = cursor.read_bytes(Section::Bitmaps, value_count.div_ceil(8))?;
                let count_set_before = |end| UnalignedBitChunk::new(bits, 0, end).count_ones();
                builder.append_packed_range(range.clone(), bits);
                let range = count_set_before(range.start)..count_set_before(range.end);
                Selection { value_count: count_set_before(value_count), range }
            }
            _ => return Err(create_error(format!("a bitmap has the tag {tag}"))),
        });
    }
    Ok((builder.map(|mut builder| builder.finish()), set_selections))
}

/// Moves each of `values` to the next valid index of `nulls`. Null rows get the default value.
pub(super) fn spread_values<T: Copy + Default>(values: Vec<T>, nulls: Option<&NullBuffer>) -> Vec<T> {
    let Some(nulls) = nulls else { return values };
    let mut output = vec![T::default(); nulls.len()];
    nulls.valid_indices().zip(values).for_each(|(row, value)| output[row] = value);
    output
}
