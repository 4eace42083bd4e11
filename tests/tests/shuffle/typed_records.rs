//! A typed record is read back unchanged, or `write` rejects it.

use std::any::type_name;
use std::borrow::Cow;
use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::fmt::Debug;
use std::net::IpAddr;
use std::num::NonZero;
use std::time::Duration;

use croupier_shuffle::{
    EncodesAs, HashPartitioner, RangePartitioner, Serializable, ShuffleError, ShuffleSpec, SortKey,
};
use croupier_tests::shuffles::{Executor, format_error_chain, read_batches, read_sorted_records};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::json;

const NOT_MIRRORED: &str = "would be read back as a different value";
const NOT_READABLE: &str = "would not be readable";
const NOT_SELF_DESCRIBING: &str = "needs a self-describing format";

/// Writes `values` in order, and checks that the accepted ones are read back. Returns the other indexes and
/// errors.
#[track_caller]
fn write_and_read<V: Serializable + PartialEq + Debug>(values: &[V]) -> Vec<(usize, String)> {
    let executor = Executor::default();
    let shuffle = executor.register(ShuffleSpec::typed::<usize, V>(0, 1, HashPartitioner::new(1)));
    let mut writer = shuffle.writer(0).unwrap();
    let write =
        |(index, value)| writer.write(&index, value).err().map(|error| (index, format_error_chain(&error)));
    let errors: Vec<_> = values.iter().enumerate().filter_map(write).collect();
    let _ = executor.commit_and_register(writer);
    let records: Vec<_> =
        read_batches(&mut shuffle.reader(..).unwrap()).unwrap().into_iter().flatten().collect();
    assert_eq!(records.len() + errors.len(), values.len());
    records.iter().for_each(|(index, value)| assert_eq!(value, &values[*index]));
    errors
}

#[track_caller]
fn assert_accepted<V: Serializable + PartialEq + Debug>(values: &[V]) {
    assert_eq!(write_and_read(values), []);
}

/// Checks that only the last of `values` is rejected, with an error that names its type and `reason`.
#[track_caller]
fn assert_last_rejected<V: Serializable + PartialEq + Debug>(values: &[V], reason: &str) {
    let errors = write_and_read(values);
    let [(index, message)] = &errors[..] else { panic!("expected one error, got {errors:?}") };
    assert_eq!(*index, values.len() - 1, "{message}");
    assert!(message.contains(type_name::<V>()) && message.contains(reason), "{message}");
}

