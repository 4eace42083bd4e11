//! Buffered strings and binary values.
//!
//! Each value is copied once, and only a reference to it is sorted. While a column has few distinct values,
//! it stores each of them once, and the reference is a dictionary id.

use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::types::{ByteArrayType, ByteViewType};
use arrow_array::{Array, GenericByteArray, GenericByteViewArray};
use arrow_buffer::NullBuffer;
use arrow_data::ByteView;
use arrow_schema::DataType;

use super::bitmap::visit_valid_rows;
use super::chunk::{ChunkFull, ChunkWriter};
use super::integers::{IntegerBuffer, NarrowIntegers};
use super::interner::{Interner, MAX_INLINE_LEN};
use super::packing::{pad_prefix, write_integers};
use super::store::Value;
use super::types::{Footprint, get_span};

/// The number of values by which a prefetch precedes the copy.
const PREFETCH_DISTANCE: usize = 16;

/// Values in insertion order.
pub(super) struct ByteBuffer {
    references: IntegerBuffer,
    interner: Interner,
}

impl ByteBuffer {
    pub(super) fn new() -> Self {
        Self { references: IntegerBuffer::default(), interner: Interner::new() }
    }

    pub(super) fn len(&self) -> usize {
        self.references.len()
    }

    /// Appends the valid `rows` of `array`, which has a string or binary type.
    pub(super) fn append(&mut self, array: &dyn Array, rows: Range<usize>) {
        match array.data_type() {
            DataType::Utf8 => self.append_contiguous(array.as_string::<i32>(), rows),
            DataType::LargeUtf8 => self.append_contiguous(array.as_string::<i64>(), rows),
            DataType::Binary => self.append_contiguous(array.as_binary::<i32>(), rows),
            DataType::LargeBinary => self.append_contiguous(array.as_binary::<i64>(), rows),
            DataType::Utf8View => self.append_views(array.as_string_view(), rows),
            DataType::BinaryView => self.append_views(array.as_binary_view(), rows),
            _ => {
                let array = array.as_fixed_size_binary();
                let len = array.value_size();
                let get_value = |row| Value { data: &array.value_data()[row * len..], len };
                self.append_values(array.nulls(), rows, |row| create_view(get_value(row)), get_value);
            }
        }
    }

    pub(super) fn add_footprint(&self, footprint: &mut Footprint) {
        self.references.add_footprint(footprint, size_of::<u32>());
        footprint.buffered += self.interner.memory_size();
    }

    /// Returns the values, each at its index in `ranks`.
    pub(super) fn sort(self, ranks: &[u32]) -> SortedBytes {
        SortedBytes { references: self.references.sort(ranks), interner: self.interner }
    }

    fn append_contiguous<T: ByteArrayType>(&mut self, array: &GenericByteArray<T>, rows: Range<usize>) {
        let offsets = array.value_offsets();
        let data = array.value_data();
        let get_value = |row| {
            let span = get_span(offsets, &(row..row + 1));
            Value { data: &data[span.start..], len: span.len() }
        };
        self.append_values(array.nulls(), rows, |row| create_view(get_value(row)), get_value);
    }

    fn append_views<T: ByteViewType>(&mut self, array: &GenericByteViewArray<T>, rows: Range<usize>) {
        let views = &array.views()[..];
        let view_bytes = array.views().inner().as_slice();
        let buffers = &array.data_buffers()[..];
        let get_value = |row: usize| {
            let view = ByteView::from(views[row]);
            let len = view.length as usize;
            let data = if len <= MAX_INLINE_LEN {
                &view_bytes[row * size_of::<u128>() + size_of::<u32>()..]
            } else {
                &buffers[view.buffer_index as usize][view.offset as usize..]
            };
            Value { data, len }
        };
        self.append_values(array.nulls(), rows, |row| views[row], get_value);
    }

