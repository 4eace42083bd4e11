//! Random Arrow schemas and arrays that cover every type: nested, sliced and with shared buffers.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::*;
use arrow_buffer::{ArrowNativeType, Buffer, NullBuffer};
use arrow_data::ArrayData;
use arrow_schema::{DataType, Field, FieldRef, IntervalUnit, TimeUnit, UnionFields, UnionMode};
use fastrand::Rng;

/// Returns a nullable field with up to `depth` levels of nesting.
pub fn generate_field(random: &mut Rng, name: &str, depth: u32) -> Field {
    let kind = if depth == 0 { u8::MAX } else { random.u8(..14) };
    let mut generate_child = |name: &str| Arc::new(generate_field(random, name, depth - 1));
    let data_type = match kind {
        0 => DataType::List(generate_child("item")),
        1 => DataType::LargeList(generate_child("element")),
        2 => DataType::ListView(generate_child("item")),
        3 => DataType::LargeListView(generate_child("item")),
        4 => DataType::FixedSizeList(generate_child("item"), random.i32(0..3)),
        5 => DataType::Struct(["a", "b"].map(generate_child)[..random.usize(0..=2)].into()),
        6 => {
            let members = [Arc::new(Field::new("key", DataType::Utf8, false)), generate_child("value")];
            DataType::Map(Arc::new(Field::new_struct("entries", members, false)), false)
        }
        7 | 8 => {
            let mode = if kind == 7 { UnionMode::Dense } else { UnionMode::Sparse };
            DataType::Union(UnionFields::try_new([5, 2], ["a", "b"].map(generate_child)).unwrap(), mode)
        }
        9 => {
            let values = generate_child("values");
            let run_end_type = random.choice([DataType::Int16, DataType::Int32, DataType::Int64]).unwrap();
            DataType::RunEndEncoded(Arc::new(Field::new("run_ends", run_end_type, false)), values)
        }
        10 | 11 => match generate_child("").data_type().clone() {
            // IPC cannot represent a dictionary whose values are a dictionary.
            dictionary @ DataType::Dictionary(..) => dictionary,
            value_type => {
                let key_type = random.choice([DataType::Int8, DataType::UInt16, DataType::Int64]).unwrap();
                DataType::Dictionary(key_type.into(), value_type.into())
            }
        },
        _ => generate_leaf_type(random),
    };
    Field::new(name, data_type, true).with_dict_is_ordered(random.u8(..3) == 0)
}

fn generate_leaf_type(random: &mut Rng) -> DataType {
    use DataType::*;
    let fixed_width = [
        Int8,
        UInt16,
        Int32,
        UInt64,
        Float16,
        Float32,
        Float64,
        Date32,
        Date64,
        Time32(TimeUnit::Second),
        Time64(TimeUnit::Nanosecond),
        Timestamp(TimeUnit::Millisecond, Some("UTC".into())),
        Duration(TimeUnit::Second),
        Interval(IntervalUnit::YearMonth),
        Interval(IntervalUnit::DayTime),
        Interval(IntervalUnit::MonthDayNano),
        Decimal32(9, 2),
        Decimal64(18, 0),
        Decimal128(38, -1),
        Decimal256(76, 10),
    ];
    let fixed_width = random.choice(fixed_width).unwrap();
    let others = [
        Null,
        Boolean,
        FixedSizeBinary(random.i32(0..4)),
        Utf8,
        LargeUtf8,
        Utf8View,
        Binary,
        LargeBinary,
        BinaryView,
    ];
    if random.u8(..3) == 0 { fixed_width } else { random.choice(others).unwrap() }
}

/// Returns `field` with some of its nullable descendants, or itself, changed to non-nullable.
pub fn narrow_field(random: &mut Rng, field: &FieldRef) -> FieldRef {
    use DataType::*;
    let mut narrow = |child: &FieldRef| narrow_field(random, child);
    let data_type = match field.data_type() {
        List(child) => List(narrow(child)),
        LargeList(child) => LargeList(narrow(child)),
        ListView(child) => ListView(narrow(child)),
        LargeListView(child) => LargeListView(narrow(child)),
        FixedSizeList(child, len) => FixedSizeList(narrow(child), *len),
        Map(child, is_sorted) => Map(narrow(child), *is_sorted),
        Struct(members) => Struct(members.iter().map(narrow).collect()),
        Union(members, mode) => {
            Union(members.iter().map(|(id, member)| (id, narrow(member))).collect(), *mode)
        }
        Dictionary(key_type, value_type) => {
            let values = narrow(&Arc::new(Field::new("", (**value_type).clone(), true)));
            Dictionary(key_type.clone(), values.data_type().clone().into())
        }
        other => other.clone(),
    };
    let has_logical_nulls = matches!(data_type, Null | Union(..) | Dictionary(..) | RunEndEncoded(..));
    let is_nullable = field.is_nullable() && (has_logical_nulls || random.bool());
    Arc::new((**field).clone().with_data_type(data_type).with_nullable(is_nullable))
}

