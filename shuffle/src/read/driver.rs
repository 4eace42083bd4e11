//! Running a [`Pipeline`] without blocking the async runtime.
//!
//! A blocking thread is used only while there is input to decode, never while a block is awaited. Readers
//! therefore cannot starve the fetches that they wait for, and a reader that is not polled holds no thread.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::executor::block_on;
use futures::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::task::{JoinError, JoinHandle};

use super::pipeline::{Pipeline, Progress};
use crate::error::{Result, ShuffleError};

/// Switching threads costs about as much as decoding one batch, so a decode task decodes several.
const BATCHES_PER_DECODE_TASK: usize = 16;
/// A decode task that has a batch returns after this time.
const MAX_DECODE_DELAY: Duration = Duration::from_millis(1);
/// A decode task returns once its batches have this size, since they wait outside the memory pool.
const MAX_DECODED_BYTES: u64 = 2 << 20;

pub(super) struct Driver<B> {
    runtime: Handle,
    /// Decoded batches. They are delivered before an error in `state`.
    batches: VecDeque<B>,
    state: State<B>,
    /// Whether polling decodes on the calling thread.
    pub(super) decodes_inline: bool,
}

/// ```text
/// AwaitingInput ──▶ Runnable ──▶ Decoding ──▶ AwaitingInput, Runnable, Failed or Finished
///       └──▶ Failed ──▶ Finished
/// ```
///
/// A driver that decodes on the calling thread skips `Decoding`.
#[derive(Default)]
enum State<B> {
    AwaitingInput(BoxFuture<'static, Result<Box<Pipeline<B>>>>),
    Runnable(Box<Pipeline<B>>),
    Decoding(JoinHandle<DecodeResult<B>>),
    Failed(ShuffleError),
    #[default]
    Finished,
}

struct DecodeResult<B> {
    batches: VecDeque<B>,
    next_state: State<B>,
}

impl<B: Send + 'static> Driver<B> {
    /// Creates a driver that awaits `create_pipeline` when it is first polled.
    pub(super) fn new(
        runtime: Handle,
        create_pipeline: impl Future<Output = Result<Pipeline<B>>> + Send + 'static,
    ) -> Self {
        let first_input = async { wait_for_input(Box::new(create_pipeline.await?)).await };
        let state = State::AwaitingInput(first_input.boxed());
        Self { runtime, batches: VecDeque::new(), state, decodes_inline: false }
    }

    pub(super) fn poll_next_batch(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<B>>> {
        if self.decodes_inline {
            return self.poll_inline(cx);
        }
        loop {
            // Starting the next task first lets it run while the caller consumes `batches`.
            self.try_spawn_decode_task(cx);
            if let Some(batch) = self.batches.pop_front() {
                return Poll::Ready(Some(Ok(batch)));
            }
            match &mut self.state {
                State::AwaitingInput(_) => return Poll::Pending,
                State::Decoding(task) => {
                    let result = ready!(task.poll_unpin(cx));
                    self.complete_decode_task(result);
                }
                _ => return Poll::Ready(self.take_error().map(Err)),
            }
        }
    }

    pub(super) fn next_batch_blocking(&mut self) -> Option<Result<B>> {
        loop {
            // Decoding stays outside `block_on`, which panics if the caller's aggregator nests another.
            block_on(std::future::poll_fn(|cx| self.poll_runnable(cx)));
            if let ControlFlow::Break(item) = self.advance_inline() {
                return item;
            }
        }
    }

    fn poll_inline(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<B>>> {
        loop {
            ready!(self.poll_runnable(cx));
            if let ControlFlow::Break(item) = self.advance_inline() {
                return Poll::Ready(item);
            }
        }
    }

    /// Waits for input or for a decode task, unless a batch is available.
    fn poll_runnable(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match &mut self.state {
            _ if !self.batches.is_empty() => {}
            State::AwaitingInput(input) => self.state = ready!(input.poll_unpin(cx)).into(),
            State::Decoding(task) => {
                let result = ready!(task.poll_unpin(cx));
                self.complete_decode_task(result);
            }
            _ => {}
        }
        Poll::Ready(())
    }

    /// Breaks with the stream's next item if it is available. Otherwise decodes on the calling thread.
    fn advance_inline(&mut self) -> ControlFlow<Option<Result<B>>> {
        if let Some(batch) = self.batches.pop_front() {
            return ControlFlow::Break(Some(Ok(batch)));
        }
        self.state = match std::mem::take(&mut self.state) {
            State::Runnable(pipeline) => decode_batches(pipeline, &mut self.batches, 1),
            State::Failed(error) => return ControlFlow::Break(Some(Err(error))),
            State::Finished => return ControlFlow::Break(None),
            waiting => waiting,
        };
        ControlFlow::Continue(())
    }

    /// Spawns a decode task if the pipeline has input. Otherwise `cx` is woken when input arrives.
    fn try_spawn_decode_task(&mut self, cx: &mut Context<'_>) {
        if let State::AwaitingInput(input) = &mut self.state
            && let Poll::Ready(result) = input.poll_unpin(cx)
        {
            self.state = result.into();
        }
        self.state = match std::mem::take(&mut self.state) {
            State::Runnable(pipeline) => State::Decoding(self.runtime.spawn_blocking(|| {
                let mut batches = VecDeque::new();
                let next_state = decode_batches(pipeline, &mut batches, BATCHES_PER_DECODE_TASK);
                DecodeResult { batches, next_state }
            })),
            state => state,
        };
    }

    /// Stores the result of a decode task, or resumes its panic.
    fn complete_decode_task(&mut self, result: Result<DecodeResult<B>, JoinError>) {
        match result {
            Ok(DecodeResult { batches, next_state }) => {
                self.batches.extend(batches);
                self.state = next_state;
            }
            Err(error) => {
                self.state = State::Failed(ShuffleError::Cancelled);
                if let Ok(payload) = error.try_into_panic() {
                    std::panic::resume_unwind(payload);
                }
            }
        }
    }

    fn take_error(&mut self) -> Option<ShuffleError> {
        match std::mem::take(&mut self.state) {
            State::Failed(error) => Some(error),
            _ => None,
        }
    }
}

impl<B> From<Result<Box<Pipeline<B>>>> for State<B> {
    fn from(result: Result<Box<Pipeline<B>>>) -> Self {
        result.map_or_else(Self::Failed, Self::Runnable)
    }
}

/// Advances `pipeline` until `batches` has `target_count` batches or the pipeline stops, and returns the next
/// state. A pipeline that fails or finishes is dropped here, which frees its memory and spills.
fn decode_batches<B: Send + 'static>(
    mut pipeline: Box<Pipeline<B>>,
    batches: &mut VecDeque<B>,
    target_count: usize,
) -> State<B> {
    let start_time = Instant::now();
    let max_output_bytes = pipeline.output_bytes() + MAX_DECODED_BYTES;
    while batches.is_empty()
        || (batches.len() < target_count
            && pipeline.output_bytes() < max_output_bytes
            && start_time.elapsed() < MAX_DECODE_DELAY)
    {
        match pipeline.advance(batches) {
            Ok(Progress::Runnable) => {}
            Ok(Progress::NeedsInput) => return State::AwaitingInput(wait_for_input(pipeline).boxed()),
            Ok(Progress::Finished) => return State::Finished,
            Err(error) => return State::Failed(error),
        }
    }
    State::Runnable(pipeline)
}

async fn wait_for_input<B>(mut pipeline: Box<Pipeline<B>>) -> Result<Box<Pipeline<B>>> {
    pipeline.wait_for_input().await?;
    Ok(pipeline)
}
