//! A bump allocator backed by huge pages.
//!
//! The global allocator returns a finished task's memory to the kernel, so the next task has a page fault for
//! every 4 KiB. In a virtual machine that costs as much as compressing the bytes. Huge pages avoid it.

use memmap2::MmapMut;

use crate::error::{Result, ShuffleError};

const HUGE_PAGE_SIZE: usize = 2 << 20;
/// With fewer free bytes, [`Slabs::memory_size`] includes the next slab, so that the task spills before it
/// maps a slab that it cannot reserve.
const LOW_FREE_BYTES: usize = 96 << 10;

/// The position of an allocation in [`Slabs`].
#[derive(Clone, Copy)]
pub(crate) struct SlabRange {
    /// 0 for the heap slab, or one more than an index into the mapped slabs.
    slab_number: usize,
    start: usize,
    end: usize,
}

/// Allocations that are written once and freed together.
#[derive(Default)]
pub(crate) struct Slabs {
    /// The first slab, so that a small task maps no memory.
    heap_slab: Vec<u8>,
    mapped_slabs: Vec<MmapMut>,
    mapped_bytes: usize,
    /// The unallocated bytes of the last slab.
    free_bytes: usize,
}

impl Slabs {
    /// Allocates `len` bytes, and returns their position and contents.
    pub(crate) fn allocate(&mut self, len: usize) -> Result<(SlabRange, &mut [u8])> {
        let start = self.heap_slab.len();
        if self.mapped_slabs.is_empty() && start + len <= HUGE_PAGE_SIZE {
            self.heap_slab.resize(start + len, 0);
            self.free_bytes = HUGE_PAGE_SIZE - self.heap_slab.len();
            return Ok((SlabRange { slab_number: 0, start, end: start + len }, &mut self.heap_slab[start..]));
        }
        if self.mapped_slabs.is_empty() || len > self.free_bytes {
            self.map_slab(len.next_multiple_of(HUGE_PAGE_SIZE))?;
        }
        let slab_number = self.mapped_slabs.len();
        let slab = &mut self.mapped_slabs[slab_number - 1];
        let start = slab.len() - self.free_bytes;
        self.free_bytes -= len;
        Ok((SlabRange { slab_number, start, end: start + len }, &mut slab[start..start + len]))
    }

    #[inline]
    pub(crate) fn get(&self, SlabRange { slab_number, start, end }: SlabRange) -> &[u8] {
        match slab_number.checked_sub(1) {
            None => &self.heap_slab[start..end],
            Some(index) => &self.mapped_slabs[index][start..end],
        }
    }

    #[inline]
    pub(crate) fn memory_size(&self) -> usize {
        let size = self.heap_slab.len() + self.mapped_bytes;
        if size > 0 && self.free_bytes < LOW_FREE_BYTES { size + HUGE_PAGE_SIZE } else { size }
    }

    fn map_slab(&mut self, len: usize) -> Result<()> {
        let slab = MmapMut::map_anon(len).map_err(ShuffleError::Memory)?;
        // This fails on a kernel without transparent huge pages. The slab then uses normal pages.
        #[cfg(target_os = "linux")]
        let _ = slab.advise(memmap2::Advice::HugePage);
        self.mapped_slabs.push(slab);
        self.mapped_bytes += len;
        self.free_bytes = len;
        Ok(())
    }
}
