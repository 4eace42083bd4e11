//! Decodes strings and binary values.
//!
//! Only the stored values are validated, as one buffer. Dictionary keys then select from that valid array.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{
    BinaryType, BinaryViewType, ByteArrayType, ByteViewType, LargeBinaryType, LargeUtf8Type, StringViewType,
    Utf8Type,
};
use arrow_array::{
    Array, ArrayRef, BinaryArray, GenericByteArray, GenericByteViewArray, OffsetSizeTrait, UInt32Array,
    make_array,
};
use arrow_buffer::{ArrowNativeType, Buffer, NullBuffer, OffsetBuffer};
use arrow_data::ArrayData;
use arrow_schema::{ArrowError, DataType};
use arrow_select::take::take;

use super::bitmap::spread_values;
use super::chunk::{ChunkCursor, Result, Section, Selection, count_selected, create_error};
use super::interner::MAX_INLINE_LEN;
use super::packing::PackedIntegers;
use super::types::is_view;

/// Decodes an array of `data_type`. `selections` has the values of the rows that are valid in `nulls`.
pub(super) fn decode_bytes(
    data_type: &DataType,
    cursors: &mut [ChunkCursor<'_>],
    selections: &[Selection],
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    let mut values = StoredValues { row_count: count_selected(selections), ..StoredValues::default() };
    for (cursor, selection) in cursors.iter_mut().zip(selections) {
        values.read_chunk(cursor, selection, is_view(data_type))?;
    }
    let Some(keys) = values.keys.take() else {
        values.lengths = spread_values(values.lengths, nulls.as_ref());
        return convert_binary(data_type, values.build_array(data_type, nulls)?);
    };
    let keys = UInt32Array::new(spread_values(keys, nulls.as_ref()).into(), nulls);
    convert_binary(data_type, take(&values.build_array(data_type, None)?, &keys, None)?)
}

/// Reads lengths from `cursor`, and appends those in `selection` to `lengths`. Returns the selection of the
/// items that they count.
pub(super) fn decode_lengths(
    cursor: &mut ChunkCursor<'_>,
    selection: &Selection,
    lengths: &mut Vec<u32>,
) -> Result<Selection> {
    let Selection { value_count, range } = selection.clone();
    let packed = PackedIntegers::read(cursor, value_count)?;
    let mut unselected = Vec::new();
    let [before, selected, after] =
        [(0..range.start, false), (range.clone(), true), (range.end..value_count, false)].map(
            |(part, is_selected)| {
                let output = if is_selected { &mut *lengths } else { &mut unselected };
                let start = output.len();
                packed.decode_range(part, output, |len| len as u32);
                sum_lengths(&output[start..])
            },
        );
    let total = before + selected + after;
    let value_count =
        usize::try_from(total).map_err(|_| create_error(format!("lengths add up to {total}")))?;
    Ok(Selection { value_count, range: before as usize..(before + selected) as usize })
}

pub(super) fn create_offsets<O: OffsetSizeTrait>(lengths: &[u32]) -> Result<OffsetBuffer<O>> {
    let total = sum_lengths(lengths) as usize;
    O::from_usize(total).ok_or(ArrowError::OffsetOverflowError(total))?;
    let mut end = 0;
    let mut offsets = Vec::with_capacity(lengths.len() + 1);
    offsets.push(O::zero());
    offsets.extend(lengths.iter().map(|&len| {
        end += len as usize;
        O::usize_as(end)
    }));
    Ok(OffsetBuffer::new(offsets.into()))
}

fn sum_lengths(lengths: &[u32]) -> u64 {
    lengths.iter().map(|&len| u64::from(len)).sum()
}

/// The values that several chunks store.
#[derive(Default)]
struct StoredValues<'a> {
    row_count: usize,
    lengths: Vec<u32>,
    /// The concatenated values of each chunk.
    data: Vec<&'a [u8]>,
    /// The index of each row's value. `None` while every row has its own.
    keys: Option<Vec<u32>>,
}

