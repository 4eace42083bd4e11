//! A k-way merge of sorted runs with a loser tree.

use std::hint::select_unpredictable;
use std::ops::Range;

use super::buffer::MemoryRun;
use super::order::RunOrder;
use crate::codec::{Codec, Decompressor};
use crate::error::{Result, corrupt};
use crate::records::{Aggregation, Combiner, Framing, Record};
use crate::spill::{BlockEncoder, BlockSink, RunReader};

/// A record's partition in the high 64 bits, and its key prefix in the low 64 bits.
type Rank = u128;

/// The rank of a cursor at the end of its run. Greater than the rank of any record.
const EXHAUSTED: Rank = Rank::MAX;

/// The properties that all runs of one sorter share.
#[derive(Clone)]
pub(super) struct RunFormat {
    pub(super) codec: Codec,
    pub(super) framing: Framing,
    pub(super) order: RunOrder,
    /// Merges the combiners of equal keys.
    pub(super) aggregation: Option<Aggregation>,
}

/// A lending iterator over the records of several runs, in sorted order.
pub(super) struct RunMerger {
    format: RunFormat,
    decompressor: Decompressor,
    cursors: Vec<RunCursor>,
    /// The rank of each cursor's record. Separate from `cursors` for cache locality.
    ranks: Vec<Rank>,
    /// Cursor indexes: the overall winner, then the loser at each internal node. Cursor `i` is the leaf
    /// `cursors.len() + i`.
    tree: Vec<usize>,
    /// Whether the winner's record has been returned, so that its cursor must advance.
    is_winner_consumed: bool,
    combined_key: Vec<u8>,
    combiner: Combiner,
}

impl RunMerger {
    pub(super) fn new(
        spilled_runs: Vec<RunReader>,
        last_run: Option<MemoryRun>,
        format: RunFormat,
    ) -> Result<Self> {
        let last_run = last_run.map(|run| RunSource::Memory(Box::new(run)));
        let cursors: Vec<_> =
            spilled_runs.into_iter().map(RunSource::Spill).chain(last_run).map(RunCursor::new).collect();
        let mut merger = Self {
            decompressor: Decompressor::new(format.codec),
            format,
            ranks: vec![EXHAUSTED; cursors.len().max(1)],
            tree: vec![0; cursors.len().max(1)],
            cursors,
            is_winner_consumed: false,
            combined_key: Vec::new(),
            combiner: Combiner::default(),
        };
        for (cursor, rank) in merger.cursors.iter_mut().zip(&mut merger.ranks) {
            *rank = cursor.advance(&merger.format, &mut merger.decompressor)?;
        }
        merger.tree[0] = merger.build_subtree(1);
        Ok(merger)
    }

    /// Returns the next record and its partition.
    #[inline]
    pub(super) fn next_record(&mut self) -> Result<Option<(u32, Record<'_>)>> {
        if std::mem::take(&mut self.is_winner_consumed) {
            self.advance_winner()?;
        }
        let rank = self.ranks[self.tree[0]];
        if rank == EXHAUSTED {
            return Ok(None);
        }
        let partition = (rank >> 64) as u32;
        if self.format.aggregation.is_none() {
            self.is_winner_consumed = true;
            return Ok(Some((partition, self.winning_record())));
        }
        let first_record = self.cursors[self.tree[0]].record();
        first_record.key.clone_into(&mut self.combined_key);
        first_record.value.clone_into(&mut self.combiner.bytes);
        loop {
            self.advance_winner()?;
            let Some(aggregation) = &self.format.aggregation else { break };
            if self.ranks[self.tree[0]] != rank || self.winning_record().key != self.combined_key {
                self.combiner.flush_inputs(aggregation)?;
                break;
            }
            self.combiner.add_input(aggregation, self.cursors[self.tree[0]].record().value)?;
        }
        Ok(Some((partition, Record { key: &self.combined_key, value: &self.combiner.bytes })))
    }

    pub(super) fn write_all(mut self, encoder: &mut BlockEncoder, sink: &mut dyn BlockSink) -> Result<()> {
        while let Some((partition, record)) = self.next_record()? {
            encoder.write_record(sink, partition, record)?;
        }
        encoder.flush(sink)
    }

