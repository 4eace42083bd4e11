//! The executor's map outputs, by job and stage.
//!
//! A stage's files are in `WORK_DIR/JOB/STAGE`, where Ballista keeps its own. Ballista's clean-up therefore
//! deletes them, although it tells the engine only about the removal of a whole job.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use ballista_core::error::BallistaError;
use croupier_blockstore::{BlockSource, Blocks, ExecutorId};
use croupier_shuffle::{Arrow, ChecksumAlgorithm, MapStatus, Shuffle, ShuffleManager};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use parking_lot::Mutex;

use crate::descriptor::MAX_OUTPUT_NUMBER;
use crate::error::convert_error;

/// Every stage has its own directory, and thus its own shuffle ids.
pub(crate) const SHUFFLE_ID: u32 = 0;
pub(crate) const CHECKSUM_ALGORITHM: ChecksumAlgorithm = ChecksumAlgorithm::Crc32c;
/// For this long after a job is removed, a task of it that was still queued is cancelled.
const REMOVED_JOB_RETENTION: Duration = Duration::from_secs(60);
/// The store looks for deleted stages when it has this many, or twice as many as after the last time.
const MIN_PRUNE_THRESHOLD: usize = 64;

/// Returns the id under which executor `executor_id` serves the blocks of a stage.
pub(crate) fn format_stage_executor_id(executor_id: &str, job_id: &str, stage_id: usize) -> String {
    format!("{executor_id}/{job_id}/{stage_id}")
}

/// Returns the map id of output `output_number` of executor `executor_id`. A read plan needs ids that differ
/// between executors.
pub(crate) fn compute_map_id(executor_id: &str, output_number: u32) -> u64 {
    let executor_hash = CHECKSUM_ALGORITHM.checksum(executor_id.as_bytes()) >> 1;
    (u64::from(executor_hash) << 32) | u64::from(output_number)
}

/// Cheap to clone.
#[derive(Clone, Debug)]
pub(crate) struct OutputStore(Arc<StoreShared>);

#[derive(Debug)]
struct StoreShared {
    /// The manager of the work directory, which has no outputs of its own.
    root: ShuffleManager,
    state: Mutex<StoreState>,
}

#[derive(Debug, Default)]
struct StoreState {
    /// By the executor id of the stage's manager.
    stages: HashMap<Arc<str>, Arc<Stage>>,
    /// Oldest first.
    removed_jobs: VecDeque<(Instant, String)>,
    prune_threshold: usize,
}

/// The outputs of one stage on this executor.
#[derive(Debug)]
pub(crate) struct Stage {
    pub(crate) manager: ShuffleManager,
    job_id: String,
    is_job_removed: AtomicBool,
    /// By output number. `None` until the output is committed.
    outputs: Mutex<HashMap<u32, Option<StoredOutput>>>,
}

/// What the Flight service needs to read an output, since a ticket has only its number.
#[derive(Clone, Debug)]
pub(crate) struct StoredOutput {
    pub(crate) shuffle: Shuffle<Arrow>,
    pub(crate) schema: SchemaRef,
    pub(crate) status: MapStatus,
    pub(crate) is_hash_partitioned: bool,
}

impl OutputStore {
    pub(crate) fn new(root: ShuffleManager) -> Self {
        Self(Arc::new(StoreShared { root, state: Mutex::default() }))
    }

    pub(crate) fn root(&self) -> &ShuffleManager {
        &self.0.root
    }

    pub(crate) fn executor_id(&self) -> &str {
        &self.0.root.location().executor
    }

    pub(crate) fn get_stage(&self, job_id: &str, stage_id: usize) -> Option<Arc<Stage>> {
        let id = format_stage_executor_id(self.executor_id(), job_id, stage_id);
        self.0.state.lock().stages.get(id.as_str()).cloned()
    }

