//! A real ext4 file system on a block device that seeks, has limited bandwidth, and can hang.
//!
//! A fault hook in croupier's code cannot show what the kernel does on a slow disk: readahead, a full request
//! queue, or a system call that blocks although it is documented not to. This device can. It needs Linux and root.
//!
//! ```text
//! test or benchmark ─▶ ext4 ─▶ loop device ─▶ FUSE file system with one file ─▶ device process ─▶ image
//!        └─────────────────── control socket: timing, hang, counters ──────────────────▲
//! ```
//!
//! The device serves one request at a time, in order of arrival. A read that does not start where the previous one
//! ended takes the seek time, and every read takes its length divided by the bandwidth. Writes are not delayed.
//!
//! Call [`enter_private_namespaces`] first, then [`SlowDevice::mount`].

mod command;
mod control;
mod device;
mod device_process;
mod fuse;
mod namespaces;
mod page_cache;

pub use control::{Counters, Timing};
pub use device::{HangGuard, SlowDevice};
pub use device_process::run_device_process;
pub use namespaces::{check_requirements, enter_private_namespaces};
pub use page_cache::evict_page_cache;
