//! Writes, lists and deletes one application's merged files. No symbolic link is followed.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, IoSlice};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use croupier_transport::disk::fault::{self, Operation};
use croupier_transport::disk::{Disk, DiskError};
use futures::future::join_all;
use rustix::fs::{AtFlags, Dir, Mode, OFlags, openat, unlinkat};
use rustix::io::{Errno, retry_on_intr};

use super::name::MergedFile;
use super::state::Write;
use crate::local::executor::ExecutorFiles;
use crate::local::open::{Wait, open_without_links};
use crate::registry::delete::{is_hashed_name, is_not_a_directory};
use crate::registry::jobs::run_with_timeout;

/// Executors on the same host read merged files directly, and may run as another user.
const FILE_MODE: u32 = 0o644;
/// The time for listing one subdirectory and deleting its files.
const SCAN_TIMEOUT: Duration = Duration::from_secs(60);

/// Returns whether to delete a file. It runs on a disk's thread.
pub(super) type FileFilter = dyn Fn(MergedFile) -> bool + Send + Sync;

/// Performs `write` on the file at `path`. Blocks the thread.
///
/// No descriptor stays open, so the number of partitions is independent of the process's limit.
pub(super) fn perform_write(path: &Path, write: &Write) -> io::Result<()> {
    let (Some(directory), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let directory = open_without_links(directory, Wait::Yes)?;
    // Without `NONBLOCK`, opening a named pipe would block indefinitely.
    let flags = OFlags::WRONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY;
    if write.offset > 0 {
        let file = openat(&directory, name, flags, Mode::empty())?.into();
        truncate_file(&file, write.offset)?;
        return write_payload(&file, path, write);
    }
    fault::check(Operation::Create, path)?;
    let mode = Mode::from_raw_mode(FILE_MODE as _);
    let file = openat(&directory, name, flags | OFlags::CREATE | OFlags::EXCL, mode)?.into();
    // After a failure, the next write creates the file again. If it cannot be deleted, that write fails too.
    write_payload(&file, path, write).inspect_err(|_| {
        let _ = unlinkat(&directory, name, AtFlags::empty());
    })
}

/// Removes what a failed write left after `len`. Fails if another process has replaced or shortened `file`.
fn truncate_file(file: &File, len: u64) -> io::Result<()> {
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.nlink() != 1 || metadata.len() < len {
        return Err(io::Error::other("another process has changed the file"));
    }
    if metadata.len() > len { file.set_len(len) } else { Ok(()) }
}

fn write_payload(file: &File, path: &Path, write: &Write) -> io::Result<()> {
    fault::check(Operation::Write(write.get_payload_len() as u64), path)?;
    let mut slices = write.to_slices();
    let mut remaining = &mut slices[..];
    let mut offset = write.offset;
    while !remaining.is_empty() {
        let written_len = retry_on_intr(|| rustix::io::pwritev(file, remaining, offset))?;
        if written_len == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        IoSlice::advance_slices(&mut remaining, written_len);
        offset += written_len as u64;
    }
    Ok(())
}

/// Passes each merged file of `app` in the directories of `files` to `filter`, and deletes those that it selects.
///
/// Returns their number, and the first error. Files are found by name because several applications may share a
/// directory, and because the partitions of a merge are not stored.
pub(super) async fn delete_files(
    files: &ExecutorFiles,
    app: &str,
    filter: Arc<FileFilter>,
) -> (u64, Option<DiskError>) {
    let scans = files.dirs.dirs().iter().zip(&files.disks).map(async |(directory, disk)| {
        let subdirectories = match list_subdirectories(disk, directory, files.dirs.sub_dirs()).await {
            Ok(subdirectories) => subdirectories,
            Err(error) => return vec![Err(error)],
        };
        let mut results = Vec::new();
        for path in subdirectories {
            let app = app.to_owned();
            let filter = filter.clone();
            let job_path = path.clone();
            let result =
                run_with_timeout(disk, SCAN_TIMEOUT, move || delete_in(&job_path, &app, &*filter)).await;
            let is_hung = result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::TimedOut);
            results.push(result.map_err(DiskError::wrap("delete merged files in", &path)));
            if is_hung {
                break;
            }
        }
        results
    });
    let results: Vec<_> = join_all(scans).await.into_iter().flatten().collect();
    (results.iter().flatten().sum(), results.into_iter().find_map(Result::err))
}

/// Removes `directory` and its `sub_dirs` hashed subdirectories, where they are empty and this user may.
pub(super) async fn remove_empty_directories(disk: &Disk, directory: &Path, sub_dirs: u32) {
    let mut paths = list_subdirectories(disk, directory, sub_dirs).await.unwrap_or_default();
    paths.push(directory.to_owned());
    let remove_all = move || {
        for (parent, name) in paths.iter().filter_map(|path| path.parent().zip(path.file_name())) {
            let _ = unlinkat(open_without_links(parent, Wait::Yes)?, name, AtFlags::REMOVEDIR);
        }
        Ok(())
    };
    drop(run_with_timeout(disk, SCAN_TIMEOUT, remove_all).await);
}

async fn list_subdirectories(
    disk: &Disk,
    directory: &Path,
    sub_dirs: u32,
) -> Result<Vec<PathBuf>, DiskError> {
    let job_directory = directory.to_owned();
    let list = move || {
        let mut paths = Vec::new();
        visit_entries(&job_directory, |_, name| {
            let hashed_name = name.to_str().ok().filter(|name| is_hashed_name(name, sub_dirs));
            paths.extend(hashed_name.map(|name| job_directory.join(name)));
        })?;
        Ok(paths)
    };
    run_with_timeout(disk, SCAN_TIMEOUT, list).await.map_err(DiskError::wrap("list", directory))
}

/// A file that cannot be deleted does not stop the deletion of the others. Blocks the thread.
fn delete_in(directory: &Path, app: &str, filter: &FileFilter) -> io::Result<u64> {
    let mut result = Ok(0);
    visit_entries(directory, |directory, name| {
        if name.to_str().ok().and_then(|name| MergedFile::parse_name(name, app)).is_some_and(filter) {
            result = match unlinkat(directory, name, AtFlags::empty()) {
                Ok(()) => result.map(|count| count + 1),
                Err(Errno::NOENT) => result,
                Err(error) => result.and(Err(error)),
            };
        }
    })?;
    Ok(result?)
}

/// Calls `visit` with the open directory and the name of each entry. A missing directory has none.
fn visit_entries(path: &Path, mut visit: impl FnMut(&File, &CStr)) -> io::Result<()> {
    let listing = open_without_links(path, Wait::Yes).and_then(|file| Ok((Dir::read_from(&file)?, file)));
    let (entries, directory) = match listing {
        Err(error) if Errno::from_io_error(&error).is_some_and(is_not_a_directory) => return Ok(()),
        listing => listing?,
    };
    for entry in entries {
        visit(&directory, entry?.file_name());
    }
    Ok(())
}
