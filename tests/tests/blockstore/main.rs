//! The block server and its client, over real sockets and files.

mod cancellation;
mod messages;
mod removal;
mod replacement;
mod retries;
mod scheduling;
mod serving;

use croupier_transport::{TransportConfig, TransportContext};

fn create_single_connection_context() -> TransportContext {
    TransportContext::new(TransportConfig { connections_per_peer: 1, ..Default::default() })
}
