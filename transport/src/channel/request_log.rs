//! The span, the latency and the failure of each request of the peer.

use std::time::Instant;

use tracing::Span;
use tracing::field::{Empty, debug, display};

use super::sender::truncate_failure_text;
use crate::context::TransportContext;
use crate::error::Cause;
use crate::handler::{Failure, FailureReporter};
use crate::peer_text::PeerText;
use crate::status::Code;

/// The text of the response to a cancelled request. Its caller never sees it.
pub(super) const CANCELLED_TEXT: &str = "cancelled";

/// The state of one request from its start until its response.
pub(super) struct RequestRecord {
    received_at: Instant,
    pub(super) span: Span,
    pub(super) reporter: Option<FailureReporter>,
}

impl RequestRecord {
    /// Starts the record of a request of `kind`. `name` is that of its method or stream.
    #[inline]
    pub(super) fn start(received_at: Instant, kind: &'static str, name: Option<&str>) -> Self {
        let name = name.map(|name| display(PeerText(name)));
        let span = tracing::debug_span!("request", kind, name, code = Empty, latency_micros = Empty);
        Self { received_at, span, reporter: None }
    }
}

pub(super) struct RequestLog {
    context: TransportContext,
    /// The completed requests that are not yet in the histogram: when they were received, and how many. The requests
    /// of one read share a time, and those of one write share another, so few read the clock.
    completed: Vec<(Instant, u32)>,
}

impl RequestLog {
    pub(super) fn new(context: TransportContext) -> Self {
        Self { context, completed: Vec::new() }
    }

    #[inline]
    pub(super) fn record_completion(&mut self, record: &RequestRecord) {
        if !record.span.is_disabled() {
            let latency_micros = record.received_at.elapsed().as_micros() as u64;
            record.span.record("latency_micros", latency_micros);
            tracing::trace!(parent: &record.span, "completed a request");
        }
        match self.completed.last_mut() {
            Some((received_at, count)) if *received_at == record.received_at => *count += 1,
            _ => self.completed.push((record.received_at, 1)),
        }
    }

    pub(super) fn record_cancellation(&mut self, record: &RequestRecord) {
        self.context.counters().requests_cancelled.add(1);
        record.span.record("code", debug(Code::Cancelled));
        self.record_completion(record);
    }

    /// Logs and counts `failure`, and returns the code and the text of its response.
    ///
    /// # Errors
    /// The cause that closes the connection, if `failure` is a disconnect.
    pub(super) fn record_failure(
        &mut self,
        mut record: RequestRecord,
        failure: &Failure,
    ) -> Result<(Option<Code>, String), Cause> {
        let _entered = record.span.enter();
        let is_reported = record.reporter.take().map(|report| report(failure)).is_some();
        let (code, text) = match failure {
            Failure::Disconnect(reason) => return Err(Cause::Disconnected(PeerText(reason).to_string())),
            Failure::Refuse(reason) => (None, reason.as_str()),
            Failure::Status(status) => (Some(status.code()), status.message()),
        };
        if !is_reported {
            tracing::warn!(code = code.map(debug), reason = %PeerText(text), "rejected a request");
        }
        self.context.counters().requests_refused.add(1);
        record.span.record("code", debug(code.unwrap_or(Code::Unknown)));
        self.record_completion(&record);
        Ok((code, truncate_failure_text(text).to_owned()))
    }

    /// Adds the completed requests to the histogram. Call it before their responses are written.
    #[inline]
    pub(super) fn flush(&mut self) {
        if self.completed.is_empty() {
            return;
        }
        let now = Instant::now();
        let mut histogram = self.context.counters().request_latency.lock();
        for (received_at, count) in self.completed.drain(..) {
            histogram.record_many(now - received_at, count);
        }
        self.completed.shrink_to(4);
    }
}
