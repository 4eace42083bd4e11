//! The summary of the map outputs of one shuffle, as text and as JSON.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::{Result, bail};
use indicatif::{BinaryBytes, ProgressBar};
use serde::Serialize;

use super::output::{MapOutputFiles, MissingFile, OutputPaths};
use super::report::Report;
use super::sizes::SizeSummary;

/// The number of maps, and of partitions, that the text lists by default.
const LARGEST_COUNT: usize = 5;

/// The field names are the keys of the JSON output, which scripts rely on.
#[derive(Serialize)]
pub(super) struct ShuffleReport {
    shuffle: u32,
    bytes: u64,
    map_sizes: SizeSummary,
    partition_sizes: SizeSummary,
    /// The total of each partition over all maps.
    partition_bytes: Vec<u64>,
    maps: Vec<MapReport>,
}

#[derive(Serialize)]
struct MapReport {
    map: u64,
    /// The data file, or else the index file.
    file: String,
    /// According to the index, and 0 if that cannot be read.
    bytes: u64,
    status: MapStatus,
    problem: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum MapStatus {
    Ok,
    /// There is no checksum file, or verification is off.
    Unchecked,
    /// The index file or the data file was not found.
    Incomplete,
    /// A file is invalid or cannot be read.
    Corrupt,
}

/// Accumulates a [`ShuffleReport`], with the files of one map open at a time.
struct ShuffleScan {
    shuffle: u32,
    is_verifying: bool,
    partition_bytes: Vec<u64>,
}

impl ShuffleReport {
    /// Reads the index of each of `outputs`, and its data too if `is_verifying`.
    pub(super) fn new(
        shuffle: u32,
        outputs: BTreeMap<u64, OutputPaths>,
        is_verifying: bool,
        progress: &ProgressBar,
    ) -> Self {
        let mut scan = ShuffleScan { shuffle, is_verifying, partition_bytes: Vec::new() };
        let maps = outputs.into_iter().map(|(map, paths)| scan.inspect_map(map, &paths));
        let maps: Vec<_> = maps.inspect(|_| progress.inc(1)).collect();
        Self {
            shuffle,
            bytes: maps.iter().map(|map| map.bytes).fold(0, u64::saturating_add),
            map_sizes: SizeSummary::new(maps.iter().map(|map| map.bytes)),
            partition_sizes: SizeSummary::new(scan.partition_bytes.iter().copied()),
            partition_bytes: scan.partition_bytes,
            maps,
        }
    }

    pub(super) fn count_maps(&self, status: MapStatus) -> usize {
        self.maps.iter().filter(|map| map.status == status).count()
    }

    pub(super) fn write_text(&self, list_all: bool, output: &mut impl Write) -> io::Result<()> {
        writeln!(output, "shuffle     {}, {}", self.shuffle, BinaryBytes(self.bytes))?;
        writeln!(output, "maps        {}: {}", self.maps.len(), self.map_sizes)?;
        writeln!(output, "partitions  {}: {}", self.partition_bytes.len(), self.partition_sizes)?;
        let [ok, unchecked, incomplete, corrupt] =
            [MapStatus::Ok, MapStatus::Unchecked, MapStatus::Incomplete, MapStatus::Corrupt]
                .map(|status| self.count_maps(status));
        writeln!(
            output,
            "outputs     {ok} ok, {unchecked} unchecked, {incomplete} incomplete, {corrupt} corrupt"
        )?;
        for MapReport { file, problem, .. } in &self.maps {
            if let Some(problem) = problem {
                writeln!(output, "  {file:?}: {problem}")?;
            }
        }
        let limit = if list_all { usize::MAX } else { LARGEST_COUNT };
        write_largest(output, "map", self.maps.iter().map(|map| (map.map, map.bytes)).collect(), limit)?;
        write_largest(output, "partition", (0..).zip(self.partition_bytes.iter().copied()).collect(), limit)
    }
}

impl ShuffleScan {
    fn inspect_map(&mut self, map: u64, paths: &OutputPaths) -> MapReport {
        let file = paths.data.as_ref().or(paths.index.as_ref());
        let file = file.map(|path| path.to_string_lossy().into_owned()).unwrap_or_default();
        let mut report = MapReport { map, file, bytes: 0, status: MapStatus::Corrupt, problem: None };
        let result = MapOutputFiles::read(self.shuffle, map, paths).and_then(|files| {
            report.bytes = files.index.data_len();
            self.add_partitions(&files);
            self.verify_output(&files)
        });
        match result {
            Ok(status) => report.status = status,
            Err(error) => {
                if error.is::<MissingFile>() {
                    report.status = MapStatus::Incomplete;
                }
                report.problem = Some(format!("{error:#}"));
            }
        }
        report
    }

    fn add_partitions(&mut self, files: &MapOutputFiles) {
        let partition_count = self.partition_bytes.len().max(files.index.partitions());
        self.partition_bytes.resize(partition_count, 0);
        for (total, len) in self.partition_bytes.iter_mut().zip(files.index.lengths()) {
            *total = total.saturating_add(len);
        }
    }

    fn verify_output(&self, files: &MapOutputFiles) -> Result<MapStatus> {
        let corruption = if self.is_verifying {
            Report::new(files)?.describe_corruption()
        } else {
            files.describe_length_mismatch()
        };
        if let Some(corruption) = corruption {
            bail!(corruption);
        }
        Ok(if self.is_verifying && files.is_verifiable() { MapStatus::Ok } else { MapStatus::Unchecked })
    }
}

/// Writes a table of the `limit` largest of `sizes`, which are pairs of an id and a length.
fn write_largest(
    output: &mut impl Write,
    heading: &str,
    mut sizes: Vec<(u64, u64)>,
    limit: usize,
) -> io::Result<()> {
    sizes.sort_by_key(|&(_, bytes)| Reverse(bytes));
    writeln!(output, "\n{heading:>12} {:>14}", "bytes")?;
    for (id, bytes) in sizes.iter().take(limit) {
        writeln!(output, "{id:>12} {bytes:>14}")?;
    }
    match sizes.len().saturating_sub(limit) {
        0 => Ok(()),
        omitted_count => writeln!(output, "and {omitted_count} smaller {heading}s, which --all lists"),
    }
}
