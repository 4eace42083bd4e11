//! Decides whether one value's round trip proves that all values with the same shapes are read back
//! unchanged.
//!
//! That holds if the serializer and the deserializer see the same types, field names and shapes, and every
//! visitor is derived or serde's own. Attributes such as `with`, `from` and `into` insert other types, which
//! shows.
//!
//! Some custom code does not show: skipped fields of a tuple struct, and a manual `Serialize` that imitates
//! the derived one. To detect it, each scalar is also replaced by extreme values.

use std::borrow::Cow;
use std::ops::Range;
use std::panic::catch_unwind;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::deserializer::deserialize;
use super::error::Result;
use super::round_trip::CanonicalEncoding;
use super::serializer::serialize;
use super::shape::{Observer, Position, Scalar, Shape};
use super::type_names::{is_derived_visitor, is_set, is_standard, normalize};

/// The analysis of one record type, which proceeds as values with new shapes arrive.
#[derive(Default)]
pub(super) struct TypeAnalysis {
    /// The scalars that have passed [`probe_scalar`].
    probed_nodes: Mutex<HashSet<Node>>,
}

impl TypeAnalysis {
    /// Whether every value with the shapes of `value` is read back unchanged as a `T`. `bytes` is the
    /// canonical encoding of `value`, which has passed the round-trip check.
    pub(super) fn is_data_independent<T: Serialize + DeserializeOwned, const IS_KEY: bool>(
        &self,
        value: &(impl Serialize + ?Sized),
        bytes: &[u8],
    ) -> Result<bool> {
        let mut serialized = Trace::new(bytes.len());
        serialize::<IS_KEY>(&mut Vec::new(), &mut serialized, value)?;
        let mut deserialized = Trace::new(bytes.len());
        // This can fail although the round trip passed, because only `Trace` visits newtypes as sequences.
        let is_readable = deserialize::<T>(bytes, &mut deserialized).is_ok();
        if !is_readable
            || deserialized.has_custom_code
            || serialized.normalize_nodes() != deserialized.normalize_nodes()
        {
            return Ok(false);
        }
        let mut probed_nodes = self.probed_nodes.lock();
        for (node, range) in deserialized.scalar_ranges {
            if let Shape::Scalar(scalar) = node.value.shape
                && !probed_nodes.contains(&node)
            {
                if !probe_scalar::<T, IS_KEY>(bytes, range, scalar) {
                    return Ok(false);
                }
                probed_nodes.insert(node);
            }
        }
        Ok(true)
    }
}

/// The type and shape of a value.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Description {
    type_name: &'static str,
    shape: Shape,
}

/// A value with its immediate context. The elements of a collection share nodes, so a trace stays small.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Node {
    parent: Option<Description>,
    position: Position,
    value: Description,
}

/// A value that is being traversed.
struct Frame {
    position: Position,
    /// The type that the parent requested, where the deserializer can see it.
    seed_type_name: Option<&'static str>,
    node: Option<Node>,
    /// Whether the value is in a set or in a map's key. Replacing it could reorder or merge entries.
    is_in_set: bool,
}

/// The distinct nodes of one value.
struct Trace {
    input_len: usize,
    stack: Vec<Frame>,
    nodes: HashSet<Node>,
    /// The bytes of one occurrence of each scalar node that can be replaced by any value of its type.
    scalar_ranges: HashMap<Node, Range<usize>>,
    has_custom_code: bool,
}

type NormalizedNode = (Option<(Cow<'static, str>, Shape)>, Position, (Cow<'static, str>, Shape));

impl Trace {
    fn new(input_len: usize) -> Self {
        Self {
            input_len,
            stack: Vec::new(),
            nodes: HashSet::default(),
            scalar_ranges: HashMap::default(),
            has_custom_code: false,
        }
    }

    fn normalize_nodes(&self) -> HashSet<NormalizedNode> {
        let normalize = |value: Description| (normalize(value.type_name), value.shape);
        self.nodes
            .iter()
            .map(|node| (node.parent.map(normalize), node.position, normalize(node.value)))
            .collect()
    }
}

impl Observer for Trace {
    const OBSERVES_NEWTYPE_SEEDS: bool = true;

    fn enter(&mut self, position: Position) {
        let is_in_set =
            position == Position::MapKey || self.stack.last().is_some_and(|parent| parent.is_in_set);
        self.stack.push(Frame { position, seed_type_name: None, node: None, is_in_set });
    }