    #[inline]
    fn winning_record(&self) -> Record<'_> {
        self.cursors[self.tree[0]].record()
    }

    /// Stores the losers in the subtree at `node`, and returns the cursor index of its winner.
    fn build_subtree(&mut self, node: usize) -> usize {
        if let Some(cursor_index) = node.checked_sub(self.tree.len()) {
            return cursor_index;
        }
        let left = self.build_subtree(2 * node);
        let right = self.build_subtree(2 * node + 1);
        let (winner, loser) = if self.is_less(right, left) { (right, left) } else { (left, right) };
        self.tree[node] = loser;
        winner
    }

    /// Advances the winner's cursor, and updates the tree on the path from its leaf to the root.
    #[inline]
    fn advance_winner(&mut self) -> Result<()> {
        let mut winner = self.tree[0];
        self.ranks[winner] = self.cursors[winner].advance(&self.format, &mut self.decompressor)?;
        let mut node = (self.tree.len() + winner) / 2;
        while node > 0 {
            let loser = self.tree[node];
            // The comparison is unpredictable, so a branch would be mispredicted half the time.
            (winner, self.tree[node]) =
                select_unpredictable(self.is_less(loser, winner), (loser, winner), (winner, loser));
            node /= 2;
        }
        self.tree[0] = winner;
        Ok(())
    }

    /// Returns whether the record of cursor `left` sorts before the record of cursor `right`.
    #[inline]
    fn is_less(&self, left: usize, right: usize) -> bool {
        if self.ranks[left] == self.ranks[right] && self.ranks[left] != EXHAUSTED {
            let left_key = self.cursors[left].record().key;
            let right_key = self.cursors[right].record().key;
            return self.format.order.break_tie(left_key, right_key).is_lt();
        }
        self.ranks[left] < self.ranks[right]
    }
}

enum RunSource {
    Spill(RunReader),
    Memory(Box<MemoryRun>),
}

/// The current record of one run.
struct RunCursor {
    run: RunSource,
    partition: u32,
    decompressed: Vec<u8>,
    /// The position of the key in `decompressed`. The value follows it, up to `record_end`.
    key_range: Range<usize>,
    record_end: usize,
}

impl RunCursor {
    fn new(run: RunSource) -> Self {
        Self { run, partition: 0, decompressed: Vec::new(), key_range: 0..0, record_end: 0 }
    }

    #[inline]
    fn record(&self) -> Record<'_> {
        Record {
            key: &self.decompressed[self.key_range.clone()],
            value: &self.decompressed[self.key_range.end..self.record_end],
        }
    }

    /// Advances to the next record, and returns its rank.
    #[inline]
    fn advance(&mut self, format: &RunFormat, decompressor: &mut Decompressor) -> Result<Rank> {
        loop {
            let mut remaining = &self.decompressed[self.record_end..];
            if let Some(Record { key, value }) = format.framing.read_record(&mut remaining) {
                self.record_end = self.decompressed.len() - remaining.len();
                let key_end = self.record_end - value.len();
                self.key_range = key_end - key.len()..key_end;
                return Ok(Rank::from(self.partition) << 64 | Rank::from(format.order.compute_prefix(key)));
            }
            if !self.read_block(format, decompressor)? {
                return Ok(EXHAUSTED);
            }
        }
    }

    /// Appends the next block to `decompressed`. Returns false at the end of the run.
    fn read_block(&mut self, format: &RunFormat, decompressor: &mut Decompressor) -> Result<bool> {
        self.decompressed.drain(..std::mem::take(&mut self.record_end));
        let partition = match &mut self.run {
            RunSource::Spill(run) => read_spilled_block(run, decompressor, &mut self.decompressed)?,
            RunSource::Memory(run) => copy_records(run, format, &mut self.decompressed),
        };
        self.partition = partition.unwrap_or(self.partition);
        Ok(partition.is_some())
    }
}

/// Appends the next block of `run` to `output`, and returns its partition.
fn read_spilled_block(
    run: &mut RunReader,
    decompressor: &mut Decompressor,
    output: &mut Vec<u8>,
) -> Result<Option<u32>> {
    let Some(partition) = run.advance()? else {
        if output.is_empty() {
            return Ok(None);
        }
        return Err(run.to_disk_error(corrupt("a run ends with a truncated record")));
    };
    let mut block = run.block();
    if run.is_compressed {
        while decompressor.next_block(&mut block, output).map_err(|cause| run.to_disk_error(cause))? {}
    } else {
        output.extend_from_slice(block);
    }
    Ok(Some(partition))
}

/// Appends about one block of records of one partition to the empty `output`, and returns that partition.
fn copy_records(run: &mut MemoryRun, format: &RunFormat, output: &mut Vec<u8>) -> Option<u32> {
    let partition = run.peek_partition()?;
    while output.len() < format.codec.block_size()
        && run.peek_partition() == Some(partition)
        && let Some((_, record)) = run.next_record()
    {
        format.framing.write_record(output, record);
    }
    Some(partition)
}
