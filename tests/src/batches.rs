//! Arrow batches with every kind of column.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::builder::{ListBuilder, StringViewBuilder};
use arrow_array::types::Int8Type;
use arrow_array::{
    ArrayRef, BooleanArray, DictionaryArray, Int64Array, RecordBatch, StringArray, StringViewArray,
    StructArray,
};
use fastrand::Rng;

/// Returns the rows with `ids`. Each row is a function of its id. Up to 100 rows fit the dictionary keys.
pub fn create_mixed_batch(ids: Range<i64>) -> RecordBatch {
    let create_texts = |null_period: i64, prefix: &str| -> Vec<_> {
        ids.clone().map(|id| (id % null_period != 0).then(|| format!("{prefix}{id}"))).collect()
    };
    let create_dictionary = |texts: Vec<Option<String>>| -> ArrayRef {
        Arc::new(texts.iter().map(Option::as_deref).collect::<DictionaryArray<Int8Type>>())
    };
    let mut lists = ListBuilder::new(StringViewBuilder::new());
    for id in ids.clone() {
        let items = (0..id % 3).map(|item| Some(format!("item {item} of the list of row {id}")));
        lists.append_option((id % 11 != 0).then_some(items));
    }
    let even: ArrayRef = Arc::new(ids.clone().map(|id| Some(id % 2 == 0)).collect::<BooleanArray>());
    let create_batch = |fields: [(&str, ArrayRef); 2]| {
        RecordBatch::try_from_iter_with_nullable(fields.map(|(name, array)| (name, array, true)))
    };
    let pair = StructArray::from(
        create_batch([("even", even), ("tag", create_dictionary(create_texts(2, "tag ")))]).unwrap(),
    );
    let columns: [(&str, ArrayRef); 6] = [
        ("id", Arc::new(Int64Array::from_iter_values(ids.clone()))),
        ("name", Arc::new(StringArray::from(create_texts(3, "näme ")))),
        ("view", Arc::new(StringViewArray::from(create_texts(5, "too long to be inline in a view: ")))),
        ("word", create_dictionary(create_texts(7, "word "))),
        ("list", Arc::new(lists.finish())),
        ("pair", Arc::new(pair)),
    ];
    RecordBatch::try_from_iter_with_nullable(columns.map(|(name, array)| (name, array, true))).unwrap()
}

/// Returns `row_count` rows with a column of 64-bit integers for each kind of distribution.
pub fn generate_integer_batch(random: &mut Rng, row_count: usize) -> RecordBatch {
    let period = random.i64(1..600);
    let run_len = random.i64(1..5000);
    let key_bits = random.u32(0..40);
    type Generator<'a> = &'a dyn Fn(&mut Rng, i64) -> i64;
    let generators: [(&str, Generator<'_>); 10] = [
        ("ids", &|_, row| row * period),
        ("times", &|random, row| 1_800_000_000_000_000 + row * 1000 + random.i64(0..50_000)),
        ("keys", &|random, _| random.i64(0..=1 << key_bits)),
        ("signed", &|random, _| random.i64(-1000..1000)),
        ("runs", &|_, row| row / run_len),
        ("cycles", &|_, row| row % period),
        ("few", &|random, _| random.i64(0..200) * 2_654_435_761 % 100_000_000),
        ("random", &|random, _| random.i64(..)),
        ("outliers", &|random, row| if row % 1000 < period / 10 { random.i64(..) } else { row }),
        ("changing", &|random, row| {
            if row / run_len % 2 == 0 { row } else { (row % 50) << 40 | random.i64(0..2) }
        }),
    ];
    let columns = generators.map(|(name, generate_value)| {
        let values = (0..row_count as i64).map(|row| generate_value(random, row));
        (name, Arc::new(Int64Array::from_iter_values(values)) as ArrayRef)
    });
    RecordBatch::try_from_iter(columns).unwrap()
}