impl<'a> StoredValues<'a> {
    /// Appends `selection` of the values at `cursor`. `shares_data` tells whether equal values are decoded once.
    fn read_chunk(
        &mut self,
        cursor: &mut ChunkCursor<'a>,
        selection: &Selection,
        shares_data: bool,
    ) -> Result<()> {
        let row_count = selection.value_count;
        if row_count == 0 {
            return Ok(());
        }
        let stored_count = cursor.read_varint()?;
        if stored_count > row_count as u64 {
            return Err(create_error(format!("a column has {stored_count} values for {row_count} rows")));
        }
        let stored_count = stored_count as usize;
        let first_key = self.lengths.len() as u32;
        if stored_count == row_count {
            self.read_values(cursor, selection)?;
            self.keys.iter_mut().for_each(|keys| keys.extend(first_key..self.lengths.len() as u32));
            return Ok(());
        }
        self.read_values(cursor, &Selection { value_count: stored_count, range: 0..stored_count })?;
        let keys = self.keys.get_or_insert_with(|| {
            let mut keys = Vec::with_capacity(self.row_count);
            keys.extend(0..first_key);
            keys
        });
        let start = keys.len();
        let packed_keys = PackedIntegers::read(cursor, row_count)?;
        packed_keys.decode_range(selection.range.clone(), keys, |key| (key as u32).wrapping_add(first_key));
        let new_keys = &keys[start..];
        // A fold is vectorized, unlike a search that stops early.
        if new_keys
            .iter()
            .fold(false, |found, key| found | (key.wrapping_sub(first_key) >= stored_count as u32))
        {
            return Err(create_error(format!("a key is outside its dictionary of {stored_count} values")));
        }
        if shares_data {
            return Ok(());
        }
        cursor.claim_decoded_size(new_keys.iter().map(|&key| self.lengths[key as usize] as usize).sum())
    }

    fn read_values(&mut self, cursor: &mut ChunkCursor<'a>, selection: &Selection) -> Result<()> {
        let Selection { value_count: byte_count, range } =
            decode_lengths(cursor, selection, &mut self.lengths)?;
        self.data.push(&cursor.read_bytes(Section::Bytes, byte_count)?[range]);
        Ok(())
    }

    /// Returns the values as an array of `data_type`, or as a binary array for a fixed size.
    fn build_array(&self, data_type: &DataType, nulls: Option<NullBuffer>) -> Result<ArrayRef> {
        Ok(match data_type {
            DataType::Utf8 => Arc::new(self.build_contiguous::<Utf8Type>(nulls)?),
            DataType::LargeUtf8 => Arc::new(self.build_contiguous::<LargeUtf8Type>(nulls)?),
            DataType::LargeBinary => Arc::new(self.build_contiguous::<LargeBinaryType>(nulls)?),
            DataType::Utf8View => self.build_views::<Utf8Type, StringViewType>(nulls)?,
            DataType::BinaryView => self.build_views::<BinaryType, BinaryViewType>(nulls)?,
            _ => Arc::new(self.build_contiguous::<BinaryType>(nulls)?),
        })
    }

    fn build_contiguous<T: ByteArrayType>(&self, nulls: Option<NullBuffer>) -> Result<GenericByteArray<T>> {
        GenericByteArray::try_new(create_offsets(&self.lengths)?, Buffer::from_vec(self.data.concat()), nulls)
    }

    fn build_views<T: ByteArrayType<Offset = i32>, V: ByteViewType<Native = T::Native>>(
        &self,
        nulls: Option<NullBuffer>,
    ) -> Result<ArrayRef> {
        let views = GenericByteViewArray::<V>::from(&self.build_contiguous::<T>(nulls)?);
        let references_data = self.lengths.iter().any(|&len| len as usize > MAX_INLINE_LEN);
        Ok(Arc::new(if references_data { views } else { views.gc() }))
    }
}

/// Converts a binary `array` to `data_type` if that has a fixed size. Returns other arrays unchanged.
fn convert_binary(data_type: &DataType, array: ArrayRef) -> Result<ArrayRef> {
    let DataType::FixedSizeBinary(size) = data_type else { return Ok(array) };
    let size = size.as_usize();
    let array: &BinaryArray = array.as_binary();
    let mut data = vec![0; array.len() * size];
    for (row, value) in array.iter().enumerate() {
        match value {
            Some(value) if value.len() == size => data[row * size..][..size].copy_from_slice(value),
            Some(value) => {
                return Err(create_error(format!("a value has {} bytes, expected {size}", value.len())));
            }
            None => {}
        }
    }
    let builder = ArrayData::builder(data_type.clone()).len(array.len()).nulls(array.nulls().cloned());
    Ok(make_array(builder.add_buffer(Buffer::from_vec::<u8>(data)).build()?))
}
