//! The loop of a connection's task, its timeouts and its shutdown.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::task::coop::has_budget_remaining;
use tokio::time::{Instant, Interval, MissedTickBehavior};
use tracing::Instrument;
use tracing::field::display;

use super::dispatch::Dispatcher;
use super::inbound::Inbound;
use super::limits::PENDING_REQUEST_LEN;
use super::memory::ConnectionMemory;
use super::reader::{FrameReader, ReadOutcome};
use super::requester::Requester;
use super::state::{ConnectionState, QuietTimer};
use super::timeouts::{Activity, TimeoutStatus, Timeouts};
use crate::bootstrap::Handshake;
use crate::budget::MemoryAccount;
use crate::client::{ConnectionShared, Mailbox, TransportClient};
use crate::context::TransportContext;
use crate::drain::DrainTimeouts;
use crate::error::Cause;
use crate::handler::RpcHandler;
use crate::peer_text::PeerText;
use crate::protocol::extension::ExtensionMessage;
use crate::socket::Socket;
use crate::task_signal::TaskSignal;

/// The task yields after it has transferred this many bytes.
const MAX_BYTES_PER_POLL: u64 = 512 << 10;
/// The task yields after this many iterations of reading and writing.
const MAX_ITERATIONS_PER_POLL: usize = 16;
/// How long a closing connection waits for the peer to close its side.
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);

/// Creates the handler of a new connection, given the client that sends requests over that connection.
pub(crate) type HandlerFactory = dyn Fn(&TransportClient) -> Box<dyn RpcHandler> + Send + Sync;

pub(crate) struct Channel {
    shared: Arc<ConnectionShared>,
    state: ConnectionState,
    socket: Socket,
    signal: Arc<TaskSignal>,
    reader: FrameReader,
    dispatcher: Dispatcher,
    memory: ConnectionMemory,
    timeouts: Timeouts,
    timeout_checks: Interval,
    opened_at: Instant,
}

/// When a connection's task needs its next poll.
enum NextPoll {
    WhenWoken,
    /// After the callers that it has just woken, so that their next requests share one write.
    AfterCallers,
    /// After the runtime has polled other sockets.
    AfterYield,
}

enum PollOutcome {
    /// There is more work, which continues after other tasks have run.
    Yield,
    Finished,
}

impl Channel {
    pub(crate) fn new(
        context: &TransportContext,
        handshake: Handshake,
        account: MemoryAccount,
        create_handler: &HandlerFactory,
    ) -> (Self, TransportClient) {
        let Handshake { socket, peer, identity, .. } = handshake;
        let signal = Arc::<TaskSignal>::default();
        let shared = Arc::new(ConnectionShared {
            context: context.clone(),
            peer,
            identity,
            account: account.clone(),
            mailbox: Mailbox::new(signal.clone(), context.config().protocol_extensions),
            is_stale: false.into(),
            close_cause: OnceLock::new(),
        });
        let client = TransportClient::new(shared.clone());
        let is_zero_copy = socket.is_zero_copy(context.config());
        let opened_at = Instant::now();
        let timeouts = Timeouts::new(context.config(), opened_at);
        let interval = timeouts.check_interval();
        let mut timeout_checks = tokio::time::interval_at(opened_at + interval, interval);
        timeout_checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let dispatcher = Dispatcher::new(&shared, create_handler(&client), &signal, is_zero_copy);
        context.counters().connections_active.add(1);
        let channel = Self {
            shared,
            state: ConnectionState::Open,
            socket,
            signal,
            reader: FrameReader::new(Inbound::new(context.clone(), is_zero_copy)),
            dispatcher,
            memory: ConnectionMemory::new(context.clone(), &account, opened_at),
            timeouts,
            timeout_checks,
            opened_at,
        };
        (channel, client)
    }

    /// Runs the connection until it closes. It starts to drain when `drain` completes.
    pub(crate) async fn run(&mut self, drain: impl Future<Output = DrainTimeouts>) {
        let span = tracing::warn_span!("connection", peer = %self.shared.peer);
        async move {
            let mut drain = pin!(drain);
            loop {
                match poll_fn(|cx| self.poll_connection(cx, drain.as_mut())).await {
                    // Unlike an immediate wake-up, this lets the runtime poll other sockets first.
                    Ok(PollOutcome::Yield) => tokio::task::yield_now().await,
                    Ok(PollOutcome::Finished) => return self.close().await,
                    Err(cause) => {
                        log_failure(
                            &self.shared.context,
                            &cause,
                            self.shared.account.get_application().as_deref(),
                        );
                        self.shared.close_cause.get_or_init(|| cause);
                        return;
                    }
                }
            }
        }
        .instrument(span)
        .await;
    }

