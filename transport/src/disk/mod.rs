//! Files, and the scheduler that keeps network threads from waiting for a disk.
//!
//! Bytes that are in the page cache are read on the calling thread. All other file I/O is a job for the
//! file's [`Disk`], which runs it on one of the runtime's blocking threads.

mod error;
mod fair_queue;
pub mod fault;
mod file;
mod file_system;
mod histogram;
mod metrics;
mod page_cache;
mod prefetch;
mod read_depth;
mod read_plan;
mod residency;
mod scheduler;
mod segment;
mod spool;
mod staged_file;

pub use error::DiskError;
pub use file::DiskFile;
pub(crate) use file::describe_early_end;
pub use histogram::LatencyHistogram;
pub use metrics::DiskMetrics;
pub(crate) use page_cache::SendSlices;
pub use read_plan::ResidentRanges;
pub(crate) use residency::Access;
pub use scheduler::Disk;
pub use segment::FileSegment;
pub use spool::Spool;
pub use staged_file::StagedFile;
