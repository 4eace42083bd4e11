//! The data that both sides transfer, and its verification.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{ArrayRef, Date32Array, Float64Array, Int64Array, RecordBatch, StringArray};

pub(crate) const FILE_LEN: u64 = 256 << 20;
/// The first byte of an echo request whose handler waits for `HANDLER_DELAY`.
pub(crate) const DELAYED_ECHO: u8 = 1;
pub(crate) const HANDLER_DELAY: Duration = Duration::from_millis(10);
/// The rows of one stream of Arrow batches. They take about 115 MB.
pub(crate) const STREAM_ROW_COUNT: usize = 1 << 20;
/// The batches of a stream repeat after this many rows, which exceed the CPU's private caches.
const DISTINCT_ROW_COUNT: usize = 1 << 18;
pub(crate) const BATCH_ROW_COUNTS: [usize; 3] = [1024, 8192, 65_536];
const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// The files of a run.
#[derive(Clone)]
pub(crate) struct Paths {
    pub(crate) input: PathBuf,
    /// The target of a download or an upload.
    pub(crate) output: PathBuf,
}

impl Paths {
    pub(crate) fn new(directory: &Path) -> Self {
        Self { input: directory.join("input.bin"), output: directory.join("output.bin") }
    }
}

/// The 8 bytes of the input file at `offset`.
fn compute_word(offset: u64) -> [u8; 8] {
    offset.wrapping_mul(MULTIPLIER).to_le_bytes()
}

pub(crate) fn write_input(path: &Path) -> Result<()> {
    let mut file = BufWriter::with_capacity(4 << 20, File::create(path)?);
    (0..FILE_LEN).step_by(8).try_for_each(|offset| file.write_all(&compute_word(offset)))?;
    Ok(file.into_inner()?.sync_all()?)
}

/// Checks that the output file is a copy of the input.
pub(crate) fn verify_output(paths: &Paths) -> Result<()> {
    ensure!(fs::read(&paths.output)? == fs::read(&paths.input)?, "{:?} differs from the input", paths.output);
    Ok(())
}

/// Scatters consecutive block indexes over the file.
pub(crate) fn compute_block_offset(index: u32, block_len: u32) -> u64 {
    u64::from(index) * 7919 % (FILE_LEN / u64::from(block_len)) * u64::from(block_len)
}

/// Checks the length and the first and last words of the block `index`.
pub(crate) fn verify_block(block: &[u8], index: u32, block_len: u32) -> Result<()> {
    let offset = compute_block_offset(index, block_len);
    let is_valid = block.len() == block_len as usize
        && block.starts_with(&compute_word(offset))
        && block.ends_with(&compute_word(offset + u64::from(block_len) - 8));
    ensure!(is_valid, "block {index} differs from the input");
    Ok(())
}

/// Arrow batches of each of `BATCH_ROW_COUNTS`, with columns like those of TPC-H's `lineitem`.
#[derive(Clone)]
pub(crate) struct Batches(Arc<[Vec<RecordBatch>; BATCH_ROW_COUNTS.len()]>);

impl Batches {
    pub(crate) fn generate() -> Self {
        let generate_all = |row_count| {
            (0..DISTINCT_ROW_COUNT).step_by(row_count).map(|start| generate_batch(start, row_count)).collect()
        };
        Self(Arc::new(BATCH_ROW_COUNTS.map(generate_all)))
    }

    /// Returns the batches of one stream, each of `row_count` rows.
    pub(crate) fn list_stream(&self, row_count: usize) -> Vec<RecordBatch> {
        let batches = self.0.iter().flatten().filter(|batch| batch.num_rows() == row_count);
        batches.cycle().take(STREAM_ROW_COUNT / row_count).cloned().collect()
    }
}

fn generate_batch(start: usize, row_count: usize) -> RecordBatch {
    let rows = start as i64..(start + row_count) as i64;
    let mut columns: Vec<ArrayRef> = Vec::new();
    for factor in 1..=4 {
        columns.push(Arc::new(Int64Array::from_iter_values(rows.clone().map(|row| row * factor))));
        columns.push(Arc::new(Float64Array::from_iter_values(rows.clone().map(|row| row as f64 / 7.0))));
    }
    columns.push(Arc::new(Date32Array::from_iter_values(rows.clone().map(|row| row as i32 % 2500))));
    columns.push(Arc::new(StringArray::from_iter_values(rows.clone().map(|row| format!("MODE{}", row % 7)))));
    columns.push(Arc::new(StringArray::from_iter_values(
        rows.map(|row| format!("the comment of row {row:09}")),
    )));
    let named_columns =
        columns.into_iter().enumerate().map(|(index, column)| (format!("column{index}"), column));
    RecordBatch::try_from_iter(named_columns).expect("the columns have one length")
}

/// Checks that `batch` starts at row `first_row` of a stream, and returns the row after its last.
pub(crate) fn verify_batch(batch: &RecordBatch, first_row: usize) -> Result<usize> {
    let first_key = batch.column(0).as_primitive::<Int64Type>().value(0);
    ensure!(
        first_key as usize == first_row % DISTINCT_ROW_COUNT,
        "the batch at row {first_row} starts with {first_key}"
    );
    Ok(first_row + batch.num_rows())
}
