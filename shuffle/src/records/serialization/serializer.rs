//! A serializer that writes postcard's wire format and reports each value to an [`Observer`].

use std::any::type_name;

use postcard_core::ser as wire;
use serde::ser::{self, Serialize};

use super::error::{Result, SerdeError};
use super::shape::{Observer, Position, Scalar, Shape, check_collection_len, increment_depth};
use super::type_names::is_unordered;

/// Appends `value` to `output`. If `IS_KEY`, negative zero is written as zero and all NaNs as one NaN.
///
/// Returns whether `value` contains a collection that was sorted: see [`Observer::SORTS_UNORDERED`].
#[inline]
pub(super) fn serialize<const IS_KEY: bool>(
    output: &mut Vec<u8>,
    observer: &mut impl Observer,
    value: &(impl Serialize + ?Sized),
) -> Result<bool> {
    let mut context = Context::<_, IS_KEY> { output, observer, has_sorted: false };
    context.serialize_child(0, Position::Element, value)?;
    Ok(context.has_sorted)
}

/// The state that all levels of one value share.
struct Context<'a, O, const IS_KEY: bool> {
    output: &'a mut Vec<u8>,
    observer: &'a mut O,
    has_sorted: bool,
}

impl<O: Observer, const IS_KEY: bool> Context<'_, O, IS_KEY> {
    #[inline]
    fn serialize_child<T: Serialize + ?Sized>(
        &mut self,
        depth: u32,
        position: Position,
        value: &T,
    ) -> Result<()> {
        let depth = increment_depth(depth)?;
        self.observer.enter(position);
        value.serialize(Serializer { context: self, type_name: type_name::<T>(), depth })?;
        self.observer.exit();
        Ok(())
    }
}

/// Serializes one value. It is passed by value, so that the depth checks of inlined code fold to constants.
struct Serializer<'a, 'b, O, const IS_KEY: bool> {
    context: &'a mut Context<'b, O, IS_KEY>,
    type_name: &'static str,
    depth: u32,
}

impl<'a, 'b, O: Observer, const IS_KEY: bool> Serializer<'a, 'b, O, IS_KEY> {
    #[inline(always)]
    fn observe(&mut self, shape: Shape) {
        self.context.observer.observe(self.type_name, shape);
    }

    #[inline]
    fn serialize_child(&mut self, position: Position, value: &(impl Serialize + ?Sized)) -> Result<()> {
        self.context.serialize_child(self.depth, position, value)
    }

    #[inline(always)]
    fn start_fields(mut self, shape: Shape) -> Result<Fields<'a, 'b, O, IS_KEY>> {
        self.observe(shape);
        if let Shape::Variant { index, .. } = shape {
            wire::try_push_discriminant(self.context.output, index)?;
        }
        Ok(Fields { parent: self, index: 0 })
    }

    /// Starts a sequence or a map of `len` entries that come from a `source_name`.
    #[inline]
    fn start_collection(
        mut self,
        shape: Shape,
        len: Option<usize>,
        source_name: &str,
    ) -> Result<Collection<'a, 'b, O, IS_KEY>> {
        let Some(len) = len else {
            return Err(SerdeError::new(
                "a sequence or map of unknown length, as `#[serde(flatten)]` produces, is not supported",
            ));
        };
        self.observe(shape);
        wire::try_push_length(self.context.output, len)?;
        let is_sorted = O::SORTS_UNORDERED && (is_unordered(source_name) || is_unordered(self.type_name));
        let start_offset = self.context.output.len();
        Ok(Collection {
            parent: self,
            len,
            entry_count: 0,
            start_offset,
            entry_offsets: is_sorted.then(Vec::new),
        })
    }
}

macro_rules! serialize_scalars {
    ($($method:ident($type:ty) => $scalar:ident, $push:ident;)+) => {$(
        #[inline]
        fn $method(mut self, value: $type) -> Result<()> {
            self.observe(Shape::Scalar(Scalar::$scalar));
            Ok(wire::$push(self.context.output, value)?)
        }
    )+};
}

macro_rules! serialize_floats {
    ($($method:ident($type:ty) => $scalar:ident, $push:ident;)+) => {$(
        #[inline]
        fn $method(mut self, mut value: $type) -> Result<()> {
            if IS_KEY {
                // Adding zero converts -0.0 to 0.0.
                value = if value.is_nan() { <$type>::NAN } else { value + 0.0 };
            }
            self.observe(Shape::Scalar(Scalar::$scalar));
            Ok(wire::$push(self.context.output, value)?)
        }
    )+};
}

impl<'a, 'b, O: Observer, const IS_KEY: bool> ser::Serializer for Serializer<'a, 'b, O, IS_KEY> {
    type Ok = ();
    type Error = SerdeError;
    type SerializeSeq = Collection<'a, 'b, O, IS_KEY>;
    type SerializeMap = Collection<'a, 'b, O, IS_KEY>;
    type SerializeTuple = Fields<'a, 'b, O, IS_KEY>;
    type SerializeTupleStruct = Fields<'a, 'b, O, IS_KEY>;
    type SerializeTupleVariant = Fields<'a, 'b, O, IS_KEY>;
    type SerializeStruct = Fields<'a, 'b, O, IS_KEY>;
    type SerializeStructVariant = Fields<'a, 'b, O, IS_KEY>;