/// Returns `len` random rows for `field`. At each level, the array may be a slice of a larger one.
pub fn generate_array(random: &mut Rng, field: &Field, len: usize) -> ArrayRef {
    let padding = if random.bool() { 0 } else { random.usize(..10) };
    let parent = generate_unsliced(random, field, len + padding);
    parent.slice(random.usize(..=padding), len)
}

fn generate_unsliced(random: &mut Rng, field: &Field, len: usize) -> ArrayRef {
    let data_type = field.data_type();
    let has_nulls = field.is_nullable() && random.bool();
    let nulls = has_nulls.then(|| (0..len).map(|_| random.u8(..4) > 0).collect::<NullBuffer>());
    let mut builder = ArrayData::builder(data_type.clone()).len(len).nulls(nulls.clone());
    let is_large = matches!(
        data_type,
        DataType::LargeUtf8 | DataType::LargeBinary | DataType::LargeList(_) | DataType::LargeListView(_)
    );
    let offset_width = if is_large { 8 } else { 4 };
    let mut children = Vec::new();
    match data_type {
        DataType::Null => return Arc::new(NullArray::new(len)),
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Binary | DataType::LargeBinary => {
            let offsets = generate_offsets(random, len, 3);
            builder = builder
                .buffers(vec![encode_integers(&offsets, offset_width), generate_text(random, offsets[len])]);
        }
        DataType::Utf8View | DataType::BinaryView => {
            // Long views overlap or repeat.
            let text = generate_text(random, 60);
            let generate_view = |_| {
                let offset = random.usize(..3);
                builder::make_view(
                    &text[offset..offset + random.choice([0, 5, 13, 50]).unwrap()],
                    0,
                    offset as u32,
                )
            };
            builder = builder.buffers(vec![(0..len).map(generate_view).collect(), text]);
        }
        DataType::List(child) | DataType::LargeList(child) | DataType::Map(child, _) => {
            let offsets = generate_offsets(random, len, 3);
            children.push(generate_array(random, child, offsets[len]));
            builder = builder.add_buffer(encode_integers(&offsets, offset_width));
        }
        DataType::ListView(child) | DataType::LargeListView(child) => {
            children.push(generate_array(random, child, len + 3));
            let offsets: Vec<_> = (0..len).map(|_| random.usize(..=len)).collect();
            let sizes: Vec<_> = (0..len).map(|_| random.usize(..=3)).collect();
            builder = builder.buffers(vec![
                encode_integers(&offsets, offset_width),
                encode_integers(&sizes, offset_width),
            ]);
        }
        DataType::FixedSizeList(child, size) => {
            children.push(generate_array(random, child, len * size.as_usize()))
        }
        DataType::Struct(members) => {
            children.extend(members.iter().map(|member| generate_array(random, member, len)))
        }
        DataType::Union(members, mode) => {
            let type_ids = (0..len).map(|_| if random.bool() { 5 } else { 2 }).collect();
            let offsets = (*mode == UnionMode::Dense).then(|| (0..len as i32).map(|row| row / 2).collect());
            let children = members.iter().map(|(_, member)| generate_array(random, member, len)).collect();
            return Arc::new(UnionArray::try_new(members.clone(), type_ids, offsets, children).unwrap());
        }
        DataType::Dictionary(key_type, value_type) => {
            // An ordered dictionary is small enough to keep its unused values.
            let max_value_count = if field.dict_is_ordered() == Some(true) { 8 } else { 100 };
            let value_count = random.choice([1, 4, max_value_count]).unwrap();
            children.push(generate_array(random, &Field::new("", (**value_type).clone(), true), value_count));
            let keys: Vec<_> = (0..len).map(|_| random.usize(..value_count)).collect();
            builder = builder.add_buffer(encode_integers(&keys, key_type.primitive_width().unwrap()));
        }
        DataType::RunEndEncoded(run_end, value) => {
            let run_ends: Vec<_> = (1..=len).filter(|&end| end == len || random.bool()).collect();
            let buffer = encode_integers(&run_ends, run_end.data_type().primitive_width().unwrap());
            let run_end_builder =
                ArrayData::builder(run_end.data_type().clone()).len(run_ends.len()).add_buffer(buffer);
            children.push(make_array(run_end_builder.align_buffers(true).build().unwrap()));
            children.push(generate_array(random, value, run_ends.len()));
            builder = builder.nulls(None);
        }
        _ => {
            builder =
                builder.add_buffer(generate_text(random, len * data_type.primitive_width().unwrap_or(4)))
        }
    }
    let children = children.iter().map(Array::to_data).collect();
    make_array(builder.child_data(children).align_buffers(true).build().unwrap())
}

