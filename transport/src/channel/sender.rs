//! Sends one transfer, in frames that its receiver's credit allows.

use std::io;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;

use super::file_reads;
use super::outbound::Outbound;
use super::panics::catch_panic;
use crate::body::{Body, Item};
use crate::buffer::ManagedBuffer;
use crate::context::TransportContext;
use crate::error::Cause;
use crate::protocol::MAX_FIELDS_LEN;
use crate::protocol::extension::{ExtensionMessage, ITEM_OVERHEAD, MAX_ITEM_LEN};
use crate::status::Status;

/// A large body is sent in frames of this length. Another message waits for at most one of them.
const FRAGMENT_LEN: u64 = 512 << 10;
/// This much of a file is sent after a prefetch without a residency test, which some kernels cannot answer.
const PREFETCHED_LEN: u64 = 2 << 20;
/// The text of a failure is truncated to this length.
const MAX_FAILURE_TEXT_LEN: usize = MAX_FIELDS_LEN / 16;

pub(super) struct Sender {
    transfer_id: u64,
    /// The source of further items. A sized transfer has none.
    stream: Option<Body>,
    /// The unsent part of the current item.
    item: Option<ManagedBuffer>,
    /// The current item instead, if it consists of several buffers.
    parts: Option<Vec<Bytes>>,
    /// The memory that is freed when the current item has been sent.
    owned_len: usize,
    credit: u64,
    /// The cost of the last frame. With less credit, the next item would probably have to be held.
    last_cost: u64,
    prefetch: Option<BoxFuture<'static, io::Result<()>>>,
    prefetched_len: u64,
}

pub(super) enum SendOutcome {
    /// The turn has ended, and there may be more to send.
    TurnEnded,
    Finished,
}

impl Sender {
    /// Creates the sender of `body`, which must not be empty. `is_owned` says that it shares no memory.
    pub(super) fn new_sized(transfer_id: u64, body: ManagedBuffer, is_owned: bool, credit: u64) -> Self {
        let owned_len = get_owned_len(&body, is_owned);
        Self {
            item: Some(body),
            owned_len,
            stream: None,
            ..Self::new_stream(transfer_id, Body::empty(), credit)
        }
    }

    pub(super) fn new_stream(transfer_id: u64, body: Body, credit: u64) -> Self {
        Self {
            transfer_id,
            stream: Some(body),
            item: None,
            parts: None,
            owned_len: 0,
            credit,
            last_cost: ITEM_OVERHEAD,
            prefetch: None,
            prefetched_len: 0,
        }
    }

    pub(super) fn is_stream(&self) -> bool {
        self.stream.is_some()
    }

    pub(super) fn owned_len(&self) -> usize {
        self.owned_len
    }

    pub(super) fn awaits_disk(&self) -> bool {
        self.prefetch.is_some()
    }

    pub(super) fn add_credit(&mut self, len: u64) {
        self.credit = self.credit.saturating_add(len);
    }

    /// Gives a sized transfer all the credit that it needs. Returns whether it had less.
    pub(super) fn waive_credit(&mut self) -> bool {
        let len = self.item.as_ref().map_or(0, ManagedBuffer::len);
        std::mem::replace(&mut self.credit, len) < len
    }

    /// Requires a residency test before the next frame, because pages can be evicted while a receiver is slow.
    pub(super) fn expire_residency(&mut self) {
        self.prefetched_len = 0;
    }

