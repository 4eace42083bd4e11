//! Maps file names to paths in an executor's directories.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use croupier_transport::disk::{DiskError, StagedFile};

use super::fs_util::ignore_not_found;
use super::name::FileName;

/// An executor's directories, among which files are distributed by a hash of their names. Cheap to clone.
///
/// ```
/// use std::path::Path;
/// use croupier_blockstore::files::{FileName, LocalDirs};
///
/// let dirs = LocalDirs::new(["/disk0"], LocalDirs::DEFAULT_SUB_DIRS)?;
/// let path = dirs.path(FileName::Data { shuffle: 184, map: 4299 });
/// assert_eq!(path, Path::new("/disk0/11/shuffle_184_4299_0.data"));
/// # Ok::<(), croupier_blockstore::files::LayoutError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalDirs {
    dirs: Arc<[PathBuf]>,
    sub_dirs: u32,
}

/// Why a layout is invalid.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LayoutError {
    /// The list of directories is empty.
    #[error("at least one local directory is needed")]
    NoDirs,
    /// The count of subdirectories is zero, or over `i32::MAX`.
    #[error("the number of sub-directories must be from 1 to 2147483647, not {0}")]
    SubDirs(u32),
}

impl LocalDirs {
    /// Spark's default for `spark.diskStore.subDirectories`.
    pub const DEFAULT_SUB_DIRS: u32 = 64;

    /// Describes `dirs` (`spark.local.dir`), each with `sub_dirs` subdirectories. Does no I/O.
    ///
    /// # Errors
    /// If `dirs` is empty, or `sub_dirs` is zero or over `i32::MAX`.
    pub fn new(dirs: impl IntoIterator<Item: Into<PathBuf>>, sub_dirs: u32) -> Result<Self, LayoutError> {
        let dirs: Arc<[PathBuf]> = dirs.into_iter().map(Into::into).collect();
        if dirs.is_empty() {
            return Err(LayoutError::NoDirs);
        }
        if sub_dirs.cast_signed() <= 0 {
            return Err(LayoutError::SubDirs(sub_dirs));
        }
        Ok(Self { dirs, sub_dirs })
    }

    /// The directories, of which there is at least one.
    pub fn dirs(&self) -> &[PathBuf] {
        &self.dirs
    }

    /// The number of subdirectories in each.
    pub fn sub_dirs(&self) -> u32 {
        self.sub_dirs
    }

    /// Returns the index of the directory that contains `name`, and the path relative to it.
    ///
    /// The name is not checked: parse a peer's text into a [`FileName`] first.
    pub fn locate(&self, name: impl Display) -> (usize, PathBuf) {
        let name = name.to_string();
        let java_hash =
            name.encode_utf16().fold(0i32, |h, unit| h.wrapping_mul(31).wrapping_add(unit.into()));
        let hash = java_hash.checked_abs().unwrap_or(0) as usize;
        let sub_dir = hash / self.dirs.len() % self.sub_dirs as usize;
        (hash % self.dirs.len(), format!("{sub_dir:02x}/{name}").into())
    }

    /// The full path of `name`. See [`locate`](Self::locate).
    pub fn path(&self, name: impl Display) -> PathBuf {
        let (dir, relative) = self.locate(name);
        self.dirs[dir].join(relative)
    }

    /// Deletes every file of `shuffle`, and returns their count. Blocks the thread.
    ///
    /// # Errors
    /// If a directory cannot be listed, or a file cannot be deleted.
    pub fn remove_shuffle(&self, shuffle: u32) -> Result<usize, DiskError> {
        let mut to_delete = Vec::new();
        self.visit_files(|path| {
            let name = path.file_name().and_then(|name| name.to_str()?.parse::<FileName>().ok());
            if name.and_then(FileName::map_output).is_some_and(|(owner, _)| owner == shuffle) {
                to_delete.push((!matches!(name, Some(FileName::Index { .. })), path));
            }
        })?;
        // Indexes sort first, so that an interrupted removal leaves no output that looks committed.
        to_delete.sort();
        let mut removed_count = 0;
        for (_, path) in to_delete {
            let removed =
                ignore_not_found(fs::remove_file(&path)).map_err(DiskError::wrap("remove", &path))?;
            removed_count += usize::from(removed.is_some());
        }
        Ok(removed_count)
    }

    /// Deletes the temporary files of processes that have died, and returns their count. Files that any process
    /// uses are kept. Blocks the thread.
    ///
    /// # Errors
    /// If a directory cannot be listed.
    pub fn sweep(&self) -> Result<usize, DiskError> {
        let mut removed_count = 0;
        self.visit_files(|path| removed_count += usize::from(StagedFile::remove_if_abandoned(&path)))?;
        Ok(removed_count)
    }

    /// Calls `visit` for each regular file of each subdirectory. Follows no symbolic link.
    fn visit_files(&self, mut visit: impl FnMut(PathBuf)) -> Result<(), DiskError> {
        for dir in self.dirs.iter() {
            for sub_dir in list_entries(dir, fs::FileType::is_dir)? {
                list_entries(&sub_dir, fs::FileType::is_file)?.into_iter().for_each(&mut visit);
            }
        }
        Ok(())
    }
}

fn list_entries(directory: &Path, has_type: fn(&fs::FileType) -> bool) -> Result<Vec<PathBuf>, DiskError> {
    let entries = ignore_not_found(fs::read_dir(directory)).map_err(DiskError::wrap("list", directory))?;
    let mut paths = Vec::new();
    for entry in entries.into_iter().flatten() {
        let entry = entry.map_err(DiskError::wrap("list", directory))?;
        if entry.file_type().is_ok_and(|file_type| has_type(&file_type)) {
            paths.push(entry.path());
        }
    }
    Ok(paths)
}
