use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::disk::LatencyHistogram;

macro_rules! metrics {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// Totals over every connection of a [`TransportContext`](crate::TransportContext).
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct TransportMetrics {
            $($(#[$doc])* pub $name: u64,)*
            /// The time from queueing bytes until the socket has accepted them, for a sample of the writes.
            pub send_latency: LatencyHistogram,
            /// The time from receiving each request until its response is ready to be written.
            pub request_latency: LatencyHistogram,
        }

        #[derive(Debug, Default)]
        pub(crate) struct Counters {
            $(pub(crate) $name: Counter,)*
            pub(crate) send_latency: Mutex<LatencyHistogram>,
            pub(crate) request_latency: Mutex<LatencyHistogram>,
        }

        impl Counters {
            pub(crate) fn snapshot(&self) -> TransportMetrics {
                TransportMetrics {
                    $($name: self.$name.0.load(Relaxed),)*
                    send_latency: *self.send_latency.lock(),
                    request_latency: *self.request_latency.lock(),
                }
            }
        }
    };
}

metrics! {
    /// Connections opened or accepted.
    connections_opened,
    /// Connections that are open now.
    connections_active,
    /// Connections that ended in an error, failed handshakes included.
    connections_failed,
    /// Accepted connections that failed in their handshake, as with a wrong secret.
    handshakes_failed,
    /// Requests that received a failure response from this side.
    requests_refused,
    /// Requests of peers that were cancelled before their reply was ready.
    requests_cancelled,
    /// Panics of handlers, of their futures and of the streams of bodies.
    handler_panics,
    /// Times that a connection waited for `server_memory_limit`.
    memory_waits,
    /// Body bytes sent by `sendfile`.
    bytes_sendfile,
    /// Body bytes gathered behind their headers into shared writes.
    bytes_gathered,
    /// Bytes of large bodies written from memory: buffers, and files that were not sent by `sendfile`.
    bytes_copied,
    /// Body bytes received into files.
    bytes_received_to_disk,
}

#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub(crate) fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub(crate) fn decrement(&self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
