//! Copies selected rows of several arrays into one array that shares no unused data with them.
//!
//! Arrow's `interleave` is not sufficient. Its result still references all data of views and dictionaries,
//! which IPC writes in full, so every partition would contain the strings of all others. It also reorders
//! ordered dictionaries, panics on some key overflows, and requires identical nested nullability.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{
    ArrowDictionaryKeyType, BinaryViewType, ByteViewType, RunEndIndexType, StringViewType,
};
use arrow_array::{
    Array, ArrayRef, GenericByteViewArray, OffsetSizeTrait, PrimitiveArray, StructArray, UnionArray,
    downcast_integer, downcast_run_end_index, make_array,
};
use arrow_buffer::{ArrowNativeType, BooleanBuffer, Buffer, NullBuffer};
use arrow_data::{ArrayData, ArrayDataBuilder};
use arrow_schema::{ArrowError, DataType, Field, UnionFields, UnionMode};
use arrow_select::interleave::interleave;
use foldhash::HashMap;

use super::dictionary::{
    MAX_COMPLETE_DICTIONARY_SIZE, RowIndex, gather_ordered, gather_unordered, keeps_unused_values,
    renumber_keys,
};

type Result<T> = std::result::Result<T, ArrowError>;

/// Returns the `rows` of `arrays` as an array of the type of `field`. `arrays` must not be empty. Their
/// nested fields may differ from those of `field` as `Field::contains` allows.
///
/// Fails if the rows do not fit one array: offsets, run ends or dictionary keys would overflow, or ordered
/// dictionaries differ. A single row always fits.
pub(super) fn gather_rows(field: &Field, arrays: &[&dyn Array], rows: &[RowIndex]) -> Result<ArrayRef> {
    macro_rules! gather_with {
        ($index_type:ty, $function:ident, $child:expr) => {
            $function::<$index_type>(field, $child, arrays, rows)
        };
    }
    let data_type = field.data_type();
    match data_type {
        DataType::Utf8View => compact_views::<StringViewType>(&interleave(arrays, rows)?),
        DataType::BinaryView => compact_views::<BinaryViewType>(&interleave(arrays, rows)?),
        // `interleave` copies lists of primitives by range, without an index for each element.
        DataType::List(element) | DataType::LargeList(element) | DataType::FixedSizeList(element, _)
            if element.data_type().is_primitive()
                && arrays.iter().all(|array| array.data_type() == data_type) =>
        {
            interleave(arrays, rows)
        }
        DataType::List(element) => gather_lists(field, element, arrays, rows, |array| {
            (array.as_list::<i32>().value_offsets(), array.as_list::<i32>().values())
        }),
        DataType::LargeList(element) => gather_lists(field, element, arrays, rows, |array| {
            (array.as_list::<i64>().value_offsets(), array.as_list::<i64>().values())
        }),
        DataType::Map(entry, _) => gather_lists(field, entry, arrays, rows, |array| {
            (array.as_map().value_offsets(), array.as_map().entries())
        }),
        DataType::ListView(element) => gather_list_views::<i32>(field, element, arrays, rows),
        DataType::LargeListView(element) => gather_list_views::<i64>(field, element, arrays, rows),
        DataType::FixedSizeList(element, len) => {
            let len = len.as_usize();
            let mut element_rows = Vec::with_capacity(rows.len() * len);
            rows.iter()
                .for_each(|&(array, row)| push_range(&mut element_rows, array, row * len..(row + 1) * len));
            let elements =
                gather_child(element, arrays, &element_rows, |array| array.as_fixed_size_list().values())?;
            build_array(start_array(field, arrays, rows).add_child_data(elements.to_data()))
        }
        DataType::Struct(members) => {
            let gather_member = |(index, member): (usize, &Arc<Field>)| {
                gather_child(member, arrays, rows, |array| array.as_struct().column(index))
            };
            let columns = members.iter().enumerate().map(gather_member).collect::<Result<_>>()?;
            let nulls = gather_nulls(arrays, rows);
            Ok(Arc::new(StructArray::try_new_with_length(members.clone(), columns, nulls, rows.len())?))
        }
        DataType::Union(members, mode) => gather_unions(members, *mode, arrays, rows),
        DataType::Dictionary(key_type, value_type) => downcast_integer! {
            key_type.as_ref() => (gather_with, gather_dictionaries, value_type),
            _ => Err(ArrowError::SchemaError(format!("invalid dictionary key type {key_type}"))),
        },
        DataType::RunEndEncoded(run_end, value) => downcast_run_end_index! {
            run_end.data_type() => (gather_with, gather_runs, value),
            _ => Err(ArrowError::SchemaError(format!("invalid run end type {}", run_end.data_type()))),
        },
        _ => interleave(arrays, rows),
    }
}

/// Returns all rows of `arrays`, like [`gather_rows`].
pub(super) fn gather_all_rows(field: &Field, arrays: &[&dyn Array]) -> Result<ArrayRef> {
    let mut rows = Vec::with_capacity(arrays.iter().map(|array| array.len()).sum());
    arrays.iter().enumerate().for_each(|(index, array)| push_range(&mut rows, index, 0..array.len()));
    gather_rows(field, arrays, &rows)
}

