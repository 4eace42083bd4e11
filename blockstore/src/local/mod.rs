//! One executor's blocks, read from its directories.
//!
//! ```text
//! block(id) ── files and bytes cached? ── yes ──▶ a segment, on the calling thread
//!                       │ no
//!                 the output's batch ──▶ a job of its disk: open, index, merged reads ──▶ a segment
//! ```

mod announcements;
mod batch;
mod blocks;
mod cache;
mod descriptors;
mod diagnosis;
pub(crate) mod executor;
mod loader;
pub(crate) mod open;
mod output;
mod version;

pub use blocks::LocalBlocks;
pub use cache::{OutputCache, OutputCacheConfig};
pub(crate) use open::is_exhausted;
