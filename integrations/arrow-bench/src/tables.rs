//! The input tables. The first column of each is its `Int64` key.

use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use clap::ValueEnum;
use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Float32Array, Float64Array, Int32Array, Int64Array, ListArray,
    RecordBatch, StringArray, StructArray, TimestampMicrosecondArray, UInt32Array,
};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::compute::{cast, take};
use datafusion::arrow::datatypes::{DataType, Field, SchemaRef};
use fastrand::Rng;
use tpchgen::generators::LineItemGenerator;
use tpchgen_arrow::LineItemArrow;

use crate::digest::{Coverage, Digest};

/// DataFusion's default batch size.
const BATCH_ROWS: usize = 8192;
const COMMENTS_PER_TEXT: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum TableKind {
    /// TPC-H lineitem, with its strings as views
    Lineitem,
    /// Lineitem with `Utf8` strings
    Utf8,
    /// A key and about 850 bytes of text
    Text,
    /// 200 columns of integers, floats, timestamps, booleans and short strings
    Wide,
    /// A key, a list of structs, a list of strings and a list of floats
    Nested,
    /// Lineitem with 95% nulls outside its key
    Nulls,
    /// Lineitem with its four short string columns as dictionaries
    Dictionary,
    /// Lineitem in batches of one row
    OneRow,
    /// Lineitem from 200 maps
    SmallMaps,
}

impl TableKind {
    /// Returns the TPC-H scale factor of the lineitem table from which this one is derived at scale 1.
    fn get_source_scale(self) -> f64 {
        match self {
            Self::Lineitem | Self::Utf8 | Self::Nulls | Self::Dictionary => 1.0,
            Self::Text => 2.0,
            Self::Nested => 0.5,
            Self::Wide | Self::SmallMaps => 0.1,
            Self::OneRow => 0.02,
        }
    }

    /// Derives rows of this table from a batch of `lineitem`.
    fn derive_batches(self, lineitem: RecordBatch, random: &mut Rng) -> Result<Vec<RecordBatch>> {
        let batch = match self {
            Self::Lineitem | Self::SmallMaps => lineitem,
            Self::OneRow => return Ok((0..lineitem.num_rows()).map(|row| lineitem.slice(row, 1)).collect()),
            Self::Utf8 => cast_strings(&lineitem, |_| DataType::Utf8)?,
            Self::Dictionary => cast_strings(&lineitem, |name| match name {
                "l_comment" => DataType::Utf8,
                _ => DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into()),
            })?,
            Self::Text => derive_text(&lineitem, random)?,
            Self::Wide => derive_wide(&lineitem, random)?,
            Self::Nested => derive_nested(&lineitem, random)?,
            Self::Nulls => derive_nulls(&lineitem, random)?,
        };
        Ok(vec![batch])
    }
}

impl fmt::Display for TableKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

pub(crate) struct Table {
    pub(crate) schema: SchemaRef,
    /// The input batches of each map task.
    pub(crate) maps: Vec<Vec<RecordBatch>>,
    key_digest: Digest,
    full_digest: Digest,
}

impl Table {
    pub(crate) fn generate(kind: TableKind, scale: f64) -> Result<Self> {
        let map_count = if kind == TableKind::SmallMaps { 200 } else { 8 };
        let generate_map = |map_index: i32| -> Result<_> {
            let random = &mut Rng::with_seed(map_index as u64);
            let generator = LineItemGenerator::new(scale * kind.get_source_scale(), map_index + 1, map_count);
            let mut batches = Vec::new();
            for lineitem in LineItemArrow::new(generator).with_batch_size(BATCH_ROWS) {
                batches.extend(kind.derive_batches(lineitem?, random)?);
            }
            let mut digests = [Digest::default(); 2];
            for batch in &batches {
                digests[0].add_batch(batch, Coverage::Key)?;
                digests[1].add_batch(batch, Coverage::AllColumns)?;
            }
            Ok((batches, digests))
        };
        let results = std::thread::scope(|scope| {
            let threads: Vec<_> =
                (0..map_count).map(|index| scope.spawn(move || generate_map(index))).collect();
            let results = threads
                .into_iter()
                .map(|thread| thread.join().map_err(|_| anyhow!("a generator panicked"))?);
            results.collect::<Result<Vec<_>>>()
        })?;
        let schema =
            results.iter().find_map(|(batches, _)| batches.first()).context("the table is empty")?.schema();
        let mut table =
            Self { schema, maps: Vec::new(), key_digest: Digest::default(), full_digest: Digest::default() };
        for (batches, [key_digest, full_digest]) in results {
            table.maps.push(batches);
            table.key_digest.merge(key_digest);
            table.full_digest.merge(full_digest);
        }
        Ok(table)
    }

