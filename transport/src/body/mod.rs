//! The bodies of calls, which may be produced and consumed while they are in transit.

mod content;
mod queue;
mod save;
mod writer;

pub use content::Body;
pub(crate) use content::Item;
pub(crate) use queue::{QueueWriter, create_queue};
pub use writer::BodyWriter;
