//! Writes the partitions of a map output.

use std::io;

use croupier_transport::disk::{DiskError, StagedFile};

use super::checksum::{ChecksumAlgorithm, Checksummer, Checksums};
use super::commit::{CommittedOutput, DIGEST_ALGORITHM, OutputPaths};
use super::fs_util::{OUTPUT_MODE, create_staged_file};
use super::index::{Index, MAX_PARTITIONS};
use super::layout::LocalDirs;

/// The file is written in multiples of this size, for which the page cache allocates large folios.
const BUFFER_LEN: usize = 128 << 10;

/// Writes one map's partitions, in order, as the bytes that will be stored. Every method blocks the thread.
///
/// Nothing is visible before [`commit`](Self::commit), and dropping the writer deletes its file. After an error,
/// drop it. The files are readable by their owner and their group only.
///
/// ```
/// use croupier_blockstore::files::{ChecksumAlgorithm, LocalDirs, MapOutputWriter};
///
/// # let directory = tempfile::tempdir()?;
/// let dirs = LocalDirs::new([directory.path()], 64)?;
/// let mut writer = MapOutputWriter::create(&dirs, 0, 7, 3, Some(ChecksumAlgorithm::Adler32))?;
/// writer.write(0, b"first")?;
/// writer.write(2, b"last")?;
/// assert!(writer.commit()?.index.lengths().eq([5, 0, 4]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct MapOutputWriter {
    paths: OutputPaths,
    partition_count: u32,
    data: StagedFile,
    buffer: Vec<u8>,
    /// The lengths and checksums of the partitions before the current one.
    lengths: Vec<u64>,
    checksums: Checksums,
    current_len: u64,
    current_hasher: Checksummer,
}

impl MapOutputWriter {
    /// Starts the output of map id `map` of `shuffle` in `dirs`. It has `partition_count` partitions, and a
    /// checksum file if `checksum` is an algorithm.
    ///
    /// # Errors
    /// [`io::ErrorKind::InvalidInput`] if no server could serve the output: `partition_count` is over
    /// [`MAX_PARTITIONS`], `shuffle` is over `i32::MAX`, or `map` is over `i64::MAX`. Otherwise, if the file cannot
    /// be created.
    pub fn create(
        dirs: &LocalDirs,
        shuffle: u32,
        map: u64,
        partition_count: u32,
        checksum: Option<ChecksumAlgorithm>,
    ) -> Result<Self, DiskError> {
        let paths = OutputPaths::new(dirs, shuffle, map, checksum);
        let limits = [
            ("the partition count", partition_count.into(), MAX_PARTITIONS.into()),
            ("the shuffle id", shuffle.into(), i32::MAX as u64),
            ("the map id", map, i64::MAX as u64),
        ];
        if let Some((name, value, limit)) = limits.into_iter().find(|(_, value, limit)| value > limit) {
            return Err(to_input_error(&paths, format!("{name} is {value}, maximum {limit}")));
        }
        Ok(Self {
            data: create_staged_file(&paths.data, OUTPUT_MODE)?,
            paths,
            partition_count,
            buffer: Vec::new(),
            lengths: Vec::with_capacity(partition_count as usize),
            checksums: Checksums::default(),
            current_len: 0,
            current_hasher: checksum.unwrap_or(DIGEST_ALGORITHM).hasher(),
        })
    }

    /// Appends `bytes` to `partition`. Skipped partitions are empty.
    ///
    /// # Errors
    /// [`io::ErrorKind::InvalidInput`] if `partition` is out of range or before the last one written. Otherwise,
    /// if the write fails.
    pub fn write(&mut self, partition: u32, bytes: &[u8]) -> Result<(), DiskError> {
        let allowed = self.lengths.len() as u32..self.partition_count;
        if !allowed.contains(&partition) {
            let reason = format!("partition {partition} is out of order: the next must be in {allowed:?}");
            return Err(to_input_error(&self.paths, reason));
        }
        self.advance_to(partition);
        self.current_len += bytes.len() as u64;
        self.current_hasher.update(bytes);
        self.buffer.reserve_exact(BUFFER_LEN - self.buffer.len());
        let mut rest = bytes;
        if let Some(head) = rest.split_off(..BUFFER_LEN - self.buffer.len()) {
            self.buffer.extend_from_slice(head);
            self.flush()?;
            if let Some(aligned @ [_, ..]) = rest.split_off(..rest.len() - rest.len() % BUFFER_LEN) {
                self.data.append(aligned)?;
            }
        }
        self.buffer.extend_from_slice(rest);
        Ok(())
    }

    /// Makes the output visible, unless an attempt with the same ids, in any process, has committed one that is
    /// intact. An earlier output is read in full, and replaced if it is corrupt or cannot be verified. One that has
    /// no checksum file is verified by an extended attribute of its data file.
    ///
    /// A process that is killed at any point leaves one complete attempt or none. Like Spark, this does not sync:
    /// after a power failure, the checksums show whether the map must run again.
    ///
    /// # Errors
    /// If a file cannot be written or renamed.
    pub fn commit(mut self) -> Result<CommittedOutput, DiskError> {
        self.advance_to(self.partition_count);
        self.flush()?;
        self.paths.commit(self.data, Index::from_lengths(self.lengths), self.checksums)
    }

    fn advance_to(&mut self, partition: u32) {
        while self.lengths.len() < partition as usize {
            self.lengths.push(std::mem::take(&mut self.current_len));
            self.checksums.0.push(self.current_hasher.finish());
            self.current_hasher.reset();
        }
    }

    fn flush(&mut self) -> Result<(), DiskError> {
        if !self.buffer.is_empty() {
            self.data.append(&self.buffer)?;
            self.buffer.clear();
        }
        Ok(())
    }
}

fn to_input_error(paths: &OutputPaths, reason: String) -> DiskError {
    DiskError::new("write", &paths.data, io::Error::new(io::ErrorKind::InvalidInput, reason))
}