fn push_range(rows: &mut Vec<RowIndex>, array_index: usize, range: Range<usize>) {
    rows.extend(range.map(|row| (array_index, row)));
}

/// Gathers `child_rows` from the child that `get_child` returns for each of `arrays`.
fn gather_child<'a>(
    field: &Field,
    arrays: &[&'a dyn Array],
    child_rows: &[RowIndex],
    get_child: impl Fn(&'a dyn Array) -> &'a dyn Array,
) -> Result<ArrayRef> {
    let children: Vec<_> = arrays.iter().copied().map(get_child).collect();
    gather_rows(field, &children, child_rows)
}

fn gather_nulls(arrays: &[&dyn Array], rows: &[RowIndex]) -> Option<NullBuffer> {
    let has_nulls = arrays.iter().any(|array| array.null_count() > 0);
    let is_valid = |index: usize| arrays[rows[index].0].is_valid(rows[index].1);
    has_nulls.then(|| BooleanBuffer::collect_bool(rows.len(), is_valid).into())
}

/// Returns a builder with the type, length and nulls of the result.
fn start_array(field: &Field, arrays: &[&dyn Array], rows: &[RowIndex]) -> ArrayDataBuilder {
    ArrayData::builder(field.data_type().clone()).len(rows.len()).nulls(gather_nulls(arrays, rows))
}

fn build_array(builder: ArrayDataBuilder) -> Result<ArrayRef> {
    Ok(make_array(builder.build()?))
}

fn convert_offset<O: ArrowNativeType>(offset: usize) -> Result<O> {
    O::from_usize(offset).ok_or(ArrowError::OffsetOverflowError(offset))
}

/// Drops the data that no view references. The result is never larger than the buffers of `array`.
fn compact_views<T: ByteViewType>(array: &ArrayRef) -> Result<ArrayRef> {
    let array = array.as_byte_view::<T>();
    let buffer_size: usize = array.data_buffers().iter().map(Buffer::len).sum();
    if array.total_buffer_bytes_used() <= buffer_size {
        return Ok(Arc::new(array.gc()));
    }
    // Several views reference the same bytes, which `gc` would copy once for each.
    let mut distinct_rows = Vec::new();
    let mut distinct_indexes = HashMap::default();
    let rows: Vec<_> = (0..array.len())
        .map(|row| {
            let view = array.is_valid(row).then(|| array.views()[row]);
            *distinct_indexes.entry(view).or_insert_with(|| {
                distinct_rows.push((0, row));
                (0, distinct_rows.len() - 1)
            })
        })
        .collect();
    let distinct = interleave(&[array], &distinct_rows)?;
    let distinct: &GenericByteViewArray<T> = distinct.as_byte_view();
    if distinct.total_buffer_bytes_used() > buffer_size {
        // The views are overlapping substrings.
        return Ok(Arc::new(array.clone()));
    }
    interleave(&[&distinct.gc()], &rows)
}

/// Gathers lists or maps. `get_parts` returns the offsets and the elements of an array.
fn gather_lists<'a, O: OffsetSizeTrait>(
    field: &Field,
    element: &Field,
    arrays: &[&'a dyn Array],
    rows: &[RowIndex],
    get_parts: impl Fn(&'a dyn Array) -> (&'a [O], &'a dyn Array),
) -> Result<ArrayRef> {
    let (source_offsets, children): (Vec<_>, Vec<_>) = arrays.iter().copied().map(get_parts).unzip();
    let mut element_rows = Vec::new();
    let mut offsets = Vec::with_capacity(rows.len() + 1);
    offsets.push(O::zero());
    for &(array, row) in rows {
        let range = source_offsets[array][row].as_usize()..source_offsets[array][row + 1].as_usize();
        push_range(&mut element_rows, array, range);
        offsets.push(convert_offset(element_rows.len())?);
    }
    let elements = gather_rows(element, &children, &element_rows)?;
    build_array(
        start_array(field, arrays, rows).add_buffer(offsets.into()).add_child_data(elements.to_data()),
    )
}

/// Gathers list views. Lists that overlap in the source also overlap in the result.
fn gather_list_views<O: OffsetSizeTrait>(
    field: &Field,
    element: &Field,
    arrays: &[&dyn Array],
    rows: &[RowIndex],
) -> Result<ArrayRef> {
    let lists: Vec<_> = arrays.iter().map(|array| array.as_list_view::<O>()).collect();
    let sizes: Vec<O> = rows.iter().map(|&(array, row)| lists[array].value_size(row)).collect();
    let get_start =
        |index: usize| (rows[index].0, lists[rows[index].0].value_offset(rows[index].1).as_usize());
    let mut indexes: Vec<_> = (0..rows.len()).filter(|&index| !sizes[index].is_zero()).collect();
    indexes.sort_by_key(|&index| get_start(index));

    let mut offsets = vec![O::zero(); rows.len()];
    let mut element_rows: Vec<RowIndex> = Vec::new();
    for index in indexes {
        let (array, start) = get_start(index);
        let copied_end = match element_rows.last() {
            Some(&(last_array, last_row)) if last_array == array => start.max(last_row + 1),
            _ => start,
        };
        offsets[index] = convert_offset(element_rows.len() - (copied_end - start))?;
        push_range(&mut element_rows, array, copied_end..start + sizes[index].as_usize());
    }
    convert_offset::<O>(element_rows.len())?;
    let elements = gather_child(element, arrays, &element_rows, |array| array.as_list_view::<O>().values())?;
    let builder = start_array(field, arrays, rows).buffers(vec![offsets.into(), sizes.into()]);
    build_array(builder.add_child_data(elements.to_data()))
}

fn gather_unions(
    members: &UnionFields,
    mode: UnionMode,
    arrays: &[&dyn Array],
    rows: &[RowIndex],
) -> Result<ArrayRef> {
    let unions: Vec<_> = arrays.iter().map(|array| array.as_union()).collect();
    if let Some(union) = unions.iter().find(|union| union.fields().len() != members.len()) {
        let expected = members.len();
        let actual = union.fields().len();
        return Err(ArrowError::SchemaError(format!("expected a union of {expected} types, got {actual}")));
    }
    let type_ids: Vec<_> = rows.iter().map(|&(array, row)| unions[array].type_id(row)).collect();
    let mut offsets = (mode == UnionMode::Dense).then(|| vec![0; rows.len()]);
    let mut children = Vec::with_capacity(members.len());
    for (type_id, member) in members.iter() {
        let mut dense_rows = Vec::new();
        if let Some(offsets) = &mut offsets {
            for (index, &(array, row)) in
                rows.iter().enumerate().filter(|&(index, _)| type_ids[index] == type_id)
            {
                let child_row = (array, unions[array].value_offset(row));
                if dense_rows.last() != Some(&child_row) {
                    dense_rows.push(child_row);
                }
                offsets[index] = convert_offset(dense_rows.len() - 1)?;
            }
        }
        let child_rows = if offsets.is_some() { &dense_rows } else { rows };
        children.push(gather_child(member, arrays, child_rows, |array| array.as_union().child(type_id))?);
    }
    Ok(Arc::new(UnionArray::try_new(members.clone(), type_ids.into(), offsets.map(Into::into), children)?))
}

fn gather_dictionaries<K: ArrowDictionaryKeyType>(
    field: &Field,
    value_type: &DataType,
    arrays: &[&dyn Array],
    rows: &[RowIndex],
) -> Result<ArrayRef> {
    let value_field = Field::new("", value_type.clone(), true);
    let dictionaries: Vec<_> = arrays.iter().map(|array| array.as_dictionary::<K>()).collect();
    let nulls = gather_nulls(arrays, rows);
    let gather_values = |value_rows: &[RowIndex]| {
        gather_child(&value_field, arrays, value_rows, |array| array.as_dictionary::<K>().values())
    };
    let (keys, values) = if field.dict_is_ordered() == Some(true) {
        let (mut keys, source_index) = gather_ordered(&dictionaries, rows)?;
        let values = dictionaries[source_index].values();
        let values = if !keeps_unused_values(&dictionaries, values) {
            let old_keys = renumber_keys(&mut keys, nulls.as_ref());
            gather_values(&old_keys.into_iter().map(|key| (source_index, key)).collect::<Vec<_>>())?
        } else if values.data_type() != value_type
            || values.get_buffer_memory_size() > 2 * MAX_COMPLETE_DICTIONARY_SIZE
        {
            gather_all_rows(&value_field, &[values])?
        } else {
            values.clone()
        };
        (keys, values)
    } else {
        let (keys, value_rows) = gather_unordered(&dictionaries, rows)?;
        (keys, gather_values(&value_rows)?)
    };
    let builder = ArrayData::builder(field.data_type().clone()).len(rows.len()).nulls(nulls);
    build_array(builder.add_buffer(keys.into()).add_child_data(values.to_data()))
}

fn gather_runs<R: RunEndIndexType>(
    field: &Field,
    value: &Field,
    arrays: &[&dyn Array],
    rows: &[RowIndex],
) -> Result<ArrayRef> {
    let runs: Vec<_> = arrays.iter().map(|array| array.as_run::<R>()).collect();
    let mut value_rows = Vec::new();
    let mut run_ends = Vec::new();
    for (index, &(array, row)) in rows.iter().enumerate() {
        let value_row = (array, runs[array].get_physical_index(row));
        if value_rows.last() == Some(&value_row) {
            run_ends.pop();
        } else {
            value_rows.push(value_row);
        }
        run_ends.push(R::Native::from_usize(index + 1).ok_or(ArrowError::RunEndIndexOverflowError)?);
    }
    let run_ends = PrimitiveArray::<R>::new(run_ends.into(), None);
    let values = gather_child(value, arrays, &value_rows, |array| array.as_run::<R>().values())?;
    let builder = ArrayData::builder(field.data_type().clone()).len(rows.len());
    build_array(builder.child_data(vec![run_ends.into_data(), values.to_data()]))
}