    pub(crate) fn key_name(&self) -> &str {
        self.schema.field(0).name()
    }

    pub(crate) fn get_digest(&self, coverage: Coverage) -> Digest {
        match coverage {
            Coverage::Key => self.key_digest,
            Coverage::AllColumns => self.full_digest,
        }
    }
}

/// Returns a batch of nullable `columns`, so that all batches of a table have one schema.
fn create_batch(columns: impl IntoIterator<Item = ArrayRef>) -> Result<RecordBatch> {
    let columns = columns.into_iter().enumerate().map(|(index, column)| (format!("c{index}"), column, true));
    Ok(RecordBatch::try_from_iter_with_nullable(columns)?)
}

fn generate_keys(row_count: usize, random: &mut Rng) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values((0..row_count).map(|_| random.i64(0..1 << 40))))
}

/// Casts each string column to the type that `get_type` returns for its name.
fn cast_strings(lineitem: &RecordBatch, get_type: impl Fn(&str) -> DataType) -> Result<RecordBatch> {
    let columns = lineitem.schema_ref().fields().iter().zip(lineitem.columns());
    let columns = columns.map(|(field, column)| match field.data_type() {
        DataType::Utf8View => cast(&cast(column, &DataType::Utf8)?, &get_type(field.name())),
        _ => Ok(column.clone()),
    });
    create_batch(columns.collect::<Result<Vec<_>, _>>()?)
}

fn derive_text(lineitem: &RecordBatch, random: &mut Rng) -> Result<RecordBatch> {
    let comments: Vec<_> = lineitem["l_comment"].as_string_view().iter().flatten().collect();
    let texts = StringArray::from_iter_values(comments.chunks(COMMENTS_PER_TEXT).map(<[_]>::concat));
    create_batch([generate_keys(texts.len(), random), Arc::new(texts)])
}

fn derive_wide(lineitem: &RecordBatch, random: &mut Rng) -> Result<RecordBatch> {
    let rows = 0..lineitem.num_rows();
    let mut columns = vec![generate_keys(rows.len(), random)];
    for index in 1..200 {
        let rows = rows.clone();
        columns.push(match index % 8 {
            0 => Arc::new(Int64Array::from_iter_values(rows.map(|_| random.i64(..)))),
            1 => Arc::new(Int64Array::from_iter_values(rows.map(|_| random.i64(0..1_000_000)))),
            // A few large values among many small ones, like counts.
            2 => Arc::new(Int32Array::from_iter_values(rows.map(|_| random.f64().max(1e-6).recip() as i32))),
            3 => Arc::new(Float64Array::from_iter_values(rows.map(|_| random.f64()))),
            4 => Arc::new(Float64Array::from_iter_values(rows.map(|_| f64::from(random.u32(..500)) / 100.0))),
            5 => Arc::new(TimestampMicrosecondArray::from_iter_values(
                rows.map(|_| 1_800_000_000_000_000 + random.i64(0..86_400_000_000)),
            )),
            6 => Arc::new(rows.map(|_| Some(random.bool())).collect::<BooleanArray>()),
            _ => {
                Arc::new(StringArray::from_iter_values(rows.map(|_| format!("category {}", random.u8(..50)))))
            }
        });
    }
    create_batch(columns)
}

/// Returns a row for every four of `lineitem`.
fn derive_nested(lineitem: &RecordBatch, random: &mut Rng) -> Result<RecordBatch> {
    let row_count = lineitem.num_rows() / 4;
    let items = StructArray::from(lineitem.project(&[1, 4, 5, 10, 14])?);
    let comments = cast(&lineitem["l_comment"], &DataType::Utf8)?;
    let floats = Float32Array::from_iter_values((0..16 * row_count).map(|_| random.f32()));
    let mut columns = vec![generate_keys(row_count, random)];
    for elements in [Arc::new(items), comments, Arc::new(floats) as ArrayRef] {
        let mut offsets: Vec<_> = (0..=row_count).map(|_| random.i32(0..=elements.len() as i32)).collect();
        offsets.sort_unstable();
        let field = Arc::new(Field::new_list_field(elements.data_type().clone(), true));
        columns.push(Arc::new(ListArray::try_new(field, OffsetBuffer::new(offsets.into()), elements, None)?));
    }
    create_batch(columns)
}

fn derive_nulls(lineitem: &RecordBatch, random: &mut Rng) -> Result<RecordBatch> {
    let mut columns = vec![lineitem.column(0).clone()];
    for column in &lineitem.columns()[1..] {
        let indexes: UInt32Array =
            (0..column.len() as u32).map(|row| (random.u8(..20) == 0).then_some(row)).collect();
        columns.push(take(column, &indexes, None)?);
    }
    create_batch(columns)
}
