//! The server side of Spark's push-based shuffle: `RemoteBlockPushResolver`.
//!
//! ```text
//! handler ── blocks ──▶ application ─▶ state: decides, with no I/O
//!    │                      │              │ writes, and their results
//!    ▼                      ▼              ▼
//! reader                  driver ──▶ files (the merged files), store (what survives a restart)
//! ```
//!
//! A merged chunk has no checksum, so a bitmap that disagrees with the data would be a wrong query result. Three
//! rules prevent that. Dropping a block is always safe, because its reducer then fetches the map output.
//!
//! - A block enters a bitmap only after a write of all its bytes has succeeded.
//! - Only files that this process created are written, and none after its merge is finalized.
//! - The index is written last. After a restart, it marks a merge as finalized even if the stored state is lost.

mod application;
mod config;
mod context;
mod driver;
mod error;
mod files;
mod handler;
mod layout;
mod memory;
mod merger;
mod metrics;
mod name;
mod reader;
mod state;
mod store;
mod table;

pub use self::config::MergeConfig;
pub use self::merger::Merger;
pub use self::metrics::MergeMetrics;
