//! Keeps the kernel's copies off a slow path of AMD's Zen 3 processors.
//!
//! Linux copies with `rep movsb`. If the destination is 1 to 31 bytes ahead of the source, modulo 4 KiB, that moves
//! 1 GB/s instead of 23. The case is common: socket buffers start at a page boundary, a body follows a short header,
//! and glibc's large allocations start 16 bytes after a boundary.

const PAGE_LEN: usize = 4 << 10;
/// The greatest distance at which a copy is slow.
pub(crate) const MAX_SLOW_DISTANCE: usize = 31;
/// A multiple of a cache line, so that skipping it keeps the allocator's alignment.
pub(super) const MAX_SKEW_LEN: usize = 256;

/// Returns how many bytes to skip at the start of `buffer`, so that its content does not begin near a page boundary.
#[inline]
pub(super) fn get_skew_len(buffer: *const u8) -> usize {
    if buffer.addr().wrapping_add(MAX_SKEW_LEN / 2) % PAGE_LEN < MAX_SKEW_LEN { MAX_SKEW_LEN } else { 0 }
}

/// Whether copying `source` to `offset` bytes after a page boundary takes the slow path.
pub(crate) fn is_slow_copy(source: &[u8], offset: usize) -> bool {
    (1..=MAX_SLOW_DISTANCE).contains(&(offset.wrapping_sub(source.as_ptr().addr()) % PAGE_LEN))
}
