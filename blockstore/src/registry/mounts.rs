//! Blocking queries about paths and the file systems that hold them.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::StatVfsMountFlags;

/// The result of looking for a registered directory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DirectoryStatus {
    Present,
    /// It does not exist, and its disk is mounted and responding.
    Deleted,
    /// Its disk is missing, unmounted or failing, so it may still exist.
    Unavailable,
}

/// Looks for `directory`, which was registered beneath `root` on the file system at `mount_point`.
pub(super) fn get_directory_status(directory: &Path, root: &Path, mount_point: &Path) -> DirectoryStatus {
    match directory.metadata() {
        Ok(_) => return DirectoryStatus::Present,
        Err(error) if is_missing(&error) => {}
        Err(_) => return DirectoryStatus::Unavailable,
    }
    let is_mounted = match find_mount_point(mount_point) {
        Ok(current) => current == mount_point,
        // A pod's volume beneath the root is deleted together with its mount point.
        Err(error) => is_missing(&error) && mount_point != root && mount_point.starts_with(root),
    };
    if is_mounted && root.is_dir() { DirectoryStatus::Deleted } else { DirectoryStatus::Unavailable }
}

fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// Returns the canonical path of the directory `path`, and the number of components of its mount point.
pub(super) fn resolve_directory(path: &Path) -> io::Result<(PathBuf, u32)> {
    let path = path.canonicalize()?;
    if !path.metadata()?.is_dir() {
        return Err(ErrorKind::NotADirectory.into());
    }
    let mount_depth = find_mount_point(&path)?.components().count() as u32;
    Ok((path, mount_depth))
}

/// Canonicalizes the longest prefix of the absolute `path` that exists, and appends the remainder.
pub(super) fn canonicalize_prefix(path: &Path) -> PathBuf {
    let resolved = path.ancestors().find_map(|prefix| {
        let mut resolved = prefix.canonicalize().ok()?;
        resolved.extend(path.strip_prefix(prefix).ok()?);
        Some(resolved)
    });
    resolved.unwrap_or_else(|| path.to_owned())
}

/// Fails if the file system of `directory` is read-only or full, or if `mount_point` is no longer one.
pub(super) fn check_file_system(directory: &Path, mount_point: Option<&Path>) -> io::Result<()> {
    let statistics = rustix::fs::statvfs(directory)?;
    if let Some(mount_point) = mount_point
        && find_mount_point(mount_point)? != mount_point
    {
        let message = format!("executors are registered on {mount_point:?}, which is not mounted");
        return Err(io::Error::new(ErrorKind::NotFound, message));
    }
    if statistics.f_flag.contains(StatVfsMountFlags::RDONLY) {
        return Err(ErrorKind::ReadOnlyFilesystem.into());
    }
    // A file system with no fixed limit on blocks or inodes reports a total of zero.
    let has_no_blocks = statistics.f_blocks > 0 && statistics.f_bavail == 0;
    let has_no_inodes = statistics.f_files > 0 && statistics.f_favail == 0;
    if has_no_blocks || has_no_inodes { Err(ErrorKind::StorageFull.into()) } else { Ok(()) }
}

/// Returns the highest ancestor of `directory`, including itself, that is on the same device.
fn find_mount_point(directory: &Path) -> io::Result<&Path> {
    let device = directory.metadata()?.dev();
    let is_on_device = |ancestor: &&Path| ancestor.metadata().is_ok_and(|metadata| metadata.dev() == device);
    Ok(directory.ancestors().take_while(is_on_device).last().unwrap_or(directory))
}
