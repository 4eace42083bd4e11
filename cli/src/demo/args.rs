//! The command line of `croupier demo`.

use std::path::PathBuf;

use crate::units::parse_size;

const EXAMPLES: &str = "Examples:
  croupier demo
  croupier demo --top 0 src/*.rs > counts.tsv
  zcat book.txt.gz | croupier demo -
  croupier demo --memory 32m --fetch-to-disk-over 1m huge.log

A word is a run of bytes between ASCII white space. A byte-order mark is removed, and UTF-16 that has one is
converted to UTF-8. Each output line is a count, a tab and a word, sorted by descending count and then by bytes.";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// Text files, or - for standard input [default: 64 MiB of generated words]
    #[arg(value_name = "FILE")]
    pub(super) files: Vec<PathBuf>,
    /// The number of words to print; 0 prints all
    #[arg(long, value_name = "N", default_value_t = 20)]
    pub(super) top: usize,
    /// The memory that all tasks share for records and fetched blocks; the rest spills to disk
    #[arg(long, value_name = "SIZE", default_value = "512m", value_parser = parse_size)]
    pub(super) memory: u64,
    /// Fetch blocks larger than this into files
    #[arg(long, value_name = "SIZE", default_value = "200m", value_parser = parse_size)]
    pub(super) fetch_to_disk_over: u64,
    /// The directory for the shuffle's temporary files [default: the system's temporary directory]
    #[arg(long)]
    pub(super) dir: Option<PathBuf>,
}
