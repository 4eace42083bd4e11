//! The types that can be packed, and the sizes of their values.

use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::{Array, OffsetSizeTrait};
use arrow_buffer::ArrowNativeType;
use arrow_schema::{DataType, FieldRef, Fields};
use twox_hash::XxHash32;

/// The memory of buffered columns, in bytes.
#[derive(Clone, Copy, Default)]
pub(in crate::arrow) struct Footprint {
    /// Allocated now.
    pub(in crate::arrow) buffered: usize,
    /// Allocated by the sort, if it started now.
    pub(in crate::arrow) sorted: usize,
    /// The upper bound of `sorted`. One outlier widens all sorted values of its column.
    pub(in crate::arrow) max_sorted: usize,
    /// The largest temporary allocation of the sort.
    pub(in crate::arrow) scratch: usize,
}

impl Footprint {
    /// Adds `bytes` that the sort allocates whatever the values are.
    pub(in crate::arrow) fn add_sorted(&mut self, bytes: usize) {
        self.sorted += bytes;
        self.max_sorted += bytes;
    }
}

/// Whether columns of `data_type` can be packed. The others are stored as IPC messages.
pub(in crate::arrow) fn is_packable(data_type: &DataType) -> bool {
    use DataType::*;
    match data_type {
        Null | Boolean | FixedSizeBinary(_) => true,
        Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView => true,
        List(child) | LargeList(child) | FixedSizeList(child, _) | Map(child, _) => {
            is_packable(child.data_type())
        }
        Struct(members) => members.iter().all(|member| is_packable(member.data_type())),
        _ => data_type.primitive_width().is_some_and(|width| width <= size_of::<i128>()),
    }
}

/// Returns a hash of how `fields` are stored, so that a reader detects a chunk of another schema. It ignores names,
/// nullability and metadata, in which an engine's writers and readers may differ.
pub(in crate::arrow) fn hash_field_types(fields: &Fields) -> u32 {
    XxHash32::oneshot(0, describe_fields(fields).as_bytes())
}

fn describe_fields(fields: &[FieldRef]) -> String {
    use DataType::*;
    let describe_field = |field: &FieldRef| match field.data_type() {
        data_type if !is_packable(data_type) => "x".to_owned(),
        Null => "n".to_owned(),
        Boolean => "b".to_owned(),
        List(child) | LargeList(child) | FixedSizeList(child, _) | Map(child, _) => {
            format!("l({})", describe_fields(std::slice::from_ref(child)))
        }
        Struct(members) => format!("({})", describe_fields(members)),
        data_type => match data_type.primitive_width() {
            Some(width) if data_type.is_floating() => format!("f{width}"),
            Some(width) => format!("i{width}"),
            None => "s".to_owned(),
        },
    };
    fields.iter().map(describe_field).collect()
}

pub(super) fn is_view(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Utf8View | DataType::BinaryView)
}

/// Returns the decoded size of a value of `data_type`, without its string data and children. It is at least
/// 1, so a limit on the size also limits the number of values.
pub(super) fn get_slot_size(data_type: &DataType) -> usize {
    use DataType::*;
    match data_type {
        Utf8 | Binary | List(_) | FixedSizeList(..) | Map(..) => size_of::<i32>(),
        LargeUtf8 | LargeBinary | LargeList(_) => size_of::<i64>(),
        Utf8View | BinaryView => size_of::<u128>(),
        FixedSizeBinary(size) => size.as_usize().max(1),
        _ => data_type.primitive_width().unwrap_or(1),
    }
}

/// Returns an upper bound of the decoded size of `rows` of `array`, which has a packable type. Data that
/// several views share counts once for each.
pub(in crate::arrow) fn measure_rows(array: &dyn Array, rows: Range<usize>) -> usize {
    let measure_views = |views: &[u128]| views[rows.clone()].iter().map(|&view| view as u32 as usize).sum();
    let content_size = match array.data_type() {
        DataType::Utf8 => get_span(array.as_string::<i32>().offsets(), &rows).len(),
        DataType::LargeUtf8 => get_span(array.as_string::<i64>().offsets(), &rows).len(),
        DataType::Binary => get_span(array.as_binary::<i32>().offsets(), &rows).len(),
        DataType::LargeBinary => get_span(array.as_binary::<i64>().offsets(), &rows).len(),
        DataType::Utf8View => measure_views(array.as_string_view().views()),
        DataType::BinaryView => measure_views(array.as_binary_view().views()),
        DataType::FixedSizeBinary(size) => rows.len() * size.as_usize(),
        DataType::Struct(_) => {
            array.as_struct().columns().iter().map(|member| measure_rows(member, rows.clone())).sum()
        }
        _ => get_elements(array, &rows).map_or(0, |(elements, range)| measure_rows(elements, range)),
    };
    rows.len().saturating_mul(get_slot_size(array.data_type())).saturating_add(content_size)
}

/// Returns the child of a list or map `array`, and the range of it that `rows` cover. Returns `None` for
/// other types.
pub(super) fn get_elements<'a>(
    array: &'a dyn Array,
    rows: &Range<usize>,
) -> Option<(&'a dyn Array, Range<usize>)> {
    Some(match array.data_type() {
        DataType::List(_) => {
            (array.as_list::<i32>().values(), get_span(array.as_list::<i32>().offsets(), rows))
        }
        DataType::LargeList(_) => {
            (array.as_list::<i64>().values(), get_span(array.as_list::<i64>().offsets(), rows))
        }
        DataType::Map(..) => (array.as_map().entries(), get_span(array.as_map().offsets(), rows)),
        DataType::FixedSizeList(_, len) => {
            (array.as_fixed_size_list().values(), rows.start * len.as_usize()..rows.end * len.as_usize())
        }
        _ => return None,
    })
}

/// Returns the range of data or elements that `rows` cover.
#[inline]
pub(super) fn get_span<O: OffsetSizeTrait>(offsets: &[O], rows: &Range<usize>) -> Range<usize> {
    offsets[rows.start].as_usize()..offsets[rows.end].as_usize()
}
