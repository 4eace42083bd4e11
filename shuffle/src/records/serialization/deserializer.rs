//! A deserializer of postcard's wire format that limits recursion and reports each value to an [`Observer`].

use std::any::type_name;

use postcard_core::de::flavors::Slice;
use postcard_core::de::{self as wire, Flavor};
use serde::de::value::U32Deserializer;
use serde::de::{self, Deserialize, DeserializeSeed, Visitor};

use super::error::{Result, SerdeError};
use super::shape::{Observer, Position, Scalar, Shape, check_collection_len, increment_depth};
use super::type_names::is_derived_visitor;
use crate::error::BoxError;

/// Decodes all of `bytes` as a `T`.
#[inline]
pub(crate) fn decode<'de, T: Deserialize<'de>>(bytes: &'de [u8]) -> Result<T, BoxError> {
    deserialize(bytes, &mut ()).map_err(|error| describe_error(type_name::<T>(), &error))
}

#[cold]
fn describe_error(type_name: &str, error: &SerdeError) -> BoxError {
    format!("invalid encoding of {type_name}: {error}").into()
}

/// Decodes all of `bytes` as a `T`, and reports its structure to `observer`.
#[inline]
pub(super) fn deserialize<'de, T: Deserialize<'de>>(
    bytes: &'de [u8],
    observer: &mut impl Observer,
) -> Result<T> {
    let mut context = Context { input: Slice::new(bytes), observer };
    let value = context.deserialize_seed(0, Position::Element, std::marker::PhantomData)?;
    match context.remaining_len() {
        0 => Ok(value),
        trailing_len => Err(SerdeError::new(format_args!("{trailing_len} trailing bytes"))),
    }
}

/// The state that all levels of one value share.
struct Context<'a, 'de, O> {
    input: Slice<'de>,
    observer: &'a mut O,
}

impl<'a, 'de, O: Observer> Context<'a, 'de, O> {
    #[inline]
    fn remaining_len(&self) -> usize {
        self.input.size_hint().unwrap_or(0)
    }

    #[inline]
    fn deserialize_child<T>(
        &mut self,
        depth: u32,
        position: Position,
        deserialize: impl FnOnce(Deserializer<'_, 'a, 'de, O>) -> Result<T>,
    ) -> Result<T> {
        let depth = increment_depth(depth)?;
        self.observer.enter(position);
        let value = deserialize(Deserializer { context: self, depth })?;
        self.observer.exit();
        Ok(value)
    }

    #[inline]
    fn deserialize_seed<S: DeserializeSeed<'de>>(
        &mut self,
        depth: u32,
        position: Position,
        seed: S,
    ) -> Result<S::Value> {
        self.deserialize_child(depth, position, |child| {
            child.context.observer.observe_seed(type_name::<S::Value>());
            seed.deserialize(child)
        })
    }
}

/// Deserializes one value. It is passed by value, so that the depth checks of inlined code fold to constants.
struct Deserializer<'a, 'b, 'de, O> {
    context: &'a mut Context<'b, 'de, O>,
    depth: u32,
}

impl<'a, 'b, 'de, O: Observer> Deserializer<'a, 'b, 'de, O> {
    #[inline]
    fn observe<V: Visitor<'de>>(&mut self, shape: Shape) {
        self.context.observer.observe_visitor(type_name::<V::Value>(), type_name::<V>());
        self.context.observer.observe(type_name::<V::Value>(), shape);
    }

    /// Visits `len` fields. `names` is empty for a tuple.
    #[inline]
    fn visit_fields<V: Visitor<'de>>(
        self,
        len: usize,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_seq(Fields { parent: self, len, names, index: 0 })
    }

    #[inline]
    fn start_collection(self) -> Result<Collection<'a, 'b, 'de, O>> {
        let len = wire::try_take_length(&mut self.context.input)?;
        check_collection_len(len, self.context.remaining_len())?;
        Ok(Collection { parent: self, remaining_count: len })
    }
}

macro_rules! deserialize_scalars {
    ($($method:ident => $scalar:ident, $take:ident, $visit:ident;)+) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value> {
            self.observe::<V>(Shape::Scalar(Scalar::$scalar));
            let remaining_before = self.context.remaining_len();
            let value = wire::$take(&mut self.context.input)?;
            self.context.observer.observe_extent(remaining_before, self.context.remaining_len());
            visitor.$visit(value)
        }
    )+};
}

