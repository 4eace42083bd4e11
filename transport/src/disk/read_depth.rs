//! Decides how many large reads a device runs at once, from their measured latency. No I/O, threads or clock.
//!
//! Concurrent large reads interleave on a hard disk, and every switch between them is a seek. Flash needs
//! several to reach its bandwidth. Small reads cost one seek each in any order, so they are not limited.

use std::time::Duration;

/// A read of at most this many bytes is a single request to most devices.
const MAX_SMALL_READ_LEN: u64 = 512 << 10;
/// A slower read means that the device seeks or is saturated. Hard disks reach 250 MB/s.
const FAST_BYTES_PER_SECOND: f64 = 400e6;
/// Allowance for the fixed latency of flash and of network storage.
const FIXED_LATENCY: Duration = Duration::from_millis(2);
/// A faster read came from the page cache, and says nothing about the device.
const CACHED_BYTES_PER_SECOND: f64 = 8e9;

/// Admits large reads in arrival order. The limit grows by one after a fast read, and halves after a slow one.
pub(super) struct ReadDepth {
    limit: u64,
    max_limit: u64,
    next_ticket: u64,
    finished_count: u64,
    was_last_read_fast: bool,
}

impl ReadDepth {
    pub(super) fn new(max_limit: usize) -> Self {
        Self {
            limit: 1,
            max_limit: max_limit as u64,
            next_ticket: 0,
            finished_count: 0,
            was_last_read_fast: false,
        }
    }

    /// Returns the ticket that a read of `len` bytes must wait with, or `None` if it needs none.
    pub(super) fn take_ticket(&mut self, len: u64) -> Option<u64> {
        let ticket = (len > MAX_SMALL_READ_LEN).then_some(self.next_ticket)?;
        self.next_ticket += 1;
        Some(ticket)
    }

    pub(super) fn can_start(&self, ticket: u64) -> bool {
        ticket < self.finished_count + self.limit
    }

    /// A fast device is slow for a moment whenever the limit passes its capacity.
    pub(super) fn is_device_fast(&self) -> bool {
        self.was_last_read_fast || self.limit > 1
    }

    /// Records that a read with a ticket transferred `len` bytes in `elapsed`.
    pub(super) fn finish(&mut self, len: u64, elapsed: Duration) {
        self.finished_count += 1;
        let get_transfer_time = |bytes_per_second| Duration::from_secs_f64(len as f64 / bytes_per_second);
        if elapsed < get_transfer_time(CACHED_BYTES_PER_SECOND) {
            return;
        }
        let is_fast = elapsed <= FIXED_LATENCY + get_transfer_time(FAST_BYTES_PER_SECOND);
        self.was_last_read_fast = is_fast;
        self.limit = if is_fast { self.limit + 1 } else { self.limit / 2 }.clamp(1, self.max_limit);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const READ_LEN: u64 = 4 << 20;

    /// Completes `read_count` reads of `latency` each, and returns how many may then run at once.
    fn measure_depth(depth: &mut ReadDepth, read_count: usize, latency: Duration) -> usize {
        for _ in 0..read_count {
            let ticket = depth.take_ticket(READ_LEN).unwrap();
            assert!(depth.can_start(ticket));
            depth.finish(READ_LEN, latency);
        }
        (depth.next_ticket..).take_while(|&ticket| depth.can_start(ticket)).count()
    }

    #[test]
    fn depth_follows_the_latency_of_the_device() {
        let mut depth = ReadDepth::new(8);
        assert_eq!(measure_depth(&mut depth, 10, Duration::from_millis(35)), 1);
        assert_eq!(measure_depth(&mut depth, 10, Duration::from_millis(3)), 8);
        assert_eq!(measure_depth(&mut depth, 3, Duration::from_millis(35)), 1);
        assert_eq!(measure_depth(&mut depth, 10, Duration::from_micros(100)), 1, "cached reads are ignored");
        assert_eq!(depth.take_ticket(MAX_SMALL_READ_LEN), None);
    }
}
