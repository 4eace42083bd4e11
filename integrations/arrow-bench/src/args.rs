//! The command line.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use anyhow::{Context, Error, bail, ensure};
use clap::ValueEnum;
use croupier_shuffle::{ArrowEncoding, Codec};

use crate::tables::TableKind;

const DEFAULT_CASES: [&str; 11] = [
    "lineitem:lz4:200",
    "lineitem:lz4:2000",
    "lineitem:zstd:200",
    "utf8:lz4:200",
    "text:lz4:200",
    "wide:lz4:200",
    "nested:lz4:200",
    "nulls:lz4:200",
    "dictionary:lz4:200",
    "one-row:lz4:200",
    "small-maps:lz4:200",
];

/// Compares croupier's Arrow shuffle with Ballista's sort shuffle
#[derive(Debug, clap::Parser)]
pub(crate) struct Args {
    /// TABLE:CODEC:PARTITIONS. The codec is lz4 or zstd. The default cases have every table
    #[arg(value_name = "CASE", default_values = DEFAULT_CASES)]
    pub(crate) cases: Vec<Case>,
    /// The size of the tables. At 1, lineitem has 6 million rows
    #[arg(long, default_value_t = 1.0, value_parser = parse_scale)]
    pub(crate) scale: f64,
    /// The number of runs of each side, of which the median is reported
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) rounds: u32,
    /// Store croupier's blocks as plain IPC streams
    #[arg(long)]
    ipc: bool,
    /// Do not run Ballista
    #[arg(long)]
    pub(crate) croupier_only: bool,
}

impl Args {
    pub(crate) fn encoding(&self) -> ArrowEncoding {
        if self.ipc { ArrowEncoding::Ipc } else { ArrowEncoding::default() }
    }
}

fn parse_scale(text: &str) -> Result<f64, Error> {
    let scale = text.parse()?;
    ensure!((0.01..=100.0).contains(&scale), "expected a number from 0.01 to 100");
    Ok(scale)
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Case {
    pub(crate) table: TableKind,
    pub(crate) codec: Codec,
    pub(crate) partition_count: u32,
}

impl FromStr for Case {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let [table, codec, partition_count] = text.split(':').collect::<Vec<_>>()[..] else {
            bail!("expected TABLE:CODEC:PARTITIONS");
        };
        let table = TableKind::from_str(table, true).ok().with_context(|| {
            let names: Vec<_> = TableKind::value_variants().iter().map(ToString::to_string).collect();
            format!("unknown table {table:?}: expected one of {}", names.join(", "))
        })?;
        let codec = codec.parse()?;
        ensure!(matches!(codec, Codec::Lz4 | Codec::Zstd), "the codec must be lz4 or zstd");
        Ok(Self { table, codec, partition_count: partition_count.parse::<NonZeroU32>()?.get() })
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.table, self.codec, self.partition_count)
    }
}
