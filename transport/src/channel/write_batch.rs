//! Received bytes that one write moves to a file. They are in memory, or in a pipe, which saves a copy.

use std::io;
use std::os::unix::fs::FileExt;
use std::task::{Context, Poll, ready};

use crate::disk::DiskFile;
use crate::disk::fault::{self, Operation};
use crate::socket::Socket;

const MEMORY_BATCH_LEN: usize = 512 << 10;
/// Linux's default limit on the size of a pipe.
const PIPE_LEN: usize = 1 << 20;

#[derive(Default)]
pub(super) struct WriteBatch {
    /// Unused if there is a pipe.
    bytes: Vec<u8>,
    pipe: Option<Pipe>,
}

struct Pipe {
    reader: io::PipeReader,
    writer: io::PipeWriter,
    len: usize,
    /// A pipe has a fixed number of slots, so small packets fill it before `PIPE_LEN`.
    is_full: bool,
}

impl WriteBatch {
    /// Returns `None` if the system has no large pipe to spare. With a small one, copying is faster.
    pub(super) fn create_pipe() -> Option<Self> {
        let (reader, writer) = io::pipe().ok()?;
        resize_pipe(&writer).ok()?;
        Some(Self { bytes: Vec::new(), pipe: Some(Pipe { reader, writer, len: 0, is_full: false }) })
    }

    pub(super) fn len(&self) -> usize {
        self.pipe.as_ref().map_or(self.bytes.len(), |pipe| pipe.len)
    }

    pub(super) fn is_pipe(&self) -> bool {
        self.pipe.is_some()
    }

    /// Whether more bytes may fit.
    pub(super) fn is_open(&self) -> bool {
        self.pipe
            .as_ref()
            .map_or(self.bytes.len() < MEMORY_BATCH_LEN, |pipe| !pipe.is_full && pipe.len < PIPE_LEN)
    }

    /// Whether the batch has a pipe or a full-size buffer. Keeping every small one would grow without limit.
    pub(super) fn is_reusable(&self) -> bool {
        self.is_pipe() || self.bytes.capacity() == MEMORY_BATCH_LEN
    }

    /// Appends `bytes` to a batch that is not a pipe.
    pub(super) fn extend(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Reads at most `max_len` bytes from `socket` into an open batch. Returns `None` if it turns out to be full.
    pub(super) fn poll_fill(
        &mut self,
        cx: &mut Context<'_>,
        socket: &mut Socket,
        max_len: usize,
    ) -> Poll<io::Result<Option<usize>>> {
        if let Some(pipe) = &mut self.pipe {
            let len = ready!(socket.poll_splice(cx, &pipe.writer, max_len, pipe.len == 0))?;
            pipe.len += len.unwrap_or(0);
            pipe.is_full = len.is_none();
            return Poll::Ready(Ok(len));
        }
        let len = max_len.min(MEMORY_BATCH_LEN - self.bytes.len());
        self.bytes.reserve_exact(len.next_power_of_two().min(MEMORY_BATCH_LEN - self.bytes.len()));
        // A cipher yields a few KiB at a time, too little to justify a thread switch.
        let mut filled_len = ready!(socket.poll_append(cx, &mut self.bytes, len))?;
        while (1..len).contains(&filled_len)
            && let Poll::Ready(read_len @ 1..) = socket.poll_append(cx, &mut self.bytes, len - filled_len)?
        {
            filled_len += read_len;
        }
        Poll::Ready(Ok(Some(filled_len)))
    }

    /// Moves the bytes to `file`, at `offset`. Blocks the thread.
    pub(super) fn write_at(&mut self, file: &DiskFile, offset: u64) -> io::Result<()> {
        fault::check(Operation::Write(self.len() as u64), file.path())?;
        self.move_to_file(file.file(), offset)
    }

    fn move_to_file(&mut self, file: &std::fs::File, mut offset: u64) -> io::Result<()> {
        while let Some(pipe) = self.pipe.as_mut().filter(|pipe| pipe.len > 0) {
            pipe.is_full = false;
            match splice_to_file(&pipe.reader, file, &mut offset, pipe.len) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(spliced_len) => pipe.len -= spliced_len,
                // File systems reject `splice` with various errors. If the file has really failed, so does the copy.
                Err(_) => {
                    self.bytes.resize(pipe.len, 0);
                    io::Read::read_exact(&mut pipe.reader, &mut self.bytes)?;
                    self.pipe = None;
                }
            }
        }
        file.write_all_at(&self.bytes, offset)?;
        self.bytes.clear();
        Ok(())
    }
}

#[cfg(target_os = "linux")]
fn resize_pipe(pipe: &io::PipeWriter) -> io::Result<()> {
    rustix::pipe::fcntl_setpipe_size(pipe, PIPE_LEN)?;
    Ok(())
}

#[cfg(target_os = "linux")]
fn splice_to_file(
    pipe: &io::PipeReader,
    file: &std::fs::File,
    offset: &mut u64,
    len: usize,
) -> io::Result<usize> {
    use rustix::pipe::{SpliceFlags, splice};
    Ok(rustix::io::retry_on_intr(|| splice(pipe, None, file, Some(offset), len, SpliceFlags::empty()))?)
}

#[cfg(not(target_os = "linux"))]
fn resize_pipe(_: &io::PipeWriter) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(not(target_os = "linux"))]
fn splice_to_file(_: &io::PipeReader, _: &std::fs::File, _: &mut u64, _: usize) -> io::Result<usize> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::fs::{self, File};
    use std::io::Write;

    use super::WriteBatch;

    /// No public API selects the file of a spool, so this cannot be an integration test.
    #[test]
    fn bytes_in_the_pipe_are_copied_if_the_file_rejects_splice() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("body");
        // `splice` fails with `EINVAL` for a file in append mode.
        let file = File::options().create(true).append(true).open(&path).unwrap();
        let mut batch = WriteBatch::create_pipe().unwrap();
        let pipe = batch.pipe.as_mut().unwrap();
        pipe.writer.write_all(b"piped").unwrap();
        pipe.len = 5;

        batch.move_to_file(&file, 0).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"piped");
        assert!(!batch.is_pipe() && batch.len() == 0);
    }
}
