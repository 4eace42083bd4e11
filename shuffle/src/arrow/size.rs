//! The memory that arrays use, and the memory that they retain. A slice retains all buffers of its parent.

use arrow_array::cast::AsArray;
use arrow_array::types::ByteViewType;
use arrow_array::{Array, GenericByteViewArray, GenericListViewArray, OffsetSizeTrait, downcast_run_array};
use arrow_buffer::Buffer;
use arrow_data::ArrayData;
use arrow_schema::{DataType, UnionMode};
use foldhash::HashSet;

/// The approximate size of the structs that describe one array and its buffers.
pub(super) const ARRAY_OVERHEAD: usize = 256;

/// Estimates the size of a copy of the rows of `array`.
pub(super) fn estimate_used_size(array: &dyn Array) -> usize {
    let len = array.len();
    let bitmap_size = array.nulls().map_or(0, |_| len.div_ceil(8));
    let data_size = match array.data_type() {
        data_type if let Some(width) = data_type.primitive_width() => len * width,
        DataType::Utf8View => estimate_views(array.as_string_view()),
        DataType::BinaryView => estimate_views(array.as_binary_view()),
        DataType::List(_) => {
            estimate_lists(array.as_list::<i32>().offsets(), array.as_list::<i32>().values())
        }
        DataType::LargeList(_) => {
            estimate_lists(array.as_list::<i64>().offsets(), array.as_list::<i64>().values())
        }
        DataType::Map(..) => estimate_lists(array.as_map().offsets(), array.as_map().entries()),
        DataType::ListView(_) => estimate_list_views(array.as_list_view::<i32>()),
        DataType::LargeListView(_) => estimate_list_views(array.as_list_view::<i64>()),
        DataType::FixedSizeList(..) => estimate_used_size(array.as_fixed_size_list().values()),
        DataType::Struct(_) => {
            array.as_struct().columns().iter().map(|column| estimate_used_size(column)).sum()
        }
        DataType::Dictionary(..) => {
            let dictionary = array.as_any_dictionary();
            estimate_used_size(dictionary.keys()) + estimate_rows(dictionary.values(), len)
        }
        DataType::Union(members, mode) => {
            let union = array.as_union();
            let estimate_member = |(type_id, _)| match mode {
                UnionMode::Sparse => estimate_used_size(union.child(type_id)),
                UnionMode::Dense => {
                    let row_count = union.type_ids().iter().filter(|&&other| other == type_id).count();
                    row_count * size_of::<i32>() + estimate_rows(union.child(type_id), row_count)
                }
            };
            len + members.iter().map(estimate_member).sum::<usize>()
        }
        _ => downcast_run_array! {
            array => {
                let values = array.values_slice();
                values.len() * size_of::<i64>() + estimate_used_size(&values)
            },
            _ => array.to_data().get_slice_memory_size().unwrap_or(0),
        },
    };
    bitmap_size + data_size
}

/// Estimates the size of up to `row_count` unspecified rows of `array` from that of its first rows.
fn estimate_rows(array: &dyn Array, row_count: usize) -> usize {
    estimate_used_size(&array.slice(0, row_count.min(array.len())))
}

fn estimate_views<T: ByteViewType>(array: &GenericByteViewArray<T>) -> usize {
    let buffer_size = array.data_buffers().iter().map(Buffer::len).sum();
    size_of_val(&array.views()[..]) + array.total_buffer_bytes_used().min(buffer_size)
}

fn estimate_lists<O: OffsetSizeTrait>(offsets: &[O], elements: &dyn Array) -> usize {
    let start = offsets[0].as_usize();
    let end = offsets[offsets.len() - 1].as_usize();
    size_of_val(offsets) + estimate_used_size(&elements.slice(start, end - start))
}

fn estimate_list_views<O: OffsetSizeTrait>(lists: &GenericListViewArray<O>) -> usize {
    let element_count = lists.value_sizes().iter().map(|size| size.as_usize()).sum();
    2 * size_of_val(lists.value_sizes()) + estimate_rows(lists.values(), element_count)
}

/// Sums the memory that arrays retain, and counts a shared dictionary once. The arrays must outlive it, since
/// it identifies allocations by address.
#[derive(Default)]
pub(super) struct RetainedSize {
    addresses: HashSet<usize>,
    byte_count: usize,
}

impl RetainedSize {
    pub(super) fn add_array(&mut self, array: &dyn Array) {
        self.byte_count += ARRAY_OVERHEAD;
        if array.data_type().is_primitive() {
            self.byte_count += array.get_buffer_memory_size();
        } else {
            visit_buffers(&array.to_data(), &mut |buffer| {
                if self.addresses.insert(buffer.data_ptr().addr().get()) {
                    self.byte_count += buffer.capacity();
                }
            });
        }
    }

    pub(super) fn byte_count(&self) -> usize {
        self.byte_count
    }
}

/// Calls `visit` for each buffer of `data` and its descendants.
pub(super) fn visit_buffers(data: &ArrayData, visit: &mut impl FnMut(&Buffer)) {
    data.buffers().iter().chain(data.nulls().map(|nulls| nulls.buffer())).for_each(&mut *visit);
    data.child_data().iter().for_each(|child| visit_buffers(child, visit));
}
