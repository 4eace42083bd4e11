//! Decides which job runs next: start-time fair queueing among applications. No I/O, threads or clock.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

/// Every job costs this many bytes more than it reads. A hard disk transfers about as much during one seek.
const SEEK_COST: u64 = 1 << 20;

/// Identifies an application.
pub(super) type ApplicationId = u64;

/// Identifies a job in its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct JobId {
    application: ApplicationId,
    sequence: u64,
}

/// Starts the oldest job of the application that has been charged least, so no job starves.
///
/// Each job is [pushed](Self::push), and then either [cancelled](Self::cancel) or [started](Self::start_next)
/// and [finished](Self::finish).
pub(super) struct FairQueue<J> {
    /// The applications that have a queued or running job.
    applications: HashMap<ApplicationId, Application<J>>,
    /// The virtual time and id of each application that has a queued job.
    backlogged: BTreeSet<(u64, ApplicationId)>,
    /// The virtual time of the last job started. An idle application resumes from here, without credit.
    virtual_time: u64,
    next_sequence: u64,
    len: usize,
}

struct Application<J> {
    jobs: BTreeMap<u64, J>,
    running_count: usize,
    virtual_time: u64,
}

impl<J> FairQueue<J> {
    pub(super) fn new() -> Self {
        Self {
            applications: HashMap::default(),
            backlogged: BTreeSet::new(),
            virtual_time: 0,
            next_sequence: 0,
            len: 0,
        }
    }

    /// The number of jobs that have not started.
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn push(&mut self, application: ApplicationId, job: J) -> JobId {
        let id = JobId { application, sequence: self.next_sequence };
        self.next_sequence += 1;
        let now = self.virtual_time;
        self.update(application, |entry| {
            if entry.jobs.is_empty() {
                entry.virtual_time = entry.virtual_time.max(now);
            }
            entry.jobs.insert(id.sequence, job);
        });
        id
    }

    /// Removes and returns the job `id`, unless it has started.
    pub(super) fn cancel(&mut self, id: JobId) -> Option<J> {
        self.update(id.application, |entry| entry.jobs.remove(&id.sequence))
    }

    pub(super) fn start_next(&mut self) -> Option<(JobId, J)> {
        let &(start_time, application) = self.backlogged.first()?;
        self.virtual_time = self.virtual_time.max(start_time);
        self.update(application, |entry| {
            let (sequence, job) = entry.jobs.pop_first()?;
            entry.running_count += 1;
            entry.virtual_time += SEEK_COST;
            Some((JobId { application, sequence }, job))
        })
    }

    /// Charges `byte_count` bytes of I/O to `application`.
    pub(super) fn charge(&mut self, application: ApplicationId, byte_count: u64) {
        self.update(application, |entry| entry.virtual_time += byte_count);
    }

    pub(super) fn finish(&mut self, id: JobId) {
        self.update(id.application, |entry| entry.running_count -= 1);
    }

    /// Forgets all jobs, and returns the queued ones. Later jobs still get new ids.
    pub(super) fn clear(&mut self) -> Vec<J> {
        self.backlogged.clear();
        self.len = 0;
        self.applications.drain().flat_map(|(_, entry)| entry.jobs.into_values()).collect()
    }

    /// Applies `change` to an application, and keeps `backlogged` and `len` consistent with the result.
    fn update<T>(&mut self, application: ApplicationId, change: impl FnOnce(&mut Application<J>) -> T) -> T {
        let idle = || Application { jobs: BTreeMap::new(), running_count: 0, virtual_time: 0 };
        let entry = self.applications.entry(application).or_insert_with(idle);
        self.backlogged.remove(&(entry.virtual_time, application));
        self.len -= entry.jobs.len();
        let result = change(entry);
        self.len += entry.jobs.len();
        if !entry.jobs.is_empty() {
            self.backlogged.insert((entry.virtual_time, application));
        } else if entry.running_count == 0 {
            self.applications.remove(&application);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `job_count` jobs one at a time, and returns the cost of each application's. A job is its byte count.
    fn run_jobs(queue: &mut FairQueue<u64>, job_count: usize) -> [u64; 2] {
        let mut costs = [0; 2];
        for _ in 0..job_count {
            let (id, byte_count) = queue.start_next().unwrap();
            queue.charge(id.application, byte_count);
            queue.finish(id);
            costs[id.application as usize] += SEEK_COST + byte_count;
        }
        costs
    }

    #[test]
    fn applications_get_equal_disk_time_regardless_of_job_size_and_count() {
        let mut queue = FairQueue::new();
        for _ in 0..1000 {
            queue.push(0, 7 * SEEK_COST);
        }
        for _ in 0..400 {
            queue.push(1, 0);
        }
        let [large, small] = run_jobs(&mut queue, 360);
        assert!(large.abs_diff(small) <= 8 * SEEK_COST, "{large} and {small}");
    }

    #[test]
    fn a_new_application_runs_next_and_has_no_credit_for_its_idle_time() {
        let mut queue = FairQueue::new();
        for _ in 0..1000 {
            queue.push(0, 0);
        }
        run_jobs(&mut queue, 500);
        for _ in 0..100 {
            queue.push(1, 0);
        }
        assert_eq!(run_jobs(&mut queue, 1), [0, SEEK_COST]);
        assert_eq!(run_jobs(&mut queue, 100), [50 * SEEK_COST; 2]);
    }

    #[test]
    fn cancelled_and_finished_jobs_leave_no_state() {
        let mut queue = FairQueue::new();
        let ids = [0, 0, 1].map(|application| queue.push(application, 5));
        let (started, _) = queue.start_next().unwrap();
        assert_eq!(ids.map(|id| queue.cancel(id)), [None, Some(5), Some(5)]);
        queue.finish(started);
        assert_eq!((queue.len(), queue.applications.len(), queue.backlogged.len()), (0, 0, 0));
    }
}
