//! The state that executors share: parsed indexes, open data files, and the limits on both.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use croupier_transport::disk::DiskFile;
use parking_lot::Mutex;
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{OptionsBuilder, Weighter};

use super::announcements::Announcements;
use super::descriptors::DescriptorBudget;
use super::output::{CachedOutput, OutputKey};

/// A file that is unused for one such period is closed, so that a deleted one frees its space.
const SWEEP_PERIOD: Duration = Duration::from_millis(500);
/// The size of an entry without its offsets, including its part of the cache's and the allocator's tables.
const ENTRY_OVERHEAD: usize = size_of::<CachedOutput>() + 224;
/// An index is parsed and cached if it is at most an eighth of the cache, within these limits.
const PARSED_INDEX_LEN: std::ops::RangeInclusive<u64> = 4 << 10..=2 << 20;

/// The limits of an [`OutputCache`].
#[derive(Clone, Debug)]
pub struct OutputCacheConfig {
    /// Memory for parsed indexes. `spark.shuffle.service.index.cache.size`; 100 MiB.
    ///
    /// An index of more than 2 MiB, or than an eighth of this, is not cached. Only the requested entries are read.
    pub index_bytes: u64,
    /// Data files kept open. Others are opened for each block. No Spark key; half of the process's limit.
    pub open_files: usize,
}

impl Default for OutputCacheConfig {
    fn default() -> Self {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        Self { index_bytes: 100 << 20, open_files: (limit.unwrap_or(u64::MAX) / 2).min(1 << 16) as usize }
    }
}

/// Recently read map outputs, for any number of executors. Clones share the cache.
#[derive(Clone, Debug)]
pub struct OutputCache(Arc<CacheState>);

#[derive(Debug)]
struct CacheState {
    config: OutputCacheConfig,
    outputs: Cache<OutputKey, Arc<CachedOutput>, HeapSize, foldhash::fast::RandomState>,
    open_files: Mutex<OpenFiles>,
    descriptors: DescriptorBudget,
    announcements: Announcements,
    next_executor_key: AtomicU64,
}

#[derive(Debug, Default)]
struct OpenFiles {
    /// The outputs whose data file is kept open.
    outputs: Vec<Weak<CachedOutput>>,
    /// Runs while `outputs` is not empty.
    sweeper: Option<tokio::task::AbortHandle>,
}

#[derive(Clone, Debug)]
struct HeapSize;

impl Weighter<OutputKey, Arc<CachedOutput>> for HeapSize {
    fn weight(&self, _: &OutputKey, output: &Arc<CachedOutput>) -> u64 {
        (output.index.heap_size() + ENTRY_OVERHEAD) as u64
    }
}

impl OutputCache {
    /// Creates an empty cache with the limits of `config`.
    pub fn new(config: OutputCacheConfig) -> Self {
        Self::with_descriptor_limit(config, usize::MAX)
    }

    /// Like [`new`](Self::new), with at most `descriptor_limit` data files open at once, whether for the cache or
    /// for blocks in use. At the limit, requests for other files wait, and no application can take all of it.
    ///
    /// `descriptor_limit` should be about 1.5 times [`OutputCacheConfig::open_files`].
    #[expect(clippy::missing_panics_doc, reason = "the options are all set and in range")]
    pub fn with_descriptor_limit(config: OutputCacheConfig, descriptor_limit: usize) -> Self {
        // Few shards, because an index larger than one shard's capacity cannot be cached.
        let options = OptionsBuilder::new()
            .shards(2)
            .weight_capacity(config.index_bytes)
            .estimated_items_capacity((config.index_bytes / 4096).clamp(64, 1 << 20) as usize)
            .build()
            .expect("the options are all set and in range");
        Self(Arc::new(CacheState {
            config,
            outputs: Cache::with_options(options, HeapSize, Default::default(), DefaultLifecycle::default()),
            open_files: Mutex::default(),
            descriptors: DescriptorBudget::new(descriptor_limit.max(1)),
            announcements: Announcements::default(),
            next_executor_key: 0.into(),
        }))
    }

    /// The memory that cached indexes use, in bytes.
    pub fn index_bytes(&self) -> u64 {
        self.0.outputs.weight()
    }

    /// The number of data files that are kept open.
    pub fn open_files(&self) -> usize {
        self.0.open_files.lock().outputs.len()
    }

    pub(super) fn descriptors(&self) -> &DescriptorBudget {
        &self.0.descriptors
    }

    pub(super) fn announcements(&self) -> &Announcements {
        &self.0.announcements
    }

    pub(super) fn can_cache_index(&self, index_len: u64) -> bool {
        index_len <= (self.0.config.index_bytes / 8).clamp(*PARSED_INDEX_LEN.start(), *PARSED_INDEX_LEN.end())
    }

    /// Returns a new value for [`OutputKey::executor`]. An executor whose directories change needs a new one.
    pub(super) fn allocate_executor_key(&self) -> u64 {
        self.0.next_executor_key.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn get(&self, key: &OutputKey) -> Option<Arc<CachedOutput>> {
        self.0.outputs.get(key)
    }

    pub(super) fn insert(&self, key: OutputKey, output: Arc<CachedOutput>) {
        self.0.outputs.insert(key, output);
    }

    pub(super) fn remove(&self, key: &OutputKey) {
        self.0.outputs.remove(key);
    }

    /// Keeps `data` open if the limit allows. Nothing is evicted for it: reducers scan all outputs cyclically, so
    /// evicting the oldest would never give a hit.
    pub(super) fn keep_open(&self, output: &Arc<CachedOutput>, data: &Arc<DiskFile>) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let mut open_files = self.0.open_files.lock();
        if open_files.outputs.len() < self.0.config.open_files && output.store_data(data) {
            open_files.outputs.push(Arc::downgrade(output));
            if open_files.sweeper.as_ref().is_none_or(|sweeper| sweeper.is_finished()) {
                let sweeper = runtime.spawn(close_idle_files(Arc::downgrade(&self.0)));
                open_files.sweeper = Some(sweeper.abort_handle());
            }
        }
    }

    /// Closes every file that is kept open, because descriptors have run out.
    pub(super) fn close_all(&self) {
        self.0.close_files(CachedOutput::take_data);
    }
}

impl Default for OutputCache {
    fn default() -> Self {
        Self::new(OutputCacheConfig::default())
    }
}

impl CacheState {
    /// Closes the files that `take_data` returns, after releasing the lock.
    fn close_files(&self, take_data: fn(&CachedOutput) -> Option<Arc<DiskFile>>) {
        let mut to_close = Vec::new();
        self.open_files.lock().outputs.retain(|output| {
            let Some(output) = output.upgrade() else { return false };
            let Some(data) = take_data(&output) else { return true };
            to_close.push(data);
            false
        });
    }
}

async fn close_idle_files(cache: Weak<CacheState>) {
    loop {
        tokio::time::sleep(SWEEP_PERIOD).await;
        let Some(cache) = cache.upgrade() else { return };
        cache.close_files(CachedOutput::take_idle_data);
        let mut open_files = cache.open_files.lock();
        if open_files.outputs.is_empty() {
            *open_files = OpenFiles::default();
            return;
        }
    }
}
