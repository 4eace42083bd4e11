//! Queries Linux's page cache without starting I/O, and sends from it. This is the crate's only `unsafe` code.
//!
//! `sendfile` has no non-blocking mode for the file, and a read with `RWF_NOWAIT` submits readahead, which
//! sleeps on a full device queue. Moving every call to a blocking thread costs several times the CPU for a
//! small block, so resident ranges are identified first. No safe wrapper exists for these system calls.
//!
//! A read for each small block costs more than sending it, so busy files are sent from a mapping. Only the kernel
//! dereferences it, which reports a truncated file as `EFAULT` instead of `SIGBUS`.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::IoSlice;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::net::{SendAncillaryBuffer, SendFlags};

/// A mapping extends this far beyond the end of its file, and so beyond any huge page there.
const MAPPING_MARGIN_LEN: u64 = 4 << 20;
/// An eighth of the default `vm.max_map_count`. Further files are mapped for each query.
const MAX_KEPT_MAPPINGS: usize = 8192;
/// The kernel's limit applies to the process, so this count must too.
static KEPT_MAPPING_COUNT: AtomicUsize = AtomicUsize::new(0);

/// The state that queries for one file share.
#[derive(Debug, Default)]
pub(super) struct PageCacheProbe {
    /// Kept because creating a mapping locks the address space, which serializes the network threads.
    mapping: OnceLock<FileMapping>,
}

impl PageCacheProbe {
    /// Returns how many bytes of the pages under the non-empty `range` of `file` are absent from the page cache, or
    /// `None` if the kernel does not tell. Pages that are still being read may count as present.
    ///
    /// `may_map` must be false unless the file system is local, because mapping a file can call its server.
    pub(super) fn count_absent_bytes(
        &self,
        file: &File,
        file_len: u64,
        range: Range<u64>,
        may_map: bool,
    ) -> Option<u64> {
        let page_size = rustix::param::page_size() as u64;
        let pages = to_page_range(&range);
        let resident_count = match call_cachestat(file, &range) {
            // `cachestat` is unavailable before Linux 6.5, and returns 0 on overlayfs.
            None | Some(0) if may_map => self.call_mincore(file, file_len.max(range.end), &pages)?,
            count => count?,
        };
        Some((pages.end - pages.start).saturating_sub(resident_count) * page_size)
    }

    fn call_mincore(&self, file: &File, file_len: u64, pages: &Range<u64>) -> Option<u64> {
        if let Some(mapping) = self.mapping.get().filter(|mapping| pages.end <= mapping.page_count) {
            return mapping.count_resident_pages(pages);
        }
        let mapping = FileMapping::create(file, file_len)?;
        let resident_count = mapping.count_resident_pages(pages);
        self.keep_mapping(mapping);
        resident_count
    }

    /// Maps `file`, which must be on a local file system, and returns whether the mapping can be kept and queried.
    pub(super) fn create_mapping(&self, file: &File, file_len: u64) -> bool {
        if self.mapping.get().is_none()
            && KEPT_MAPPING_COUNT.load(Relaxed) < MAX_KEPT_MAPPINGS
            && let Some(mapping) = FileMapping::create(file, file_len)
        {
            self.keep_mapping(mapping);
        }
        self.mapping.get().is_some_and(|mapping| mapping.is_reliable)
    }

    /// Whether every page under `range` of the mapping has been read completely, which `cachestat` does not tell.
    pub(super) fn is_mapping_resident(&self, range: &Range<u64>) -> bool {
        let pages = to_page_range(range);
        let resident_count = self.mapping.get().and_then(|mapping| mapping.count_resident_pages(&pages));
        resident_count == Some(pages.end - pages.start)
    }

    /// Enters the resident `range` in the page table, which saves a fault for each block. Returns whether it did.
    pub(super) fn populate_mapping(&self, range: &Range<u64>) -> bool {
        self.mapping.get().is_some_and(|mapping| mapping.populate(range))
    }

    fn keep_mapping(&self, mapping: FileMapping) {
        if KEPT_MAPPING_COUNT.load(Relaxed) < MAX_KEPT_MAPPINGS && self.mapping.set(mapping).is_ok() {
            KEPT_MAPPING_COUNT.fetch_add(1, Relaxed);
        }
    }
}

impl Drop for PageCacheProbe {
    fn drop(&mut self) {
        if self.mapping.get().is_some() {
            KEPT_MAPPING_COUNT.fetch_sub(1, Relaxed);
        }
    }
}

/// The slices of one vectored write. They may be in mappings, so they are passed only to the kernel.
pub(crate) struct SendSlices<'a>(Vec<IoSlice<'a>>);

impl<'a> SendSlices<'a> {
    pub(crate) fn with_capacity(slice_count: usize) -> Self {
        Self(Vec::with_capacity(slice_count))
    }