fn generate_offsets(random: &mut Rng, len: usize, max_step: usize) -> Vec<usize> {
    std::iter::successors(Some(0), |offset| Some(offset + random.usize(..=max_step))).take(len + 1).collect()
}

fn generate_text(random: &mut Rng, len: usize) -> Buffer {
    (0..len).map(|_| random.u8(b'a'..=b'z')).collect()
}

fn encode_integers(values: &[usize], width: usize) -> Buffer {
    values.iter().flat_map(|&value| (value as u64).to_le_bytes().into_iter().take(width)).collect()
}

/// Returns the value at `row` of `array` as text that does not depend on its layout. For an ordered
/// dictionary, the text includes the key and the number of values.
pub fn format_value(field: &Field, array: &dyn Array, row: usize) -> String {
    let format_all = |field: &Field, elements: &dyn Array| {
        format!(
            "[{}]",
            (0..elements.len()).map(|row| format_value(field, elements, row)).collect::<Vec<_>>().join(", ")
        )
    };
    if array.is_null(row) {
        return "null".into();
    }
    match field.data_type() {
        DataType::Null => "null".into(),
        DataType::Boolean => array.as_boolean().value(row).to_string(),
        DataType::Utf8 => array.as_string::<i32>().value(row).into(),
        DataType::LargeUtf8 => array.as_string::<i64>().value(row).into(),
        DataType::Utf8View => array.as_string_view().value(row).into(),
        DataType::Binary => hex::encode(array.as_binary::<i32>().value(row)),
        DataType::LargeBinary => hex::encode(array.as_binary::<i64>().value(row)),
        DataType::BinaryView => hex::encode(array.as_binary_view().value(row)),
        DataType::FixedSizeBinary(_) => hex::encode(array.as_fixed_size_binary().value(row)),
        DataType::List(child) => format_all(child, &array.as_list::<i32>().value(row)),
        DataType::LargeList(child) => format_all(child, &array.as_list::<i64>().value(row)),
        DataType::ListView(child) => format_all(child, &array.as_list_view::<i32>().value(row)),
        DataType::LargeListView(child) => format_all(child, &array.as_list_view::<i64>().value(row)),
        DataType::FixedSizeList(child, _) => format_all(child, &array.as_fixed_size_list().value(row)),
        DataType::Map(child, _) => format_all(child, &array.as_map().value(row)),
        DataType::Struct(members) => {
            let columns = members.iter().zip(array.as_struct().columns());
            format!(
                "({})",
                columns
                    .map(|(member, column)| format_value(member, column, row))
                    .collect::<Vec<_>>()
                    .join(", ")
            )
        }
        DataType::Union(members, _) => {
            let (type_id, member) =
                members.iter().find(|&(id, _)| id == array.as_union().type_id(row)).unwrap();
            format!("{type_id}: {}", format_value(member, &array.as_union().value(row), 0))
        }
        DataType::Dictionary(_, value_type) => {
            let values = array.as_any_dictionary().values();
            let key = array.slice(row, 1).as_any_dictionary().normalized_keys()[0];
            let value = format_value(&Field::new("", (**value_type).clone(), true), values, key);
            if field.dict_is_ordered() == Some(true) {
                format!("{key}/{}: {value}", values.len())
            } else {
                value
            }
        }
        DataType::RunEndEncoded(_, child) => downcast_run_array! {
            array => format_value(child, array.values(), array.get_physical_index(row)),
            data_type => panic!("expected a run array, got {data_type}"),
        },
        _ => downcast_primitive_array! {
            array => format!("{:?}", array.value(row)),
            data_type => panic!("expected a primitive array, got {data_type}"),
        },
    }
}
