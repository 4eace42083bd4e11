//! An open file that can be read without waiting for its disk, or by waiting on the disk's threads.

use std::any::Any;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use parking_lot::Mutex;

use super::fault::{self, Operation};
use super::page_cache::{PageCacheProbe, SendSlices};
use super::prefetch;
use super::read_plan::{MAX_JOB_LEN, ResidentRanges, limit_to_job, plan_reads};
use super::residency::{Access, Residency, WINDOW_LEN};
use super::scheduler::Disk;

/// Only bodies up to this length are sent from a mapping. It matches the longest that is gathered.
const MAX_MAPPED_LEN: u64 = 32 << 10;
/// The last close of a deleted file frees its pages and blocks, which is slow above this size.
const MAX_INLINE_CLOSE_LEN: u64 = 4 << 20;

/// An open file, with its path for error messages and the [`Disk`] that runs its blocking reads.
#[derive(Debug)]
pub struct DiskFile {
    /// `None` only during drop.
    descriptor: Option<Descriptor>,
    path: PathBuf,
    disk: Disk,
    stated_len: Option<u64>,
    measured_len: OnceLock<u64>,
    residency: Mutex<Residency>,
    /// Whether the file system accepts `RWF_NOWAIT`, once a read has shown it.
    supports_nowait: OnceLock<bool>,
}

#[derive(Debug)]
struct Descriptor {
    file: File,
    /// It may have a mapping, which also keeps the file open.
    probe: PageCacheProbe,
    guard: Option<Box<dyn Any + Send + Sync>>,
}

impl DiskFile {
    /// Takes ownership of `file`, which was opened at `path` and is on `disk`.
    pub fn new(file: File, path: PathBuf, disk: Disk) -> Self {
        Self {
            descriptor: Some(Descriptor { file, probe: PageCacheProbe::default(), guard: None }),
            path,
            disk,
            stated_len: None,
            measured_len: OnceLock::new(),
            residency: Mutex::default(),
            supports_nowait: OnceLock::new(),
        }
    }

    /// States that the file has `len` bytes, which saves a system call.
    #[must_use]
    pub fn with_len(mut self, len: u64) -> Self {
        self.stated_len = Some(len);
        self
    }

    /// Lets a server send small segments from a mapping of the file, which saves a read for each.
    ///
    /// It is for files that are never truncated. For 100 ms after a truncation, the rest of the file's last page could be
    /// sent as zeros, unless the caller checks the length.
    #[must_use]
    pub fn with_mapped_sends(mut self) -> Self {
        self.residency.get_mut().allow_mapping();
        self
    }

    /// Keeps `guard`, such as a permit from a descriptor budget, until the file is closed.
    #[must_use]
    pub fn with_guard(mut self, guard: impl Any + Send + Sync) -> Self {
        if let Some(descriptor) = &mut self.descriptor {
            descriptor.guard = Some(Box::new(guard));
        }
        self
    }

    /// The file. It is shared, so read it by offset and never seek.
    #[expect(clippy::missing_panics_doc, reason = "the descriptor is taken only during drop")]
    pub fn file(&self) -> &File {
        &self.descriptor.as_ref().expect("the descriptor is taken only during drop").file
    }

    /// The path at which it was opened. For an anonymous temporary file, the directory.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The disk that runs its blocking reads.
    pub fn disk(&self) -> &Disk {
        &self.disk
    }

