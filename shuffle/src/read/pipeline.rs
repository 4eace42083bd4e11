//! The synchronous work of a reader: decompressing, sorting, and decoding batches.

use std::collections::VecDeque;
use std::sync::Arc;

use super::context::ReduceTask;
use super::pieces::{NextPiece, PieceReader};
use super::plan::ReadPlan;
use super::sorted::{PieceSorter, SortedPieces};
use crate::error::Result;
use crate::records::Piece;

/// Converts pieces into the batches of a format.
pub(crate) trait BatchDecoder<B>: Send {
    /// Decodes `piece`, and appends any completed batches to `output`.
    fn decode_piece(&mut self, piece: Piece, output: &mut VecDeque<B>) -> Result<()>;

    /// Appends the next batch to `output` if it needs no further piece, and returns whether it did. Called
    /// until it returns `false` before each piece, since all batches of a piece may not fit in memory.
    fn decode_buffered(&mut self, _output: &mut VecDeque<B>) -> Result<bool> {
        Ok(false)
    }

    /// Appends any buffered batches to `output`. Called once, after the last piece.
    fn finish(&mut self, _output: &mut VecDeque<B>) -> Result<()> {
        Ok(())
    }

    fn metrics(&self) -> DecoderMetrics {
        DecoderMetrics::default()
    }
}

/// Zero for a decoder whose batches are about as small as its pieces.
#[derive(Clone, Copy, Default)]
pub(crate) struct DecoderMetrics {
    /// The total size of the batches so far.
    pub(crate) output_bytes: u64,
    pub(crate) peak_memory: u64,
}

/// A stateless decoder that converts each piece into one batch.
pub(crate) struct PieceDecoder<B>(pub(crate) fn(Piece) -> Result<B>);

impl<B> BatchDecoder<B> for PieceDecoder<B> {
    fn decode_piece(&mut self, piece: Piece, output: &mut VecDeque<B>) -> Result<()> {
        output.push_back(self.0(piece)?);
        Ok(())
    }
}

/// The result of [`Pipeline::advance`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    /// The pipeline can advance again.
    Runnable,
    /// The caller must await [`Pipeline::wait_for_input`].
    NeedsInput,
    Finished,
}

pub(super) struct Pipeline<B> {
    task: Arc<ReduceTask>,
    /// `None` after the last block.
    input: Option<PieceReader>,
    /// Created with the first piece, so that a reader that has no input yet reserves no memory.
    sorter: Option<PieceSorter>,
    /// Replaces `sorter` after the last block.
    sorted_pieces: Option<SortedPieces>,
    decoder: Box<dyn BatchDecoder<B>>,
}

impl<B> Pipeline<B> {
    pub(super) fn new(
        task: Arc<ReduceTask>,
        plan: ReadPlan,
        decoder: Box<dyn BatchDecoder<B>>,
    ) -> Result<Self> {
        let input = Some(PieceReader::new(task.clone(), plan)?);
        Ok(Self { task, input, sorter: None, sorted_pieces: None, decoder })
    }

    /// Processes one piece, and appends any completed batches to `output`.
    pub(super) fn advance(&mut self, output: &mut VecDeque<B>) -> Result<Progress> {
        let previous_peak = self.decoder.metrics().peak_memory;
        let progress = self.process_input(output);
        let peak = self.decoder.metrics().peak_memory;
        if peak > previous_peak {
            self.task.metrics.lock().memory.peak = peak;
        }
        progress
    }

    /// Returns the total size of the batches so far, if the decoder measures it.
    pub(super) fn output_bytes(&self) -> u64 {
        self.decoder.metrics().output_bytes
    }

    fn process_input(&mut self, output: &mut VecDeque<B>) -> Result<Progress> {
        if self.decoder.decode_buffered(output)? {
            return Ok(Progress::Runnable);
        }
        let Some(input) = &mut self.input else { return self.decode_sorted_piece(output) };
        match input.try_next_piece()? {
            NextPiece::Ready(piece) => self.process_piece(piece, output)?,
            NextPiece::NeedsInput => return Ok(Progress::NeedsInput),
            NextPiece::End => {
                self.input = None;
                self.sorted_pieces =
                    self.sorter.take().map(|sorter| sorter.into_sorted(&self.task)).transpose()?;
            }
        }
        Ok(Progress::Runnable)
    }

    /// Waits until [`Self::advance`] can make progress.
    pub(super) async fn wait_for_input(&mut self) -> Result<()> {
        match &mut self.input {
            Some(input) => input.wait_for_input().await,
            None => Ok(()),
        }
    }

    fn process_piece(&mut self, piece: Piece, output: &mut VecDeque<B>) -> Result<()> {
        if self.sorter.is_none()
            && let Some(options) = self.task.context.dependency.reduce_sort_options()
        {
            self.sorter = Some(PieceSorter::new(&self.task, options, piece.block)?);
        }
        match &mut self.sorter {
            Some(sorter) => sorter.insert_piece(&self.task, &piece),
            None => self.decoder.decode_piece(piece, output),
        }
    }

    fn decode_sorted_piece(&mut self, output: &mut VecDeque<B>) -> Result<Progress> {
        if let Some(sorted_pieces) = &mut self.sorted_pieces
            && let Some(piece) = sorted_pieces.next_piece()?
        {
            self.decoder.decode_piece(piece, output)?;
            return Ok(Progress::Runnable);
        }
        self.decoder.finish(output)?;
        Ok(Progress::Finished)
    }
}
