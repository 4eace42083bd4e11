//! Confines a panic in an embedder's code to one request.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::context::TransportContext;
use crate::peer_text::PeerText;
use crate::status::{Code, Status};

/// Runs `operation`. If it panics, counts and logs the panic, and returns a status without its message, which may
/// contain what the peer must not see.
#[inline]
pub(super) fn catch_panic<T>(context: &TransportContext, operation: impl FnOnce() -> T) -> Result<T, Status> {
    catch_unwind(AssertUnwindSafe(operation)).map_err(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
        context.counters().handler_panics.add(1);
        tracing::error!(panic = %PeerText(text.unwrap_or_default()), "a handler panicked");
        Status::new(Code::Internal, "the handler panicked")
    })
}
