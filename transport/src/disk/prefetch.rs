//! The system calls that bring a range of a file into the page cache.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// The smallest default readahead size, to which the kernel truncates one call of `fadvise`.
const STEP_LEN: u64 = 128 << 10;

/// Submits reads for exactly `range`, in one sequential run, and does not wait for them.
#[cfg(target_os = "linux")]
pub(super) fn submit_reads(file: &File, range: Range<u64>) {
    use rustix::fs::{Advice, fadvise};
    // The first call takes as much as the device allows, so that other threads' reads do not split it.
    for (index, offset) in range.clone().step_by(STEP_LEN as usize).enumerate() {
        let len = if index == 0 { range.end - offset } else { STEP_LEN.min(range.end - offset) };
        // `wait_until_resident` reports any error.
        let _ = fadvise(file, offset, len.try_into().ok(), Advice::WillNeed);
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn submit_reads(_: &File, _: Range<u64>) {}

/// Reads `range` and discards it. Pages that are absent are read with the kernel's readahead.
pub(super) fn wait_until_resident(file: &File, mut range: Range<u64>) -> io::Result<()> {
    // This copies nothing. Whatever it does not transfer, the loop below reads or reports.
    #[cfg(target_os = "linux")]
    if let Ok(sink) = File::options().write(true).open("/dev/null") {
        while !range.is_empty() {
            let len = (range.end - range.start) as usize;
            if !matches!(rustix::fs::sendfile(&sink, file, Some(&mut range.start), len), Ok(1..)) {
                break;
            }
        }
    }
    let mut scratch = vec![0; STEP_LEN.min(range.end - range.start) as usize];
    for offset in range.clone().step_by(STEP_LEN as usize) {
        file.read_exact_at(&mut scratch[..STEP_LEN.min(range.end - offset) as usize], offset)?;
    }
    Ok(())
}