    fn append_values<'a>(
        &mut self,
        nulls: Option<&NullBuffer>,
        rows: Range<usize>,
        get_view: impl Fn(usize) -> u128,
        get_value: impl Fn(usize) -> Value<'a>,
    ) {
        let Self { references, interner } = self;
        if interner.has_only_ids() {
            visit_valid_rows(nulls, rows, |row| {
                references.push(interner.intern(get_view(row), || get_value(row)) as i64)
            });
        } else {
            visit_valid_rows(nulls, rows, |row| references.push(interner.store.push(get_value(row)) as i64));
        }
    }
}

/// Returns the Arrow view of `value`. That of a long value has an arbitrary position.
#[inline]
fn create_view(value: Value<'_>) -> u128 {
    const MASKS: [u128; MAX_INLINE_LEN + 1] = {
        let mut masks = [0; MAX_INLINE_LEN + 1];
        let mut len = 0;
        while len < masks.len() {
            masks[len] = (1 << (8 * len)) - 1;
            len += 1;
        }
        masks
    };
    let prefix = u128::from_le_bytes(pad_prefix(value.data)) & MASKS[value.len.min(MAX_INLINE_LEN)];
    prefix << u32::BITS | value.len as u128
}

pub(super) struct SortedBytes {
    references: NarrowIntegers,
    interner: Interner,
}

/// Buffers that all columns reuse while they write a chunk.
#[derive(Default)]
pub(in crate::arrow) struct Scratch {
    /// The addresses of the values that the chunk stores.
    addresses: Vec<usize>,
    lengths: Vec<u32>,
    /// For each row, the index of its value in `addresses`.
    keys: Vec<u16>,
    keys_by_id: Vec<Option<u16>>,
}

impl SortedBytes {
    /// Writes the values in `range` to `chunk`. `shares_data` tells whether equal values are decoded once.
    pub(super) fn write_range(
        &self,
        chunk: &mut ChunkWriter,
        scratch: &mut Scratch,
        range: Range<usize>,
        shares_data: bool,
    ) -> Result<(), ChunkFull> {
        let row_count = range.len();
        if row_count == 0 {
            return Ok(());
        }
        self.select_values(scratch, range);
        let Scratch { addresses, lengths, keys, .. } = scratch;
        let store = &self.interner.store;
        lengths.clear();
        addresses.iter().take(PREFETCH_DISTANCE).for_each(|&address| store.prefetch(address));
        for (index, &address) in addresses.iter().enumerate() {
            if let Some(&later_address) = addresses.get(index + PREFETCH_DISTANCE) {
                store.prefetch(later_address);
            }
            let value = store.get(address);
            chunk.write_value(value)?;
            lengths.push(value.len as u32);
        }
        chunk.write_varint(lengths.len() as u64);
        write_integers(chunk, 0, lengths);
        if lengths.len() == row_count {
            return Ok(());
        }
        write_integers(chunk, 0, keys);
        if shares_data {
            return Ok(());
        }
        let stored_size: usize = lengths.iter().map(|&len| len as usize).sum();
        let expanded_size: usize = keys.iter().map(|&key| lengths[usize::from(key)] as usize).sum();
        chunk.add_decoded_size(expanded_size - stored_size)
    }

    /// Sets the addresses of `scratch` for `range`, and its keys if there is a dictionary. Keys are numbered by
    /// first use, so they can be omitted if all values are distinct.
    fn select_values(&self, scratch: &mut Scratch, range: Range<usize>) {
        let Scratch { addresses, keys, keys_by_id, .. } = scratch;
        let dictionary_addresses = &self.interner.dictionary_addresses[..];
        addresses.clear();
        if !self.interner.has_only_ids() {
            self.references.copy_range(range, addresses, |reference| {
                dictionary_addresses.get(reference as usize).copied().unwrap_or(reference as usize)
            });
            return;
        }
        keys.clear();
        keys_by_id.clear();
        keys_by_id.resize(dictionary_addresses.len(), None);
        self.references.copy_range(range, keys, |id| {
            *keys_by_id[id as usize].get_or_insert_with(|| {
                addresses.push(dictionary_addresses[id as usize]);
                (addresses.len() - 1) as u16
            })
        });
    }
}