    /// Fills `buffer` with the bytes at `offset`. Blocks the thread.
    ///
    /// # Errors
    /// If the read fails, or the file ends before `buffer` is full.
    pub fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        fault::check(Operation::Read, &self.path)?;
        self.file().read_exact_at(buffer, offset).map_err(describe_early_end)
    }

    /// Fills `buffer` with the bytes at `offset` if they are in the page cache, and returns whether it did.
    /// Never waits for the disk. A blocking read reports any error.
    pub fn try_read_exact_at(&self, buffer: &mut [u8], offset: u64) -> bool {
        let range = offset..offset.saturating_add(buffer.len() as u64);
        self.is_resident(range) && self.read_resident(buffer, offset)
    }

    /// Whether all of `range` is in the page cache. Starts no I/O, and is false if the kernel does not tell.
    pub fn is_resident(&self, range: Range<u64>) -> bool {
        self.get_access(range).is_some()
    }

    /// Reads ranges into the page cache, in order of offset and with neighbours merged. Blocks the thread, so call
    /// it from [`Disk::run_read`].
    ///
    /// `required` has the ranges that requests wait for, oldest first. Only the first 8 MiB of each are read, and
    /// that much in all, so the result contains the first but may not contain all. A range of `expected`, which will
    /// be requested later, is read if it is near one that is required.
    ///
    /// # Errors
    /// If a read fails, or the file ends before a required range does.
    pub fn prefetch(&self, required: &[Range<u64>], expected: &[Range<u64>]) -> io::Result<ResidentRanges> {
        if !self.disk.is_known_local() {
            self.disk.identify_file_system(self.file());
        }
        let required = required.iter().filter(|range| !range.is_empty()).map(limit_to_job);
        let (resident, absent): (Vec<_>, Vec<_>) =
            required.partition(|range| self.is_ready_to_send(range.clone()));
        let reads = plan_reads(&absent, expected, self.get_len());
        for read in &reads {
            // The disk is the limit for this file, and memory may be short. Unlike a read, a fault cannot be told
            // not to wait for an evicted page.
            self.residency.lock().disable_mapping();
            self.read_into_cache(read.clone()).map_err(describe_early_end)?;
            self.record_residency(read.clone(), Access::Read);
        }
        Ok(ResidentRanges::new([resident, reads].concat()))
    }

    /// Whether the file is known to be on a network file system or FUSE.
    pub(crate) fn is_remote(&self) -> bool {
        self.disk.file_system().is_known_remote()
    }

    /// Whether `sendfile` can transfer the non-empty `range` without waiting for the disk.
    pub(crate) fn is_ready_to_send(&self, range: Range<u64>) -> bool {
        // Pages count as resident while they are still being read, and the last page completes last.
        self.is_resident(range.clone()) && self.read_resident(&mut [0], range.end - 1)
    }

    /// Prepares to send the small, non-empty `range`. Returns `None` if it is not resident. Maps a busy file.
    #[inline]
    pub(crate) fn prepare_gather(&self, range: Range<u64>) -> Option<Access> {
        let is_small = range.end - range.start <= MAX_MAPPED_LEN;
        let access = self.get_access(range)?;
        if is_small && access == Access::Read && self.residency.lock().count_send() {
            self.enable_mapping();
        }
        Some(access)
    }

    /// Appends `range`, which had [`Access::Mapped`], to `slices`. Returns false if it is not in the mapping.
    #[inline]
    pub(crate) fn push_mapped<'a>(&'a self, range: Range<u64>, slices: &mut SendSlices<'a>) -> bool {
        self.descriptor.as_ref().is_some_and(|descriptor| slices.push_mapped(&descriptor.probe, range))
    }

    #[cold]
    fn enable_mapping(&self) {
        if let Some(Descriptor { file, probe, .. }) = &self.descriptor
            && self.disk.is_known_local()
            && probe.create_mapping(file, self.get_len())
        {
            self.residency.lock().enable_mapping();
        }
    }

    #[inline]
    fn get_access(&self, range: Range<u64>) -> Option<Access> {
        let file_system = self.disk.file_system();
        if fault::check(Operation::TryRead, &self.path).is_err() || file_system.is_known_remote() {
            return None;
        }
        if range.is_empty() {
            return Some(Access::Read);
        }
        let recent_access = self.residency.lock().get_access(&range, file_system.eviction_count());
        recent_access.or_else(|| self.probe_mapping(&range)).or_else(|| self.probe_residency(range))
    }

    fn read_into_cache(&self, range: Range<u64>) -> io::Result<()> {
        fault::check(Operation::Read, &self.path)?;
        let absent_len = self.count_absent_bytes(range.clone()).unwrap_or(range.end - range.start);
        self.disk.perform_read(absent_len, |use_kernel_readahead| {
            if !use_kernel_readahead {
                prefetch::submit_reads(self.file(), range.clone());
            }
            prefetch::wait_until_resident(self.file(), range)
        })
    }

    fn probe_mapping(&self, range: &Range<u64>) -> Option<Access> {
        if range.end - range.start > MAX_MAPPED_LEN || !self.residency.lock().is_mapping_enabled() {
            return None;
        }
        let window = self.get_window(range, WINDOW_LEN);
        let probe = &self.descriptor.as_ref()?.probe;
        // An observation also permits reads, which need the margin of `probe_residency` on a stalled device.
        let is_usable = !self.disk.may_block_in_readahead()
            // The rest of a file's last page reads as zeros, so a file that is too short must not be sent from it.
            && get_cached_status(self.file()).is_some_and(|status| window.end <= status.len)
            && probe.is_mapping_resident(&window);
        let is_populated = self.residency.lock().is_populated(&window);
        if !is_usable || !(is_populated || probe.populate_mapping(&window)) {
            self.residency.lock().disable_mapping();
            return None;
        }
        self.residency.lock().record_populated(window.clone());
        Some(self.record_residency(window, Access::Mapped))
    }

    fn probe_residency(&self, range: Range<u64>) -> Option<Access> {
        let file_len = self.get_len();
        // Reading a page that the kernel's readahead has marked submits more readahead, which could wait on the full
        // queue of a stalled device. If the following bytes are resident too, there is nothing to submit.
        let margin_len = if self.disk.may_block_in_readahead() { MAX_JOB_LEN } else { 0 };
        let range = range.start..range.end.max(file_len.min(range.end.saturating_add(margin_len)));
        let wide_len = self.residency.lock().count_test(self.disk.file_system().eviction_count());
        if let Some(window) = wide_len.map(|len| self.get_window(&range, len)) {
            if self.count_absent_bytes(window.clone()) == Some(0) {
                return Some(self.record_residency(window, Access::Read));
            }
            self.residency.lock().reset_window();
        }
        let window = self.get_window(&range, WINDOW_LEN);
        let resident_range = match self.count_absent_bytes(window.clone()) {
            Some(0) => window,
            Some(absent_len) if absent_len < window.end - window.start && window != range => {
                if self.count_absent_bytes(range.clone()) != Some(0) {
                    return None;
                }
                range
            }
            _ => return None,
        };
        Some(self.record_residency(resident_range, Access::Read))
    }

    /// Extends `range` to the boundaries of residency windows, within the file.
    fn get_window(&self, range: &Range<u64>, window_len: u64) -> Range<u64> {
        let window_end = range.end.checked_next_multiple_of(window_len).unwrap_or(u64::MAX);
        range.start - range.start % window_len..range.end.max(window_end.min(self.get_len()))
    }

    fn count_absent_bytes(&self, range: Range<u64>) -> Option<u64> {
        let Descriptor { file, probe, .. } = self.descriptor.as_ref()?;
        probe.count_absent_bytes(file, self.get_len(), range, self.disk.is_known_local())
    }

    fn record_residency(&self, range: Range<u64>, access: Access) -> Access {
        self.residency.lock().record_range(range, access, self.disk.file_system().eviction_count());
        access
    }

    /// Reads bytes that were seen resident. `RWF_NOWAIT` covers pages that are still being read, or were evicted.
    #[cfg(target_os = "linux")]
    pub(crate) fn read_resident(&self, buffer: &mut [u8], offset: u64) -> bool {
        use rustix::io::{Errno, ReadWriteFlags, preadv2};
        if self.supports_nowait.get() != Some(&false) {
            match preadv2(self.file(), &mut [io::IoSliceMut::new(buffer)], offset, ReadWriteFlags::NOWAIT) {
                Ok(len) if len == buffer.len() => return true,
                // tmpfs, overlayfs, and every file system before Linux 4.14.
                Err(Errno::OPNOTSUPP | Errno::NOSYS) => drop(self.supports_nowait.set(false)),
                _ => {
                    self.disk.file_system().record_eviction();
                    return false;
                }
            }
        }
        self.disk.is_known_local() && self.file().read_exact_at(buffer, offset).is_ok()
    }

    #[cfg(not(target_os = "linux"))]
    pub(crate) fn read_resident(&self, _: &mut [u8], _: u64) -> bool {
        false
    }

    /// The length when it was first needed. It only limits readahead and residency windows.
    fn get_len(&self) -> u64 {
        let measure_len = || get_cached_status(self.file()).map_or(0, |status| status.len);
        self.stated_len.unwrap_or_else(|| *self.measured_len.get_or_init(measure_len))
    }

    /// Whether closing the file could wait for a server or a disk.
    fn is_slow_to_close(&self) -> bool {
        if self.is_remote() {
            return true;
        }
        let is_slow_if_deleted = |len| len > MAX_INLINE_CLOSE_LEN || self.disk.is_stalled();
        self.stated_len.is_none_or(is_slow_if_deleted)
            && get_cached_status(self.file())
                .is_some_and(|status| status.link_count == 0 && is_slow_if_deleted(status.len))
    }
}

