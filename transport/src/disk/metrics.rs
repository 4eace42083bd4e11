//! The statistics of one disk's reads.

use std::io::{self, ErrorKind};

use rustix::io::Errno;

use super::histogram::LatencyHistogram;

/// A snapshot of the [read jobs](super::Disk::run_read) of a disk. Reads from the page cache are not jobs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskMetrics {
    /// Jobs that are waiting or running.
    pub queue_depth: u64,
    /// The time for which each completed job ran, excluding its wait for a thread.
    pub read_latency: LatencyHistogram,
    /// Errors for a file that does not exist.
    pub missing_file_errors: u64,
    /// Errors for a file that is truncated, has invalid contents, or is not a regular file.
    pub invalid_file_errors: u64,
    /// Errors for a file that this user may not read.
    pub permission_errors: u64,
    /// All other errors, such as `EIO`. Only these suggest that the device has failed.
    pub io_errors: u64,
}

impl DiskMetrics {
    pub(super) fn count_error(&mut self, error: &io::Error) {
        let is_special_file =
            matches!(Errno::from_io_error(error), Some(Errno::LOOP | Errno::NXIO | Errno::SPIPE));
        let counter = match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => &mut self.missing_file_errors,
            ErrorKind::PermissionDenied => &mut self.permission_errors,
            ErrorKind::InvalidData
            | ErrorKind::InvalidInput
            | ErrorKind::UnexpectedEof
            | ErrorKind::IsADirectory => &mut self.invalid_file_errors,
            _ if is_special_file => &mut self.invalid_file_errors,
            _ => &mut self.io_errors,
        };
        *counter += 1;
    }
}
