//! Finds and reads the files of one map output.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use croupier_blockstore::files::{ChecksumAlgorithm, Checksums, FileName, Index, MAX_PARTITIONS};

/// The length of an index with [`MAX_PARTITIONS`] partitions. A checksum file is 8 bytes shorter.
const MAX_METADATA_FILE_LEN: u64 = (MAX_PARTITIONS as u64 + 1) * 8;

/// The files of one map output that were found.
#[derive(Default)]
pub(super) struct OutputPaths {
    pub(super) index: Option<PathBuf>,
    pub(super) data: Option<PathBuf>,
    pub(super) checksum: Option<(ChecksumAlgorithm, PathBuf)>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot find {0}: if it is on another disk, pass --dir")]
pub(super) struct MissingFile(FileName);

pub(super) struct MapOutputFiles {
    pub(super) shuffle: u32,
    pub(super) map: u64,
    pub(super) data_path: PathBuf,
    pub(super) data_file_len: u64,
    pub(super) index: Index,
    pub(super) checksums: Option<(ChecksumAlgorithm, Checksums)>,
    /// Spark may create no data file for a map that wrote nothing.
    pub(super) data_file: Option<File>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum PartitionStatus {
    Ok,
    /// There is no checksum file.
    Unchecked,
    Corrupt,
    /// The data file ends before the partition does.
    Truncated,
}

impl MapOutputFiles {
    /// Opens the map output that the file `path` belongs to. `other_dirs` are searched too.
    pub(super) fn open(path: &Path, other_dirs: &[PathBuf]) -> Result<Self> {
        let metadata = fs::metadata(path).with_context(|| format!("cannot read {path:?}"))?;
        ensure!(
            metadata.is_file(),
            "{path:?} is not a file: pass a directory, or a map output's data, index or checksum file"
        );
        let given_name: FileName = path.file_name().unwrap_or_default().to_string_lossy().parse()?;
        let Some((shuffle, map)) = given_name.map_output() else {
            bail!("{path:?} is a cached block, not a map output")
        };

        let directories = list_search_directories(path, other_dirs)?;
        let find_file = |name: FileName| {
            directories.iter().map(|directory| directory.join(name.to_string())).find(|path| path.is_file())
        };
        // If there are several checksum files, the one that was given is preferred.
        let mut algorithms = ChecksumAlgorithm::ALL;
        algorithms.sort_by_key(|&algorithm| given_name != FileName::Checksum { shuffle, map, algorithm });
        let paths = OutputPaths {
            index: find_file(FileName::Index { shuffle, map }),
            data: find_file(FileName::Data { shuffle, map }),
            checksum: algorithms.into_iter().find_map(|algorithm| {
                Some((algorithm, find_file(FileName::Checksum { shuffle, map, algorithm })?))
            }),
        };
        Self::read(shuffle, map, &paths)
    }

    /// Reads the index and the checksums at `paths`, and opens the data file.
    pub(super) fn read(shuffle: u32, map: u64, paths: &OutputPaths) -> Result<Self> {
        let index_path = paths.index.as_ref().ok_or(MissingFile(FileName::Index { shuffle, map }))?;
        let index = Index::parse(&read_metadata_file(index_path)?)
            .with_context(|| format!("{index_path:?} is corrupt"))?;

        let data_name = FileName::Data { shuffle, map };
        ensure!(paths.data.is_some() || index.data_len() == 0, MissingFile(data_name));
        let open_data_file = |path| File::open(path).with_context(|| format!("cannot read {path:?}"));
        let data_file = paths.data.as_ref().map(open_data_file).transpose()?;
        let data_file_len = match &data_file {
            Some(file) => file.metadata()?.len(),
            None => 0,
        };
        let data_path = paths.data.clone().unwrap_or_else(|| data_name.to_string().into());

        let checksums = match &paths.checksum {
            Some((algorithm, path)) => Some((*algorithm, read_checksums(path, &index)?)),
            None => None,
        };
        Ok(Self { shuffle, map, data_path, data_file_len, index, checksums, data_file })
    }

    /// Returns `None` if the data file has the length that the index states.
    pub(super) fn describe_length_mismatch(&self) -> Option<String> {
        let expected_len = self.index.data_len();
        (self.data_file_len != expected_len)
            .then(|| format!("the file has {} bytes, but its index says {expected_len}", self.data_file_len))
    }

