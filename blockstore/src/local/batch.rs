//! Groups the requests of all connections that wait for one map output into one job of its disk.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use croupier_transport::Failure;
use foldhash::HashMap;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, WeakShared};
use parking_lot::Mutex;

use super::executor::{ExecutorFiles, StepError, Thread};
use super::loader::{LoadedOutput, OutputLoader};
use super::output::OutputKey;
use crate::files::FileName;

/// Further requests wait for the next batch.
const MAX_BATCH_LEN: usize = 1024;

type BatchFuture = BoxFuture<'static, Arc<Result<BatchResult, Failure>>>;

/// The batch of each map output that has one queued or running.
///
/// A batch is a future that its requests share. Any of them drives it, and it is cancelled with the last.
#[derive(Clone, Debug, Default)]
pub(super) struct Batches(Arc<Mutex<HashMap<OutputKey, Batch>>>);

#[derive(Debug)]
struct Batch {
    requests: Arc<Mutex<RequestList>>,
    future: WeakShared<BatchFuture>,
}

#[derive(Debug, Default)]
struct RequestList {
    /// The partitions of each request, with the time at which it arrived.
    entries: Vec<(Instant, Range<u32>)>,
    /// Set when the job starts. A later request could not rely on the job's validation of the files.
    is_closed: bool,
}

struct BatchResult {
    output: LoadedOutput,
    /// The requests that did not fit in the job.
    deferred: Vec<Range<u32>>,
}

/// A request's reference to a batch.
pub(super) struct BatchHandle {
    future: Shared<BatchFuture>,
    is_member: bool,
}

impl Batches {
    pub(super) fn contains(&self, key: &OutputKey) -> bool {
        self.0.lock().contains_key(key)
    }

    /// Adds a request for `partitions` to the batch of the output `key`, which is created if there is none.
    pub(super) fn join(
        &self,
        files: &Arc<ExecutorFiles>,
        key: OutputKey,
        partitions: Range<u32>,
        request_time: Instant,
    ) -> BatchHandle {
        let mut batches = self.0.lock();
        let existing =
            batches.get(&key).and_then(|batch| Some((batch.future.upgrade()?, batch.requests.clone())));
        let (future, requests) = existing.unwrap_or_else(|| {
            let requests = Arc::<Mutex<RequestList>>::default();
            let registration = Registration { batches: self.clone(), key, requests: requests.clone() };
            let future = run_batch(files.clone(), registration).map(Arc::new).boxed().shared();
            if let Some(future) = future.downgrade() {
                batches.insert(key, Batch { requests: requests.clone(), future });
            }
            (future, requests)
        });
        drop(batches);
        let mut requests = requests.lock();
        let is_member = !requests.is_closed && requests.entries.len() < MAX_BATCH_LEN;
        if is_member {
            requests.entries.push((request_time, partitions));
        }
        BatchHandle { future, is_member }
    }
}

impl BatchHandle {
    /// Waits for the batch. Returns its output if it has read `partitions`, or `None` if the caller must try again.
    pub(super) async fn wait(self, partitions: &Range<u32>) -> Result<Option<LoadedOutput>, Failure> {
        match &*self.future.await {
            _ if !self.is_member => Ok(None),
            Ok(result) => Ok((!result.deferred.contains(partitions)).then(|| result.output.clone())),
            Err(failure) => Err(failure.clone()),
        }
    }
}

/// Removes a batch from [`Batches`] when it completes or is cancelled.
struct Registration {
    batches: Batches,
    key: OutputKey,
    requests: Arc<Mutex<RequestList>>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut batches = self.batches.0.lock();
        if batches.get(&self.key).is_some_and(|batch| Arc::ptr_eq(&batch.requests, &self.requests)) {
            batches.remove(&self.key);
        }
        if batches.is_empty() {
            batches.shrink_to_fit();
        }
    }
}

async fn run_batch(files: Arc<ExecutorFiles>, registration: Registration) -> Result<BatchResult, Failure> {
    let key = registration.key;
    let requests = registration.requests.clone();
    let mut loader = OutputLoader::new(key);
    let step = move |files: &ExecutorFiles, thread: Thread<'_>| {
        let requests = requests.lock().close();
        let output = loader.load(files, &requests, thread)?;
        let deferred = prefetch_blocks(files, key, &output, requests, thread)?;
        Ok(BatchResult { output, deferred })
    };
    let data_name = FileName::Data { shuffle: key.shuffle, map: key.map };
    files.clone().run_steps(data_name, step).await.inspect_err(|_| files.cache.remove(&key))
}

impl RequestList {
    /// Accepts no more requests, and returns the partitions of each, oldest first.
    fn close(&mut self) -> Vec<Range<u32>> {
        self.is_closed = true;
        self.entries.sort_by_key(|(request_time, _)| *request_time);
        self.entries.iter().map(|(_, partitions)| partitions.clone()).collect()
    }
}

/// Reads the blocks of `requests`, with their announced neighbours, into the page cache. Returns the requests that
/// did not fit in one job.
fn prefetch_blocks(
    files: &ExecutorFiles,
    key: OutputKey,
    output: &LoadedOutput,
    requests: Vec<Range<u32>>,
    thread: Thread<'_>,
) -> Result<Vec<Range<u32>>, StepError> {
    let Some(data) = &output.data else { return Ok(Vec::new()) };
    if !thread.may_wait_for(data.disk()) {
        return Err(StepError::WouldBlock(data.disk().clone()));
    }
    let announcements = files.cache.announcements();
    let get_range = |partitions: &Range<u32>| output.index.get_range(partitions).unwrap_or_default();
    let required: Vec<_> = requests.iter().map(get_range).collect();
    let expected: Vec<_> = announcements.get_blocks(key).iter().map(get_range).collect();
    // The error may be in another block or in the readahead. Reading each block reports its own.
    let Ok(prefetched) = data.prefetch(&required, &expected) else { return Ok(Vec::new()) };
    announcements.remove_blocks(key, |partitions| prefetched.contains(&get_range(partitions)));
    Ok(requests.into_iter().filter(|partitions| !prefetched.contains(&get_range(partitions))).collect())
}
