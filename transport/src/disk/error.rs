use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

/// A file operation that failed. The operating system's error is its [`source`](std::error::Error::source).
#[derive(Clone, Debug)]
pub struct DiskError {
    action: &'static str,
    path: PathBuf,
    source: Arc<io::Error>,
}

impl DiskError {
    /// Creates an error that displays as "cannot `action` `path`", caused by `source`.
    pub fn new(action: &'static str, path: &Path, source: io::Error) -> Self {
        Self { action, path: path.to_owned(), source: source.into() }
    }

    /// Returns a closure for `map_err` that calls [`new`](Self::new) with `action` and `path`.
    pub fn wrap(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::new(action, path, source)
    }

    /// The operation that failed, such as `"write"`.
    pub fn action(&self) -> &'static str {
        self.action
    }

    /// The file or directory of the operation.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The operating system's error.
    pub fn io_error(&self) -> &Arc<io::Error> {
        &self.source
    }

    /// The kind of that error, such as [`io::ErrorKind::StorageFull`].
    pub fn kind(&self) -> io::ErrorKind {
        self.source.kind()
    }
}

impl fmt::Display for DiskError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A peer may have chosen part of the path.
        write!(f, "cannot {} {}", self.action, self.path.to_string_lossy().escape_debug())
    }
}

impl std::error::Error for DiskError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&*self.source)
    }
}

/// Keeps the kind, and includes the action, the path and the cause in the message.
impl From<DiskError> for io::Error {
    fn from(error: DiskError) -> Self {
        Self::new(error.kind(), format!("{error}: {}", error.source))
    }
}