    serialize_scalars! {
        serialize_bool(bool) => Bool, try_push_bool;
        serialize_i8(i8) => I8, try_push_i8;
        serialize_i16(i16) => I16, try_push_i16;
        serialize_i32(i32) => I32, try_push_i32;
        serialize_i64(i64) => I64, try_push_i64;
        serialize_i128(i128) => I128, try_push_i128;
        serialize_u8(u8) => U8, try_push_u8;
        serialize_u16(u16) => U16, try_push_u16;
        serialize_u32(u32) => U32, try_push_u32;
        serialize_u64(u64) => U64, try_push_u64;
        serialize_u128(u128) => U128, try_push_u128;
        serialize_char(char) => Char, try_push_char;
        serialize_str(&str) => Str, try_push_str;
        serialize_bytes(&[u8]) => Bytes, try_push_bytes;
    }

    serialize_floats! {
        serialize_f32(f32) => F32, try_push_f32;
        serialize_f64(f64) => F64, try_push_f64;
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }

    #[inline]
    fn serialize_none(mut self) -> Result<()> {
        self.observe(Shape::Option { is_some: false });
        Ok(wire::try_push_option_none(self.context.output)?)
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(mut self, value: &T) -> Result<()> {
        self.observe(Shape::Option { is_some: true });
        wire::try_push_option_some(self.context.output)?;
        self.serialize_child(Position::Element, value)
    }

    #[inline]
    fn serialize_unit(self) -> Result<()> {
        self.serialize_tuple(0).map(drop)
    }

    #[inline]
    fn serialize_unit_struct(self, name: &'static str) -> Result<()> {
        self.serialize_struct(name, 0).map(drop)
    }

    #[inline]
    fn serialize_unit_variant(self, enum_name: &'static str, index: u32, name: &'static str) -> Result<()> {
        self.serialize_struct_variant(enum_name, index, name, 0).map(drop)
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: &'static str, value: &T) -> Result<()> {
        self.serialize_struct(name, 1)?.serialize_next("", value)
    }

    #[inline]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        enum_name: &'static str,
        index: u32,
        name: &'static str,
        value: &T,
    ) -> Result<()> {
        self.serialize_struct_variant(enum_name, index, name, 1)?.serialize_next("", value)
    }

    #[inline]
    fn serialize_tuple(self, len: usize) -> Result<Self::SerializeTuple> {
        self.start_fields(Shape::Tuple { len })
    }

    #[inline]
    fn serialize_tuple_struct(self, name: &'static str, len: usize) -> Result<Self::SerializeTupleStruct> {
        self.serialize_struct(name, len)
    }

    #[inline]
    fn serialize_struct(self, name: &'static str, len: usize) -> Result<Self::SerializeStruct> {
        self.start_fields(Shape::Struct { name, len })
    }

    #[inline]
    fn serialize_tuple_variant(
        self,
        enum_name: &'static str,
        index: u32,
        name: &'static str,
        len: usize,
    ) -> Result<Self::SerializeTupleVariant> {
        self.serialize_struct_variant(enum_name, index, name, len)
    }

    #[inline]
    fn serialize_struct_variant(
        self,
        enum_name: &'static str,
        index: u32,
        _name: &'static str,
        len: usize,
    ) -> Result<Self::SerializeStructVariant> {
        self.start_fields(Shape::Variant { enum_name, index, len })
    }

    #[inline]
    fn serialize_seq(self, len: Option<usize>) -> Result<Self::SerializeSeq> {
        self.start_collection(Shape::Sequence { is_empty: len == Some(0) }, len, "")
    }

    #[inline]
    fn serialize_map(self, len: Option<usize>) -> Result<Self::SerializeMap> {
        self.start_collection(Shape::Map { is_empty: len == Some(0) }, len, "")
    }

    // These two are overridden to get the type `I`, which identifies a hash collection inside a wrapper type.
    #[inline]
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, elements: I) -> Result<()> {
        let mut elements = elements.into_iter();
        let len = get_exact_len(&elements);
        let shape = Shape::Sequence { is_empty: len == Some(0) };
        let mut sequence = self.start_collection(shape, len, type_name::<I>())?;
        elements.try_for_each(|element| sequence.start_entry(Position::Element, &element))?;
        sequence.finish()
    }

    #[inline]
    fn collect_map<K: Serialize, V: Serialize, I: IntoIterator<Item = (K, V)>>(
        self,
        entries: I,
    ) -> Result<()> {
        let mut entries = entries.into_iter();
        let len = get_exact_len(&entries);
        let mut map =
            self.start_collection(Shape::Map { is_empty: len == Some(0) }, len, type_name::<I>())?;
        entries.try_for_each(|(key, value)| ser::SerializeMap::serialize_entry(&mut map, &key, &value))?;
        map.finish()
    }
}