    fn poll_connection(
        &mut self,
        cx: &mut Context<'_>,
        drain: Pin<&mut impl Future<Output = DrainTimeouts>>,
    ) -> Poll<Result<PollOutcome, Cause>> {
        if matches!(self.state, ConnectionState::Open)
            && let Poll::Ready(timeouts) = drain.poll(cx)
        {
            let unused_since = (self.reader.inbound.read_bytes() == 0).then_some(self.opened_at);
            self.state = ConnectionState::Draining(QuietTimer::new(timeouts, unused_since));
        }
        self.apply_memory_limits();
        let mut next_poll = self.poll_transfers(cx)?;
        if self.dispatcher.output.is_empty() {
            self.dispatcher.responder.notify_if_idle();
        }
        self.release_buffers();
        // After reading, so that a request that has already arrived resets the idle timeout.
        while self.timeout_checks.poll_tick(cx).is_ready() {
            if self.check_timeouts()? {
                return Poll::Ready(Ok(PollOutcome::Finished));
            }
            // The check may have queued frames.
            next_poll = NextPoll::AfterYield;
        }
        match next_poll {
            NextPoll::AfterYield => return Poll::Ready(Ok(PollOutcome::Yield)),
            NextPoll::AfterCallers => cx.waker().wake_by_ref(),
            NextPoll::WhenWoken if self.is_finished(cx) => return Poll::Ready(Ok(PollOutcome::Finished)),
            NextPoll::WhenWoken => {}
        }
        Poll::Pending
    }

    /// Reads, handles and writes, up to the limits of one poll.
    fn poll_transfers(&mut self, cx: &mut Context<'_>) -> Result<NextPoll, Cause> {
        let initial_bytes = self.transferred_bytes();
        let mut next_poll = NextPoll::AfterYield;
        for _ in 0..MAX_ITERATIONS_PER_POLL {
            self.signal.mark_running();
            let has_progressed = self.poll_round(cx)?;
            if !has_budget_remaining() || self.transferred_bytes() - initial_bytes >= MAX_BYTES_PER_POLL {
                break;
            }
            if std::mem::take(&mut self.dispatcher.completed_call_count) > 1 {
                next_poll = NextPoll::AfterCallers;
                break;
            }
            if !has_progressed && self.signal.try_sleep(cx.waker()) {
                next_poll = NextPoll::WhenWoken;
                break;
            }
        }
        if self.transferred_bytes() > initial_bytes
            && let ConnectionState::Draining(timer) = &mut self.state
        {
            timer.restart();
        }
        Ok(next_poll)
    }

    /// Reads once, handles what it can, and writes. Returns whether it progressed.
    fn poll_round(&mut self, cx: &mut Context<'_>) -> Result<bool, Cause> {
        self.read_mailbox();
        let mut has_progressed = self.poll_inbound(cx)?;
        has_progressed |= self.dispatcher.poll_receivers(cx);
        let Dispatcher { responder, requester, streams, output, is_pinged, .. } = &mut self.dispatcher;
        // Transfers go last, and get their turn even if the other messages fill the queue.
        let had_capacity = output.outbound.has_capacity();
        if had_capacity && std::mem::take(is_pinged) {
            output.send_control(&ExtensionMessage::Pong);
        }
        has_progressed |= requester.send_requests(output, streams.response_count());
        has_progressed |= responder.send_completions(output)?;
        if responder.has_backlog() && self.memory.poll_response_capacity(cx).is_ready() {
            has_progressed |= responder.start_requests(output)?;
        }
        responder.end_round();
        if self.reader.is_blocked() {
            output.senders.waive_response_credit();
        }
        if had_capacity {
            has_progressed |= output.senders.send_frames(&mut output.outbound)?;
        }
        Ok(output.outbound.poll_write(cx, &mut self.socket)? || has_progressed)
    }

    fn read_mailbox(&mut self) {
        let Dispatcher { requester, sized, output, .. } = &mut self.dispatcher;
        let activity = requester.read_mailbox(&self.shared.mailbox, output);
        if activity.has_cancelled {
            sized.stop_cancelled(output);
            self.reader.discard_cancelled_body(&self.dispatcher);
        }
        if activity.is_abandoned && matches!(self.state, ConnectionState::Open) {
            self.state = ConnectionState::Abandoned;
        }
    }

