//! The structure of a value in serde's data model, and the limits on it.

use super::error::{Result, SerdeError};

/// The maximum nesting depth of a value. It bounds the stack that corrupt input can make a reader use.
const MAX_DEPTH: u32 = 512;

/// The maximum excess of a collection's length over its encoded size. It bounds the work that a corrupt
/// length can cause when elements take no bytes.
const MAX_ZERO_SIZED_ELEMENTS: usize = 1 << 24;

/// What a `Serialize` or `Deserialize` implementation reports about one value, without its contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Shape {
    Scalar(Scalar),
    /// A tuple, an array or `()`.
    Tuple {
        len: usize,
    },
    Option {
        is_some: bool,
    },
    Sequence {
        is_empty: bool,
    },
    Map {
        is_empty: bool,
    },
    Struct {
        name: &'static str,
        len: usize,
    },
    Variant {
        enum_name: &'static str,
        index: u32,
        len: usize,
    },
}

/// A type without children.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Scalar {
    Bool,
    I8,
    I16,
    I32,
    I64,
    I128,
    U8,
    U16,
    U32,
    U64,
    U128,
    F32,
    F64,
    Char,
    Str,
    Bytes,
}

/// The position of a value in its parent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Position {
    /// The root, the content of an option, or an element of a sequence.
    Element,
    /// `name` is empty in tuples and newtypes.
    Field {
        index: usize,
        name: &'static str,
    },
    MapKey,
    MapValue,
}

impl Position {
    pub(super) const NEWTYPE_FIELD: Self = Self::Field { index: 0, name: "" };
}

impl Shape {
    /// Returns a number that distinguishes the shapes that values of one type can have. Returns `None` for
    /// scalars and tuples, whose shape follows from their type.
    #[inline]
    pub(super) fn tag(self) -> Option<u64> {
        match self {
            Self::Scalar(_) | Self::Tuple { .. } => None,
            Self::Option { is_some } => Some(1 | u64::from(is_some) << 4),
            Self::Sequence { is_empty } => Some(2 | u64::from(is_empty) << 4),
            Self::Map { is_empty } => Some(3 | u64::from(is_empty) << 4),
            Self::Struct { len, .. } => Some(4 | (len as u64) << 4),
            Self::Variant { index, len, .. } => Some(5 | (len as u64) << 4 | u64::from(index) << 32),
        }
    }
}

/// Receives the structure of a value as it is serialized or deserialized. Every method does nothing by
/// default.
pub(super) trait Observer {
    /// Whether the serializer sorts the entries of hash sets and hash maps.
    const SORTS_UNORDERED: bool = false;

    /// Whether the deserializer visits a derived newtype struct as a sequence of one field. Only then does
    /// the derived code request the field with a seed, which reveals `deserialize_with`.
    const OBSERVES_NEWTYPE_SEEDS: bool = false;

    /// A value starts at `position` in the current value, and becomes the current value.
    #[inline]
    fn enter(&mut self, _position: Position) {}

    /// The current value has the Rust type `type_name` and the given `shape`.
    #[inline]
    fn observe(&mut self, _type_name: &'static str, _shape: Shape) {}

    /// The current value ends, and its parent becomes the current value.
    #[inline]
    fn exit(&mut self) {}

    /// Deserializer only: the parent requests the current value as `type_name`.
    #[inline]
    fn observe_seed(&mut self, _type_name: &'static str) {}

    /// Deserializer only: a visitor of type `visitor_name` builds the current value as `type_name`.
    #[inline]
    fn observe_visitor(&mut self, _type_name: &'static str, _visitor_name: &'static str) {}

    /// Deserializer only: the current value is a tuple struct or a tuple variant of `field_count` fields.
    #[inline]
    fn observe_unnamed_fields(&mut self, _field_count: usize) {}

    /// Deserializer only: the current value is a scalar with this many bytes of input left before and after
    /// it.
    #[inline]
    fn observe_extent(&mut self, _remaining_before: usize, _remaining_after: usize) {}
}

impl Observer for () {}

/// Returns the depth of the children of a value at `depth`, or an error if that exceeds [`MAX_DEPTH`].
#[inline]
pub(super) fn increment_depth(depth: u32) -> Result<u32> {
    if depth == MAX_DEPTH {
        return Err(SerdeError::new(format_args!("nesting depth exceeds the maximum of {MAX_DEPTH}")));
    }
    Ok(depth + 1)
}

/// Checks that `byte_count` bytes may hold a collection of `len` elements.
#[inline]
pub(super) fn check_collection_len(len: usize, byte_count: usize) -> Result<()> {
    if len.saturating_sub(byte_count) > MAX_ZERO_SIZED_ELEMENTS {
        return Err(SerdeError::new(format_args!(
            "a collection of {len} elements in {byte_count} bytes exceeds the maximum of \
             {MAX_ZERO_SIZED_ELEMENTS} zero-sized elements"
        )));
    }
    Ok(())
}