#[inline]
fn get_exact_len(iterator: &impl Iterator) -> Option<usize> {
    let (min_len, max_len) = iterator.size_hint();
    max_len.filter(|&max_len| max_len == min_len)
}

/// Serializes the fields of a tuple, a struct or a variant.
struct Fields<'a, 'b, O, const IS_KEY: bool> {
    parent: Serializer<'a, 'b, O, IS_KEY>,
    index: usize,
}

impl<O: Observer, const IS_KEY: bool> Fields<'_, '_, O, IS_KEY> {
    #[inline]
    fn serialize_next(&mut self, name: &'static str, value: &(impl Serialize + ?Sized)) -> Result<()> {
        let position = Position::Field { index: self.index, name };
        self.index += 1;
        self.parent.serialize_child(position, value)
    }
}

macro_rules! impl_fields {
    ($($trait:ident::$method:ident($($name:ident)?);)+) => {$(
        impl<O: Observer, const IS_KEY: bool> ser::$trait for Fields<'_, '_, O, IS_KEY> {
            type Ok = ();
            type Error = SerdeError;

            #[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $($name: &'static str,)? value: &T) -> Result<()> {
                self.serialize_next([$($name,)? ""][0], value)
            }

            $(fn skip_field(&mut self, $name: &'static str) -> Result<()> {
                Err(SerdeError::new(format_args!(
                    "`skip_serializing_if` omits field `{}` of {}, but fields are stored by position",
                    $name, self.parent.type_name
                )))
            })?

            #[inline]
            fn end(self) -> Result<()> {
                Ok(())
            }
        }
    )+};
}

impl_fields! {
    SerializeTuple::serialize_element();
    SerializeTupleStruct::serialize_field();
    SerializeTupleVariant::serialize_field();
    SerializeStruct::serialize_field(name);
    SerializeStructVariant::serialize_field(name);
}

/// Serializes the entries of a sequence or a map.
struct Collection<'a, 'b, O, const IS_KEY: bool> {
    parent: Serializer<'a, 'b, O, IS_KEY>,
    /// The declared number of entries.
    len: usize,
    entry_count: usize,
    start_offset: usize,
    /// The offset of each entry from `start_offset`, if the entries are to be sorted.
    entry_offsets: Option<Vec<usize>>,
}

impl<O: Observer, const IS_KEY: bool> Collection<'_, '_, O, IS_KEY> {
    /// Serializes an element of a sequence or a key of a map.
    #[inline]
    fn start_entry(&mut self, position: Position, value: &(impl Serialize + ?Sized)) -> Result<()> {
        self.entry_count += 1;
        if O::SORTS_UNORDERED
            && let Some(entry_offsets) = &mut self.entry_offsets
        {
            entry_offsets.push(self.parent.context.output.len() - self.start_offset);
        }
        self.parent.serialize_child(position, value)
    }

    #[inline]
    fn finish(self) -> Result<()> {
        let Self { parent: Serializer { context, type_name, .. }, len, entry_count, .. } = self;
        if entry_count != len {
            let message = format!("{type_name} declares {len} entries, but serializes {entry_count}");
            return Err(SerdeError::new(message));
        }
        let entries = &mut context.output[self.start_offset..];
        if O::SORTS_UNORDERED
            && let Some(entry_offsets) = self.entry_offsets
        {
            context.has_sorted = true;
            sort_entries(entries, entry_offsets);
        }
        check_collection_len(len, entries.len())
    }
}

/// Sorts the encoded entries that start at `offsets` in `bytes`, in byte order.
fn sort_entries(bytes: &mut [u8], mut offsets: Vec<usize>) {
    offsets.push(bytes.len());
    let mut entries: Vec<_> = offsets.array_windows().map(|&[start, end]| &bytes[start..end]).collect();
    entries.sort_unstable();
    let sorted = entries.concat();
    bytes[offsets[0]..].copy_from_slice(&sorted);
}

impl<O: Observer, const IS_KEY: bool> ser::SerializeSeq for Collection<'_, '_, O, IS_KEY> {
    type Ok = ();
    type Error = SerdeError;

    #[inline]
    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.start_entry(Position::Element, value)
    }

    #[inline]
    fn end(self) -> Result<()> {
        self.finish()
    }
}

impl<O: Observer, const IS_KEY: bool> ser::SerializeMap for Collection<'_, '_, O, IS_KEY> {
    type Ok = ();
    type Error = SerdeError;

    #[inline]
    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<()> {
        self.start_entry(Position::MapKey, key)
    }

    #[inline]
    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.parent.serialize_child(Position::MapValue, value)
    }

    #[inline]
    fn end(self) -> Result<()> {
        self.finish()
    }
}