    /// Returns whether it progressed.
    fn poll_inbound(&mut self, cx: &mut Context<'_>) -> Result<bool, Cause> {
        if matches!(self.state, ConnectionState::PeerClosed) {
            return Ok(false);
        }
        match self.reader.poll_frames(cx, &mut self.socket, &mut self.dispatcher, &mut self.memory)? {
            ReadOutcome::NoProgress => return Ok(false),
            ReadOutcome::Progress => {}
            ReadOutcome::Eof if self.awaits_response() => return Err(Cause::Closed),
            ReadOutcome::Eof => {
                self.state = ConnectionState::PeerClosed;
                self.fail_requests();
                // Unlike Spark's protocol, the extensions have no half-closed state.
                if self.dispatcher.output.negotiation.is_extended() {
                    self.dispatcher.output.senders.clear();
                    self.dispatcher.responder.cancel_all(&mut self.dispatcher.output);
                }
            }
        }
        Ok(true)
    }

    fn apply_memory_limits(&mut self) {
        let limits = self.memory.get_limits();
        self.reader.inbound.set_buffer_limit(limits.buffer_len);
        self.dispatcher.output.outbound.set_buffer_limit(limits.buffer_len);
        self.dispatcher.responder.set_limits(limits);
    }

    /// Releases the buffers that are not in use, and charges the rest to the budget.
    fn release_buffers(&mut self) {
        let Dispatcher { responder, output, .. } = &mut self.dispatcher;
        let inbound = &mut self.reader.inbound;
        inbound.release_buffers();
        output.outbound.release_buffers();
        responder.release_buffers();
        let mut buffer_bytes = output.outbound.get_memory_len()
            + output.senders.response_memory().len
            + output.senders.len() * PENDING_REQUEST_LEN
            + responder.get_queue_memory_len();
        // A long header is covered by its reservation.
        if !(inbound.has_partial_header() && self.memory.has_reservation()) {
            buffer_bytes += inbound.get_memory_len();
        }
        self.memory.update_charges(self.reader.get_request_bytes(&self.dispatcher), buffer_bytes);
    }

    fn transferred_bytes(&self) -> u64 {
        self.reader.inbound.read_bytes() + self.dispatcher.output.outbound.written_bytes()
    }

    /// Whether the peer has yet to send all or part of a response that is not a stream.
    fn awaits_response(&self) -> bool {
        self.dispatcher.requester.outstanding.get_response_count() > 0
            || self.dispatcher.output.negotiation.awaits_probe_response()
            || self.dispatcher.sized.has_responses()
            || self.reader.current_message().is_some_and(|target| !target.is_request())
    }

    /// Applies the timeouts. Returns whether the connection has been idle for `idle_timeout`.
    fn check_timeouts(&mut self) -> Result<bool, Cause> {
        let now = Instant::now();
        let transferred_bytes = self.transferred_bytes();
        self.dispatcher.expire_transfers(now, self.reader.inbound.is_receiving_body());
        let awaits_response = self.awaits_response();
        let Dispatcher { responder, requester, sized, streams, output, .. } = &mut self.dispatcher;
        output.outbound.expire_residency();
        output.senders.expire_residency();
        let outbound = &output.outbound;
        let awaits_socket = !outbound.is_empty() && !outbound.awaits_disk();
        let awaits_disk = self.reader.inbound.awaits_disk()
            || outbound.awaits_disk()
            || output.senders.awaits_disk()
            || sized.awaits_disk();
        let awaits_handler = self.reader.awaits_handler() || (!awaits_socket && !responder.is_idle());
        // Waiting for memory is not exempt, so that connections cannot wait for each other's memory for ever. Nor is a
        // handler that may be waiting for a stream that is not being read.
        let is_handler_exempt =
            responder.has_pending() && !awaits_socket && (streams.is_empty() || !self.reader.is_blocked());
        let is_exempt = awaits_disk || is_handler_exempt || self.reader.awaits_handler();
        self.memory.check_stall(now, transferred_bytes, is_exempt)?;
        let needs_keepalive = output.negotiation.is_extended()
            && (!streams.is_empty()
                || output.senders.awaits_peer()
                || requester.outstanding.needs_keepalive());
        let activity = Activity {
            read_bytes: self.reader.inbound.read_bytes(),
            written_bytes: outbound.written_bytes(),
            large_body_bytes: outbound.large_body_bytes(),
            awaits_response: awaits_response || needs_keepalive,
            awaits_socket,
            awaits_local_work: awaits_disk
                || awaits_handler
                || self.memory.awaits_reservation()
                || sized.awaits_admission(),
        };
        self.reader.current_message().inspect(|target| target.record_progress());
        let request_timeout = self.shared.context.config().request_timeout;
        requester.outstanding.expire_requests(
            now,
            request_timeout,
            self.timeouts.is_uploading(&activity),
            output,
        );
        let status = self.timeouts.check_timeouts(now, activity);
        if needs_keepalive && !awaits_socket && self.timeouts.is_ping_due(now) {
            output.send_control(&ExtensionMessage::Ping);
        }
        self.shared.is_stale.store(matches!(status, TimeoutStatus::Stale), Ordering::Relaxed);
        match status {
            TimeoutStatus::TimedOut(timeout) => return Err(Cause::TimedOut(timeout)),
            TimeoutStatus::Idle => return Ok(true),
            TimeoutStatus::Active => {}
            TimeoutStatus::Quiet | TimeoutStatus::Stale => {
                self.reader.inbound.reset_read_len();
                requester.release_memory();
                output.senders.release_memory();
                self.shared.mailbox.release_memory();
                self.shared.context.pool().trim();
            }
        }
        Ok(false)
    }

