//! One partition of a merge: which maps it has, where its chunks end, and what to write next.

use roaring::RoaringBitmap;

use super::write::{Block, Payload, Write};
use crate::files::Index;
use crate::merge::name::{FileKind, MergedFile, PartitionId};

/// The memory of a partition with no blocks, including its part of the tables and its smallest allocations.
const PARTITION_MEMORY_LEN: usize = 320;
/// Two entries of four bytes, in vectors that are on average two thirds full.
const MAP_MEMORY_LEN: usize = 12;
const CHUNK_MEMORY_LEN: usize = size_of::<Chunk>() * 3 / 2;

/// ```text
/// Writing(Data) ── finalizing, and no blocks are queued ──▶ Writing(Meta) ──▶ Writing(Index) ──▶ Complete
///       │ empty, or cannot be truncated                           │ failure          │ failure
///       └─────────────────────────────────────────────────────────┴──────────────────┴─────────▶ Omitted
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Writing(FileKind),
    Complete,
    Omitted,
}

/// A partition has at most one write in progress, so its blocks reach the file in the order received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Activity {
    Idle,
    /// It is in a queue of the [`MergeState`](super::MergeState).
    Scheduled,
    Writing,
}

#[derive(Clone, Copy, Debug)]
struct Chunk {
    len: u64,
    block_count: u32,
}

#[derive(Debug)]
pub(crate) struct Partition {
    stage: Stage,
    activity: Activity,
    /// The blocks that are not part of a write yet.
    queue: Vec<Block>,
    /// The map indexes of the blocks that are written, being written or queued, sorted. For the few maps of most
    /// partitions, a vector is smaller than a bitmap.
    known_maps: Vec<u32>,
    /// The map indexes of the written blocks, in file order.
    written_maps: Vec<u32>,
    /// Only the last can be shorter than the minimum.
    chunks: Vec<Chunk>,
    data_len: u64,
    /// A failed write may have left bytes after `data_len`.
    has_trailing_bytes: bool,
    error_count: u32,
}

impl Partition {
    pub(super) fn new() -> Self {
        Self {
            stage: Stage::Writing(FileKind::Data),
            activity: Activity::Idle,
            queue: Vec::new(),
            known_maps: Vec::new(),
            written_maps: Vec::new(),
            chunks: Vec::new(),
            data_len: 0,
            has_trailing_bytes: false,
            error_count: 0,
        }
    }

    pub(super) fn queue(&self) -> &[Block] {
        &self.queue
    }

    pub(super) fn error_count(&self) -> u32 {
        self.error_count
    }

    pub(super) fn map_count(&self) -> usize {
        self.known_maps.len()
    }

    pub(super) fn contains_map(&self, map_index: u32) -> bool {
        self.known_maps.binary_search(&map_index).is_ok()
    }

    /// Whether finalizing has nothing more to write.
    pub(super) fn is_finished(&self) -> bool {
        !matches!(self.stage, Stage::Writing(_))
    }

    /// An estimate of its memory, without the queued blocks.
    pub(super) fn get_memory_len(&self) -> usize {
        PARTITION_MEMORY_LEN + self.known_maps.len() * MAP_MEMORY_LEN + self.chunks.len() * CHUNK_MEMORY_LEN
    }

    /// Returns the merged maps and the length of the data file, if all three files are complete.
    pub(crate) fn get_status(&self) -> Option<(RoaringBitmap, u64)> {
        (self.stage == Stage::Complete).then(|| (self.known_maps.iter().collect(), self.data_len))
    }

    /// `block` must be from a map that the partition does not [contain](Self::contains_map).
    pub(super) fn enqueue_block(&mut self, block: Block) {
        let position = self.known_maps.partition_point(|&map_index| map_index < block.map_index);
        self.known_maps.insert(position, block.map_index);
        self.queue.push(block);
    }

    /// Returns true if the partition has something to write and was idle. The caller must then queue it, and later
    /// call [`start_write`](Self::start_write).
    pub(super) fn try_schedule(&mut self, is_finalizing: bool) -> bool {
        let has_work = if is_finalizing { !self.is_finished() } else { !self.queue.is_empty() };
        let is_scheduled = has_work && self.activity == Activity::Idle;
        if is_scheduled {
            self.activity = Activity::Scheduled;
        }
        is_scheduled
    }

    /// Returns the next write of the scheduled partition `id`, or `None` if it has just been omitted.
    pub(super) fn start_write(&mut self, id: PartitionId) -> Option<Write> {
        // With an empty queue, the partition was scheduled to be finalized.
        if self.stage == Stage::Writing(FileKind::Data) && self.queue.is_empty() {
            if self.data_len == 0 {
                self.stage = Stage::Omitted;
            } else if !self.has_trailing_bytes {
                self.stage = Stage::Writing(FileKind::Meta);
            }
        }
        let Stage::Writing(kind) = self.stage else {
            self.activity = Activity::Idle;
            return None;
        };
        self.activity = Activity::Writing;
        let (offset, payload) = match kind {
            FileKind::Data => (self.data_len, Payload::Blocks(std::mem::take(&mut self.queue))),
            FileKind::Meta => (0, Payload::Contents(self.encode_meta())),
            FileKind::Index => (0, Payload::Contents(self.encode_index())),
        };
        Some(Write { file: MergedFile { partition: id, kind }, offset, payload })
    }

    /// Records that `write` has succeeded. A chunk is full when it has `min_chunk_len` bytes.
    pub(super) fn handle_success(&mut self, write: &Write, min_chunk_len: u64) {
        self.activity = Activity::Idle;
        match write.file.kind {
            FileKind::Data => self.has_trailing_bytes = false,
            FileKind::Meta => self.stage = Stage::Writing(FileKind::Index),
            FileKind::Index => self.stage = Stage::Complete,
        }
        for Block { map_index, bytes } in write.blocks() {
            let len = bytes.len() as u64;
            self.data_len += len;
            self.written_maps.push(*map_index);
            match self.chunks.last_mut().filter(|chunk| chunk.len < min_chunk_len) {
                Some(chunk) => *chunk = Chunk { len: chunk.len + len, block_count: chunk.block_count + 1 },
                None => self.chunks.push(Chunk { len, block_count: 1 }),
            }
        }
    }

    /// Records that `write` has failed. Its blocks are forgotten, so they can be pushed again.
    pub(super) fn handle_failure(&mut self, write: &Write) {
        self.activity = Activity::Idle;
        self.error_count = self.error_count.saturating_add(1);
        self.has_trailing_bytes = true;
        let mut lost_maps: Vec<u32> = write.blocks().iter().map(|block| block.map_index).collect();
        if lost_maps.is_empty() {
            self.stage = Stage::Omitted;
        }
        lost_maps.sort_unstable();
        self.known_maps.retain(|map_index| lost_maps.binary_search(map_index).is_err());
    }

    fn encode_meta(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut maps = self.written_maps.iter();
        for chunk in &self.chunks {
            let bitmap: RoaringBitmap = maps.by_ref().take(chunk.block_count as usize).collect();
            bitmap.serialize_into(&mut bytes).expect("writing to memory cannot fail");
        }
        bytes
    }

    fn encode_index(&self) -> Vec<u8> {
        Index::from_lengths(self.chunks.iter().map(|chunk| chunk.len)).to_bytes()
    }
}