    /// Returns a stage for writing, which is created if it is new. May block on the disk.
    pub(crate) fn open_stage(&self, job_id: &str, stage_id: usize) -> Result<Arc<Stage>> {
        if let Some(stage) = self.get_stage(job_id, stage_id) {
            return Ok(stage);
        }
        self.prune_stages();
        let manager = self.0.root.for_subdirectory(&format!("{job_id}/{stage_id}")).map_err(convert_error)?;
        let mut state = self.0.state.lock();
        state.expire_removed_jobs();
        if state.removed_jobs.iter().any(|(_, removed_id)| removed_id == job_id) {
            return Err(BallistaError::Cancelled.into_datafusion());
        }
        let stage = state.stages.entry(manager.location().executor.clone()).or_insert_with(|| {
            let job_id = job_id.to_owned();
            Arc::new(Stage { manager, job_id, is_job_removed: false.into(), outputs: Mutex::default() })
        });
        Ok(stage.clone())
    }

    /// Stops serving the outputs of `job_id`. Ballista deletes its directory next.
    pub(crate) fn remove_job(&self, job_id: &str) {
        let mut state = self.0.state.lock();
        for (_, stage) in state.stages.extract_if(|_, stage| stage.job_id == job_id) {
            stage.is_job_removed.store(true, SeqCst);
        }
        state.expire_removed_jobs();
        state.removed_jobs.push_back((Instant::now(), job_id.to_owned()));
    }

    /// Drops the stages whose directories Ballista has deleted, if the store has grown enough.
    fn prune_stages(&self) {
        let stages: Vec<_> = {
            let state = self.0.state.lock();
            if state.stages.len() < state.prune_threshold.max(MIN_PRUNE_THRESHOLD) {
                return;
            }
            state.stages.values().map(|stage| (stage.clone(), stage.count_outputs())).collect()
        };
        // The block server takes the lock on a network thread, so it is not held during I/O.
        let deleted_stages: Vec<_> =
            stages.into_iter().filter(|(stage, _)| !stage.directory().exists()).collect();
        let mut state = self.0.state.lock();
        for (stage, output_count) in deleted_stages {
            // A third reference is a task that has not created the directory yet.
            if Arc::strong_count(&stage) == 2 && stage.count_outputs() == output_count {
                state.stages.remove(&stage.manager.location().executor);
            }
        }
        state.prune_threshold = 2 * state.stages.len();
    }
}

impl BlockSource for OutputStore {
    fn executor(&self, id: &ExecutorId) -> Option<Arc<dyn Blocks>> {
        let blocks = self.0.state.lock().stages.get(id.executor.as_str())?.manager.blocks().clone();
        Some(Arc::new(blocks))
    }
}

impl StoreState {
    fn expire_removed_jobs(&mut self) {
        while self.removed_jobs.pop_front_if(|(time, _)| time.elapsed() > REMOVED_JOB_RETENTION).is_some() {}
    }
}

impl Stage {
    /// Returns an unused number that cannot be predicted. So a restarted executor does not mistake the files of
    /// its earlier process for its own either.
    pub(crate) fn allocate_output_number(&self) -> u32 {
        let mut outputs = self.outputs.lock();
        loop {
            // Each `RandomState` is SipHash with another secret key.
            let output_number = RandomState::new().hash_one(()) as u32 & MAX_OUTPUT_NUMBER;
            if let Entry::Vacant(entry) = outputs.entry(output_number) {
                entry.insert(None);
                return output_number;
            }
        }
    }

    pub(crate) fn get_output(&self, output_number: u32) -> Option<StoredOutput> {
        self.outputs.lock().get(&output_number)?.clone()
    }

    pub(crate) fn insert_output(&self, output_number: u32, output: StoredOutput) {
        self.outputs.lock().insert(output_number, Some(output));
    }

    /// Deletes the job's directory if the job has been removed. A task calls this after it has written, because
    /// Ballista deletes that directory without waiting for the job's tasks.
    pub(crate) fn delete_files_if_job_removed(&self) {
        let Some(job_directory) = self.directory().parent() else { return };
        if self.is_job_removed.load(SeqCst)
            && let Err(error) = std::fs::remove_dir_all(job_directory)
            && error.kind() != std::io::ErrorKind::NotFound
        {
            tracing::warn!(directory = %job_directory.display(), %error, "cannot delete a removed job's files");
        }
    }

    fn directory(&self) -> &Path {
        &self.manager.blocks().dirs().dirs()[0]
    }

    fn count_outputs(&self) -> usize {
        self.outputs.lock().len()
    }
}