    fn is_finished(&mut self, cx: &mut Context<'_>) -> bool {
        let is_input_finished = match &mut self.state {
            ConnectionState::Open => return false,
            ConnectionState::Abandoned => !self.has_transfer_in_progress(),
            ConnectionState::Draining(timer) => {
                timer.poll_expired(cx).is_ready()
                    && !self.reader.inbound.has_partial_header()
                    && !self.has_transfer_in_progress()
            }
            ConnectionState::PeerClosed => true,
        };
        is_input_finished && self.dispatcher.output.is_empty() && self.dispatcher.responder.is_idle()
    }

    /// Whether closing now would fail a request: one that is unsent or awaited, a partly received body or an open stream.
    fn has_transfer_in_progress(&mut self) -> bool {
        let Dispatcher { responder, requester, sized, streams, .. } = &mut self.dispatcher;
        self.reader.current_message().is_some()
            || !sized.is_empty()
            || !streams.is_empty()
            || requester.has_waiting_requests()
            || requester.outstanding.is_any_awaited()
            || responder.has_open_streams()
    }

    /// Fails this side's requests and the incoming transfers, because the connection has ended.
    fn fail_requests(&mut self) {
        let cause = self.shared.close_cause.get_or_init(|| Cause::Closed);
        self.shared.mailbox.close();
        self.dispatcher.requester = Requester::default();
        self.dispatcher.sized.clear();
        self.dispatcher.streams.fail_all(|| cause.clone().with_peer(&self.shared.peer).into());
    }

    /// Closing a socket with unread input resets the connection, which discards responses that are still in
    /// transit. So a draining connection shuts down its write side, then reads until the peer closes.
    async fn close(&mut self) {
        self.fail_requests();
        let written_bytes = self.dispatcher.output.outbound.written_bytes();
        let should_linger = matches!(self.state, ConnectionState::Draining(_))
            && self.timeouts.has_written_within(LINGER_TIMEOUT, Instant::now(), written_bytes);
        let stream = self.socket.stream();
        let shutdown = async {
            stream.shutdown().await?;
            if should_linger {
                tokio::io::copy(stream, &mut tokio::io::sink()).await?;
            }
            std::io::Result::Ok(())
        };
        if let Ok(Err(error)) = tokio::time::timeout(LINGER_TIMEOUT, shutdown).await {
            tracing::debug!(%error, "the peer disconnected before the shutdown");
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.fail_requests();
        self.shared.context.counters().connections_active.decrement();
    }
}

/// Logs the `cause` that ended a connection. A disconnect by the peer is routine, and is logged at debug level.
pub(crate) fn log_failure(context: &TransportContext, cause: &Cause, app: Option<&str>) {
    use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
    match cause {
        Cause::Closed => tracing::debug!("the peer closed the connection"),
        Cause::Io(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => {
            tracing::debug!(%error, "the peer reset the connection");
        }
        _ => {
            context.counters().connections_failed.add(1);
            let app = app.map(|app| display(PeerText(app)));
            let path = if let Cause::Disk { path, .. } = cause { Some(path.to_string_lossy()) } else { None };
            let path = path.as_deref().map(|path| display(PeerText(path)));
            tracing::warn!(app, path, %cause, "closing the connection");
        }
    }
}
