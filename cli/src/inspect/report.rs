//! The summary of a map output, as text and as JSON.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::Result;
use indicatif::BinaryBytes;
use serde::Serialize;

use super::output::{MapOutputFiles, PartitionStatus};
use super::sizes::SizeSummary;

/// Up to this many partitions are all listed. Above it, only the corrupt and the largest are.
const MAX_FULL_LIST_LEN: usize = 32;
const LARGEST_PARTITION_COUNT: usize = 10;
/// The number of corrupt partitions that an error message names.
const MAX_NAMED_PARTITIONS: usize = 10;
const BAR_WIDTH: usize = 40;

/// The field names are the keys of the JSON output, which scripts rely on.
#[derive(Serialize)]
pub(super) struct Report {
    shuffle: u32,
    map: u64,
    /// `None` if the map wrote nothing and has no data file.
    data_file: Option<String>,
    /// The length of the data according to the index.
    bytes: u64,
    data_file_bytes: u64,
    checksum_algorithm: Option<&'static str>,
    /// `false` if there is data but no checksum file.
    checked: bool,
    empty_partitions: usize,
    #[serde(flatten)]
    sizes: SizeSummary,
    #[serde(skip)]
    length_mismatch: Option<String>,
    partitions: Vec<PartitionReport>,
}

#[derive(Serialize)]
struct PartitionReport {
    partition: u32,
    offset: u64,
    bytes: u64,
    #[serde(rename = "verdict")]
    status: PartitionStatus,
}

impl Report {
    /// Verifies every partition of `files`.
    pub(super) fn new(files: &MapOutputFiles) -> Result<Self> {
        let mut partitions = Vec::with_capacity(files.index.partitions());
        let mut offset = 0;
        for (partition, bytes) in (0..).zip(files.index.lengths()) {
            partitions.push(PartitionReport {
                partition,
                offset,
                bytes,
                status: files.verify_partition(partition)?,
            });
            offset += bytes;
        }
        Ok(Self {
            shuffle: files.shuffle,
            map: files.map,
            data_file: files.data_file.is_some().then(|| files.data_path.to_string_lossy().into_owned()),
            bytes: files.index.data_len(),
            data_file_bytes: files.data_file_len,
            checksum_algorithm: files.checksums.as_ref().map(|(algorithm, _)| algorithm.name()),
            checked: files.is_verifiable(),
            empty_partitions: files.index.lengths().filter(|&len| len == 0).count(),
            sizes: SizeSummary::new(files.index.lengths()),
            length_mismatch: files.describe_length_mismatch(),
            partitions,
        })
    }

    /// Describes the corruption that was found, if any.
    pub(super) fn describe_corruption(&self) -> Option<String> {
        let mut corrupt_partitions = self.partitions.iter().filter(|partition| partition.status.is_corrupt());
        let mut problems: Vec<_> = corrupt_partitions
            .by_ref()
            .take(MAX_NAMED_PARTITIONS)
            .map(|PartitionReport { partition, status, .. }| format!("partition {partition} is {status}"))
            .collect();
        if let remaining_count @ 1.. = corrupt_partitions.count() {
            problems.push(format!("{remaining_count} more are corrupt or truncated"));
        }
        problems.extend(self.length_mismatch.clone());
        (!problems.is_empty()).then(|| problems.join("; "))
    }

    pub(super) fn write_json(&self, output: &mut impl Write) -> io::Result<()> {
        serde_json::to_writer(&mut *output, self)?;
        writeln!(output)
    }

    pub(super) fn write_text(&self, list_all: bool, output: &mut impl Write) -> io::Result<()> {
        writeln!(output, "output      shuffle {}, map {}", self.shuffle, self.map)?;
        match &self.data_file {
            Some(path) => writeln!(output, "data        {path:?}, {}", BinaryBytes(self.data_file_bytes))?,
            None => writeln!(output, "data        no data file")?,
        }
        writeln!(output, "partitions  {}, of which {} empty", self.partitions.len(), self.empty_partitions)?;
        writeln!(output, "sizes       {}", self.sizes)?;
        writeln!(output, "checksums   {}", self.describe_verification())?;
        writeln!(output)?;
        self.write_histogram(output)?;
        writeln!(output)?;
        self.write_partitions(list_all, output)
    }

    fn describe_verification(&self) -> String {
        let algorithm = self.checksum_algorithm.unwrap_or("no checksum file was found");
        match self.describe_corruption() {
            Some(corruption) => format!("{algorithm}: {corruption}"),
            None if self.bytes == 0 => "nothing to verify: the map wrote no data".to_owned(),
            None if self.checked => format!("{algorithm}: all match"),
            None => format!("{algorithm}: the data is not verified"),
        }
    }

    /// Writes a bar for each power-of-two size class that has partitions.
    fn write_histogram(&self, output: &mut impl Write) -> io::Result<()> {
        let mut counts = BTreeMap::<_, usize>::new();
        for partition in &self.partitions {
            *counts.entry(partition.bytes.checked_ilog2()).or_default() += 1;
        }
        let max_count = counts.values().copied().max().unwrap_or(1);
        for (exponent, count) in counts {
            let label =
                exponent.map_or("empty".to_owned(), |exponent| format!("{}+", BinaryBytes(1 << exponent)));
            writeln!(
                output,
                "{label:>12} {count:>8} {}",
                "█".repeat((count * BAR_WIDTH).div_ceil(max_count))
            )?;
        }
        Ok(())
    }

    fn write_partitions(&self, list_all: bool, output: &mut impl Write) -> io::Result<()> {
        let mut listed: Vec<_> = self.partitions.iter().collect();
        if !list_all && listed.len() > MAX_FULL_LIST_LEN {
            listed.sort_by_key(|partition| (!partition.status.is_corrupt(), Reverse(partition.bytes)));
            let corrupt_count = listed.partition_point(|partition| partition.status.is_corrupt());
            listed.truncate(corrupt_count + LARGEST_PARTITION_COUNT);
        }
        writeln!(output, "   partition       offset        bytes  status")?;
        for PartitionReport { partition, offset, bytes, status } in &listed {
            writeln!(output, "{partition:>12} {offset:>12} {bytes:>12}  {status}")?;
        }
        match self.partitions.len() - listed.len() {
            0 => Ok(()),
            omitted_count => writeln!(output, "and {omitted_count} smaller partitions, which --all lists"),
        }
    }
}
