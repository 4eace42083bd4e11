use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::{Bound, RangeBounds};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, Bytes};

use crate::disk::{Disk, DiskFile, FileSegment, StagedFile};

const COPY_BUFFER_LEN: usize = 256 << 10;

/// A body: bytes in memory or a segment of a file. Clones share the bytes.
///
/// ```
/// use std::io::Read;
/// use croupier_transport::ManagedBuffer;
///
/// # let directory = tempfile::tempdir()?;
/// let path = directory.path().join("greeting");
/// ManagedBuffer::from("hello").save_as(&path)?;
///
/// let mut text = String::new();
/// ManagedBuffer::open(&path)?.reader().read_to_string(&mut text)?;
/// assert_eq!(text, "hello");
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug)]
pub enum ManagedBuffer {
    /// Bytes in memory.
    Memory(Bytes),
    /// A range of a file, which is sent by `sendfile` where that is possible.
    File(FileSegment),
}

impl ManagedBuffer {
    /// Opens the file at `path` as one buffer. Blocks the thread.
    ///
    /// # Errors
    /// If `path` cannot be opened, or is not a regular file.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let file = File::open(&path)?;
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file"));
        }
        let file = DiskFile::new(file, path.as_ref().to_owned(), Disk::default()).with_len(metadata.len());
        file.disk().identify_file_system(file.file());
        Ok(FileSegment::new(Arc::new(file), 0, metadata.len()).into())
    }

    /// The size in bytes.
    pub fn len(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::File(segment) => segment.len(),
        }
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes, if they are in memory.
    pub fn as_bytes(&self) -> Option<&Bytes> {
        match self {
            Self::Memory(bytes) => Some(bytes),
            Self::File(_) => None,
        }
    }

    /// Returns the bytes at `range` without copying them, or `None` if `range` is not within the buffer.
    ///
    /// ```
    /// # use croupier_transport::ManagedBuffer;
    /// let buffer = ManagedBuffer::from("hello");
    /// assert_eq!(buffer.slice(1..3).unwrap().as_bytes().unwrap(), "el");
    /// assert!(buffer.slice(6..).is_none());
    /// ```
    pub fn slice(&self, range: impl RangeBounds<u64>) -> Option<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.checked_add(1)?,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.checked_add(1)?,
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        if start > end || end > self.len() {
            return None;
        }
        let mut buffer = self.clone();
        buffer.split_to(start);
        Some(buffer.split_to(end - start))
    }

    /// Removes and returns the first `len` bytes, or all if there are fewer.
    pub(crate) fn split_to(&mut self, len: u64) -> Self {
        let len = len.min(self.len());
        match self {
            Self::Memory(bytes) => bytes.split_to(len as usize).into(),
            Self::File(segment) => {
                let prefix = segment.prefix(len);
                segment.advance(len);
                prefix.into()
            }
        }
    }

    /// Returns all the bytes in memory, with no size limit. A file is read without blocking the runtime.
    /// Cancel-safe.
    ///
    /// # Errors
    /// If the file cannot be read, or is shorter than the segment.
    pub async fn into_bytes(self) -> io::Result<Bytes> {
        match self {
            Self::Memory(bytes) => Ok(bytes),
            Self::File(segment) => segment.load().await,
        }
    }

    /// Returns a reader that starts at the first byte. Reading a file blocks the thread.
    pub fn reader(&self) -> BufferReader {
        BufferReader(self.clone())
    }

    /// Writes the bytes to `path`, which appears complete or not at all. Blocks the thread.
    ///
    /// A body that was received into a temporary file of its own on the same file system is linked
    /// there, not copied.
    ///
    /// # Errors
    /// If the buffer cannot be read, or `path` cannot be written.
    pub fn save_as(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let path = std::path::absolute(path)?;
        let directory = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
        let linked = self.as_anonymous_file().and_then(|file| StagedFile::link_in(directory, file).ok());
        let staged = match linked {
            Some(staged) => staged,
            None => self.copy_into(directory)?,
        };
        staged.persist(&path)?;
        Ok(())
    }

    fn copy_into(&self, directory: &Path) -> io::Result<StagedFile> {
        let mut staged = StagedFile::create_in(directory, 0o666)?;
        let mut reader = BufReader::with_capacity(COPY_BUFFER_LEN, self.reader());
        while let chunk @ [_, ..] = reader.fill_buf()? {
            staged.append(chunk)?;
            let len = chunk.len();
            reader.consume(len);
        }
        Ok(staged)
    }

    /// Returns the file, if it has no name and contains exactly this buffer.
    fn as_anonymous_file(&self) -> Option<&File> {
        let Self::File(segment) = self else { return None };
        let file = segment.file().file();
        let metadata = file.metadata().ok()?;
        (metadata.nlink() == 0 && segment.range() == (0..metadata.len())).then_some(file)
    }
}

impl Default for ManagedBuffer {
    fn default() -> Self {
        Self::Memory(Bytes::new())
    }
}

impl From<FileSegment> for ManagedBuffer {
    fn from(segment: FileSegment) -> Self {
        Self::File(segment)
    }
}

macro_rules! from_memory {
    ($($source:ty),*) => {$(
        impl From<$source> for ManagedBuffer {
            fn from(bytes: $source) -> Self {
                Self::Memory(bytes.into())
            }
        }
    )*};
}

from_memory!(Bytes, Vec<u8>, String, &'static [u8], &'static str);

/// Reads a [`ManagedBuffer`]. A file that ends early is an error, never a short result.
#[derive(Debug)]
pub struct BufferReader(ManagedBuffer);

impl Read for BufferReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.0.len().min(buffer.len() as u64) as usize;
        match &mut self.0 {
            ManagedBuffer::Memory(bytes) => bytes.copy_to_slice(&mut buffer[..len]),
            ManagedBuffer::File(segment) => {
                segment.file().read_exact_at(&mut buffer[..len], segment.offset())?;
                segment.advance(len as u64);
            }
        }
        Ok(len)
    }
}
