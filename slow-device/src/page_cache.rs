//! Evicts chosen files from the page cache. Unlike `drop_caches`, this needs no privileges.

use std::path::Path;
use std::{fs, io};

/// Evicts the content of every file under `directory`. Directory entries and inodes stay cached.
///
/// # Errors
/// If a file cannot be opened, or the system is not Linux.
pub fn evict_page_cache(directory: &Path) -> io::Result<()> {
    // Dirty pages cannot be evicted.
    #[cfg(target_os = "linux")]
    rustix::fs::syncfs(fs::File::open(directory)?)?;
    evict_clean_pages(directory)
}

fn evict_clean_pages(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| evict_clean_pages(&entry?.path()));
    }
    cfg_select! {
        target_os = "linux" => Ok(rustix::fs::fadvise(fs::File::open(path)?, 0, None, rustix::fs::Advice::DontNeed)?),
        _ => Err(io::ErrorKind::Unsupported.into()),
    }
}
