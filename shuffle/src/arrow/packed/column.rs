//! A buffered column of any packable type, before and after it is sorted.

use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::{Array, OffsetSizeTrait, downcast_primitive_array};
use arrow_buffer::NullBuffer;
use arrow_schema::DataType;

use super::bitmap::{BitBuffer, SortedBits, visit_valid_rows};
use super::bytes::{ByteBuffer, Scratch, SortedBytes};
use super::chunk::{ChunkFull, ChunkWriter};
use super::integers::{IntegerBuffer, NarrowIntegers};
use super::types::{Footprint, get_elements, get_slot_size, get_span, is_view};

/// The rows of a column in insertion order. It references no input array.
pub(in crate::arrow) struct ColumnBuffer {
    slot_size: usize,
    validity: BitBuffer,
    values: ValueBuffer,
}

/// `Integers` and `Bytes` have values only for valid rows. The others have one for every row.
enum ValueBuffer {
    Boolean(BitBuffer),
    /// Any primitive type, as signed integers of `width` bytes.
    Integers {
        width: usize,
        low_words: IntegerBuffer,
        /// Empty unless `width` is 16. Each is XORed with the sign of its low word, so most are zero.
        high_words: IntegerBuffer,
    },
    Bytes {
        values: ByteBuffer,
        is_view: bool,
    },
    List {
        lengths: IntegerBuffer,
        elements: Box<ColumnBuffer>,
    },
    /// The null type is a struct without members.
    Struct(Vec<ColumnBuffer>),
}

impl ColumnBuffer {
    /// Creates an empty column of the packable `data_type`.
    pub(in crate::arrow) fn new(data_type: &DataType) -> Self {
        use DataType::*;
        let values = match data_type {
            Null => ValueBuffer::Struct(Vec::new()),
            Boolean => ValueBuffer::Boolean(BitBuffer::new()),
            List(child) | LargeList(child) | FixedSizeList(child, _) | Map(child, _) => ValueBuffer::List {
                lengths: IntegerBuffer::default(),
                elements: Box::new(Self::new(child.data_type())),
            },
            Struct(members) => {
                ValueBuffer::Struct(members.iter().map(|member| Self::new(member.data_type())).collect())
            }
            _ if let Some(width) = data_type.primitive_width() => ValueBuffer::Integers {
                width,
                low_words: IntegerBuffer::default(),
                high_words: IntegerBuffer::default(),
            },
            _ => ValueBuffer::Bytes { values: ByteBuffer::new(), is_view: is_view(data_type) },
        };
        Self { slot_size: get_slot_size(data_type), validity: BitBuffer::new(), values }
    }

    /// Appends `rows` of `array`, which has the column's type up to nullability and metadata.
    pub(in crate::arrow) fn append(&mut self, array: &dyn Array, rows: Range<usize>) {
        let nulls = array.nulls().filter(|nulls| nulls.null_count() > 0);
        self.validity.append(nulls.map(NullBuffer::inner), rows.clone());
        match &mut self.values {
            ValueBuffer::Boolean(bits) => bits.append(Some(array.as_boolean().values()), rows),
            ValueBuffer::Integers { width, low_words, high_words } => {
                let source = PrimitiveRows { bytes: get_primitive_bytes(array), nulls, rows };
                match width {
                    1 => source.append_to(low_words, |bytes| i8::from_ne_bytes(bytes).into()),
                    2 => source.append_to(low_words, |bytes| i16::from_ne_bytes(bytes).into()),
                    4 => source.append_to(low_words, |bytes| i32::from_ne_bytes(bytes).into()),
                    8 => source.append_to(low_words, i64::from_ne_bytes),
                    _ => {
                        source.append_to(low_words, |bytes| i128::from_ne_bytes(bytes) as i64);
                        source.append_to(high_words, |bytes| {
                            let value = i128::from_ne_bytes(bytes);
                            (value >> 64) as i64 ^ (value as i64 >> 63)
                        });
                    }
                }
            }
            ValueBuffer::Bytes { values, .. } => values.append(array, rows),
            ValueBuffer::List { lengths, elements } => {
                if let Some((child, child_rows)) = get_elements(array, &rows) {
                    elements.append(child, child_rows);
                }
                match array.data_type() {
                    DataType::List(_) => append_lengths(lengths, array.as_list::<i32>().offsets(), rows),
                    DataType::LargeList(_) => append_lengths(lengths, array.as_list::<i64>().offsets(), rows),
                    DataType::FixedSizeList(_, len) => rows.for_each(|_| lengths.push((*len).into())),
                    _ => append_lengths(lengths, array.as_map().offsets(), rows),
                }
            }
            ValueBuffer::Struct(members) => {
                for (index, member) in members.iter_mut().enumerate() {
                    member.append(array.as_struct().column(index), rows.clone());
                }
            }
        }
    }

    /// Adds the memory of this column. Its ancestors hold `ancestor_scratch` bytes while it is sorted.
    pub(in crate::arrow) fn add_footprint(&self, footprint: &mut Footprint, ancestor_scratch: usize) {
        self.validity.add_footprint(footprint);
        let mut valid_count = 0;
        match &self.values {
            ValueBuffer::Boolean(bits) => bits.add_footprint(footprint),
            ValueBuffer::Integers { width, low_words, high_words } => {
                low_words.add_footprint(footprint, size_of::<i64>().min(*width));
                high_words.add_footprint(footprint, size_of::<i64>());
                valid_count = low_words.len();
            }
            ValueBuffer::Bytes { values, .. } => {
                values.add_footprint(footprint);
                valid_count = values.len();
            }
            ValueBuffer::List { lengths, elements } => {
                lengths.add_footprint(footprint, size_of::<u32>());
                footprint.add_sorted(lengths.len() * size_of::<u32>());
                elements
                    .add_footprint(footprint, ancestor_scratch + elements.validity.len() * size_of::<u32>());
            }
            ValueBuffer::Struct(members) => {
                members.iter().for_each(|member| member.add_footprint(footprint, ancestor_scratch));
            }
        }
        let own_scratch = if self.validity.has_unset_bits() { valid_count * size_of::<u32>() } else { 0 };
        footprint.scratch = footprint.scratch.max(ancestor_scratch + own_scratch);
    }

