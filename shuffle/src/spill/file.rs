//! The spill file format.
//!
//! All runs of a task are stored in one file, so any number of spills needs one descriptor. A run is a sequence
//! of chunks. Each chunk names its partition, so a run needs no in-memory index:
//!
//! ```text
//! u32 CRC32C of the following fields | u32 partition | u32 length | IV, if encrypted | block
//! ```
//!
//! Without the checksum, a corrupt spill would be copied into the map output and get a valid checksum there.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use croupier_blockstore::files::{ChecksumAlgorithm, DiskError, TempFile};

use super::encoder::BlockSink;
use crate::codec::IoKey;
use crate::error::{Result, ShuffleError, corrupt};
use crate::resources::TaskResources;

const HEADER_LEN: usize = 12;
const CHECKSUM_LEN: usize = 4;
const READ_AHEAD_SIZE: usize = 16 << 10;
pub(super) const WRITE_BUFFER_SIZE: usize = 128 << 10;

/// Writes runs to a temporary file, which is created on the first flush.
pub(super) struct SpillFile {
    resources: TaskResources,
    file: Option<TempFile>,
    buffer: Vec<u8>,
    runs: Vec<FinishedRun>,
    max_chunk_len: usize,
}

struct FinishedRun {
    range: Range<u64>,
    is_compressed: bool,
}

impl SpillFile {
    pub(super) fn new(resources: TaskResources) -> Self {
        Self { resources, file: None, buffer: Vec::new(), runs: Vec::new(), max_chunk_len: 0 }
    }

    pub(super) fn run_count(&self) -> usize {
        self.runs.len()
    }

    /// Returns the maximum memory use of one [`RunReader`].
    pub(super) fn max_reader_size(&self) -> usize {
        self.max_chunk_len + READ_AHEAD_SIZE
    }

    /// Finishes the current run, and returns its length in bytes.
    pub(super) fn finish_run(&mut self, is_compressed: bool) -> Result<u64> {
        self.flush()?;
        let start = self.runs.last().map_or(0, |run| run.range.end);
        let end = self.file.as_ref().map_or(0, TempFile::position);
        if end > start {
            self.runs.push(FinishedRun { range: start..end, is_compressed });
        }
        Ok(end - start)
    }

    /// Returns a reader for each finished run. The file is deleted with the last reader, and later runs are
    /// written to a new file.
    pub(super) fn take_runs(&mut self) -> impl ExactSizeIterator<Item = RunReader> + use<> {
        let file = self.file.take().map(Arc::new);
        let encryption_key = self.resources.encryption_key.clone();
        let max_chunk_len = self.max_chunk_len;
        std::mem::take(&mut self.runs).into_iter().map(move |run| RunReader {
            file: file.clone().expect("the file exists if a run does"),
            encryption_key: encryption_key.clone(),
            max_chunk_len,
            is_compressed: run.is_compressed,
            unread_range: run.range,
            buffer: Vec::new(),
            block_range: 0..0,
        })
    }

    fn flush(&mut self) -> Result<()> {
        self.resources.check_cancellation()?;
        if !self.buffer.is_empty() {
            let file = match &mut self.file {
                Some(file) => file,
                None => self.file.insert(TempFile::new(&self.resources.spill_dirs)?),
            };
            file.append(&self.buffer)?;
            self.buffer.clear();
        }
        Ok(())
    }
}

impl BlockSink for SpillFile {
    fn write_block(&mut self, partition: u32, block: &[u8]) -> Result<()> {
        let encrypted = self.resources.encryption_key.as_ref().map(|key| key.encrypt(block));
        let body = encrypted.as_deref().unwrap_or(block);
        if self.buffer.len() + HEADER_LEN + body.len() > WRITE_BUFFER_SIZE {
            self.flush()?;
        }
        let chunk_start = self.buffer.len();
        self.buffer.reserve_exact(WRITE_BUFFER_SIZE - chunk_start);
        self.buffer.extend_from_slice([0, partition, body.len() as u32].map(u32::to_le_bytes).as_flattened());
        self.buffer.extend_from_slice(body);
        let (checksum, checked_bytes) = self.buffer[chunk_start..].split_at_mut(CHECKSUM_LEN);
        checksum.copy_from_slice(&ChecksumAlgorithm::Crc32c.checksum(checked_bytes).to_le_bytes());
        self.max_chunk_len = self.max_chunk_len.max(HEADER_LEN + body.len());
        Ok(())
    }
}

/// Reads and verifies the blocks of one run.
pub(crate) struct RunReader {
    file: Arc<TempFile>,
    encryption_key: Option<IoKey>,
    max_chunk_len: usize,
    pub(crate) is_compressed: bool,
    /// The part of the run that has not been read into `buffer`.
    unread_range: Range<u64>,
    buffer: Vec<u8>,
    /// The position of the current block in `buffer`. The next chunk follows it.
    block_range: Range<usize>,
}

impl RunReader {
    /// Advances to the next block and returns its partition, or `None` at the end of the run.
    pub(crate) fn advance(&mut self) -> Result<Option<u32>> {
        if self.block_range.end == self.buffer.len() && self.unread_range.is_empty() {
            return Ok(None);
        }
        let header = self.peek_bytes(HEADER_LEN)?.as_chunks().0;
        let [checksum, partition, body_len] = [0, 1, 2].map(|index| u32::from_le_bytes(header[index]));
        let chunk_len = HEADER_LEN.saturating_add(body_len as usize);
        if ChecksumAlgorithm::Crc32c.checksum(&self.peek_bytes(chunk_len)?[CHECKSUM_LEN..]) != checksum {
            return Err(self.to_disk_error(corrupt("a block does not match its checksum")));
        }
        let chunk_start = self.block_range.end;
        self.block_range = chunk_start + HEADER_LEN..chunk_start + chunk_len;
        if let Some(key) = &self.encryption_key
            && let Some((iv, block)) = self.buffer[self.block_range.clone()].split_first_chunk_mut()
        {
            key.resume_keystream(*iv).apply(block);
            self.block_range.start += iv.len();
        }
        Ok(Some(partition))
    }

    /// Returns the current block, decrypted but not decompressed.
    pub(crate) fn block(&self) -> &[u8] {
        &self.buffer[self.block_range.clone()]
    }

    /// Wraps `cause` in an error that names the spill file.
    pub(crate) fn to_disk_error(&self, cause: io::Error) -> ShuffleError {
        DiskError::new("read the spill file", self.file.path(), cause).into()
    }

    /// Returns the `len` bytes after the current block. Refilling the buffer discards the current block.
    fn peek_bytes(&mut self, len: usize) -> Result<&[u8]> {
        let buffered_len = self.buffer.len() - self.block_range.end;
        if buffered_len < len {
            let unread_len = self.unread_range.end - self.unread_range.start;
            let read_len = unread_len.min((len - buffered_len + READ_AHEAD_SIZE) as u64) as usize;
            if len > self.max_chunk_len || buffered_len + read_len < len {
                return Err(self.to_disk_error(corrupt(format!("a block has the invalid length {len}"))));
            }
            self.buffer.drain(..self.block_range.end);
            self.block_range = 0..0;
            self.buffer.reserve_exact(read_len);
            self.buffer.resize(buffered_len + read_len, 0);
            self.file.read_exact_at(&mut self.buffer[buffered_len..], self.unread_range.start)?;
            self.unread_range.start += read_len as u64;
        }
        Ok(&self.buffer[self.block_range.end..][..len])
    }
}
