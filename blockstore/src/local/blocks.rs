//! Resolves block ids to file segments.

use std::io;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Instant;

use croupier_transport::disk::{Disk, DiskError};
use croupier_transport::{Failure, FileSegment, ManagedBuffer, Reply};

use super::batch::Batches;
use super::cache::OutputCache;
use super::diagnosis::{compare_checksums, read_written_checksum};
use super::executor::{ExecutorFiles, Thread};
use super::loader::{LoadedIndex, LoadedOutput, OutputLoader};
use super::open::{Wait, open_without_links};
use super::output::OutputKey;
use crate::block_id::BlockId;
use crate::block_list::BlockList;
use crate::corruption::CorruptionCause;
use crate::files::{ChecksumAlgorithm, FileName, LocalDirs, create_directories};
use crate::server::Blocks;

/// A block is returned at once if this much of its start is in the page cache.
const RESIDENT_PREFIX_LEN: u64 = 2 << 20;

/// Serves the map outputs and cached blocks in an executor's directories. Cheap to clone.
///
/// An index and a data file are used only as the pair that was committed together. No symbolic link inside the
/// directories is followed, and the caller's thread never waits for a disk. Concurrent requests for one map output
/// share their reads.
///
/// ```
/// use croupier_blockstore::files::{LocalDirs, MapOutputWriter};
/// use croupier_blockstore::{Blocks, LocalBlocks, OutputCache};
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let directory = tempfile::tempdir()?;
/// let dirs = LocalDirs::new([directory.path()], 64)?;
/// let mut writer = MapOutputWriter::create(&dirs, 0, 7, 2, None)?;
/// writer.write(1, b"records")?;
/// writer.commit()?;
///
/// let blocks = LocalBlocks::open(&dirs, &OutputCache::default())?;
/// assert_eq!(blocks.block("shuffle_0_7_1".parse()?).await?.into_bytes().await?, "records");
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct LocalBlocks {
    files: Arc<ExecutorFiles>,
    batches: Batches,
}

impl LocalBlocks {
    /// Serves the files in `dirs` through `cache`. Creates missing directories, and treats each as a separate disk.
    /// Blocks the thread.
    ///
    /// # Errors
    /// If a directory cannot be created or resolved.
    pub fn open(dirs: &LocalDirs, cache: &OutputCache) -> io::Result<Self> {
        let resolve = |dir: &PathBuf| {
            create_directories(dir).and_then(|()| dir.canonicalize()).map_err(DiskError::wrap("use", dir))
        };
        let canonical_dirs = dirs.dirs().iter().map(resolve).collect::<Result<Vec<_>, _>>()?;
        let disks = canonical_dirs.iter().map(|_| Disk::default()).collect();
        let dirs = LocalDirs::new(canonical_dirs, dirs.sub_dirs()).map_err(io::Error::other)?;
        Ok(Self::from_canonical_dirs("", dirs, disks, cache))
    }

    /// `disks` has the disk of each of `dirs`. Their use is charged to `application`. Does no I/O.
    pub(crate) fn from_canonical_dirs(
        application: &str,
        dirs: LocalDirs,
        disks: Vec<Disk>,
        cache: &OutputCache,
    ) -> Self {
        Self {
            files: Arc::new(ExecutorFiles::new(application, dirs, disks, cache)),
            batches: Batches::default(),
        }
    }

