//! Whether the peer has croupier's extensions. [`extension`](crate::protocol::extension) describes the exchange.

use super::outbound::Outbound;
use crate::buffer::ManagedBuffer;
use crate::config::TransportConfig;
use crate::protocol::extension::{ExtensionMessage, PROBE_STREAM_NAME, is_offer};
use crate::protocol::{Header, Message};

/// A peer may have this many requests queued beyond `max_concurrent_calls`. It is less than the backlog at which
/// reading pauses, so that its cancellations are still read.
const MAX_QUEUED_REQUESTS: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PeerProtocol {
    Unknown,
    /// Spark's frames only.
    Spark,
    Extended,
}

/// The requests that may await a peer's response.
#[derive(Clone, Copy)]
pub(super) struct RequestLimits {
    pub(super) count: usize,
    pub(super) bytes: u64,
}

pub(super) struct Negotiation {
    pub(super) protocol: PeerProtocol,
    pub(super) peer_limits: RequestLimits,
    /// `None` if the extensions are disabled.
    hello: Option<ExtensionMessage>,
    awaits_probe_response: bool,
}

impl Negotiation {
    pub(super) fn new(config: &TransportConfig) -> Self {
        let max_requests = config.max_concurrent_calls.saturating_add(MAX_QUEUED_REQUESTS);
        let hello = config.protocol_extensions.then(|| ExtensionMessage::Hello {
            max_requests: max_requests.min(i32::MAX as usize) as u32,
            max_request_bytes: (config.max_message_len as u64).min(i64::MAX as u64),
        });
        Self {
            protocol: if hello.is_some() { PeerProtocol::Unknown } else { PeerProtocol::Spark },
            peer_limits: RequestLimits { count: MAX_QUEUED_REQUESTS, bytes: 16 << 20 },
            hello,
            awaits_probe_response: false,
        }
    }

    pub(super) fn is_enabled(&self) -> bool {
        self.hello.is_some()
    }

    #[inline]
    pub(super) fn is_extended(&self) -> bool {
        self.protocol == PeerProtocol::Extended
    }

    pub(super) fn awaits_probe_response(&self) -> bool {
        self.awaits_probe_response
    }

    /// Asks the peer for its protocol, unless that is in progress. The protocol must be unknown.
    pub(super) fn send_probe(&mut self, outbound: &mut Outbound) {
        if !std::mem::replace(&mut self.awaits_probe_response, true) {
            let stream_id = PROBE_STREAM_NAME.to_owned();
            outbound.push(Message::StreamRequest { stream_id }, ManagedBuffer::default());
        }
    }

    /// Learns from `header`. Returns whether it is a probe or the response to one, and is not to be dispatched.
    #[inline]
    pub(super) fn inspect_header(&mut self, header: &Header, outbound: &mut Outbound) -> bool {
        match &header.message {
            Message::ChunkFetchRequest { .. } | Message::OneWayMessage => false,
            Message::RpcRequest { request_id }
            | Message::UploadStream { request_id, .. }
            | Message::MergedBlockMetaRequest { request_id, .. } => {
                if is_offer(*request_id) {
                    self.accept_extensions(outbound);
                }
                false
            }
            Message::StreamRequest { stream_id } => {
                let is_probe = self.is_enabled() && stream_id == PROBE_STREAM_NAME;
                if is_probe {
                    self.accept_extensions(outbound);
                }
                is_probe
            }
            response => {
                if self.protocol == PeerProtocol::Unknown {
                    self.protocol = PeerProtocol::Spark;
                }
                matches!(response, Message::StreamResponse { .. } | Message::StreamFailure { .. })
                    && std::mem::take(&mut self.awaits_probe_response)
            }
        }
    }

    /// Handles the peer's `Hello`, which is also its only response to a probe.
    pub(super) fn handle_hello(&mut self, limits: RequestLimits, outbound: &mut Outbound) {
        self.peer_limits = limits;
        self.awaits_probe_response = false;
        self.accept_extensions(outbound);
    }

    fn accept_extensions(&mut self, outbound: &mut Outbound) {
        if !self.is_extended()
            && let Some(hello) = &self.hello
        {
            outbound.push_extension(hello, ManagedBuffer::default());
            outbound.enable_padding();
            self.protocol = PeerProtocol::Extended;
        }
    }
}
