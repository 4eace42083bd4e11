//! Deleting an ended application's files, and no others.

use std::ffi::{CStr, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, openat, statat, unlinkat};
use rustix::io::Errno;

use super::mounts::{DirectoryStatus, get_directory_status};
use crate::local::open::{Wait, open_without_links};

/// The prefix of the directory that Spark creates for one executor.
const EXECUTOR_DIRECTORY_PREFIX: &[u8] = b"blockmgr-";
/// The prefixes of the file names of Spark's block ids, and of croupier's temporary files.
const BLOCK_PREFIXES: [&str; 13] = [
    "shuffle_",
    "shuffleChunk_",
    "shuffleMerged_",
    "shufflePush_",
    "rdd_",
    "broadcast_",
    "taskresult_",
    "input-",
    "python-stream-",
    "cache_",
    "temp_shuffle_",
    "temp_local_",
    "temp_croupier_",
];
/// The maximum nesting of directories. Each level holds a descriptor.
const MAX_DEPTH: usize = 64;

/// Which entries of a directory belong to the application.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    /// All entries, recursively.
    Everything,
    /// The contents of the hashed subdirectories, in a directory that Spark did not create.
    HashedSubdirectories,
    /// The files with block names in the hashed subdirectories. Other programs may share a root.
    Root,
    /// The files with block names.
    BlockFiles,
}

/// A registered directory whose files are to be deleted.
pub(super) struct Target {
    pub(super) directory: PathBuf,
    pub(super) root: PathBuf,
    pub(super) mount_point: PathBuf,
    /// The number of hashed subdirectories.
    pub(super) sub_dirs: u32,
}

/// A directory that is being listed.
struct OpenDirectory {
    entries: Dir,
    path: PathBuf,
    scope: Scope,
}

/// A depth-first deletion as a blocking iterator. Each step handles one directory entry, and yields the number
/// of files that it deleted. It follows no symbolic link and does not enter another file system.
pub(super) struct Deletion<F> {
    target: Target,
    /// Returns true for a directory that must be left untouched.
    is_protected: F,
    is_started: bool,
    stack: Vec<OpenDirectory>,
}

impl<F: Fn(&Path) -> bool> Deletion<F> {
    /// Performs no I/O.
    pub(super) fn new(target: Target, is_protected: F) -> Self {
        Self { target, is_protected, is_started: false, stack: Vec::new() }
    }

    fn open_target(&mut self) -> io::Result<()> {
        let Target { directory, root, mount_point, .. } = &self.target;
        if get_directory_status(directory, root, mount_point) == DirectoryStatus::Unavailable {
            return Err(io::Error::new(io::ErrorKind::NotFound, "its disk is unavailable"));
        }
        let name = directory.file_name().unwrap_or_default();
        let scope = if directory == root {
            Scope::Root
        } else if name.as_bytes().starts_with(EXECUTOR_DIRECTORY_PREFIX) {
            Scope::Everything
        } else {
            Scope::HashedSubdirectories
        };
        match open_without_links(directory, Wait::Yes).and_then(|file| Ok(Dir::read_from(file)?)) {
            Ok(entries) => self.stack.push(OpenDirectory { entries, path: directory.clone(), scope }),
            // A file or link that has replaced the directory contains nothing of the application's.
            Err(error) if Errno::from_io_error(&error).is_some_and(is_not_a_directory) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Deletes or descends into the entry `name` of the innermost open directory.
    fn visit_entry(&mut self, name: &CStr) -> io::Result<u64> {
        let Some(parent) = self.stack.last() else { return Ok(0) };
        let parent_fd = parent.entries.fd()?;
        let status = match statat(parent_fd, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => return Ok(0),
            status => status?,
        };
        let text = name.to_string_lossy();
        if !FileType::from_raw_mode(status.st_mode).is_dir() {
            let is_owned = match parent.scope {
                Scope::Everything => true,
                Scope::BlockFiles => BLOCK_PREFIXES.iter().any(|prefix| text.starts_with(prefix)),
                Scope::HashedSubdirectories | Scope::Root => false,
            };
            if !is_owned {
                return Ok(0);
            }
            return match unlinkat(parent_fd, name, AtFlags::empty()) {
                Ok(()) => Ok(1),
                Err(Errno::NOENT) => Ok(0),
                Err(error) => Err(error.into()),
            };
        }

        let is_hashed = is_hashed_name(&text, self.target.sub_dirs);
        let scope = match parent.scope {
            Scope::Everything => Scope::Everything,
            Scope::HashedSubdirectories if is_hashed => Scope::Everything,
            Scope::Root if is_hashed => Scope::BlockFiles,
            _ => return Ok(0),
        };
        let path = parent.path.join(OsStr::from_bytes(name.to_bytes()));
        if (self.is_protected)(&path) || status.st_dev != parent.entries.stat()?.st_dev {
            return Ok(0);
        }
        if self.stack.len() == MAX_DEPTH {
            return Err(io::Error::other(format!("its directories are nested more than {MAX_DEPTH} deep")));
        }
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        match openat(parent_fd, name, flags, Mode::empty()) {
            Ok(fd) => self.stack.push(OpenDirectory { entries: Dir::new(fd)?, path, scope }),
            Err(error) if is_not_a_directory(error) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(0)
    }

    /// Closes the innermost open directory, and removes it if it is empty and is the application's.
    fn leave_directory(&mut self) -> io::Result<()> {
        let Some(OpenDirectory { path, scope, .. }) = self.stack.pop() else { return Ok(()) };
        if let (Some(parent), Some(name)) = (path.parent(), path.file_name())
            && matches!(scope, Scope::Everything | Scope::BlockFiles)
        {
            // This fails if an entry remains or the parent is not writable, and neither is an error.
            let _ = match self.stack.last() {
                Some(parent) => {
                    unlinkat(parent.entries.fd()?, name, AtFlags::REMOVEDIR).map_err(io::Error::from)
                }
                None => open_without_links(parent, Wait::Yes)
                    .and_then(|parent| Ok(unlinkat(parent, name, AtFlags::REMOVEDIR)?)),
            };
        }
        Ok(())
    }
}

impl<F: Fn(&Path) -> bool> Iterator for Deletion<F> {
    type Item = io::Result<u64>;

    fn next(&mut self) -> Option<Self::Item> {
        if !std::mem::replace(&mut self.is_started, true) {
            return Some(self.open_target().map(|()| 0));
        }
        Some(match self.stack.last_mut()?.entries.next() {
            Some(Ok(entry)) if [c".", c".."].contains(&entry.file_name()) => Ok(0),
            Some(Ok(entry)) => self.visit_entry(entry.file_name()),
            // A `Dir` ends after an error, so the next step leaves the directory.
            Some(Err(error)) => Err(error.into()),
            None => self.leave_directory().map(|()| 0),
        })
    }
}

pub(crate) fn is_not_a_directory(error: Errno) -> bool {
    matches!(error, Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
}

/// Returns whether `name` is that of one of `sub_dirs` hashed subdirectories, such as `3f`.
pub(crate) fn is_hashed_name(name: &str, sub_dirs: u32) -> bool {
    u32::from_str_radix(name, 16).is_ok_and(|index| index < sub_dirs && format!("{index:02x}") == name)
}
