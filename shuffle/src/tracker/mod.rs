//! Tracking the location and block sizes of each map output.
//!
//! Spark's tracker messages are serialized Java objects, so this RPC protocol is croupier's own. A request is
//! [`TrackerHandler::TAG`], an opcode, and an operation in postcard's format.

mod encoding;
mod handle;
mod handler;
mod operations;
mod remote;
mod state;
mod status;
mod uploads;

pub(crate) use encoding::Encoding;
pub use handle::MapOutputTracker;
pub use handler::TrackerHandler;
pub(crate) use operations::{MAX_EXECUTOR_ID_LEN, MAX_MAPS};
pub(crate) use status::StatusHeader;
pub use status::{BlockStatus, MapStatus};
