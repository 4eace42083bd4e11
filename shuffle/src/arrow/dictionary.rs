//! Combines the keys of selected rows of several dictionary arrays. Null rows get the key 0.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::ArrowDictionaryKeyType;
use arrow_array::{Array, ArrayRef, DictionaryArray, downcast_primitive_array};
use arrow_buffer::{ArrowNativeType, NullBuffer, ToByteSlice};
use arrow_schema::{ArrowError, DataType};
use foldhash::HashMap;

use super::size::estimate_used_size;

/// The maximum size in bytes of an ordered dictionary that keeps its unused values.
pub(super) const MAX_COMPLETE_DICTIONARY_SIZE: usize = 64 << 10;
/// The same limit if the arrays have different dictionaries, which split a partition into many small batches.
const MAX_COMPLETE_MIXED_DICTIONARY_SIZE: usize = 4 << 10;

/// The index of an array, and the index of a row in that array.
pub(super) type RowIndex = (usize, usize);

/// Returns the keys of `rows` and the index of an array that has their dictionary, or an error if they do not
/// all have the same dictionary.
pub(super) fn gather_ordered<K: ArrowDictionaryKeyType>(
    arrays: &[&DictionaryArray<K>],
    rows: &[RowIndex],
) -> Result<(Vec<K::Native>, usize), ArrowError> {
    let first_valid_row = rows.iter().find(|&&(array, row)| arrays[array].is_valid(row));
    let source_index = first_valid_row.or(rows.first()).map_or(0, |&(array, _)| array);
    let values = arrays[source_index].values();
    let mut is_checked = vec![false; arrays.len()];
    let mut keys = Vec::with_capacity(rows.len());
    for &(array, row) in rows {
        let key = arrays[array].key(row);
        if key.is_some() && !is_checked[array] {
            if !has_values(arrays[array], values) {
                return Err(ArrowError::ComputeError("cannot merge different ordered dictionaries".into()));
            }
            is_checked[array] = true;
        }
        keys.push(K::Native::usize_as(key.unwrap_or(0)));
    }
    Ok((keys, source_index))
}

/// Whether the ordered dictionary `values` of some of `arrays` should stay complete, so that its keys are
/// comparable between batches. Every batch stores its dictionary, so a large one keeps only the order of its
/// used values.
pub(super) fn keeps_unused_values<K: ArrowDictionaryKeyType>(
    arrays: &[&DictionaryArray<K>],
    values: &ArrayRef,
) -> bool {
    // The length is checked first because the estimate may have to read every value.
    if values.len() > MAX_COMPLETE_DICTIONARY_SIZE {
        return false;
    }
    let size = estimate_used_size(values);
    size <= MAX_COMPLETE_MIXED_DICTIONARY_SIZE
        || size <= MAX_COMPLETE_DICTIONARY_SIZE && arrays.iter().all(|array| has_values(array, values))
}

fn has_values<K: ArrowDictionaryKeyType>(array: &DictionaryArray<K>, values: &ArrayRef) -> bool {
    Arc::ptr_eq(array.values(), values) || array.values() == values
}

/// Renumbers `keys` without gaps and without changing their order. Returns the old key of each new key.
pub(super) fn renumber_keys<K: ArrowNativeType>(keys: &mut [K], nulls: Option<&NullBuffer>) -> Vec<usize> {
    let valid_keys =
        keys.iter().enumerate().filter(|&(row, _)| nulls.is_none_or(|nulls| nulls.is_valid(row)));
    let mut old_keys: Vec<_> = valid_keys.map(|(_, key)| key.as_usize()).collect();
    old_keys.sort_unstable();
    old_keys.dedup();
    for key in keys {
        *key = K::usize_as(old_keys.binary_search(&key.as_usize()).unwrap_or(0));
    }
    old_keys
}

/// Returns the keys of `rows` in a new dictionary that has only their values, and the source of each of those
/// values. Returns an error if there are more values than `K` can index.
pub(super) fn gather_unordered<K: ArrowDictionaryKeyType>(
    arrays: &[&DictionaryArray<K>],
    rows: &[RowIndex],
) -> Result<(Vec<K::Native>, Vec<RowIndex>), ArrowError> {
    let mut value_rows = Vec::new();
    // The lookup by source avoids hashing a value for every row. The lookup by bytes merges equal values.
    let mut keys_by_source = HashMap::default();
    let mut keys_by_bytes = HashMap::default();
    let mut keys = Vec::with_capacity(rows.len());
    for &(array, row) in rows {
        let Some(source_key) = arrays[array].key(row) else {
            keys.push(K::Native::default());
            continue;
        };
        let values = arrays[array].values();
        let key = match keys_by_source.entry((Arc::as_ptr(values).addr(), source_key)) {
            Entry::Occupied(entry) => *entry.get(),
            Entry::Vacant(entry) => {
                let next_index = value_rows.len();
                let index = get_value_bytes(values, source_key)
                    .map_or(next_index, |bytes| *keys_by_bytes.entry(bytes).or_insert(next_index));
                if index == next_index {
                    value_rows.push((array, source_key));
                }
                *entry.insert(K::Native::from_usize(index).ok_or(ArrowError::DictionaryKeyOverflowError)?)
            }
        };
        keys.push(key);
    }
    Ok((keys, value_rows))
}

/// Returns the bytes of the value at `index`, or `None` if it is null or nested.
fn get_value_bytes(values: &dyn Array, index: usize) -> Option<&[u8]> {
    if values.is_null(index) {
        return None;
    }
    Some(downcast_primitive_array! {
        values => values.values()[index].to_byte_slice(),
        DataType::Boolean => if values.as_boolean().value(index) { &[1] } else { &[0] },
        DataType::Utf8 => values.as_string::<i32>().value(index).as_bytes(),
        DataType::LargeUtf8 => values.as_string::<i64>().value(index).as_bytes(),
        DataType::Utf8View => values.as_string_view().value(index).as_bytes(),
        DataType::Binary => values.as_binary::<i32>().value(index),
        DataType::LargeBinary => values.as_binary::<i64>().value(index),
        DataType::BinaryView => values.as_binary_view().value(index),
        DataType::FixedSizeBinary(_) => values.as_fixed_size_binary().value(index),
        _ => return None,
    })
}