    /// Returns the rows, each at its index in `ranks`.
    pub(in crate::arrow) fn sort(self, ranks: &[u32]) -> SortedColumn {
        let validity = self.validity.sort(ranks);
        let rank_valid_rows = || self.validity.rank_set_bits(&validity, ranks);
        let values = match self.values {
            ValueBuffer::Boolean(bits) => SortedValues::Boolean(bits.sort(ranks)),
            ValueBuffer::Integers { width, low_words, high_words } => {
                let valid_ranks = rank_valid_rows();
                let ranks = valid_ranks.as_deref().unwrap_or(ranks);
                let high_words = (width > size_of::<i64>()).then(|| high_words.sort(ranks));
                SortedValues::Integers { low_words: low_words.sort(ranks), high_words }
            }
            ValueBuffer::Bytes { values, is_view } => SortedValues::Bytes {
                values: values.sort(rank_valid_rows().as_deref().unwrap_or(ranks)),
                is_view,
            },
            ValueBuffer::List { lengths, elements } => sort_lists(lengths, *elements, ranks),
            ValueBuffer::Struct(members) => {
                SortedValues::Struct(members.into_iter().map(|member| member.sort(ranks)).collect())
            }
        };
        SortedColumn { slot_size: self.slot_size, validity, values }
    }
}

struct PrimitiveRows<'a> {
    bytes: &'a [u8],
    nulls: Option<&'a NullBuffer>,
    rows: Range<usize>,
}

impl PrimitiveRows<'_> {
    fn append_to<const WIDTH: usize>(
        &self,
        output: &mut IntegerBuffer,
        convert: impl Fn([u8; WIDTH]) -> i64,
    ) {
        let values = self.bytes.as_chunks::<WIDTH>().0;
        match self.nulls {
            None => output.extend(&values[self.rows.clone()], |&bytes| convert(bytes)),
            nulls => visit_valid_rows(nulls, self.rows.clone(), |row| output.push(convert(values[row]))),
        }
    }
}

fn get_primitive_bytes(array: &dyn Array) -> &[u8] {
    downcast_primitive_array! {
        array => array.values().inner().as_slice(),
        data_type => unreachable!("{data_type} is not a primitive type"),
    }
}

fn append_lengths<O: OffsetSizeTrait>(lengths: &mut IntegerBuffer, offsets: &[O], rows: Range<usize>) {
    rows.for_each(|row| lengths.push(get_span(offsets, &(row..row + 1)).len() as i64));
}

fn sort_lists(lengths: IntegerBuffer, elements: ColumnBuffer, ranks: &[u32]) -> SortedValues {
    let lengths = lengths.sort(ranks);
    let mut offsets = Vec::with_capacity(ranks.len() + 1);
    let mut element_count = 0;
    offsets.push(0);
    lengths.copy_range(0..ranks.len(), &mut offsets, |len| {
        element_count += len as u32;
        element_count
    });
    let mut element_ranks = Vec::with_capacity(element_count as usize);
    for &rank in ranks {
        element_ranks.extend(offsets[rank as usize]..offsets[rank as usize + 1]);
    }
    SortedValues::List { lengths, offsets, elements: Box::new(elements.sort(&element_ranks)) }
}

/// The rows of a column in partition order.
pub(in crate::arrow) struct SortedColumn {
    slot_size: usize,
    validity: SortedBits,
    values: SortedValues,
}

enum SortedValues {
    Boolean(SortedBits),
    Integers { low_words: NarrowIntegers, high_words: Option<NarrowIntegers> },
    Bytes { values: SortedBytes, is_view: bool },
    List { lengths: NarrowIntegers, offsets: Vec<u32>, elements: Box<SortedColumn> },
    Struct(Vec<SortedColumn>),
}

impl SortedColumn {
    /// Writes `rows` to `chunk`.
    pub(in crate::arrow) fn write_rows(
        &self,
        chunk: &mut ChunkWriter,
        scratch: &mut Scratch,
        rows: Range<usize>,
    ) -> Result<(), ChunkFull> {
        chunk.add_decoded_size(rows.len() * self.slot_size)?;
        let valid_range = self.validity.write_range(chunk, rows.clone());
        match &self.values {
            SortedValues::Boolean(bits) => {
                bits.write_range(chunk, rows);
            }
            SortedValues::Integers { low_words, high_words } => {
                low_words.write_range(chunk, valid_range.clone());
                if let Some(high_words) = high_words {
                    high_words.write_range(chunk, valid_range);
                }
            }
            SortedValues::Bytes { values, is_view } => {
                values.write_range(chunk, scratch, valid_range, *is_view)?
            }
            SortedValues::List { lengths, offsets, elements } => {
                lengths.write_range(chunk, rows.clone());
                elements.write_rows(
                    chunk,
                    scratch,
                    offsets[rows.start] as usize..offsets[rows.end] as usize,
                )?;
            }
            SortedValues::Struct(members) => {
                members.iter().try_for_each(|member| member.write_rows(chunk, scratch, rows.clone()))?;
            }
        }
        Ok(())
    }
}