    fn observe(&mut self, type_name: &'static str, shape: Shape) {
        let Some((frame, ancestors)) = self.stack.split_last_mut() else { return };
        let parent = ancestors.last().and_then(|parent| parent.node).map(|parent| parent.value);
        let node = Node { parent, position: frame.position, value: Description { type_name, shape } };
        frame.node = Some(node);
        frame.is_in_set |= matches!(shape, Shape::Sequence { .. }) && is_set(type_name);
        self.nodes.insert(node);
    }

    fn exit(&mut self) {
        self.stack.pop();
    }

    fn observe_seed(&mut self, type_name: &'static str) {
        if let Some(frame) = self.stack.last_mut() {
            frame.seed_type_name = Some(type_name);
        }
    }

    fn observe_visitor(&mut self, type_name: &'static str, visitor_name: &'static str) {
        let seed_type_name = self.stack.last().and_then(|frame| frame.seed_type_name).unwrap_or(type_name);
        let is_converted = seed_type_name != type_name && normalize(seed_type_name) != normalize(type_name);
        self.has_custom_code |= is_converted || !(is_standard(type_name) || is_derived_visitor(visitor_name));
    }

    fn observe_unnamed_fields(&mut self, field_count: usize) {
        // A type with one field is a newtype, so this one skips a field, perhaps another one on each side.
        self.has_custom_code |= field_count == 1;
    }

    fn observe_extent(&mut self, remaining_before: usize, remaining_after: usize) {
        // These two types of the standard library reject some values of their fields.
        let is_restricted = |type_name: &str| {
            type_name.starts_with("core::num::nonzero::") || type_name == "core::time::Duration"
        };
        if let Some(&Frame { node: Some(node), is_in_set: false, .. }) = self.stack.last()
            && !is_restricted(node.value.type_name)
            && !node.parent.is_some_and(|parent| is_restricted(parent.type_name))
        {
            let range = self.input_len - remaining_before..self.input_len - remaining_after;
            self.scalar_ranges.entry(node).or_insert(range);
        }
    }
}

/// Whether `bytes` is read back unchanged with each probe value of `scalar` in `range`.
fn probe_scalar<T: Serialize + DeserializeOwned, const IS_KEY: bool>(
    bytes: &[u8],
    range: Range<usize>,
    scalar: Scalar,
) -> bool {
    encode_probe_values(scalar).iter().all(|probe_value| {
        let probe = [&bytes[..range.start], probe_value, &bytes[range.end..]].concat();
        // Custom code may overflow on a value that the caller never wrote.
        let reencoded = catch_unwind(|| CanonicalEncoding::reencode::<T, IS_KEY>(&probe));
        matches!(reencoded, Ok(Ok(reencoded)) if reencoded.bytes == probe)
    })
}

/// Returns the encodings of values that a conversion or a validation is likely to change or reject.
fn encode_probe_values(scalar: Scalar) -> Vec<Vec<u8>> {
    fn encode_all<T: Serialize, const N: usize>(values: [T; N]) -> Vec<Vec<u8>> {
        let encode =
            |value| CanonicalEncoding::new::<false>(value, 0).expect("a scalar always encodes").bytes;
        values.iter().map(encode).collect()
    }
    match scalar {
        Scalar::Bool => encode_all([false, true]),
        Scalar::I8 => encode_all([i8::MIN, 0, i8::MAX]),
        Scalar::I16 => encode_all([i16::MIN, 0, i16::MAX]),
        Scalar::I32 => encode_all([i32::MIN, 0, i32::MAX]),
        Scalar::I64 => encode_all([i64::MIN, 0, i64::MAX]),
        Scalar::I128 => encode_all([i128::MIN, 0, i128::MAX]),
        Scalar::U8 => encode_all([0, u8::MAX]),
        Scalar::U16 => encode_all([0, u16::MAX]),
        Scalar::U32 => encode_all([0, u32::MAX]),
        Scalar::U64 => encode_all([0, u64::MAX]),
        Scalar::U128 => encode_all([0, u128::MAX]),
        Scalar::F32 => encode_all([f32::NEG_INFINITY, f32::MIN_POSITIVE, f32::NAN]),
        Scalar::F64 => encode_all([f64::NEG_INFINITY, f64::MIN_POSITIVE, f64::NAN]),
        Scalar::Char => encode_all(['a', 'É', char::MAX]),
        Scalar::Str | Scalar::Bytes => encode_all(["", &" aÉ-1\0\n".repeat(200)]),
    }
}