    /// Whether every byte of the output has a checksum. That is true of an empty output.
    pub(super) fn is_verifiable(&self) -> bool {
        self.checksums.is_some() || self.index.data_len() == 0
    }

    pub(super) fn verify_partition(&self, partition: u32) -> Result<PartitionStatus> {
        let range = self.get_byte_range(partition)?;
        if range.end > self.data_file_len && !range.is_empty() {
            return Ok(PartitionStatus::Truncated);
        }
        if !self.is_verifiable() {
            return Ok(PartitionStatus::Unchecked);
        }
        // The checksum of an empty partition covers no data, so it is not compared.
        if let Some((algorithm, checksums)) = &self.checksums
            && !range.is_empty()
        {
            let checksum = algorithm
                .checksum_reader(self.read_partition(partition)?)
                .with_context(|| format!("cannot read {:?}", self.data_path))?;
            if checksum != checksums.0[partition as usize] {
                return Ok(PartitionStatus::Corrupt);
            }
        }
        Ok(PartitionStatus::Ok)
    }

    /// Returns the stored bytes of `partition`. Readers share the file position, so use one at a time.
    pub(super) fn read_partition(&self, partition: u32) -> Result<Box<dyn BufRead + '_>> {
        let range = self.get_byte_range(partition)?;
        let Some(mut file) = self.data_file.as_ref() else { return Ok(Box::new(io::empty())) };
        file.seek(SeekFrom::Start(range.start))?;
        let len = range.end - range.start;
        Ok(Box::new(BufReader::with_capacity(len.min(256 << 10) as usize, file.take(len))))
    }

    fn get_byte_range(&self, partition: u32) -> Result<Range<u64>> {
        let range = partition.checked_add(1).and_then(|end| self.index.range(partition, end));
        range.with_context(|| {
            format!(
                "there is no partition {partition}: {:?} has {} partitions, numbered from 0",
                self.data_path,
                self.index.partitions()
            )
        })
    }
}

impl PartitionStatus {
    pub(super) fn is_corrupt(self) -> bool {
        matches!(self, Self::Corrupt | Self::Truncated)
    }
}

impl fmt::Display for PartitionStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ok => "ok",
            Self::Unchecked => "unchecked",
            Self::Corrupt => "corrupt",
            Self::Truncated => "truncated",
        })
    }
}

/// Lists the directory of `path`, then the hashed subdirectories of its local directory and of
/// `other_dirs`, then `other_dirs` themselves.
fn list_search_directories(path: &Path, other_dirs: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let is_hashed_subdirectory = |directory: &Path| {
        let name = directory.file_name().unwrap_or_default().as_encoded_bytes();
        name.len() >= 2 && name.iter().all(u8::is_ascii_hexdigit)
    };
    let parent = std::path::absolute(path)?
        .parent()
        .with_context(|| format!("{path:?} has no parent"))?
        .canonicalize()?;
    let local_dir = parent.parent().filter(|_| is_hashed_subdirectory(&parent)).map(Path::to_owned);
    let mut directories = vec![parent];
    for dir in local_dir.iter().chain(other_dirs) {
        let entries = fs::read_dir(dir).with_context(|| format!("cannot list {dir:?}"))?;
        let paths = entries.flatten().map(|entry| entry.path());
        directories.extend(paths.filter(|path| is_hashed_subdirectory(path)));
    }
    directories.extend_from_slice(other_dirs);
    Ok(directories)
}

/// Reads the checksum file at `path`, which may have no entries only if `index` has no data.
fn read_checksums(path: &Path, index: &Index) -> Result<Checksums> {
    let checksums =
        Checksums::parse(&read_metadata_file(path)?).with_context(|| format!("{path:?} is corrupt"))?;
    let checksum_count = checksums.0.len();
    let partition_count = index.partitions();
    ensure!(
        checksum_count == partition_count || (checksum_count == 0 && index.data_len() == 0),
        "{path:?} has {checksum_count} checksums, but the index has {partition_count} partitions"
    );
    Ok(checksums)
}

/// Reads an index or a checksum file.
fn read_metadata_file(path: &Path) -> Result<Vec<u8>> {
    let len = fs::metadata(path)?.len();
    ensure!(
        len <= MAX_METADATA_FILE_LEN,
        "{path:?} has {len} bytes, too many for {MAX_PARTITIONS} partitions"
    );
    fs::read(path).with_context(|| format!("cannot read {path:?}"))
}
