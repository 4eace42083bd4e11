//! The messages on the control socket. Each is one line of JSON, and the response to every request is [`Counters`].

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How long the device's reads take. The default adds no delay.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Timing {
    /// The delay of a read that does not start where the previous one ended.
    pub seek_time: Duration,
    /// The bandwidth, or `None` for no limit.
    pub mib_per_second: Option<u32>,
}

/// The reads that have reached the device, including one that is in progress.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Counters {
    /// All reads. FUSE splits a block request into reads of at most 128 KiB.
    pub reads: u64,
    /// Reads that did not start where the previous one ended.
    pub seeks: u64,
    /// The total length of the reads.
    pub bytes: u64,
}

#[derive(Deserialize, Serialize)]
pub(crate) enum Request {
    SetTiming(Timing),
    Hang,
    Resume,
    GetCounters,
    ResetCounters,
}
