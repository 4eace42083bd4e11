//! The connections, transfers and last access of each application.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use foldhash::HashMap;
use parking_lot::Mutex;

/// At this many applications, the least recently accessed half of those without a connection is evicted.
const EVICTION_THRESHOLD: usize = 1 << 14;
/// Longer ids are truncated for statistics and logs. A registry accepts none.
const MAX_ID_LEN: usize = 1 << 10;

/// One application's use of a [`BlockServer`](crate::BlockServer).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AppActivity {
    /// Open connections that have authenticated as the application, or else whose requests name it.
    pub connections: u64,
    /// Streams that are open, or whose last responses have yet to be written to the socket.
    pub transfers: u64,
    /// Streams that have been opened.
    pub opened_streams: u64,
    /// Blocks that were requested and did not fail, counted when their stream ends.
    pub blocks_served: u64,
    /// Requests that failed.
    pub failed_requests: u64,
    /// The time since the last request or the end of the last transfer, and zero during a transfer. Without
    /// either, the time since the server was created.
    pub idle_time: Duration,
    /// The current time minus `idle_time`.
    pub last_access: SystemTime,
}

#[derive(Clone, Copy)]
struct Counts {
    connections: u64,
    transfers: u64,
    opened_streams: u64,
    requested_blocks: u64,
    failed_blocks: u64,
    failed_requests: u64,
    last_access: Instant,
}

pub(super) struct ActivityTable {
    entries: Mutex<Entries>,
    hasher: RandomState,
}

struct Entries {
    /// Keyed by the hash of the application's id, so that the size of an entry is fixed.
    apps: HashMap<u64, Arc<Mutex<Counts>>>,
    /// No application that is absent from `apps` was accessed after this time.
    default_access: Instant,
    next_eviction_len: usize,
}

/// Counts one connection of an application until it is dropped.
pub(super) struct AppConnection {
    app: Box<str>,
    counts: Arc<Mutex<Counts>>,
}

/// Counts one transfer of an application until it is dropped.
pub(super) struct TransferGuard(Arc<AppConnection>);

impl Counts {
    fn new(last_access: Instant) -> Self {
        Self {
            connections: 0,
            transfers: 0,
            opened_streams: 0,
            requested_blocks: 0,
            failed_blocks: 0,
            failed_requests: 0,
            last_access,
        }
    }
}

impl ActivityTable {
    pub(super) fn new() -> Self {
        let entries = Entries {
            apps: HashMap::default(),
            default_access: Instant::now(),
            next_eviction_len: EVICTION_THRESHOLD,
        };
        Self { entries: Mutex::new(entries), hasher: RandomState::new() }
    }

    pub(super) fn open_connection(&self, app: &str) -> AppConnection {
        let key = self.hash_id(app);
        let mut entries = self.entries.lock();
        if entries.apps.len() >= entries.next_eviction_len {
            entries.evict_idle_apps();
        }
        let initial_counts = Counts::new(entries.default_access);
        let counts = entries.apps.entry(key).or_insert_with(|| Arc::new(Mutex::new(initial_counts))).clone();
        counts.lock().connections += 1;
        AppConnection { app: truncate_id(app).into(), counts }
    }

    pub(super) fn get_activity(&self, app: &str) -> AppActivity {
        let key = self.hash_id(app);
        let entries = self.entries.lock();
        let counts =
            entries.apps.get(&key).map_or(Counts::new(entries.default_access), |counts| *counts.lock());
        drop(entries);
        let idle_time = if counts.transfers > 0 { Duration::ZERO } else { counts.last_access.elapsed() };
        AppActivity {
            connections: counts.connections,
            transfers: counts.transfers,
            opened_streams: counts.opened_streams,
            // A block can fail before its stream ends.
            blocks_served: counts.requested_blocks.saturating_sub(counts.failed_blocks),
            failed_requests: counts.failed_requests,
            idle_time,
            last_access: SystemTime::now() - idle_time,
        }
    }

    /// Resets the totals of `app`. Its open connections and transfers are still counted.
    pub(super) fn reset_totals(&self, app: &str) {
        let key = self.hash_id(app);
        if let Some(counts) = self.entries.lock().apps.get(&key) {
            let mut counts = counts.lock();
            let Counts { connections, transfers, last_access, .. } = *counts;
            *counts = Counts { connections, transfers, ..Counts::new(last_access) };
        }
    }

    fn hash_id(&self, app: &str) -> u64 {
        self.hasher.hash_one(truncate_id(app))
    }
}

impl Entries {
    fn evict_idle_apps(&mut self) {
        let idle_apps = self.apps.iter().filter(|(_, counts)| Arc::strong_count(counts) == 1);
        let mut idle_apps: Vec<_> =
            idle_apps.map(|(&key, counts)| (counts.lock().last_access, key)).collect();
        idle_apps.sort_unstable();
        for (last_access, key) in &idle_apps[..idle_apps.len() / 2] {
            self.apps.remove(key);
            // An evicted application must never appear to have been idle for longer than it has.
            self.default_access = self.default_access.max(*last_access);
        }
        // Amortizes the scan if most applications have connections.
        self.next_eviction_len = EVICTION_THRESHOLD.max(self.apps.len() + self.apps.len() / 4);
    }
}

impl AppConnection {
    /// The application's id, after [`truncate_id`].
    pub(super) fn app(&self) -> &str {
        &self.app
    }

    pub(super) fn record_access(&self, time: Instant) {
        let mut counts = self.counts.lock();
        counts.last_access = counts.last_access.max(time);
    }

    pub(super) fn record_requested_blocks(&self, block_count: u64) {
        let mut counts = self.counts.lock();
        counts.requested_blocks = counts.requested_blocks.wrapping_add(block_count);
    }

    /// Records the failure of a request that was for `block_count` blocks.
    pub(super) fn record_failure(&self, block_count: u64) {
        let mut counts = self.counts.lock();
        counts.failed_requests += 1;
        counts.failed_blocks = counts.failed_blocks.wrapping_add(block_count);
    }
}

impl Drop for AppConnection {
    fn drop(&mut self) {
        self.counts.lock().connections -= 1;
    }
}

impl TransferGuard {
    pub(super) fn new(connection: Arc<AppConnection>) -> Self {
        let mut counts = connection.counts.lock();
        counts.transfers += 1;
        counts.opened_streams += 1;
        drop(counts);
        Self(connection)
    }
}

impl Drop for TransferGuard {
    fn drop(&mut self) {
        let now = Instant::now();
        let mut counts = self.0.counts.lock();
        counts.transfers -= 1;
        counts.last_access = counts.last_access.max(now);
    }
}

/// Limits the memory that a peer's application id or executor id occupies after its request.
pub(super) fn truncate_id(id: &str) -> &str {
    &id[..id.floor_char_boundary(MAX_ID_LEN)]
}
