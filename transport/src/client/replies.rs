use std::collections::BTreeMap;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, Stream};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::Sleep;

use super::fetch_flow::{FetchFlow, FetchResult, ReplySender};
use super::request::{FetchKind, RequestKind};
use super::shared::ConnectionShared;
use crate::buffer::{ManagedBuffer, Placer};
use crate::disk::DiskError;
use crate::error::{Cause, TransportError};
use crate::protocol::extension::MAX_FETCH_COUNT;

/// Yielded memory is reported to the connection in steps of this length, and before each wait.
const REPORT_LEN: usize = 256 << 10;

type PositionedBody = (usize, Result<ManagedBuffer, Cause>);

/// The bodies that one fetch requested, each with its position in the fetch's list. Chunks are yielded in order of
/// arrival, and streams in order of position.
///
/// Every position is yielded exactly once, if necessary with the error that ended the connection.
/// Polling is cancel-safe.
#[must_use = "dropping the replies cancels them"]
pub struct Replies {
    shared: Arc<ConnectionShared>,
    results: mpsc::UnboundedReceiver<FetchResult>,
    /// `None` if the fetch was never queued, or has been cancelled.
    flow: Option<Arc<FetchFlow>>,
    /// The memory of yielded bodies that `flow` still counts.
    unreported_len: usize,
    count: usize,
    /// Every position before this one has been yielded.
    first_missing: usize,
    is_yielded: Vec<bool>,
    /// For streams, the results that have arrived before an earlier position's.
    early_results: Option<BTreeMap<usize, FetchResult>>,
    /// The read of a spilled body. The mutex only makes this type `Sync`.
    load: Option<Mutex<BoxFuture<'static, PositionedBody>>>,
    deadline: Option<(Duration, Pin<Box<Sleep>>)>,
    /// The result of every position that receives no response.
    failure: Option<Cause>,
}

impl Replies {
    /// Queues the fetch `kind` on the connection of `shared`.
    pub(super) fn start(
        shared: Arc<ConnectionShared>,
        kind: FetchKind,
        placer: Box<dyn Placer>,
        timeout: Option<Duration>,
    ) -> Self {
        let (count, early_results) = match &kind {
            FetchKind::Chunks { indexes, .. } => (indexes.len(), None),
            FetchKind::Streams(names) => (names.len(), Some(BTreeMap::new())),
        };
        let (sender, results) = mpsc::unbounded_channel();
        let mut flow = None;
        if (1..=MAX_FETCH_COUNT).contains(&count) {
            let context = shared.context.clone();
            shared.mailbox.push(|request_id| {
                let controls = shared.mailbox.controls().clone();
                let new_flow = FetchFlow::new(request_id, controls, context.config().max_unread_len);
                let flow = flow.insert(Arc::new(new_flow)).clone();
                RequestKind::Fetch(kind, ReplySender::new(context, placer, sender, flow))
            });
        }
        Self {
            shared,
            results,
            flow,
            unreported_len: 0,
            count,
            first_missing: 0,
            is_yielded: Vec::new(),
            early_results,
            load: None,
            deadline: timeout.map(|timeout| (timeout, Box::pin(tokio::time::sleep(timeout)))),
            failure: (count > MAX_FETCH_COUNT).then_some(Cause::TooMany { count, limit: MAX_FETCH_COUNT }),
        }
    }

    pub(super) async fn into_first(mut self) -> Result<ManagedBuffer, TransportError> {
        let (_, body) = poll_fn(|cx| self.poll_body(cx)).await;
        body.map_err(|cause| cause.with_peer(&self.shared.peer))
    }

    fn poll_body(&mut self, cx: &mut Context<'_>) -> Poll<PositionedBody> {
        let (position, body) = loop {
            if let Some(load) = &mut self.load {
                let loaded = ready!(load.get_mut().poll_unpin(cx));
                self.load = None;
                break loaded;
            }
            let Poll::Ready(result) = self.poll_result(cx) else {
                self.report_read();
                ready!(self.poll_deadline(cx));
                continue;
            };
            self.unreported_len += result.get_memory_len();
            match result.body {
                Ok(body) if result.is_spilled => {
                    self.load = Some(load_spilled(result.position, body).boxed().into())
                }
                body => break (result.position, body),
            }
        };
        if self.unreported_len >= REPORT_LEN {
            self.report_read();
        }
        self.mark_yielded(position);
        Poll::Ready((position, body))
    }

    fn poll_result(&mut self, cx: &mut Context<'_>) -> Poll<FetchResult> {
        loop {
            if let Some(result) =
                self.early_results.as_mut().and_then(|early| early.remove(&self.first_missing))
            {
                return Poll::Ready(result);
            }
            let Some(result) = ready!(self.results.poll_recv(cx)) else {
                let cause = self.failure.clone().unwrap_or_else(|| self.shared.get_close_cause());
                return Poll::Ready(FetchResult {
                    position: self.first_missing,
                    body: Err(cause),
                    is_spilled: false,
                });
            };
            match &mut self.early_results {
                Some(early) if result.position != self.first_missing => early.insert(result.position, result),
                _ => return Poll::Ready(result),
            };
        }
    }

    /// Cancels the fetch when its deadline expires. The bodies that have arrived are still yielded.
    fn poll_deadline(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some((timeout, sleep)) = &mut self.deadline else { return Poll::Pending };
        ready!(sleep.poll_unpin(cx));
        self.failure = Some(Cause::DeadlineExceeded(*timeout));
        self.deadline = None;
        self.cancel();
        Poll::Ready(())
    }

    fn report_read(&mut self) {
        if let Some(flow) = &self.flow
            && self.unreported_len > 0
        {
            flow.record_read(std::mem::take(&mut self.unreported_len));
        }
    }

    fn mark_yielded(&mut self, position: usize) {
        if self.is_yielded.len() <= position {
            self.is_yielded.resize(position + 1, false);
        }
        self.is_yielded[position] = true;
        while self.is_yielded.get(self.first_missing) == Some(&true) {
            self.first_missing += 1;
        }
    }

    fn cancel(&mut self) {
        self.results.close();
        if let Some(flow) = self.flow.take() {
            flow.cancel();
        }
    }
}

async fn load_spilled(position: usize, body: ManagedBuffer) -> PositionedBody {
    let ManagedBuffer::File(segment) = body else { return (position, Ok(body)) };
    let file = segment.file().clone();
    let result = segment.load().await.map_err(DiskError::wrap("read", file.path()));
    (position, result.map(ManagedBuffer::from).map_err(Cause::from))
}

impl Stream for Replies {
    type Item = (usize, Result<ManagedBuffer, TransportError>);

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.first_missing >= self.count {
            return Poll::Ready(None);
        }
        let (position, body) = ready!(self.poll_body(cx));
        Poll::Ready(Some((position, body.map_err(|cause| cause.with_peer(&self.shared.peer)))))
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        if self.first_missing < self.count {
            self.cancel();
        }
    }
}

impl fmt::Debug for Replies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replies")
            .field("peer", &self.shared.peer)
            .field("count", &self.count)
            .finish_non_exhaustive()
    }
}
