//! The first stage of a reader: from fetched blocks to verified, decompressed pieces.

use std::io;
use std::sync::Arc;

use futures::{FutureExt, TryStreamExt};

use super::block::BlockDecoder;
use super::context::ReduceTask;
use super::plan::ReadPlan;
use crate::codec::Decompressor;
use crate::error::Result;
use crate::fetch::{FetchedBlock, ShuffleBlockFetcher};
use crate::records::{Framing, Piece};

/// The result of requesting a piece without waiting.
pub(super) enum NextPiece {
    Ready(Piece),
    /// The caller must await [`PieceReader::wait_for_input`].
    NeedsInput,
    End,
}

pub(super) struct PieceReader {
    task: Arc<ReduceTask>,
    plan: ReadPlan,
    fetcher: ShuffleBlockFetcher,
    current_block: BlockState,
    decompressor: Decompressor,
}

/// The state of the current block.
///
/// ```text
/// Awaited ──▶ Fetched ──▶ Decoding ──▶ Awaited
///    │           └───────────┴──▶ Corrupt ──▶ Awaited, if the fetcher retries it
///    └──▶ EndOfInput
/// ```
#[derive(Default)]
enum BlockState {
    #[default]
    Awaited,
    Fetched(FetchedBlock),
    /// Holding the block keeps it counted against the fetcher's limits while it is decoded.
    Decoding(BlockDecoder, FetchedBlock),
    Corrupt {
        block: FetchedBlock,
        error: io::Error,
        has_delivered_records: bool,
    },
    EndOfInput,
}

impl PieceReader {
    pub(super) fn new(task: Arc<ReduceTask>, plan: ReadPlan) -> Result<Self> {
        let context = &task.context;
        plan.validate(context)?;
        let fetch_context = if task.resources.reserves_fetched_blocks {
            &context.fetch_context.with_memory_pool(task.resources.memory_pool.clone())
        } else {
            &context.fetch_context
        };
        // Encrypted streams cannot be concatenated.
        let fetcher = if task.resources.encryption_key.is_none() {
            fetch_context.fetch_ranges(plan.to_requests())
        } else {
            fetch_context.fetch(plan.to_requests())
        };
        let decompressor = Decompressor::new(task.resources.codec);
        Ok(Self { task, plan, fetcher, current_block: BlockState::Awaited, decompressor })
    }

    /// Returns the next piece if its block has arrived. Uses the CPU and may read files, but does not wait
    /// for the fetcher.
    pub(super) fn try_next_piece(&mut self) -> Result<NextPiece> {
        let result = self.decode_next_piece();
        let mut metrics = self.task.metrics.lock();
        metrics.fetch = self.fetcher.metrics();
        if let Ok(NextPiece::Ready(piece)) = &result {
            metrics.records += piece.record_count as u64;
        }
        result
    }

    /// Waits until [`Self::try_next_piece`] can make progress. Does no decoding.
    pub(super) async fn wait_for_input(&mut self) -> Result<()> {
        let result = self.fetch_next_block().await;
        self.task.metrics.lock().fetch = self.fetcher.metrics();
        result
    }

    async fn fetch_next_block(&mut self) -> Result<()> {
        loop {
            self.current_block = match std::mem::take(&mut self.current_block) {
                BlockState::Awaited => self.fetcher.try_next().await?.into(),
                BlockState::Corrupt { block, error, has_delivered_records } => {
                    self.fetcher.corrupt(block, error, has_delivered_records).await?;
                    BlockState::Awaited
                }
                available => {
                    self.current_block = available;
                    return Ok(());
                }
            };
        }
    }

    fn decode_next_piece(&mut self) -> Result<NextPiece> {
        loop {
            self.task.resources.check_cancellation()?;
            match std::mem::take(&mut self.current_block) {
                // Polling the fetcher is cancel-safe, and `wait_for_input` registers the real waker.
                BlockState::Awaited => match self.fetcher.try_next().now_or_never() {
                    Some(block) => self.current_block = block?.into(),
                    None => return Ok(NextPiece::NeedsInput),
                },
                BlockState::Fetched(block) => self.current_block = self.open_block(block),
                BlockState::Decoding(decoder, block) => {
                    if let Some(piece) = self.decode_block(decoder, block) {
                        return Ok(NextPiece::Ready(piece));
                    }
                }
                corrupt @ BlockState::Corrupt { .. } => {
                    self.current_block = corrupt;
                    return Ok(NextPiece::NeedsInput);
                }
                BlockState::EndOfInput => return Ok(NextPiece::End),
            }
        }
    }

    fn open_block(&self, block: FetchedBlock) -> BlockState {
        match BlockDecoder::open(&self.task, &block, self.plan.find_blocks(block.id())) {
            Ok(decoder) => BlockState::Decoding(decoder, block),
            Err(error) => BlockState::Corrupt { block, error, has_delivered_records: false },
        }
    }

    /// Decodes one piece of `block`, and sets the next state. Returns `None` if the block is corrupt, or if
    /// the format has records and the piece has none.
    fn decode_block(&mut self, mut decoder: BlockDecoder, block: FetchedBlock) -> Option<Piece> {
        match decoder.next_piece(&mut self.decompressor) {
            Ok(piece) => {
                if !piece.ends_block || decoder.start_next_partition() {
                    self.current_block = BlockState::Decoding(decoder, block);
                }
                let is_unframed = self.task.context.dependency.framing == Framing::None;
                (piece.record_count > 0 || is_unframed).then_some(piece)
            }
            Err(error) => {
                // The decompressor may be in the middle of a frame.
                self.decompressor = Decompressor::new(self.task.resources.codec);
                let has_delivered_records = decoder.has_delivered_records;
                self.current_block = BlockState::Corrupt { block, error, has_delivered_records };
                None
            }
        }
    }
}

impl From<Option<FetchedBlock>> for BlockState {
    fn from(block: Option<FetchedBlock>) -> Self {
        block.map_or(Self::EndOfInput, Self::Fetched)
    }
}
