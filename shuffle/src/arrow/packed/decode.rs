//! Decodes ranges of several chunks into one array for each column.
//!
//! Each buffer is allocated once, with its exact size. Every array is built by a constructor that validates it.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, NullArray, OffsetSizeTrait, make_array};
use arrow_buffer::{ArrowNativeType, BooleanBuffer, Buffer, NullBuffer};
use arrow_data::ArrayData;
use arrow_schema::DataType;

use super::bitmap::{decode_bitmaps, spread_values};
use super::chunk::{Chunk, ChunkCursor, Result, Selection, count_selected, create_error};
use super::decode_bytes::{create_offsets, decode_bytes, decode_lengths};
use super::packing::PackedIntegers;
use super::types::get_slot_size;

/// Returns the given rows of each of `chunks`, as one array for each of `data_types`.
pub(in crate::arrow) fn decode_columns<'a>(
    data_types: impl Iterator<Item = &'a DataType>,
    chunks: impl Iterator<Item = (&'a Chunk, Range<usize>)>,
) -> Result<Vec<ArrayRef>> {
    let (mut cursors, selections): (Vec<_>, Vec<_>) = chunks
        .map(|(chunk, range)| (chunk.create_cursor(), Selection { value_count: chunk.row_count, range }))
        .unzip();
    let columns = data_types.map(|data_type| decode_array(data_type, &mut cursors, &selections));
    let columns = columns.collect::<Result<_>>()?;
    cursors.iter().try_for_each(ChunkCursor::check_exhausted)?;
    Ok(columns)
}

fn decode_array(
    data_type: &DataType,
    cursors: &mut [ChunkCursor<'_>],
    selections: &[Selection],
) -> Result<ArrayRef> {
    let slot_size = get_slot_size(data_type);
    for (cursor, selection) in cursors.iter_mut().zip(selections) {
        cursor.claim_decoded_size(selection.value_count.saturating_mul(slot_size))?;
    }
    let len = count_selected(selections);
    let (validity, valid_selections) = decode_bitmaps(cursors, selections)?;
    let nulls = validity.map(NullBuffer::new);
    let mut builder = ArrayData::builder(data_type.clone()).len(len);
    match data_type {
        DataType::Null => return Ok(Arc::new(NullArray::new(len))),
        DataType::Boolean => {
            let values =
                decode_bitmaps(cursors, selections)?.0.unwrap_or_else(|| BooleanBuffer::new_set(len));
            return Ok(Arc::new(BooleanArray::new(values, nulls)));
        }
        DataType::List(child)
        | DataType::LargeList(child)
        | DataType::FixedSizeList(child, _)
        | DataType::Map(child, _) => {
            let (lengths, element_selections) = decode_list_lengths(cursors, selections)?;
            let elements = decode_array(child.data_type(), cursors, &element_selections)?;
            builder =
                builder.buffers(create_list_buffers(data_type, &lengths)?).add_child_data(elements.to_data());
        }
        DataType::Struct(members) => {
            for member in members {
                builder =
                    builder.add_child_data(decode_array(member.data_type(), cursors, selections)?.to_data());
            }
        }
        _ if let Some(width) = data_type.primitive_width() => {
            let source =
                PrimitiveSource { cursors, valid_selections: &valid_selections, nulls: nulls.as_ref() };
            builder = builder.add_buffer(match width {
                1 => source.decode_values(|value| value as i8)?,
                2 => source.decode_values(|value| value as i16)?,
                4 => source.decode_values(|value| value as i32)?,
                8 => source.decode_values(|value| value)?,
                _ => source.decode_double_words()?,
            });
        }
        _ => return decode_bytes(data_type, cursors, &valid_selections, nulls),
    }
    Ok(make_array(builder.nulls(nulls).build()?))
}

/// Returns the length of each selected list, and the selections of their elements.
fn decode_list_lengths(
    cursors: &mut [ChunkCursor<'_>],
    selections: &[Selection],
) -> Result<(Vec<u32>, Vec<Selection>)> {
    let mut lengths = Vec::with_capacity(count_selected(selections));
    let element_selections = cursors
        .iter_mut()
        .zip(selections)
        .map(|(cursor, selection)| decode_lengths(cursor, selection, &mut lengths))
        .collect::<Result<_>>()?;
    Ok((lengths, element_selections))
}

fn create_list_buffers(data_type: &DataType, lengths: &[u32]) -> Result<Vec<Buffer>> {
    fn create_offset_buffers<O: OffsetSizeTrait>(lengths: &[u32]) -> Result<Vec<Buffer>> {
        Ok(vec![create_offsets::<O>(lengths)?.into_inner().into_inner()])
    }
    match data_type {
        DataType::FixedSizeList(_, size) if lengths.iter().all(|len| len.cast_signed() == *size) => {
            Ok(Vec::new())
        }
        DataType::FixedSizeList(_, size) => {
            Err(create_error(format!("a list does not have {size} elements")))
        }
        DataType::LargeList(_) => create_offset_buffers::<i64>(lengths),
        _ => create_offset_buffers::<i32>(lengths),
    }
}

struct PrimitiveSource<'a, 'b> {
    cursors: &'a mut [ChunkCursor<'b>],
    valid_selections: &'a [Selection],
    nulls: Option<&'a NullBuffer>,
}

impl PrimitiveSource<'_, '_> {
    fn decode_values<T: ArrowNativeType>(self, convert: impl Fn(i64) -> T) -> Result<Buffer> {
        let mut values = Vec::with_capacity(count_selected(self.valid_selections));
        for (cursor, Selection { value_count, range }) in self.cursors.iter_mut().zip(self.valid_selections) {
            PackedIntegers::read(cursor, *value_count)?.decode_range(range.clone(), &mut values, &convert);
        }
        Ok(Buffer::from_vec(spread_values(values, self.nulls)))
    }

    fn decode_double_words(self) -> Result<Buffer> {
        let mut values = Vec::with_capacity(count_selected(self.valid_selections));
        let mut high_words = Vec::new();
        for (cursor, Selection { value_count, range }) in self.cursors.iter_mut().zip(self.valid_selections) {
            let start = values.len();
            PackedIntegers::read(cursor, *value_count)?.decode_range(range.clone(), &mut values, i128::from);
            let packed_high_words = PackedIntegers::read(cursor, *value_count)?;
            if !packed_high_words.is_all_zero() {
                high_words.clear();
                packed_high_words.decode_range(range.clone(), &mut high_words, |word| word);
                for (value, &word) in values[start..].iter_mut().zip(&high_words) {
                    *value ^= i128::from(word) << 64;
                }
            }
        }
        Ok(Buffer::from_vec(spread_values(values, self.nulls)))
    }
}
