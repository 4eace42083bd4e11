use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::file::{DiskFile, describe_early_end};
use super::read_plan::MAX_JOB_LEN;

/// Copying this much takes less time than switching to another thread and back.
const MAX_INLINE_LOAD_LEN: u64 = 64 << 10;

/// A range of a shared, open file.
#[derive(Clone, Debug)]
pub struct FileSegment {
    file: Arc<DiskFile>,
    offset: u64,
    len: u64,
}

impl FileSegment {
    /// The `len` bytes of `file` at `offset`. If the file is shorter, reading or sending them fails.
    pub fn new(file: Arc<DiskFile>, offset: u64, len: u64) -> Self {
        // No file is longer than `i64::MAX`, and within that limit `offset + len` cannot overflow.
        Self { file, offset: offset.min(i64::MAX as u64), len: len.min(i64::MAX as u64) }
    }

    /// The file.
    pub fn file(&self) -> &Arc<DiskFile> {
        &self.file
    }

    /// The offset of the first byte.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The size in bytes.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.len
    }

    /// The first `len` bytes, or all if there are fewer.
    pub(crate) fn prefix(&self, len: u64) -> Self {
        Self { len: len.min(self.len), ..self.clone() }
    }

    pub(crate) fn advance(&mut self, len: u64) {
        self.offset += len;
        self.len -= len;
    }

    /// Reads the segment into memory, as a job of its disk unless it is small and resident.
    pub(crate) async fn load(self) -> io::Result<Bytes> {
        if self.len <= MAX_INLINE_LOAD_LEN && self.file.is_resident(self.range()) {
            let mut bytes = vec![0; self.len as usize];
            if self.file.try_read_exact_at(&mut bytes, self.offset) {
                return Ok(bytes.into());
            }
        }
        let disk = self.file.disk().clone();
        disk.run_read(move || {
            // A network file system may bypass the page cache, and would then read the bytes twice.
            if !self.file.is_remote() {
                // An error may be in the readahead only. The read below reports one in the segment.
                let _ = self.file.prefetch(&[self.range()], &[]);
            }
            if self.len > MAX_JOB_LEN {
                // A length that the file does not have must fail here, because a failed allocation aborts.
                let file_len = self.file.file().metadata()?.len();
                if file_len < self.range().end {
                    return Err(describe_early_end(io::ErrorKind::UnexpectedEof.into()));
                }
            }
            let mut bytes = vec![0; self.len.try_into().or(Err(io::ErrorKind::OutOfMemory))?];
            self.file.read_exact_at(&mut bytes, self.offset)?;
            Ok(bytes.into())
        })
        .await
    }

    /// Reads the first 8 MiB of the segment into the page cache, as a job of its disk.
    pub(crate) async fn prefetch(self) -> io::Result<()> {
        let disk = self.file.disk().clone();
        disk.run_read(move || self.file.prefetch(&[self.range()], &[]).map(drop)).await
    }
}