impl<'de, O: Observer> de::Deserializer<'de> for Deserializer<'_, '_, 'de, O> {
    type Error = SerdeError;

    deserialize_scalars! {
        deserialize_bool => Bool, try_take_bool, visit_bool;
        deserialize_i8 => I8, try_take_i8, visit_i8;
        deserialize_i16 => I16, try_take_i16, visit_i16;
        deserialize_i32 => I32, try_take_i32, visit_i32;
        deserialize_i64 => I64, try_take_i64, visit_i64;
        deserialize_i128 => I128, try_take_i128, visit_i128;
        deserialize_u8 => U8, try_take_u8, visit_u8;
        deserialize_u16 => U16, try_take_u16, visit_u16;
        deserialize_u32 => U32, try_take_u32, visit_u32;
        deserialize_u64 => U64, try_take_u64, visit_u64;
        deserialize_u128 => U128, try_take_u128, visit_u128;
        deserialize_f32 => F32, try_take_f32, visit_f32;
        deserialize_f64 => F64, try_take_f64, visit_f64;
        deserialize_char => Char, try_take_char, visit_char;
        deserialize_str => Str, try_take_str, visit_borrowed_str;
        deserialize_string => Str, try_take_str, visit_borrowed_str;
        deserialize_bytes => Bytes, try_take_bytes, visit_borrowed_bytes;
        deserialize_byte_buf => Bytes, try_take_bytes, visit_borrowed_bytes;
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_any<V: Visitor<'de>>(self, _visitor: V) -> Result<V::Value> {
        Err(SerdeError::new(
            "the type needs a self-describing format, as internally tagged, adjacently tagged and untagged enums, \
             flattened fields and `serde_json::Value` do",
        ))
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_any(visitor)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_any(visitor)
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value> {
        let is_some = wire::try_take_option_discrim(&mut self.context.input)?;
        self.observe::<V>(Shape::Option { is_some });
        if !is_some {
            return visitor.visit_none();
        }
        self.context.deserialize_child(self.depth, Position::Element, |child| visitor.visit_some(child))
    }

    #[inline]
    fn deserialize_unit<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value> {
        self.observe::<V>(Shape::Tuple { len: 0 });
        visitor.visit_unit()
    }

    #[inline]
    fn deserialize_unit_struct<V: Visitor<'de>>(
        mut self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value> {
        self.observe::<V>(Shape::Struct { name, len: 0 });
        visitor.visit_unit()
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(
        mut self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value> {
        self.observe::<V>(Shape::Struct { name, len: 1 });
        if O::OBSERVES_NEWTYPE_SEEDS && is_derived_visitor(type_name::<V>()) {
            return self.visit_fields(1, &[], visitor);
        }
        self.context.deserialize_child(self.depth, Position::NEWTYPE_FIELD, |child| {
            visitor.visit_newtype_struct(child)
        })
    }

    #[inline]
    fn deserialize_tuple<V: Visitor<'de>>(mut self, len: usize, visitor: V) -> Result<V::Value> {
        self.observe::<V>(Shape::Tuple { len });
        self.visit_fields(len, &[], visitor)
    }

    #[inline]
    fn deserialize_tuple_struct<V: Visitor<'de>>(
        mut self,
        name: &'static str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value> {
        self.observe::<V>(Shape::Struct { name, len });
        self.context.observer.observe_unnamed_fields(len);
        self.visit_fields(len, &[], visitor)
    }

    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        mut self,
        name: &'static str,
        field_names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        self.observe::<V>(Shape::Struct { name, len: field_names.len() });
        self.visit_fields(field_names.len(), field_names, visitor)
    }

    #[inline]
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let mut sequence = self.start_collection()?;
        sequence.parent.observe::<V>(Shape::Sequence { is_empty: sequence.remaining_count == 0 });
        visitor.visit_seq(sequence)
    }

    #[inline]
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let mut map = self.start_collection()?;
        map.parent.observe::<V>(Shape::Map { is_empty: map.remaining_count == 0 });
        visitor.visit_map(map)
    }

    #[inline]
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        enum_name: &'static str,
        _variant_names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        let type_name = type_name::<V::Value>();
        self.context.observer.observe_visitor(type_name, std::any::type_name::<V>());
        let index = wire::try_take_discriminant(&mut self.context.input)?;
        visitor.visit_enum(Variant { parent: self, type_name, enum_name, index })
    }
}

