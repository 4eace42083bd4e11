//! Runs a disk's jobs on blocking threads, in the order that [`FairQueue`] and [`ReadDepth`] decide.

use std::hash::BuildHasher;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fmt, io};

use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use super::fair_queue::{ApplicationId, FairQueue, JobId};
use super::file_system::FileSystem;
use super::metrics::DiskMetrics;
use super::read_depth::ReadDepth;

/// No read on a healthy solid-state disk takes this long.
const STALL_THRESHOLD: Duration = Duration::from_millis(50);

type Job = Box<dyn FnOnce() + Send>;

/// The scheduler of one disk. It runs the disk's blocking work on a bounded number of the runtime's blocking
/// threads, so a slow disk delays only its own files. Clones share the scheduler.
///
/// A job is queued when its future is first polled, and then runs whether or not the future is polled again.
/// Dropping the future cancels a job that has not started.
///
/// ```
/// use croupier_transport::disk::Disk;
///
/// # #[tokio::main]
/// # async fn main() -> std::io::Result<()> {
/// let disk = Disk::default().for_application("etl");
/// let metadata = disk.run(|| std::fs::metadata("/")).await?;
/// assert!(metadata.is_dir());
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Disk {
    scheduler: Arc<Scheduler>,
    application: ApplicationId,
}

struct Scheduler {
    /// The limit for each lane.
    max_workers: usize,
    /// Indexed by [`LaneKind`].
    lanes: [Mutex<Lane>; 2],
    read_depth: Mutex<ReadDepth>,
    read_finished: Condvar,
    has_used_kernel_readahead: AtomicBool,
    file_system: FileSystem,
}

/// Each lane has its own workers, so that no number of reads delays a removal or a write.
#[derive(Clone, Copy)]
enum LaneKind {
    General,
    Read,
}

struct Lane {
    queue: FairQueue<Job>,
    worker_count: usize,
    /// The running jobs with their start times, oldest first.
    running: Vec<(JobId, Instant)>,
    metrics: DiskMetrics,
}

impl Disk {
    /// Creates a disk that runs at most `threads` reads at once, and as many other jobs.
    pub fn new(threads: usize) -> Self {
        let max_workers = threads.max(1);
        let create_lane = |_| {
            Mutex::new(Lane {
                queue: FairQueue::new(),
                worker_count: 0,
                running: Vec::new(),
                metrics: DiskMetrics::default(),
            })
        };
        let scheduler = Scheduler {
            max_workers,
            lanes: std::array::from_fn(create_lane),
            read_depth: Mutex::new(ReadDepth::new(max_workers)),
            read_finished: Condvar::new(),
            has_used_kernel_readahead: AtomicBool::new(false),
            file_system: FileSystem::default(),
        };
        Self { scheduler: Arc::new(scheduler), application: 0 }
    }

    /// Returns a handle to the same disk whose jobs are charged to `application`. Applications that have
    /// waiting jobs get equal shares of the disk.
    #[must_use]
    pub fn for_application(&self, application: &str) -> Self {
        // A collision only makes two applications use one share.
        let application = foldhash::quality::FixedState::default().hash_one(application);
        Self { scheduler: self.scheduler.clone(), application }
    }

