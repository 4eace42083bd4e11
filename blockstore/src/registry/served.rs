//! A registered executor's blocks, as one request sees them.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

use croupier_transport::{Failure, ManagedBuffer, PeerText, Reply};

use super::roots::Roots;
use super::table::Registration;
use crate::block_id::BlockId;
use crate::block_list::BlockList;
use crate::corruption::CorruptionCause;
use crate::executor_id::ExecutorId;
use crate::files::{ChecksumAlgorithm, FileName, LocalDirs};
use crate::local::{LocalBlocks, OutputCache, is_exhausted};
use crate::server::Blocks;

/// Replaces a registered directory that a change of the roots has left outside them. No file can exist beneath
/// it, so only the blocks of that directory fail.
const EXCLUDED_DIRECTORY: &str = "/dev/null/outside-the-roots";

/// Counts served bytes locally and adds them to the application's counter on drop, so that the threads that
/// serve one application do not contend for that counter on every block.
pub(super) struct ServedBlocks {
    registration: Arc<Registration>,
    blocks: LocalBlocks,
    request_bytes: AtomicU64,
    app_bytes: Arc<AtomicU64>,
}

impl ServedBlocks {
    /// Performs no I/O.
    pub(super) fn new(
        registration: &Arc<Registration>,
        app_bytes: Arc<AtomicU64>,
        roots: &Roots,
        cache: &OutputCache,
    ) -> Self {
        let generation = roots.get_generation();
        let mut cached = registration.blocks.lock();
        cached.take_if(|(cached_generation, _)| *cached_generation != generation);
        let (_, blocks) =
            cached.get_or_insert_with(|| (generation, create_blocks(registration, roots, cache)));
        Self {
            registration: registration.clone(),
            blocks: blocks.clone(),
            request_bytes: AtomicU64::new(0),
            app_bytes,
        }
    }
}

fn create_blocks(registration: &Registration, roots: &Roots, cache: &OutputCache) -> LocalBlocks {
    let mut directories = Vec::new();
    let mut disks = Vec::new();
    for (directory, mount_point) in registration.location.iter_mounts() {
        let disk = roots.get_read_disk(directory, mount_point);
        if disk.is_some() {
            directories.push(directory.to_owned());
        } else {
            let ExecutorId { app, executor } = &registration.id;
            tracing::error!(app = %PeerText(app), executor = %PeerText(executor), path = ?directory, "a directory is outside the roots");
            directories.push(PathBuf::from(EXCLUDED_DIRECTORY));
        }
        disks.push(disk.unwrap_or_else(|| roots.external_disk().clone()));
    }
    let dirs = LocalDirs::new(directories, registration.location.dirs.sub_dirs());
    let dirs = dirs.expect("only the paths differ from a valid layout");
    LocalBlocks::from_canonical_dirs(&registration.id.app, dirs, disks, cache)
}

impl Blocks for ServedBlocks {
    fn block(&self, id: BlockId) -> Reply<ManagedBuffer> {
        self.block_as_of(id, Instant::now())
    }

    fn block_as_of(&self, id: BlockId, request_time: Instant) -> Reply<ManagedBuffer> {
        let reply = self.blocks.block_as_of(id, request_time);
        if let Reply::Now(result) = &reply {
            self.request_bytes.fetch_add(result.as_ref().map_or(0, ManagedBuffer::len), Relaxed);
            return reply;
        }
        let app_bytes = self.app_bytes.clone();
        reply.map(move |block| {
            app_bytes.fetch_add(block.len(), Relaxed);
            block
        })
    }

    fn announce(&self, blocks: Weak<dyn BlockList>) {
        self.blocks.announce(blocks);
    }

    fn diagnose(&self, id: BlockId, algorithm: ChecksumAlgorithm, checksum: u32) -> Reply<CorruptionCause> {
        self.blocks.diagnose(id, algorithm, checksum)
    }

    /// Spark's driver names only the index and data files, so the checksum files of their maps are deleted
    /// too. The count includes only the named files, because the driver compares it with its request.
    fn remove(&self, files: Vec<FileName>) -> Reply<u32> {
        let blocks = self.blocks.clone();
        let executor = self.registration.id.clone();
        Reply::later(async move {
            let mut removed_count = 0;
            let mut map_outputs = BTreeSet::new();
            for file in files {
                removed_count += u32::from(remove_file(&blocks, &executor, file).await?);
                if let FileName::Data { shuffle, map } | FileName::Index { shuffle, map } = file {
                    map_outputs.insert((shuffle, map));
                }
            }
            for (shuffle, map) in map_outputs {
                for algorithm in ChecksumAlgorithm::ALL {
                    remove_file(&blocks, &executor, FileName::Checksum { shuffle, map, algorithm }).await?;
                }
            }
            Ok(removed_count)
        })
    }

    fn shared_dirs(&self) -> Option<&LocalDirs> {
        Some(self.blocks.dirs())
    }
}

impl Drop for ServedBlocks {
    fn drop(&mut self) {
        self.app_bytes.fetch_add(*self.request_bytes.get_mut(), Relaxed);
    }
}

/// Returns whether `file` was deleted. As in Spark, a file that cannot be deleted does not fail the request.
async fn remove_file(blocks: &LocalBlocks, executor: &ExecutorId, file: FileName) -> Result<bool, Failure> {
    match blocks.remove_file(file).await {
        Ok(is_deleted) => Ok(is_deleted),
        Err(error) if is_exhausted(&error) => {
            Err(Failure::Disconnect(format!("cannot remove {file}: {error}")))
        }
        Err(error) => {
            tracing::warn!(
                app = %PeerText(&executor.app),
                executor = %PeerText(&executor.executor),
                block = %file,
                path = %PeerText(&blocks.dirs().path(file).to_string_lossy()),
                %error,
                "cannot remove a file"
            );
            Ok(false)
        }
    }
}