impl Drop for DiskFile {
    fn drop(&mut self) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current()
            && self.is_slow_to_close()
        {
            let descriptor = self.descriptor.take();
            let disk = self.disk.clone();
            let close = move || {
                drop(descriptor);
                Ok(())
            };
            runtime.spawn(async move { disk.run(close).await });
        }
    }
}

struct FileStatus {
    len: u64,
    link_count: u64,
}

/// Unlike `fstat`, this never calls the server of a network file system.
#[cfg(target_os = "linux")]
fn get_cached_status(file: &File) -> Option<FileStatus> {
    use rustix::fs::{AtFlags, StatxFlags, statx};
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let status = statx(file, c"", flags, StatxFlags::SIZE | StatxFlags::NLINK).ok()?;
    Some(FileStatus { len: status.stx_size, link_count: status.stx_nlink.into() })
}

#[cfg(not(target_os = "linux"))]
fn get_cached_status(file: &File) -> Option<FileStatus> {
    let metadata = file.metadata().ok()?;
    Some(FileStatus { len: metadata.len(), link_count: std::os::unix::fs::MetadataExt::nlink(&metadata) })
}

/// Replaces the standard message for an early end of file with one that names the cause.
pub(crate) fn describe_early_end(error: io::Error) -> io::Error {
    match error.kind() {
        kind @ io::ErrorKind::UnexpectedEof => {
            io::Error::new(kind, "the file is shorter than the segment that was requested")
        }
        _ => error,
    }
}