/// Writes `bytes` as a value, and reads it as a `V`.
fn decode_bytes<V: Serializable>(bytes: &[u8]) -> Result<V, ShuffleError> {
    let executor = Executor::default();
    let pairs = executor.register(ShuffleSpec::pairs(0, 1, HashPartitioner::new(1)));
    let _ = executor.write_map(&pairs, 0, &vec![(Vec::new(), bytes.to_vec())]);
    let typed = executor.register(ShuffleSpec::typed::<(), V>(0, 1, HashPartitioner::new(1)));
    Ok(read_batches(&mut typed.reader(..).unwrap())?.remove(0).remove(0).1)
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum OrderState {
    New,
    #[serde(skip)]
    Draft,
    Paid,
    Refunded,
}

impl SortKey for OrderState {}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Tree {
    Leaf,
    Unary(Box<Tree>),
    Labelled(char, f32),
    Branch { id: i16, children: Vec<Tree> },
}

#[test]
fn skipped_variants_never_become_other_variants() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Event {
        Known(u8),
        #[serde(other)]
        Unknown,
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Level {
        Low,
        #[serde(skip_deserializing)]
        High,
    }

    use OrderState::{Draft, New, Paid, Refunded};
    assert_last_rejected(&[New, Paid], NOT_MIRRORED);
    assert_last_rejected(&[New, Refunded], NOT_READABLE);
    assert_last_rejected(&[New, Draft], "cannot be serialized");
    assert_last_rejected(&[vec![], vec![None], vec![Some(New)], vec![Some(New), Some(Paid)]], NOT_MIRRORED);
    assert_last_rejected(
        &[HashMap::new(), HashMap::from([(1, New)]), HashMap::from([(1, Paid)])],
        NOT_MIRRORED,
    );
    assert_last_rejected(&[Level::Low, Level::High], NOT_READABLE);
    assert_accepted(&[Event::Known(1), Event::Unknown]);
}

#[test]
fn fields_that_only_one_side_skips_are_rejected() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Conditional {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        carrier: Option<u8>,
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct ConditionalTuple(#[serde(skip_serializing_if = "is_zero")] u8, String);
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Unwritten(#[serde(skip_serializing)] u8, u8);
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Unread(#[serde(skip_deserializing)] u8, u8);
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct SwappedTuple(#[serde(skip_serializing)] u8, #[serde(skip_deserializing)] u8);
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Swapped {
        #[serde(skip_serializing)]
        first: u8,
        #[serde(skip_deserializing)]
        second: u8,
    }
    fn is_zero(value: &u8) -> bool {
        *value == 0
    }

    assert_last_rejected(&[Some(1), None].map(|carrier| Conditional { carrier }), "omits field `carrier`");
    // The second value has the bytes of `ConditionalTuple(3, "ab")`.
    assert_last_rejected(&[1, 0].map(|first| ConditionalTuple(first, "\u{2}ab".into())), NOT_MIRRORED);
    assert_last_rejected(&[Unwritten(1, 2)], NOT_READABLE);
    assert_last_rejected(&[Unread(1, 2)], NOT_READABLE);
    assert_last_rejected(&[SwappedTuple(0, 0), SwappedTuple(0, 5)], NOT_MIRRORED);
    assert_last_rejected(&[0, 5].map(|second| Swapped { first: 0, second }), NOT_MIRRORED);
}

#[test]
fn types_that_need_a_self_describing_format_are_rejected() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Internal {
        Card { cents: u32 },
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind", content = "content")]
    enum Adjacent {
        Card { cents: u32 },
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum PartlyUntagged {
        Tagged,
        #[serde(untagged)]
        Number(u8),
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Flattened {
        #[serde(flatten)]
        entries: BTreeMap<String, u32>,
    }

    assert_last_rejected(&[Internal::Card { cents: 5 }], NOT_SELF_DESCRIBING);
    assert_last_rejected(&[Adjacent::Card { cents: 5 }], NOT_SELF_DESCRIBING);
    assert_last_rejected(&[None, Some(PartlyUntagged::Number(0))], NOT_SELF_DESCRIBING);
    assert_last_rejected(&[vec![], vec![json!({ "count": 1 })]], NOT_SELF_DESCRIBING);
    assert_last_rejected(&[Flattened { entries: BTreeMap::new() }], "unknown length");
}

#[test]
fn conversions_are_checked_for_every_value() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Signed {
        #[serde(serialize_with = "serialize_as_signed")]
        value: u32,
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct ClampedField {
        #[serde(deserialize_with = "deserialize_clamped")]
        value: u32,
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct ClampedNewtype(#[serde(deserialize_with = "deserialize_clamped")] u32);
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(try_from = "u32")]
    struct NotSeven(u32);

    impl TryFrom<u32> for NotSeven {
        type Error = &'static str;

        fn try_from(value: u32) -> Result<Self, Self::Error> {
            if value == 7 { Err("seven is invalid") } else { Ok(Self(value)) }
        }
    }
    fn serialize_as_signed<S: Serializer>(value: &u32, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_i64((*value).into())
    }
    fn deserialize_clamped<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
        Ok(u32::deserialize(deserializer)?.min(100))
    }

    assert_last_rejected(&[0, 0, 1].map(|value| Signed { value }), NOT_MIRRORED);
    assert_last_rejected(&[1, 100, 101].map(|value| ClampedField { value }), NOT_MIRRORED);
    assert_last_rejected(&[1, 100, 101].map(ClampedNewtype), NOT_MIRRORED);
    assert_last_rejected(&[1, 2, 7].map(NotSeven), "seven is invalid");
    assert_last_rejected(&[None, Some(NotSeven(1)), Some(NotSeven(7))], "seven is invalid");
}

#[test]
fn custom_code_inside_derived_types_is_checked_for_every_value() {
    #[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
    struct Newtype(#[serde(deserialize_with = "deserialize_seven_as_zero")] u32);
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(remote = "Self")]
    struct Remote(u32);
    #[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
    struct Swapped<T: Default>(#[serde(skip_serializing)] T, #[serde(skip_deserializing)] T);
    #[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
    enum Variant {
        Swapped(#[serde(skip_serializing)] u8, #[serde(skip_deserializing)] u8),
    }

    impl Serialize for Remote {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            Self::serialize(self, serializer)
        }
    }
    impl<'de> Deserialize<'de> for Remote {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            Self::deserialize(deserializer).map(|remote| if remote.0 == 7 { Self(0) } else { remote })
        }
    }
    fn deserialize_seven_as_zero<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
        u32::deserialize(deserializer).map(|value| if value == 7 { 0 } else { value })
    }

    assert_last_rejected(&[1, 2, 7].map(Newtype), NOT_MIRRORED);
    assert_last_rejected(&[1, 2, 7].map(|value| BTreeSet::from([Newtype(value)])), NOT_MIRRORED);
    assert_last_rejected(&[1, 2, 7].map(Remote), NOT_MIRRORED);
    assert_last_rejected(&[0, 5].map(|value| BTreeSet::from([Swapped(0, value)])), NOT_MIRRORED);
    assert_last_rejected(&[0, 5].map(|value| BTreeSet::from([Variant::Swapped(0, value)])), NOT_MIRRORED);
    // The first element caches the shape of `Some` before `Swapped` has it.
    assert_last_rejected(&[None, Some(5)].map(|value| (Some(1), Swapped(None, value))), NOT_MIRRORED);
}

#[test]
fn harmless_attributes_and_custom_code_are_accepted() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(rename = "Other", rename_all = "UPPERCASE", deny_unknown_fields)]
    enum Renamed {
        #[serde(alias = "a", alias = "z")]
        First,
        #[serde(rename(serialize = "out", deserialize = "in"))]
        Second {
            #[serde(alias = "count", default)]
            len: u8,
            #[serde(skip)]
            cache: u8,
            address: IpAddr,
        },
    }

    assert_accepted(&[Renamed::First, Renamed::Second { len: 1, cache: 0, address: [1, 2, 3, 4].into() }]);
    assert_accepted(&[(0..50).map(|id| (id, id)).collect::<HashMap<u8, u8>>()]);
}

#[test]
fn plain_types_keep_postcards_bytes() {
    type Plain =
        ((bool, i8, u16, i64, u128, usize), (char, f64, String), Vec<Tree>, BTreeMap<u8, Option<()>>);
    let trees = vec![
        Tree::Unary(Tree::Labelled('a', 1.0).into()),
        Tree::Branch { id: -1, children: vec![Tree::Leaf] },
    ];
    let value: Plain =
        ((true, -2, 300, -65, 128, 1), ('é', -0.0, "hi".into()), trees, [(7, Some(()))].into());
    let executor = Executor::default();
    let shuffle =
        executor.register(ShuffleSpec::typed::<BTreeSet<u16>, Plain>(0, 1, HashPartitioner::new(1)));
    let mut writer = shuffle.writer(0).unwrap();
    // The first record takes the checked path, and the second the fast path.
    (0..2).for_each(|_| writer.write(&BTreeSet::from([255, 256]), &value).unwrap());
    let _ = executor.commit_and_register(writer);

    // The released format, which is that of postcard 1.
    let key_bytes = vec![2, 0xff, 1, 0x80, 2];
    let value_bytes = hex::decode(
        "01feac028101800101 02c3a90000000000000080026869 02010201610000803f03010100 010701".replace(' ', ""),
    )
    .unwrap();
    assert_eq!(value_bytes, postcard::to_vec(&value).unwrap());
    assert_eq!(decode_bytes::<Plain>(&value_bytes).unwrap(), value);
    let records =
        read_sorted_records(&executor.register(ShuffleSpec::pairs(0, 1, HashPartitioner::new(1)))).unwrap();
    assert_eq!(records, vec![(key_bytes, value_bytes); 2]);
}

#[test]
fn plain_types_are_not_decoded_for_every_record() {
    thread_local!(static DECODE_COUNT: Cell<usize> = const { Cell::new(0) });
    fn count_decode() {
        DECODE_COUNT.set(DECODE_COUNT.get() + 1);
    }
    #[derive(Serialize, Deserialize)]
    struct Id(u64);
    #[derive(Serialize, Deserialize)]
    struct Row {
        #[serde(skip, default = "count_decode")]
        _counter: (),
        scalars: (Id, isize, [f32; 2], Duration, NonZero<u8>, Reverse<bool>),
        strings: (String, Box<str>, Cow<'static, str>, Box<[u8]>),
        collections: (BTreeSet<u8>, HashMap<String, u8>, VecDeque<Option<i8>>),
        tree: Tree,
    }

    let executor = Executor::default();
    let shuffle = executor.register(ShuffleSpec::typed::<String, Vec<Row>>(0, 1, HashPartitioner::new(1)));
    let mut writer = shuffle.writer(0).unwrap();
    let mut write_rows = || {
        for id in 1..=50 {
            let leaf = if id % 2 == 0 { Tree::Leaf } else { Tree::Labelled('a', 0.5) };
            let row = Row {
                _counter: (),
                scalars: (
                    Id(id.into()),
                    -1,
                    [0.0; 2],
                    Duration::ZERO,
                    NonZero::new(id).unwrap(),
                    Reverse(true),
                ),
                strings: (id.to_string(), "".into(), "a".into(), [id].into()),
                collections: (
                    (0..id).collect(),
                    (0..id).map(|id| (id.to_string(), id)).collect(),
                    [None, Some(1)].into(),
                ),
                tree: Tree::Branch { id: 1, children: vec![Tree::Unary(leaf.into()); usize::from(id % 3)] },
            };
            writer.write("key", &[row][..]).unwrap();
        }
        DECODE_COUNT.take()
    };
    assert!(write_rows() > 0);
    assert_eq!(write_rows(), 0);
}

#[test]
fn nesting_and_lengths_are_limited_on_write_and_on_read() {
    let create_tree = |depth| (1..depth).fold(Tree::Leaf, |tree, _| Tree::Unary(tree.into()));
    assert_last_rejected(&[create_tree(2), create_tree(512), create_tree(513)], "nesting depth exceeds");
    let message = format_error_chain(&decode_bytes::<Tree>(&[1; 1 << 20]).unwrap_err());
    assert!(message.contains("nesting depth exceeds the maximum of 512"), "{message}");

    assert_last_rejected(&[vec![(); 3], vec![(); (1 << 24) + 1]], "zero-sized elements");
    let huge_len = [0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f];
    assert!(decode_bytes::<Vec<()>>(&huge_len).is_err());
}

#[test]
fn combiners_borrowed_forms_and_samples_are_checked() {
    #[derive(Serialize)]
    struct Borrowed(u32);

    impl EncodesAs<u8> for Borrowed {}

    let executor = Executor::default();
    let spec = ShuffleSpec::typed::<u8, u8>(0, 1, HashPartitioner::new(1));
    let spec = spec.aggregate(|_| OrderState::New, |_, _| OrderState::Paid, |state, _| state);
    let mut writer = executor.register(spec).writer(0).unwrap();
    writer.write(&0, &Borrowed(1)).unwrap();
    assert!(format_error_chain(&writer.write(&0, &Borrowed(300)).unwrap_err()).contains(NOT_READABLE));
    let error = writer.write(&0, &1).and_then(|()| writer.commit()).unwrap_err();
    assert!(
        format_error_chain(&error).contains("OrderState: it would be read back as a different value"),
        "{error:?}"
    );

    let error = RangePartitioner::from_typed_sample(2, &[OrderState::New, OrderState::Paid]).unwrap_err();
    assert!(format_error_chain(&error).contains(NOT_MIRRORED), "{error:?}");
}
