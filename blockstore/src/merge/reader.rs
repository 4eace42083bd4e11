//! Reads the chunks and the metadata of finalized partitions.
//!
//! Nothing is cached. A chunk has megabytes, so reading its two offsets from the page cache costs little, and no
//! entry has to be invalidated.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use croupier_transport::{Failure, FileSegment, ManagedBuffer, MergedBlockMeta, Reply};
use roaring::RoaringBitmap;

use super::application::Application;
use super::error::MergeError;
use super::metrics::record_operation;
use super::name::{FileKind, MergeId, MergedFile, PartitionId};
use super::state::{MergeStatus, Phase};
use crate::block_id::{BlockId, MergedChunkId};
use crate::files::LocalDirs;
use crate::local::executor::{ExecutorFiles, StepError, Thread, to_invalid_data};
use crate::server::Blocks;

const OFFSET_LEN: u64 = size_of::<u64>() as u64;
/// More than a partition with the maximum number of blocks has, even with one block in each chunk.
const MAX_META_LEN: u64 = 5 << 20;

/// An application's merged chunks, as the blocks of the executor `shuffle-push-merger`.
pub(super) struct MergedChunks(pub(super) Arc<Application>);

impl Blocks for MergedChunks {
    fn block(&self, id: BlockId) -> Reply<ManagedBuffer> {
        let Some(MergedChunkId { shuffle, merge, reduce, chunk }) = MergedChunkId::from_block_id(id) else {
            return Reply::refuse(format_args!("{id} is not a merged chunk"));
        };
        let partition = PartitionId { merge_id: MergeId { shuffle, merge }, reduce };
        let mut known_range = None;
        read_partition(&self.0, partition, FileKind::Data, move |files, thread, index_name, data_name| {
            let range = match &known_range {
                Some(range) => range,
                None => known_range.insert(read_chunk_range(files, thread, index_name, chunk)?),
            };
            let (file, version) = files.open_shared(data_name, thread)?;
            if version.len < range.end {
                let reason = format!("it has {} bytes, but chunk {chunk} ends at {}", version.len, range.end);
                return Err(to_invalid_data(file.path(), reason));
            }
            Ok(FileSegment::new(file, range.start, range.end - range.start).into())
        })
    }

    fn shared_dirs(&self) -> Option<&LocalDirs> {
        Some(&self.0.layout.dirs)
    }
}

/// Returns the number of chunks of `partition`, and their bitmaps.
pub(super) fn read_meta(app: &Application, partition: PartitionId) -> Reply<MergedBlockMeta> {
    let start_time = Instant::now();
    let mut known_index_len = None;
    let reply =
        read_partition(app, partition, FileKind::Meta, move |files, thread, index_name, meta_name| {
            let index_len = match known_index_len {
                Some(len) => len,
                None => *known_index_len.insert(files.open(index_name, thread)?.1.len),
            };
            let (file, version) = files.open(meta_name, thread)?;
            if version.len > MAX_META_LEN {
                return Err(to_invalid_data(
                    file.path(),
                    format!("it has {} bytes, maximum {MAX_META_LEN}", version.len),
                ));
            }
            let mut bitmaps = vec![0; version.len as usize];
            thread.read(&file, &mut bitmaps, 0)?;
            // The files are not synced, so a power failure can leave either one short.
            let chunk_count =
                count_bitmaps(&bitmaps).filter(|&count| count > 0 && (count + 1) * OFFSET_LEN == index_len);
            let chunk_count = chunk_count.ok_or_else(|| {
                to_invalid_data(file.path(), "it does not have one bitmap for each chunk of the index")
            })?;
            Ok(MergedBlockMeta { chunks: chunk_count as i32, bitmaps: bitmaps.into() })
        });
    let context = app.context.clone();
    reply.map(move |meta| {
        record_operation(&mut context.metrics.lock().meta_requests, start_time);
        meta
    })
}

/// Runs `step` with the names of the index file and of the file `kind`, on this thread if it need not wait.
///
/// The two files can be on different disks, so `step` must remember what it has read from the index.
fn read_partition<T: Send + 'static>(
    app: &Application,
    partition: PartitionId,
    kind: FileKind,
    mut step: impl FnMut(&ExecutorFiles, Thread<'_>, &str, &str) -> Result<T, StepError> + Send + 'static,
) -> Reply<T> {
    let id = partition.merge_id;
    match app.inner.lock().state.get_status(id) {
        MergeStatus::Current(Phase::Finalized) => {}
        MergeStatus::Superseded => return Failure::from(MergeError::StaleRead(id)).into(),
        _ => return Failure::from(MergeError::NotFinalized(id)).into(),
    }
    let index_name = MergedFile { partition, kind: FileKind::Index }.get_name(&app.id);
    let name = MergedFile { partition, kind }.get_name(&app.id);
    if let Ok(value) = step(&app.files, Thread::Network, &index_name, &name) {
        return Reply::Now(Ok(value));
    }
    let first_name = index_name.clone();
    Reply::later(
        app.files.clone().run_steps(first_name, move |files, thread| step(files, thread, &index_name, &name)),
    )
}

fn read_chunk_range(
    files: &ExecutorFiles,
    thread: Thread<'_>,
    index_name: &str,
    chunk: u32,
) -> Result<Range<u64>, StepError> {
    let (file, version) = files.open(index_name, thread)?;
    let chunk_count = (version.len / OFFSET_LEN).saturating_sub(1);
    if u64::from(chunk) >= chunk_count {
        return Err(to_invalid_data(
            file.path(),
            format!("there is no chunk {chunk}: it has {chunk_count} chunks"),
        ));
    }
    let mut offsets = [[0; OFFSET_LEN as usize]; 2];
    thread.read(&file, offsets.as_flattened_mut(), u64::from(chunk) * OFFSET_LEN)?;
    let [start, end] = offsets.map(u64::from_be_bytes);
    if start >= end {
        return Err(to_invalid_data(
            file.path(),
            format!("chunk {chunk} starts at {start} and ends at {end}"),
        ));
    }
    Ok(start..end)
}

/// Returns `None` unless `bytes` is a sequence of valid bitmaps.
fn count_bitmaps(mut bytes: &[u8]) -> Option<u64> {
    let mut count = 0;
    while !bytes.is_empty() {
        RoaringBitmap::deserialize_from(&mut bytes).ok()?;
        count += 1;
    }
    Some(count)
}