    /// Runs `job` on a thread that may block. It does not queue behind [reads](Self::run_read).
    ///
    /// # Errors
    /// The error of `job`, or another if `job` panics or the runtime shuts down before it starts.
    ///
    /// # Panics
    /// If it is first polled outside a tokio runtime.
    pub async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.run_in_lane(LaneKind::General, job).await
    }

    /// Like [`run`](Self::run), for a `job` that opens or reads a file to serve it, and reads a few MiB at most.
    ///
    /// # Errors
    /// The same as for [`run`](Self::run).
    ///
    /// # Panics
    /// If it is first polled outside a tokio runtime.
    pub async fn run_read<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.run_in_lane(LaneKind::Read, job).await.inspect_err(|error| self.count_read_error(error))
    }

    /// Counts `error` in the [metrics](Self::metrics). An error that a read job returns is counted already.
    pub fn count_read_error(&self, error: &io::Error) {
        self.scheduler.lock_lane(LaneKind::Read).metrics.count_error(error);
    }

    /// Returns a snapshot of the statistics of the disk's reads, for all applications.
    pub fn metrics(&self) -> DiskMetrics {
        let lane = self.scheduler.lock_lane(LaneKind::Read);
        DiskMetrics { queue_depth: (lane.queue.len() + lane.running.len()) as u64, ..lane.metrics }
    }

    /// Returns how long the oldest running read has taken so far, or zero if there is none.
    pub fn get_oldest_read_age(&self) -> Duration {
        let lane = self.scheduler.lock_lane(LaneKind::Read);
        lane.running.first().map_or(Duration::ZERO, |(_, start_time)| start_time.elapsed())
    }

    /// Whether `other` is a handle to the same disk.
    pub fn is_same_disk(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.scheduler, &other.scheduler)
    }

    /// Whether this is [known](Self::identify_file_system) to be a local file system, where opening a path that the
    /// kernel has cached never waits. On NFS and FUSE it calls the server.
    pub fn is_known_local(&self) -> bool {
        self.file_system().is_known_local()
    }

    /// Determines the kind of file system from `file`, which is on this disk. Blocks the thread.
    pub fn identify_file_system(&self, file: &std::fs::File) {
        self.file_system().identify(file);
    }

    pub(super) fn file_system(&self) -> &FileSystem {
        &self.scheduler.file_system
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.get_oldest_read_age() > STALL_THRESHOLD
    }

    /// Whether reading a resident page could submit readahead to a device that has stopped responding.
    pub(super) fn may_block_in_readahead(&self) -> bool {
        self.scheduler.has_used_kernel_readahead.load(Ordering::Relaxed) && self.is_stalled()
    }

    /// Calls `read`, which transfers `len` bytes from the device, when the read depth allows. Blocks the thread.
    ///
    /// The argument of `read` says whether to use the kernel's readahead. It allocates large folios, which takes a
    /// fifth of the CPU for large reads from flash. On a slow device it would read too much, in too many steps.
    pub(super) fn perform_read(&self, len: u64, read: impl FnOnce(bool) -> io::Result<()>) -> io::Result<()> {
        let Scheduler { read_depth, read_finished, has_used_kernel_readahead, .. } = &*self.scheduler;
        self.scheduler.lock_lane(LaneKind::Read).queue.charge(self.application, len);
        let Some(ticket) = read_depth.lock().take_ticket(len) else { return read(false) };
        let mut depth = read_depth.lock();
        read_finished.wait_while(&mut depth, |depth| !depth.can_start(ticket));
        let use_kernel_readahead = depth.is_device_fast();
        drop(depth);
        has_used_kernel_readahead.fetch_or(use_kernel_readahead, Ordering::Relaxed);
        let start_time = Instant::now();
        let result = catch_panic(|| read(use_kernel_readahead));
        read_depth.lock().finish(len, start_time.elapsed());
        read_finished.notify_all();
        result
    }

    async fn run_in_lane<T: Send + 'static>(
        &self,
        lane: LaneKind,
        job: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let runtime = tokio::runtime::Handle::current();
        let (sender, receiver) = oneshot::channel();
        let job = Box::new(move || drop(sender.send(catch_panic(job))));
        let (id, needs_worker) = self.scheduler.enqueue(lane, self.application, job);
        let _cancel_guard = CancelGuard { scheduler: &self.scheduler, lane, id };
        if needs_worker {
            let worker = Worker { scheduler: self.scheduler.clone(), lane, has_retired: false };
            runtime.spawn_blocking(move || worker.run());
        }
        receiver.await.unwrap_or_else(|_| Err(io::Error::other("the runtime has shut down")))
    }
}

impl Default for Disk {
    /// Eight threads, which keep the queue of a solid-state disk filled.
    fn default() -> Self {
        Self::new(8)
    }
}

impl fmt::Debug for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Disk").field("threads", &self.scheduler.max_workers).finish_non_exhaustive()
    }
}

impl Scheduler {
    fn lock_lane(&self, lane: LaneKind) -> parking_lot::MutexGuard<'_, Lane> {
        self.lanes[lane as usize].lock()
    }

    /// Queues `job`. Also returns whether the caller must start a worker, which has been counted already.
    fn enqueue(&self, lane: LaneKind, application: ApplicationId, job: Job) -> (JobId, bool) {
        let mut lane = self.lock_lane(lane);
        let id = lane.queue.push(application, job);
        let needs_worker = lane.worker_count < self.max_workers.min(lane.running.len() + lane.queue.len());
        lane.worker_count += usize::from(needs_worker);
        (id, needs_worker)
    }
}

/// Runs the jobs of one lane until it is empty.
struct Worker {
    scheduler: Arc<Scheduler>,
    lane: LaneKind,
    has_retired: bool,
}

impl Worker {
    fn run(mut self) {
        let mut lane = self.scheduler.lock_lane(self.lane);
        while let Some((id, job)) = lane.queue.start_next() {
            let start_time = Instant::now();
            lane.running.push((id, start_time));
            parking_lot::MutexGuard::unlocked(&mut lane, job);
            lane.metrics.read_latency.record(start_time.elapsed());
            lane.running.retain(|&(running_id, _)| running_id != id);
            lane.queue.finish(id);
        }
        // Under the same lock as the last `start_next`, or a new job could be left without a worker.
        lane.worker_count -= 1;
        drop(lane);
        self.has_retired = true;
    }
}

impl Drop for Worker {
    /// A runtime that shuts down drops a worker without running it. The last worker then fails the queued jobs.
    fn drop(&mut self) {
        if self.has_retired {
            return;
        }
        let mut lane = self.scheduler.lock_lane(self.lane);
        lane.worker_count -= 1;
        if lane.worker_count == 0 {
            lane.running.clear();
            let jobs = lane.queue.clear();
            drop(lane);
            drop(jobs);
        }
    }
}

/// Removes a job from its queue on drop, unless it has started.
struct CancelGuard<'a> {
    scheduler: &'a Scheduler,
    lane: LaneKind,
    id: JobId,
}

impl Drop for CancelGuard<'_> {
    fn drop(&mut self) {
        // Dropped after the lock is released, because a job can own anything.
        let _job = self.scheduler.lock_lane(self.lane).queue.cancel(self.id);
    }
}

fn catch_panic<T>(job: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    catch_unwind(AssertUnwindSafe(job)).unwrap_or_else(|_| Err(io::Error::other("a disk job panicked")))
}
