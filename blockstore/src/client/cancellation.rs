//! Frees the server's stream when a fetch is dropped or times out.
//!
//! Spark's protocol has no message that closes a stream: a server frees one when its last chunk is
//! requested, or when the connection closes. So a cancelled fetch still requests every chunk, from a
//! background task, and discards the replies. A croupier server is also sent
//! [`BlockMessage::cancel_stream`], after which those replies are empty.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use croupier_transport::{Placement, Placer, Replies, TransportClient};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use tokio::runtime::Handle;

use crate::message::{BlockMessage, CANCELLABLE_STREAM_IDS};

/// The cancellation state of one fetch attempt. Clones share it.
#[derive(Clone, Debug)]
pub(super) struct Cancellation(Arc<CancellationState>);

#[derive(Debug)]
struct CancellationState {
    /// Runs the cleanup. Captured at the start, because the drop may happen on any thread.
    runtime: Option<Handle>,
    first_event: OnceLock<FirstEvent>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FirstEvent {
    /// A body began to arrive, which proves that the chunk requests were sent.
    BodyStarted,
    Cancelled,
}

impl Cancellation {
    pub(super) fn new() -> Self {
        Self(Arc::new(CancellationState {
            runtime: Handle::try_current().ok(),
            first_event: OnceLock::new(),
        }))
    }

    /// Whether the fetch was cancelled before its first body.
    pub(super) fn is_cancelled(&self) -> bool {
        self.0.first_event.get() == Some(&FirstEvent::Cancelled)
    }

    /// Wraps `placer` so that it is never called for a fetch that was cancelled before its first body.
    pub(super) fn wrap_placer<P: Placer>(&self, placer: P) -> impl Placer + use<P> {
        let cancellation = self.clone();
        move |index, len| match cancellation.record_event(FirstEvent::BodyStarted) {
            FirstEvent::BodyStarted => placer.place(index, len),
            FirstEvent::Cancelled => Placement::Discard,
        }
    }

    /// Wraps `future` so that dropping it cancels the fetch and completes `future` in the background.
    pub(super) fn complete_on_drop<T: 'static>(&self, future: BoxFuture<'static, T>) -> CompleteOnDrop<T> {
        CompleteOnDrop { future: Some(future), cancellation: self.clone() }
    }

    /// Cancels stream `stream_id`, whose chunk requests have been queued on `connection`.
    pub(super) fn cancel_requests(&self, connection: TransportClient, stream_id: i64, replies: Replies) {
        // The transport does not send a queued request whose `Replies` has been dropped, so they are kept
        // until the first reply. Otherwise they are dropped now, which frees a partly received body.
        let is_possibly_unsent = self.record_event(FirstEvent::Cancelled) == FirstEvent::Cancelled;
        let unsent_replies = is_possibly_unsent.then_some(replies);
        self.spawn_cleanup(async move {
            send_cancel_message(&connection, stream_id).await;
            if let Some(mut replies) = unsent_replies {
                replies.next().await;
            }
        });
    }

    /// Records `event` if it is the first, and returns the first.
    fn record_event(&self, event: FirstEvent) -> FirstEvent {
        *self.0.first_event.get_or_init(|| event)
    }

    fn spawn_cleanup(&self, cleanup: impl Future<Output = ()> + Send + 'static) {
        if let Some(runtime) = &self.0.runtime {
            runtime.spawn(cleanup);
        }
    }
}

/// Tells the server to send no more bodies for stream `stream_id`, if it supports that message.
pub(super) async fn send_cancel_message(connection: &TransportClient, stream_id: i64) {
    if CANCELLABLE_STREAM_IDS.contains(&stream_id) {
        // This fails only if the connection has closed, which frees the stream too.
        let _ = connection.send_one_way(BlockMessage::cancel_stream(stream_id).encode()).await;
    }
}

/// See [`Cancellation::complete_on_drop`].
pub(super) struct CompleteOnDrop<T: 'static> {
    /// `None` once it has completed.
    future: Option<BoxFuture<'static, T>>,
    cancellation: Cancellation,
}

impl<T> Future for CompleteOnDrop<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let future = self.future.as_mut().expect("a future is not polled after it has completed");
        let output = ready!(future.poll_unpin(cx));
        self.future = None;
        Poll::Ready(output)
    }
}

impl<T> Drop for CompleteOnDrop<T> {
    fn drop(&mut self) {
        if let Some(future) = self.future.take() {
            self.cancellation.record_event(FirstEvent::Cancelled);
            self.cancellation.spawn_cleanup(future.map(drop));
        }
    }
}