    pub(crate) fn push_memory(&mut self, bytes: &'a [u8]) {
        self.0.push(IoSlice::new(bytes));
    }

    /// Appends `range` of the mapping of `probe`. Returns false if the mapping does not contain it.
    #[inline]
    pub(super) fn push_mapped(&mut self, probe: &'a PageCacheProbe, range: Range<u64>) -> bool {
        let mapping = probe.mapping.get().map(|mapping| &mapping.mapping);
        let Some(mapping) = mapping.filter(|mapping| range.end <= mapping.len() as u64) else { return false };
        let start = mapping.as_ptr().wrapping_add(range.start as usize);
        let len = range.end.saturating_sub(range.start) as usize;
        // SAFETY: the range is within the mapping, which lasts for `'a`. Another process may change or truncate the
        // file, but this type never reads the slice or returns it.
        self.0.push(IoSlice::new(unsafe { std::slice::from_raw_parts(start, len) }));
        true
    }

    pub(crate) fn send_to(&self, socket: impl AsFd) -> rustix::io::Result<usize> {
        let flags = cfg_select! {
            target_os = "linux" => SendFlags::NOSIGNAL,
            _ => SendFlags::empty(),
        };
        rustix::net::sendmsg(socket, &self.0, &mut SendAncillaryBuffer::default(), flags)
    }
}

/// A mapping that only the kernel dereferences.
#[derive(Debug)]
struct FileMapping {
    mapping: MmapRaw,
    page_count: u64,
    /// Since Linux 5.2, `mincore` reports every page as resident to a process that may not write the file.
    is_reliable: bool,
}

impl FileMapping {
    fn create(file: &File, file_len: u64) -> Option<Self> {
        let len = usize::try_from(file_len.checked_add(MAPPING_MARGIN_LEN)?).ok()?;
        let mapping = MmapOptions::new().len(len).map_raw_read_only(file).ok()?;
        // Otherwise a fault on a resident page could submit readahead.
        mapping.advise(Advice::Random).ok()?;
        let page_count = (len / rustix::param::page_size()) as u64;
        let mut result = Self { mapping, page_count, is_reliable: true };
        // The last page is beyond the end of the file, so it cannot be resident.
        result.is_reliable = result.count_resident_pages(&(page_count - 1..page_count)) == Some(0);
        Some(result)
    }

    /// Fails before Linux 5.14, and if the file has been truncated.
    #[cfg(target_os = "linux")]
    fn populate(&self, range: &Range<u64>) -> bool {
        let len = (range.end - range.start) as usize;
        self.mapping.advise_range(Advice::PopulateRead, range.start as usize, len).is_ok()
    }

    #[cfg(not(target_os = "linux"))]
    fn populate(&self, _: &Range<u64>) -> bool {
        false
    }

    fn count_resident_pages(&self, pages: &Range<u64>) -> Option<u64> {
        if !self.is_reliable || pages.end > self.page_count {
            return None;
        }
        let page_size = rustix::param::page_size();
        let mut residency = vec![0_u8; pages.end.checked_sub(pages.start)? as usize];
        let start = self.mapping.as_mut_ptr().wrapping_add(pages.start as usize * page_size);
        // SAFETY: `pages` is within the mapping, which the kernel does not access. It writes one byte for each page,
        // which is the length of `residency`.
        let status = unsafe {
            libc::mincore(start.cast(), residency.len() * page_size, residency.as_mut_ptr().cast())
        };
        (status == 0).then(|| residency.iter().filter(|&&flags| flags & 1 == 1).count() as u64)
    }
}

fn to_page_range(range: &Range<u64>) -> Range<u64> {
    let page_size = rustix::param::page_size() as u64;
    range.start / page_size..range.end.div_ceil(page_size)
}

#[cfg(target_os = "linux")]
fn call_cachestat(file: &File, range: &Range<u64>) -> Option<u64> {
    use std::os::fd::AsRawFd;
    /// The same on every architecture but MIPS and Alpha, where this number fails with `ENOSYS`.
    const SYS_CACHESTAT: libc::c_long = 451;
    // `struct cachestat_range` and `struct cachestat` of <linux/mman.h>, which hold only `__u64`s.
    let range = [range.start, range.end - range.start];
    let mut counts = [0_u64; 5];
    // SAFETY: the kernel reads `range` and writes `counts`, which have the layouts that it expects
    // and outlive the call. The descriptor is open for as long as `file` is borrowed.
    let status =
        unsafe { libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), range.as_ptr(), counts.as_mut_ptr(), 0) };
    (status == 0).then_some(counts[0])
}

#[cfg(not(target_os = "linux"))]
fn call_cachestat(_: &File, _: &Range<u64>) -> Option<u64> {
    None
}
