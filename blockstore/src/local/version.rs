//! Detects that a file has been written, replaced or deleted.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

/// Identifies one state of a regular file. Writing, renaming and deleting the file all change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FileVersion {
    inode: u64,
    pub(crate) len: u64,
    change_time_nanos: i64,
    is_linked: bool,
}

impl FileVersion {
    /// Returns the current version of `file`, or an error if it is not a regular file.
    pub(super) fn read(file: &File) -> io::Result<Self> {
        let to_nanos = |seconds: i64, nanos: i64| seconds.wrapping_mul(1_000_000_000).wrapping_add(nanos);
        let not_regular = || io::Error::new(io::ErrorKind::InvalidInput, "not a regular file");
        #[cfg(target_os = "linux")]
        {
            use rustix::fs::{AtFlags, FileType, StatxFlags, statx};
            let fields =
                StatxFlags::TYPE | StatxFlags::INO | StatxFlags::SIZE | StatxFlags::CTIME | StatxFlags::NLINK;
            // Plain `fstat` may call the server of a network file system.
            if let Ok(status) = statx(file, c"", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, fields) {
                let version = Self {
                    inode: status.stx_ino,
                    len: status.stx_size,
                    change_time_nanos: to_nanos(status.stx_ctime.tv_sec, status.stx_ctime.tv_nsec.into()),
                    is_linked: status.stx_nlink > 0,
                };
                let is_regular = FileType::from_raw_mode(status.stx_mode.into()).is_file();
                return is_regular.then_some(version).ok_or_else(not_regular);
            }
        }
        let metadata = file.metadata()?;
        let version = Self {
            inode: metadata.ino(),
            len: metadata.len(),
            change_time_nanos: to_nanos(metadata.ctime(), metadata.ctime_nsec()),
            is_linked: metadata.nlink() > 0,
        };
        metadata.is_file().then_some(version).ok_or_else(not_regular)
    }

    pub(super) fn matches_file(self, file: &File) -> bool {
        Self::read(file).is_ok_and(|current| current == self)
    }
}