/// Deserializes the fields of a tuple, a struct or a variant.
struct Fields<'a, 'b, 'de, O> {
    parent: Deserializer<'a, 'b, 'de, O>,
    len: usize,
    names: &'static [&'static str],
    index: usize,
}

impl<'de, O: Observer> de::SeqAccess<'de> for Fields<'_, '_, 'de, O> {
    type Error = SerdeError;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if self.index == self.len {
            return Ok(None);
        }
        let position = Position::Field { index: self.index, name: self.names.get(self.index).unwrap_or(&"") };
        self.index += 1;
        self.parent.context.deserialize_seed(self.parent.depth, position, seed).map(Some)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some((self.len - self.index).min(self.parent.context.remaining_len()))
    }
}

/// Deserializes the entries of a sequence or a map.
struct Collection<'a, 'b, 'de, O> {
    parent: Deserializer<'a, 'b, 'de, O>,
    remaining_count: usize,
}

impl<'de, O: Observer> Collection<'_, '_, 'de, O> {
    #[inline]
    fn start_entry<S: DeserializeSeed<'de>>(
        &mut self,
        position: Position,
        seed: S,
    ) -> Result<Option<S::Value>> {
        if self.remaining_count == 0 {
            return Ok(None);
        }
        self.remaining_count -= 1;
        self.parent.context.deserialize_seed(self.parent.depth, position, seed).map(Some)
    }

    /// Returns the number of entries to preallocate. A corrupt length cannot make it exceed the input's
    /// length.
    #[inline]
    fn get_capacity_hint(&self) -> Option<usize> {
        Some(self.remaining_count.min(self.parent.context.remaining_len()))
    }
}

impl<'de, O: Observer> de::SeqAccess<'de> for Collection<'_, '_, 'de, O> {
    type Error = SerdeError;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.start_entry(Position::Element, seed)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        self.get_capacity_hint()
    }
}

impl<'de, O: Observer> de::MapAccess<'de> for Collection<'_, '_, 'de, O> {
    type Error = SerdeError;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.start_entry(Position::MapKey, seed)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        self.parent.context.deserialize_seed(self.parent.depth, Position::MapValue, seed)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        self.get_capacity_hint()
    }
}

/// Deserializes the variant `index` of an enum.
struct Variant<'a, 'b, 'de, O> {
    parent: Deserializer<'a, 'b, 'de, O>,
    type_name: &'static str,
    enum_name: &'static str,
    index: u32,
}

impl<'a, 'b, 'de, O: Observer> Variant<'a, 'b, 'de, O> {
    /// Reports that the variant has `len` fields, and returns their parent.
    #[inline]
    fn start_fields(self, len: usize) -> Deserializer<'a, 'b, 'de, O> {
        let shape = Shape::Variant { enum_name: self.enum_name, index: self.index, len };
        self.parent.context.observer.observe(self.type_name, shape);
        self.parent
    }
}

impl<'de, O: Observer> de::EnumAccess<'de> for Variant<'_, '_, 'de, O> {
    type Error = SerdeError;
    type Variant = Self;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self)> {
        Ok((seed.deserialize(U32Deserializer::<SerdeError>::new(self.index))?, self))
    }
}

impl<'de, O: Observer> de::VariantAccess<'de> for Variant<'_, '_, 'de, O> {
    type Error = SerdeError;

    #[inline]
    fn unit_variant(self) -> Result<()> {
        self.start_fields(0);
        Ok(())
    }

    #[inline]
    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value> {
        let parent = self.start_fields(1);
        parent.context.deserialize_seed(parent.depth, Position::NEWTYPE_FIELD, seed)
    }

    #[inline]
    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value> {
        self.parent.context.observer.observe_unnamed_fields(len);
        self.start_fields(len).visit_fields(len, &[], visitor)
    }

    #[inline]
    fn struct_variant<V: Visitor<'de>>(
        self,
        field_names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        self.start_fields(field_names.len()).visit_fields(field_names.len(), field_names, visitor)
    }
}