    /// Serves the subdirectory `path` of each directory, through the same cache and disk queues. Does no I/O.
    ///
    /// # Errors
    /// [`io::ErrorKind::InvalidInput`] if `path` is empty, absolute or contains `..`.
    pub fn for_subdirectory(&self, path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref();
        let is_descendant = path.components().all(|component| matches!(component, Component::Normal(_)));
        if !is_descendant || path.as_os_str().is_empty() {
            let message = format!("{path:?} is not the relative path of a subdirectory");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let subdirectories = self.dirs().dirs().iter().map(|dir| dir.join(path));
        let dirs = LocalDirs::new(subdirectories, self.dirs().sub_dirs()).map_err(io::Error::other)?;
        Ok(Self { files: Arc::new(self.files.with_dirs(dirs)), batches: Batches::default() })
    }

    /// The directories, with symbolic links resolved.
    pub fn dirs(&self) -> &LocalDirs {
        &self.files.dirs
    }

    /// Deletes the file `name`, and returns whether it existed. Cancel-safe.
    ///
    /// # Errors
    /// If the file exists and cannot be deleted.
    pub async fn remove_file(&self, name: FileName) -> io::Result<bool> {
        let (path, disk) = self.files.locate(name);
        let unlink = move || {
            let directory = open_without_links(path.parent().unwrap_or(&path), Wait::Yes)?;
            Ok(rustix::fs::unlinkat(directory, name.to_string(), rustix::fs::AtFlags::empty())?)
        };
        let result = disk.run(unlink).await;
        if let Some((shuffle, map)) = name.map_output() {
            self.files.cache.remove(&self.files.get_output_key(shuffle, map));
        }
        match result {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// Returns the output `key` if `partitions` of it can be served without waiting for a disk.
    #[inline]
    fn try_load_output(
        &self,
        key: OutputKey,
        partitions: &Range<u32>,
        request_time: Instant,
    ) -> Option<LoadedOutput> {
        let output = if let Some(cached) = self.files.cache.get(&key)
            && let Some(data) = cached.get_validated_data(request_time)
        {
            LoadedOutput { index: LoadedIndex::Parsed(cached), data: Some(data) }
        } else if self.batches.contains(&key) {
            return None;
        } else {
            OutputLoader::new(key)
                .load(&self.files, std::slice::from_ref(partitions), Thread::Network)
                .ok()?
        };
        let range = output.index.get_range(partitions).unwrap_or_default();
        let prefix = range.start..range.end.min(range.start + RESIDENT_PREFIX_LEN);
        output.data.as_ref()?.is_resident(prefix).then_some(output)
    }

    async fn load_output(
        &self,
        key: OutputKey,
        partitions: &Range<u32>,
        request_time: Instant,
    ) -> Result<LoadedOutput, Failure> {
        loop {
            let batch = self.batches.join(&self.files, key, partitions.clone(), request_time);
            let output = batch.wait(partitions).await?;
            if let Some(output) = output.or_else(|| self.try_load_output(key, partitions, request_time)) {
                return Ok(output);
            }
        }
    }

    fn open_rdd_block(&self, name: FileName) -> Reply<ManagedBuffer> {
        let open = move |files: &ExecutorFiles, thread: Thread<'_>| {
            let (file, version) = files.open_shared(name, thread)?;
            Ok(FileSegment::new(file, 0, version.len).into())
        };
        match open(&self.files, Thread::Network) {
            Ok(block) => Reply::Now(Ok(block)),
            Err(_) => Reply::later(self.files.clone().run_steps(name, open)),
        }
    }
}

impl Blocks for LocalBlocks {
    fn block(&self, id: BlockId) -> Reply<ManagedBuffer> {
        self.block_as_of(id, Instant::now())
    }

    fn block_as_of(&self, id: BlockId, request_time: Instant) -> Reply<ManagedBuffer> {
        let range = match (id, id.partition_range()) {
            (_, Some(range)) => range,
            (BlockId::Rdd { rdd, partition }, None) => {
                return self.open_rdd_block(FileName::Rdd { rdd, partition });
            }
            (_, None) => {
                return Reply::refuse(format_args!("there is no {id}: its partition range is invalid"));
            }
        };
        let key = self.files.get_output_key(range.shuffle, range.map);
        if let Some(output) = self.try_load_output(key, &range.partitions, request_time) {
            return Reply::Now(slice_block(output, id, &range.partitions));
        }
        let blocks = self.clone();
        Reply::later(async move {
            let output = blocks.load_output(key, &range.partitions, request_time).await?;
            slice_block(output, id, &range.partitions)
        })
    }

    fn announce(&self, blocks: Weak<dyn BlockList>) {
        self.files.cache.announcements().add(self.files.key, blocks);
    }

    fn diagnose(&self, id: BlockId, algorithm: ChecksumAlgorithm, checksum: u32) -> Reply<CorruptionCause> {
        let BlockId::Shuffle { shuffle, map, reduce } = id else {
            return Reply::ok(CorruptionCause::Unknown);
        };
        let blocks = self.clone();
        let diagnosis = async move {
            let name = FileName::Checksum { shuffle, map, algorithm };
            let written_checksum = read_written_checksum(blocks.files.clone(), name, reduce).await?;
            compare_checksums(blocks.block(id).await?, algorithm, written_checksum, checksum).await
        };
        Reply::later(async move {
            Ok(diagnosis.await.unwrap_or_else(|error| {
                tracing::warn!(block = %id, %error, "cannot diagnose a corrupt block");
                CorruptionCause::Unknown
            }))
        })
    }
}

/// Returns the block `id`, which consists of `partitions` of `output`.
#[inline]
fn slice_block(output: LoadedOutput, id: BlockId, partitions: &Range<u32>) -> Result<ManagedBuffer, Failure> {
    let Some(range) = output.index.get_range(partitions) else {
        let partition_count = output.index.get_partition_count();
        return Err(Failure::Refuse(format!("there is no {id}: its map has {partition_count} partitions")));
    };
    let segment = output.data.map(|data| FileSegment::new(data, range.start, range.end - range.start));
    Ok(segment.map(ManagedBuffer::from).unwrap_or_default())
}
