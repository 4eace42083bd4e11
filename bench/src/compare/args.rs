//! The command line of `compare`.

use std::num::NonZero;
use std::path::PathBuf;

const EXAMPLES: &str = "Examples:
  croupier-bench compare --quick
  croupier-bench compare --svg docs/compare.svg
  croupier-bench compare --only tiny,narrow
  croupier-bench compare --only seek,overload
  croupier-bench compare --only seek-16kib --no-spark

It needs Linux, a C compiler, Java 17 or later, and Python with pip. It installs Spark on first use.
The benchmarks that use a slow device also need root, and are skipped without it.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// Run one short round of the main benchmarks, in a few minutes. Spark's JVMs get less time to warm up
    #[arg(long)]
    pub(super) quick: bool,
    /// The measurements of each side, of which the median is reported [default: 3, or 1 with --quick]
    #[arg(long, value_name = "COUNT")]
    rounds: Option<NonZero<usize>>,
    /// Run only these benchmarks. `seek`, `overload`, `push` and `job` select all that start with that word
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub(super) only: Vec<String>,
    /// Run no Spark process. Only the `seek` and `overload` benchmarks support this
    #[arg(long)]
    pub(super) no_spark: bool,
    /// Write a chart of the main ratios to this file [default: compare.svg in this program's directory]
    #[arg(long, value_name = "FILE")]
    pub(super) svg: Option<PathBuf>,
    /// The directory for temporary files [default: the system's temporary directory]
    #[arg(long)]
    pub(super) dir: Option<PathBuf>,
}

impl Args {
    pub(super) fn round_count(&self) -> usize {
        self.rounds.map_or(if self.quick { 1 } else { 3 }, NonZero::get)
    }
}
