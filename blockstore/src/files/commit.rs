//! Commits the files of a map output atomically, unless an earlier attempt's are intact.

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use croupier_transport::disk::{DiskError, StagedFile};
use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};

use super::checksum::{ChecksumAlgorithm, Checksums};
use super::fs_util::{OUTPUT_MODE, create_staged_file, ignore_not_found};
use super::index::Index;
use super::layout::LocalDirs;
use super::name::FileName;

/// The algorithm for an output that has no checksum file. Only a later commit uses these checksums.
pub(super) const DIGEST_ALGORITHM: ChecksumAlgorithm = ChecksumAlgorithm::Crc32c;
/// The extended attribute of such an output's data file that has the checksum of those checksums.
const DIGEST_ATTRIBUTE: &str = "user.croupier.crc32c";
const VERIFY_BUFFER_LEN: usize = 256 << 10;

/// A writer and a server of the same files need not share anything but the process.
static COMMIT_COUNT: AtomicU64 = AtomicU64::new(0);

/// Returns a number that changes whenever this process commits a map output.
#[inline]
pub(crate) fn get_commit_count() -> u64 {
    COMMIT_COUNT.load(Ordering::Acquire)
}

/// The map output that readers will see.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CommittedOutput {
    /// The offsets of its partitions.
    pub index: Index,
    /// Their checksums, unless it was written without them.
    pub checksums: Option<Checksums>,
    /// False if an earlier attempt had committed. The other fields then describe that attempt.
    pub won: bool,
}

/// The final paths of a map output's files.
#[derive(Debug)]
pub(super) struct OutputPaths {
    pub(super) data: PathBuf,
    index: PathBuf,
    checksums: Option<(ChecksumAlgorithm, PathBuf)>,
}

impl OutputPaths {
    pub(super) fn new(dirs: &LocalDirs, shuffle: u32, map: u64, checksum: Option<ChecksumAlgorithm>) -> Self {
        let locate_checksums =
            |algorithm| (algorithm, dirs.path(FileName::Checksum { shuffle, map, algorithm }));
        Self {
            data: dirs.path(FileName::Data { shuffle, map }),
            index: dirs.path(FileName::Index { shuffle, map }),
            checksums: checksum.map(locate_checksums),
        }
    }

    /// Renames `data` to its final path, with files for `index` and `checksums`. The index is renamed last.
    pub(super) fn commit(
        &self,
        data: StagedFile,
        index: Index,
        checksums: Checksums,
    ) -> Result<CommittedOutput, DiskError> {
        if self.checksums.is_none() {
            // On a file system without extended attributes, a later attempt replaces this one.
            let _ =
                fsetxattr(data.as_file(), DIGEST_ATTRIBUTE, &compute_digest(&checksums), XattrFlags::empty());
        }
        let mut files = vec![(data, &self.data)];
        if let Some((_, path)) = &self.checksums {
            files.push((stage_file(path, &checksums.to_bytes())?, path));
        }
        files.push((stage_file(&self.index, &index.to_bytes())?, &self.index));

        let _lock = lock_parent_directory(&self.index)?;
        if let Some(earlier) = self.find_intact_output(index.partitions()) {
            return Ok(earlier);
        }
        // The old index must not describe the new data, even briefly.
        ignore_not_found(fs::remove_file(&self.index)).map_err(DiskError::wrap("remove", &self.index))?;
        if let Err(error) = files.into_iter().try_for_each(|(file, target)| file.persist(target).map(drop)) {
            for path in self.checksums.iter().map(|(_, path)| path).chain([&self.data]) {
                // Without an index, readers ignore these files. Removing the shuffle deletes any that remain.
                let _ = fs::remove_file(path);
            }
            return Err(error);
        }
        COMMIT_COUNT.fetch_add(1, Ordering::Release);
        Ok(CommittedOutput { index, checksums: self.checksums.is_some().then_some(checksums), won: true })
    }

    /// Returns the committed output, if all its files are readable and all its data matches its checksums.
    fn find_intact_output(&self, partition_count: usize) -> Option<CommittedOutput> {
        let index = Index::parse(&read_file(&self.index, 8 * (partition_count + 1))?).ok()?;
        let data = File::open(&self.data).ok()?;
        if data.metadata().ok()?.len() != index.data_len() {
            return None;
        }
        let Some((algorithm, path)) = &self.checksums else {
            let mut stored_digest = [0; 4];
            fgetxattr(&data, DIGEST_ATTRIBUTE, &mut stored_digest).ok()?;
            let digest = compute_digest(&compute_checksums(&data, &index, DIGEST_ALGORITHM).ok()?);
            return (digest == stored_digest).then_some(CommittedOutput {
                index,
                checksums: None,
                won: false,
            });
        };
        let checksums = compute_checksums(&data, &index, *algorithm).ok()?;
        let is_intact = read_file(path, 8 * partition_count)? == checksums.to_bytes();
        is_intact.then_some(CommittedOutput { index, checksums: Some(checksums), won: false })
    }
}

/// Returns the contents of `path`, if it is readable and has `expected_len` bytes.
fn read_file(path: &Path, expected_len: usize) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(expected_len as u64 + 1).read_to_end(&mut bytes).ok()?;
    (bytes.len() == expected_len).then_some(bytes)
}

fn compute_checksums(data: &File, index: &Index, algorithm: ChecksumAlgorithm) -> io::Result<Checksums> {
    let mut reader = BufReader::with_capacity(VERIFY_BUFFER_LEN, data);
    let checksums = index.lengths().map(|len| algorithm.checksum_reader(reader.by_ref().take(len)));
    checksums.collect::<Result<_, _>>().map(Checksums)
}

fn compute_digest(checksums: &Checksums) -> [u8; 4] {
    DIGEST_ALGORITHM.checksum(&checksums.to_bytes()).to_be_bytes()
}

fn stage_file(target: &Path, bytes: &[u8]) -> Result<StagedFile, DiskError> {
    let mut file = create_staged_file(target, OUTPUT_MODE)?;
    file.append(bytes)?;
    Ok(file)
}

/// Locking the directory needs no lock file, and the kernel releases the lock if the process dies.
fn lock_parent_directory(path: &Path) -> Result<File, DiskError> {
    let directory = path.parent().unwrap_or(path);
    File::open(directory)
        .and_then(|lock| lock.lock().map(|()| lock))
        .map_err(DiskError::wrap("lock", directory))
}
