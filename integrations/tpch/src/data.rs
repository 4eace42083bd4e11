//! Generates the TPC-H tables as Parquet files.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use datafusion::arrow::array::RecordBatchReader;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::arrow::arrow_writer::ArrowWriterOptions;
use datafusion::parquet::basic::Compression;
use datafusion::parquet::file::properties::WriterProperties;
use futures::{StreamExt, TryStreamExt, stream};
use tpchgen::generators::{
    CustomerGenerator, LineItemGenerator, NationGenerator, OrderGenerator, PartGenerator, PartSuppGenerator,
    RegionGenerator, SupplierGenerator,
};
use tpchgen_arrow::{
    CustomerArrow, LineItemArrow, NationArrow, OrderArrow, PartArrow, PartSuppArrow, RegionArrow,
    SupplierArrow,
};

/// A scan is split only between row groups.
const ROW_GROUP_ROWS: usize = 1 << 17;

pub(crate) struct Table {
    pub(crate) name: &'static str,
    /// 0 for a table that has one file at every scale.
    files_per_scale: f64,
    /// Takes the scale factor, the one-based number of the file, and the number of files.
    generate_file: fn(f64, i32, i32) -> Box<dyn RecordBatchReader>,
}

macro_rules! table {
    ($name:literal, $files_per_scale:literal, $reader:ident, $generator:ident) => {
        Table {
            name: $name,
            files_per_scale: $files_per_scale,
            generate_file: |scale, number, count| {
                Box::new($reader::new($generator::new(scale, number, count)))
            },
        }
    };
}

pub(crate) const TABLES: [Table; 8] = [
    table!("lineitem", 8.0, LineItemArrow, LineItemGenerator),
    table!("orders", 2.0, OrderArrow, OrderGenerator),
    table!("partsupp", 1.0, PartSuppArrow, PartSuppGenerator),
    table!("part", 0.25, PartArrow, PartGenerator),
    table!("customer", 0.25, CustomerArrow, CustomerGenerator),
    table!("supplier", 0.01, SupplierArrow, SupplierGenerator),
    table!("nation", 0.0, NationArrow, NationGenerator),
    table!("region", 0.0, RegionArrow, RegionGenerator),
];

/// Returns the directory under `root` that has a subdirectory for each table at `scale`. Generates it unless it
/// exists.
pub(crate) async fn prepare_tables(root: &Path, scale: f64) -> Result<PathBuf> {
    let directory = std::path::absolute(root)?.join(format!("scale-{scale}"));
    if directory.exists() {
        return Ok(directory);
    }
    eprintln!("generating scale {scale} in {}", directory.display());
    std::fs::create_dir_all(root).with_context(|| format!("cannot create {}", root.display()))?;
    // An interrupted run must not leave a directory that looks complete.
    let staging_directory = tempfile::tempdir_in(root)?;
    let mut writes = Vec::new();
    for table in &TABLES {
        let table_directory = staging_directory.path().join(table.name);
        std::fs::create_dir(&table_directory)?;
        let file_count = ((scale * table.files_per_scale).ceil() as i32).max(1);
        for number in 1..=file_count {
            let path = table_directory.join(format!("{number}.parquet"));
            writes.push(move || write_parquet(&path, (table.generate_file)(scale, number, file_count)));
        }
    }
    let concurrency = std::thread::available_parallelism()?.get();
    let results = stream::iter(writes).map(tokio::task::spawn_blocking).buffer_unordered(concurrency);
    results.map(|result| result?).try_collect::<()>().await?;
    std::fs::rename(staging_directory.keep(), &directory)?;
    Ok(directory)
}

fn write_parquet(path: &Path, batches: Box<dyn RecordBatchReader>) -> Result<()> {
    let properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_max_row_group_row_count(Some(ROW_GROUP_ROWS));
    // Without the generator's Arrow schema, Ballista reads strings as its default type.
    let options =
        ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
    let mut writer = ArrowWriter::try_new_with_options(File::create(path)?, batches.schema(), options)?;
    for batch in batches {
        writer.write(&batch?)?;
    }
    writer.close().with_context(|| format!("cannot write {}", path.display()))?;
    Ok(())
}
