//! The optional second stage of a reader: combining and sorting its input.

use croupier_blockstore::BlockId;

use super::context::ReduceTask;
use crate::dependency::DEFAULT_PIECE_SIZE;
use crate::error::Result;
use crate::records::{Framing, Piece};
use crate::sort::{ExternalSorter, SortOptions, SortedRecords};
use crate::spill::Spiller;

/// The memory reserved for the pieces that enter and leave the sorter.
const PIECE_BUFFERS_SIZE: usize = 4 * DEFAULT_PIECE_SIZE;

/// Accumulates the records of all input pieces.
pub(super) struct PieceSorter {
    sorter: ExternalSorter,
    spiller: Spiller,
    framing: Framing,
    /// The block id for output pieces. No format that can be sorted exposes it.
    block: BlockId,
}

impl PieceSorter {
    pub(super) fn new(task: &ReduceTask, options: SortOptions, block: BlockId) -> Result<Self> {
        let framing = options.framing;
        let spiller = Spiller::new(&task.resources, framing, PIECE_BUFFERS_SIZE)?;
        Ok(Self { sorter: ExternalSorter::new(options, &task.resources), spiller, framing, block })
    }

    pub(super) fn insert_piece(&mut self, task: &ReduceTask, piece: &Piece) -> Result<()> {
        // A reader's partitions are sorted together, so all records use partition 0.
        for record in piece.iter_records(self.framing) {
            self.sorter.insert(&mut self.spiller, 0, record)?;
        }
        task.metrics.lock().memory = self.spiller.metrics();
        Ok(())
    }

    pub(super) fn into_sorted(self, task: &ReduceTask) -> Result<SortedPieces> {
        let Self { sorter, mut spiller, framing, block } = self;
        let records = sorter.into_sorted(&mut spiller)?;
        task.metrics.lock().memory = spiller.metrics();
        Ok(SortedPieces { records, framing, block, _spiller: spiller })
    }
}

/// The output of a [`PieceSorter`].
pub(super) struct SortedPieces {
    records: SortedRecords,
    framing: Framing,
    block: BlockId,
    /// Holds the memory reservation of `records`.
    _spiller: Spiller,
}

impl SortedPieces {
    pub(super) fn next_piece(&mut self) -> Result<Option<Piece>> {
        let mut bytes = Vec::new();
        let mut record_count = 0;
        while bytes.len() < DEFAULT_PIECE_SIZE
            && let Some(record) = self.records.next_record()?
        {
            if record_count == 0 {
                bytes.reserve(DEFAULT_PIECE_SIZE + self.framing.framed_len(record));
            }
            self.framing.write_record(&mut bytes, record);
            record_count += 1;
        }
        Ok((record_count > 0).then_some(Piece { bytes, record_count, block: self.block, ends_block: false }))
    }
}