    /// Queues one frame on `outbound` if it can, and then the items of a stream until that is full. While it waits for credit,
    /// it is pending and `cx` is not woken.
    ///
    /// # Errors
    /// If the file of a sized transfer cannot be read. As for a body in one frame, that closes the connection, and the
    /// peer retries.
    pub(super) fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        context: &TransportContext,
        outbound: &mut Outbound,
    ) -> Poll<Result<SendOutcome, Cause>> {
        if !self.is_stream() {
            return self.poll_send_sized(cx, outbound);
        }
        let result = catch_panic(context, || self.poll_send_stream(cx, outbound));
        match ready!(result.unwrap_or_else(|status| Poll::Ready(Err(status)))) {
            Ok(outcome) => Poll::Ready(Ok(outcome)),
            Err(status) => {
                push_end(outbound, self.transfer_id, Some(&status));
                Poll::Ready(Ok(SendOutcome::Finished))
            }
        }
    }

    fn poll_send_sized(
        &mut self,
        cx: &mut Context<'_>,
        outbound: &mut Outbound,
    ) -> Poll<Result<SendOutcome, Cause>> {
        let Some(item) = &self.item else { return Poll::Ready(Ok(SendOutcome::Finished)) };
        let len = get_fragment_len(item);
        if self.credit < len {
            return Poll::Pending;
        }
        ready!(self.poll_resident(cx, len))?;
        self.push_frame(len, len, outbound);
        Poll::Ready(Ok(if self.item.is_some() { SendOutcome::TurnEnded } else { SendOutcome::Finished }))
    }

    fn poll_send_stream(
        &mut self,
        cx: &mut Context<'_>,
        outbound: &mut Outbound,
    ) -> Poll<Result<SendOutcome, Status>> {
        while let Some(stream) = &mut self.stream {
            stream.check_deadline(cx)?;
            if self.item.is_none() && self.parts.is_none() {
                if self.credit < self.last_cost {
                    return Poll::Pending;
                }
                let Some(item) = ready!(stream.poll_item(cx))? else { break };
                self.begin_item(item);
            }
            let len = match &self.item {
                Some(item) if item.len() > MAX_ITEM_LEN as u64 => FRAGMENT_LEN,
                Some(item) => item.len(),
                None => self.owned_len as u64,
            };
            if self.credit < len + ITEM_OVERHEAD {
                return Poll::Pending;
            }
            ready!(self.poll_resident(cx, len)).map_err(to_read_failure)?;
            self.push_frame(len, len + ITEM_OVERHEAD, outbound);
            if !outbound.has_capacity() {
                return Poll::Ready(Ok(SendOutcome::TurnEnded));
            }
        }
        push_end(outbound, self.transfer_id, None);
        Poll::Ready(Ok(SendOutcome::Finished))
    }

    #[inline]
    fn begin_item(&mut self, item: Item) {
        match item {
            Item::Whole(item) => {
                self.owned_len = get_owned_len(&item, item.len() <= MAX_ITEM_LEN as u64);
                // A file is never tested or read for an empty range.
                self.item = Some(if item.is_empty() { ManagedBuffer::default() } else { item });
            }
            Item::Parts(parts) => {
                self.owned_len = parts.iter().map(Bytes::len).sum();
                self.parts = Some(parts);
            }
        }
    }

    /// Waits until the next `len` bytes of the item can be queued without delaying other messages.
    #[inline]
    fn poll_resident(&mut self, cx: &mut Context<'_>, len: u64) -> Poll<Result<(), Cause>> {
        let Some(ManagedBuffer::File(segment)) = &self.item else { return Poll::Ready(Ok(())) };
        if self.prefetch.is_some() || (self.prefetched_len < len && !file_reads::is_resident(segment, len)) {
            let prefetch = self.prefetch.get_or_insert_with(|| file_reads::prefetch(segment).boxed());
            let result = ready!(prefetch.poll_unpin(cx));
            self.prefetch = None;
            result.map_err(|error| file_reads::to_disk_error(segment, error))?;
            self.prefetched_len = PREFETCHED_LEN;
        }
        Poll::Ready(Ok(()))
    }

    /// Queues the next `len` bytes of the item, for `cost` of the credit.
    #[inline]
    fn push_frame(&mut self, len: u64, cost: u64, outbound: &mut Outbound) {
        self.credit -= cost;
        self.last_cost = cost;
        let message = ExtensionMessage::Data { transfer_id: self.transfer_id, len: len as u32 };
        if let Some(parts) = self.parts.take() {
            self.owned_len = 0;
            return outbound.push_parts(&message, parts);
        }
        let fragment = match self.item.take_if(|item| item.len() == len) {
            Some(item) => {
                self.owned_len = 0;
                self.prefetched_len = 0;
                item
            }
            None => self.item.as_mut().map(|item| item.split_to(len)).unwrap_or_default(),
        };
        self.prefetched_len = self.prefetched_len.saturating_sub(len);
        outbound.push_extension(&message, fragment);
    }
}

/// The length of the next frame of a sized transfer. A short tail joins the last fragment.
fn get_fragment_len(body: &ManagedBuffer) -> u64 {
    if body.len() < FRAGMENT_LEN + FRAGMENT_LEN / 4 { body.len() } else { FRAGMENT_LEN }
}

/// The memory that `body` retains, if it `is_owned` or has no other owner.
pub(super) fn get_owned_len(body: &ManagedBuffer, is_owned: bool) -> usize {
    body.as_bytes().filter(|bytes| is_owned || bytes.is_unique()).map_or(0, |bytes| bytes.len())
}

/// Queues the end of the transfer `transfer_id`, with its `failure` if it has one.
pub(super) fn push_end(outbound: &mut Outbound, transfer_id: u64, failure: Option<&Status>) {
    let code = failure.map_or(0, |status| status.code() as u8);
    let text = truncate_failure_text(failure.map_or("", Status::message)).to_owned();
    outbound.push_extension(&ExtensionMessage::End { transfer_id, code, text }, ManagedBuffer::default());
}

pub(super) fn truncate_failure_text(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_FAILURE_TEXT_LEN)]
}

/// Converts `cause` to a status for the peer, which is not told the path.
fn to_read_failure(cause: Cause) -> Status {
    match &cause {
        Cause::Disk { error, .. } => Status::new(cause.code(), format_args!("cannot read the file: {error}")),
        _ => Status::new(cause.code(), &cause),
    }
}
