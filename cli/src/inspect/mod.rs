//! `croupier inspect`: reports the sizes in a map output or in whole shuffles, and verifies their checksums.

mod directory;
mod output;
mod report;
mod shuffle;
mod sizes;

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use croupier_shuffle::Codec;
use indicatif::ProgressBar;

use self::directory::find_outputs;
use self::output::MapOutputFiles;
use self::report::Report;
use self::shuffle::{MapStatus, ShuffleReport};
use crate::settings::usage_error;
use crate::terminal::print_to_stderr;

const EXAMPLES: &str = "Examples:
  croupier inspect blockmgr-1/0c/shuffle_0_7_0.data
  croupier inspect blockmgr-1/0c/shuffle_0_7_0.data --json | jq .skew
  croupier inspect blockmgr-1/0c/shuffle_0_7_0.data --partition 3 | xxd | head
  croupier inspect /mnt/1/blockmgr-1 --dir /mnt/2/blockmgr-2 --shuffle 0

The exit status is 1 if a partition is corrupt or truncated. If there is no checksum file, a warning on
standard error says that the data was not verified.";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// A map output's data, index or checksum file; the other two are searched for in its directory and in
    /// Spark's layout. Or a directory, for every shuffle beneath it
    #[arg(value_name = "FILE|DIR")]
    path: PathBuf,
    /// With a directory, report only this shuffle
    #[arg(long, value_name = "ID")]
    shuffle: Option<u32>,
    /// With a directory, read no data: report the sizes, and check only the files' lengths
    #[arg(long)]
    no_verify: bool,
    /// Write the decompressed bytes of this partition instead of the report
    #[arg(long, value_name = "N", conflicts_with_all = ["json", "all"])]
    partition: Option<u32>,
    /// lz4, zstd, snappy, lzf or none [default: detected from the partition's first bytes]
    #[arg(long, requires = "partition")]
    codec: Option<Codec>,
    /// Another local directory of the executor, if it has several
    #[arg(long = "dir", value_name = "DIR")]
    dirs: Vec<PathBuf>,
    /// List every partition and map, even if there are many
    #[arg(long)]
    all: bool,
    /// Print one JSON object, with every partition
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Result<()> {
    if args.path.is_dir() { inspect_shuffles(&args) } else { inspect_output(&args) }
}

fn inspect_shuffles(args: &Args) -> Result<()> {
    if args.partition.is_some() {
        return Err(usage_error(format_args!(
            "--partition needs a file, and {:?} is a directory",
            args.path
        )));
    }
    let shuffles = find_outputs([&args.path].into_iter().chain(&args.dirs), args.shuffle)?;
    let selection = args.shuffle.map(|shuffle| format!(" of shuffle {shuffle}")).unwrap_or_default();
    ensure!(!shuffles.is_empty(), "there is no map output{selection} beneath {:?}", args.path);
    let output_count: usize = shuffles.values().map(|outputs| outputs.len()).sum();
    let progress = ProgressBar::new(output_count as u64);
    let create_report = |(shuffle, outputs)| ShuffleReport::new(shuffle, outputs, !args.no_verify, &progress);
    let reports: Vec<_> = shuffles.into_iter().map(create_report).collect();
    progress.finish_and_clear();

    let write_result = write_shuffles(&reports, args, &mut BufWriter::new(io::stdout().lock()));
    let [unchecked_count, incomplete_count, corrupt_count] =
        [MapStatus::Unchecked, MapStatus::Incomplete, MapStatus::Corrupt]
            .map(|status| reports.iter().map(|report| report.count_maps(status)).sum::<usize>());
    if unchecked_count > 0 && !args.no_verify {
        print_to_stderr(format_args!(
            "warning: {unchecked_count} of {output_count} map outputs have no checksum file, and are not verified. \
             If those are on another disk, pass --dir"
        ));
    }
    // Corruption takes precedence over a write error, because a broken pipe exits with status 0.
    ensure!(
        corrupt_count + incomplete_count == 0,
        "of {output_count} map outputs, {corrupt_count} are corrupt and {incomplete_count} are incomplete"
    );
    Ok(write_result?)
}

fn write_shuffles(reports: &[ShuffleReport], args: &Args, output: &mut impl Write) -> io::Result<()> {
    if args.json {
        serde_json::to_writer(&mut *output, &BTreeMap::from([("shuffles", reports)]))?;
        writeln!(output)?;
        return output.flush();
    }
    for (index, report) in reports.iter().enumerate() {
        if index > 0 {
            writeln!(output)?;
        }
        report.write_text(args.all, output)?;
    }
    output.flush()
}

fn inspect_output(args: &Args) -> Result<()> {
    if args.shuffle.is_some() || args.no_verify {
        return Err(usage_error(format_args!(
            "--shuffle and --no-verify need a directory, and {:?} is not one",
            args.path
        )));
    }
    let files = MapOutputFiles::open(&args.path, &args.dirs)?;
    if !files.is_verifiable() {
        print_to_stderr(format_args!(
            "warning: no checksum file was found, so {:?} is not verified. If it is on another disk, pass --dir",
            files.data_path
        ));
    }
    let mut stdout = BufWriter::new(io::stdout().lock());
    if let Some(partition) = args.partition {
        return dump_partition(&files, partition, args.codec, &mut stdout);
    }
    let report = Report::new(&files)?;
    let write_result =
        if args.json { report.write_json(&mut stdout) } else { report.write_text(args.all, &mut stdout) };
    let write_result = write_result.and_then(|()| stdout.flush());
    // Corruption takes precedence over a write error, because a broken pipe exits with status 0.
    if let Some(corruption) = report.describe_corruption() {
        bail!("{:?}: {corruption}", files.data_path);
    }
    Ok(write_result?)
}

/// Verifies `partition`, then writes it to `output`, decompressed with `codec` or the detected codec.
fn dump_partition(
    files: &MapOutputFiles,
    partition: u32,
    codec: Option<Codec>,
    output: &mut impl Write,
) -> Result<()> {
    let name = format!("partition {partition} of {:?}", files.data_path);
    let status = files.verify_partition(partition)?;
    ensure!(!status.is_corrupt(), "{name} is {status}");
    let mut compressed = files.read_partition(partition)?;
    let codec = match (codec, compressed.fill_buf()?) {
        (Some(codec), _) => codec,
        (None, []) => Codec::None,
        (None, prefix) => Codec::detect(prefix).with_context(|| {
            format!("cannot detect the codec of {name}: it is encrypted or corrupt, or needs --codec none")
        })?,
    };
    let describe_failure = || format!("cannot decompress {name} as {codec}");
    let mut decompressed = BufReader::with_capacity(64 << 10, codec.decoder(compressed));
    while let chunk @ [_, ..] = decompressed.fill_buf().with_context(describe_failure)? {
        let len = chunk.len();
        match output.write_all(chunk) {
            Ok(()) => decompressed.consume(len),
            // The codec can still detect corruption in the remainder, and that decides the exit status.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                io::copy(&mut decompressed, &mut io::sink()).with_context(describe_failure)?;
                return Ok(());
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(output.flush()?)
}
