//! Opens files that another party can change, without following links and optionally without blocking.

use std::fs::File;
use std::io;
use std::path::{Component, Path};

use croupier_transport::disk::fault::{self, Operation};
use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::io::Errno;

/// Whether the calling thread may wait for a disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wait {
    No,
    Yes,
}

/// Opens the absolute `path` for reading, and fails if any component is a symbolic link.
///
/// A path that starts with a directory therefore refers to a file beneath that directory.
pub(crate) fn open_without_links(path: &Path, wait: Wait) -> io::Result<File> {
    fault::check(if wait == Wait::Yes { Operation::Read } else { Operation::TryRead }, path)?;
    // Without `NONBLOCK`, opening a named pipe would block indefinitely.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{ResolveFlags, openat2};
        let cached = if wait == Wait::No { ResolveFlags::CACHED } else { ResolveFlags::empty() };
        // Updating the access time makes a read of cached bytes wait for the journal. Only the owner may skip it.
        for flags in [flags | OFlags::NOATIME, flags] {
            match openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS | cached) {
                // Not the owner, Linux before 5.6, or an old seccomp profile.
                Err(Errno::NOSYS | Errno::PERM) => {}
                result => return Ok(result?.into()),
            }
        }
    }
    if wait == Wait::No {
        return Err(io::ErrorKind::WouldBlock.into());
    }
    let directory_flags = cfg_select! {
        target_os = "linux" => OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
        _ => OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC,
    };
    let mut opened = openat(CWD, "/", directory_flags, Mode::empty())?;
    let mut names = path.components().filter(|component| *component != Component::RootDir).peekable();
    while let Some(name) = names.next() {
        let flags = if names.peek().is_some() { directory_flags } else { flags };
        opened = openat(&opened, name.as_os_str(), flags | OFlags::NOFOLLOW, Mode::empty())?;
    }
    // This fails, harmlessly, unless the process owns the file.
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fcntl_setfl(&opened, OFlags::NONBLOCK | OFlags::NOATIME);
    Ok(opened.into())
}

/// Whether `error` means that descriptors or memory ran out, which is temporary.
pub(crate) fn is_exhausted(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
}
