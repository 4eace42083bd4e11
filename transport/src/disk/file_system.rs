//! What is known about the file system on a disk.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

const UNKNOWN: u8 = 0;
const LOCAL: u8 = 1;
const REMOTE: u8 = 2;

/// On a local file system, a cached path or page is used without I/O. Any other, such as NFS or FUSE, may call
/// its server to open, map, read or close a file, whatever the kernel has cached.
#[derive(Debug, Default)]
pub(super) struct FileSystem {
    kind: AtomicU8,
    /// The device that `kind` describes. It changes when a disk is mounted late.
    device: AtomicU64,
    eviction_count: AtomicU64,
}

impl FileSystem {
    pub(super) fn is_known_local(&self) -> bool {
        self.kind.load(Relaxed) == LOCAL
    }

    pub(super) fn is_known_remote(&self) -> bool {
        self.kind.load(Relaxed) == REMOTE
    }

    /// Determines the kind of file system from `file`, which is on it. Blocks the thread.
    pub(super) fn identify(&self, file: &File) {
        let Ok(metadata) = file.metadata() else { return };
        if self.device.swap(metadata.dev(), Relaxed) != metadata.dev() || self.kind.load(Relaxed) == UNKNOWN {
            self.kind.store(if is_local(file) { LOCAL } else { REMOTE }, Relaxed);
        }
    }

    /// How often pages were found evicted soon after they were seen resident. An increase invalidates every
    /// earlier observation of residency on this disk.
    pub(super) fn eviction_count(&self) -> u64 {
        self.eviction_count.load(Relaxed)
    }

    pub(super) fn record_eviction(&self) {
        self.eviction_count.fetch_add(1, Relaxed);
    }
}

#[cfg(target_os = "linux")]
fn is_local(file: &File) -> bool {
    /// ext2 to ext4, XFS, Btrfs, F2FS, bcachefs, ZFS, tmpfs, ramfs and overlayfs.
    const LOCAL_MAGICS: [u32; 9] = [
        0xef53,
        0x5846_5342,
        0x9123_683e,
        0xf2f5_2010,
        0xca45_1a4e,
        0x2fc1_2fc1,
        0x0102_1994,
        0x8584_58f6,
        0x794c_7630,
    ];
    rustix::fs::fstatfs(file).is_ok_and(|status| LOCAL_MAGICS.contains(&(status.f_type as u32)))
}

/// Other systems have no residency test, so all their reads are jobs.
#[cfg(not(target_os = "linux"))]
fn is_local(_: &File) -> bool {
    false
}
