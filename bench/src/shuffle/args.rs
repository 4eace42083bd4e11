//! The command line of `shuffle`.

use std::path::PathBuf;

use clap::ValueEnum;
use croupier::units::parse_size;
use croupier_shuffle::{ChecksumAlgorithm, Codec, WriterKind};

const EXAMPLES: &str = "Examples:
  croupier-bench shuffle --workload wide --partitions 2000
  croupier-bench shuffle --workload narrow --records typed --codec zstd --writer sort
  croupier-bench shuffle --workload sort --rows 100000000 --memory 16m --warmups 0 --runs 1";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The row schema and the operation
    #[arg(long)]
    pub(super) workload: Workload,
    /// The number of rows [default: 20 million, or 5 million wide rows]
    #[arg(long)]
    rows: Option<u64>,
    /// The number of partitions, each of which one reduce task reads
    #[arg(long, default_value_t = 200)]
    pub(super) partitions: u32,
    /// The number of map tasks
    #[arg(long, default_value_t = 8)]
    pub(super) maps: u32,
    /// The number of untimed runs before the timed ones
    #[arg(long, default_value_t = 2)]
    pub(super) warmups: u32,
    /// The number of timed runs, of which the fastest is reported
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) runs: u32,
    /// The number of tasks that run concurrently
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=1024))]
    pub(super) threads: u32,
    /// The record API [default: typed for sum and sum-rdd, otherwise bytes]
    #[arg(long)]
    records: Option<Records>,
    /// Use this writer instead of the automatic choice
    #[arg(long)]
    writer: Option<Writer>,
    /// lz4, zstd, snappy, lzf or none
    #[arg(long, default_value_t)]
    pub(super) codec: Codec,
    /// ADLER32, CRC32 or CRC32C
    #[arg(long, default_value_t)]
    pub(super) checksum: ChecksumAlgorithm,
    /// The size of the memory pool that all tasks share [default: the library's default]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub(super) memory: Option<u64>,
    /// Read through the async stream, which decodes on separate threads
    #[arg(long)]
    pub(super) stream: bool,
    /// The directory for map outputs and spills [default: the system's temporary directory]
    #[arg(long)]
    pub(super) dir: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Workload {
    /// Rows of 2 integers
    Narrow,
    /// Rows of 12 integers
    Wide,
    /// Wide rows, each partition sorted by key
    Sort,
    /// Sums by key, for one million keys
    Sum,
    /// The same as sum. Spark runs it with the RDD API instead of SQL
    SumRdd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Records {
    Bytes,
    Typed,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Writer {
    Bypass,
    Serialized,
    Sort,
}

impl Args {
    pub(super) fn row_count(&self) -> u64 {
        let is_wide = matches!(self.workload, Workload::Wide | Workload::Sort);
        self.rows.unwrap_or(if is_wide { 5_000_000 } else { 20_000_000 })
    }

    pub(super) fn is_aggregation(&self) -> bool {
        matches!(self.workload, Workload::Sum | Workload::SumRdd)
    }

    pub(super) fn uses_typed_records(&self) -> bool {
        self.records.map_or(self.is_aggregation(), |records| records == Records::Typed)
    }

    pub(super) fn writer_kind(&self) -> Option<WriterKind> {
        self.writer.map(|writer| match writer {
            Writer::Bypass => WriterKind::Bypass,
            Writer::Serialized => WriterKind::Serialized,
            Writer::Sort => WriterKind::Sort,
        })
    }
}
