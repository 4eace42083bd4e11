//! Runs a job's tasks on a fixed number of threads, and times each stage.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use croupier_shuffle::{Format, ShuffleManager, ShuffleSpec, ShuffleWriter};
use futures::executor::block_on;
use rustix::time::{ClockId, clock_gettime};

use super::args::{Args, Workload};
use super::rows::{Digest, PartitionSummary};

/// A workload, implemented with one of the library's record formats.
pub(super) trait Job: Sync {
    type Format: Format;

    fn create_spec(&self, shuffle_id: u32, args: &Args) -> Result<ShuffleSpec<Self::Format>>;

    fn write_rows(&self, ids: Range<u64>, writer: &mut ShuffleWriter<Self::Format>) -> Result<()>;

    fn consume_batch(&self, batch: <Self::Format as Format>::Batch, summary: &mut PartitionSummary);

    /// Generates the rows `ids` and returns their digest, without a shuffle.
    fn digest_rows(&self, ids: Range<u64>) -> Result<Digest>;
}

#[derive(Default)]
pub(super) struct RunResult {
    pub(super) map_time: Duration,
    pub(super) reduce_time: Duration,
    pub(super) cpu_time: Duration,
    pub(super) shuffle_bytes: u64,
    pub(super) spilled_bytes: u64,
    pub(super) digest: Digest,
}

pub(super) struct JobRunner<'a, J> {
    pub(super) args: &'a Args,
    pub(super) job: J,
    pub(super) manager: ShuffleManager,
}

impl<J: Job> JobRunner<'_, J> {
    /// Runs the map stage and the reduce stage, then removes the shuffle.
    pub(super) fn run_shuffle(&self, shuffle_id: u32) -> Result<RunResult> {
        let Self { args, job, manager } = self;
        let mut spec = job.create_spec(shuffle_id, args)?;
        if let Some(kind) = args.writer_kind() {
            spec = spec.writer(kind);
        }
        let shuffle = manager.register(spec)?;
        let initial_cpu_time = read_cpu_time();
        let (map_time, write_metrics) = self.run_stage(args.maps, |map| {
            let mut writer = shuffle.writer(map)?;
            job.write_rows(self.get_row_ids(map), &mut writer)?;
            let output = writer.commit()?;
            block_on(manager.tracker().register(output.status))?;
            Ok(output.metrics)
        })?;
        let (reduce_time, reduce_results) = self.run_stage(args.partitions, |partition| {
            let mut reader = shuffle.reader(partition..=partition)?;
            let mut summary = PartitionSummary::new();
            let mut read_batch =
                || if args.stream { block_on(reader.next_batch()) } else { reader.next_batch_blocking() };
            while let Some(batch) = read_batch()? {
                job.consume_batch(batch, &mut summary);
            }
            ensure!(
                summary.is_sorted || args.workload != Workload::Sort,
                "partition {partition} is not sorted"
            );
            Ok((summary.digest, reader.metrics().memory))
        })?;
        let cpu_time = read_cpu_time() - initial_cpu_time;
        block_on(manager.tracker().remove_shuffle(shuffle_id))?;
        manager.remove(shuffle_id)?;

        let map_memory = write_metrics.iter().map(|metrics| metrics.memory);
        let reduce_memory = reduce_results.iter().map(|&(_, memory)| memory);
        Ok(RunResult {
            map_time,
            reduce_time,
            cpu_time,
            shuffle_bytes: write_metrics.iter().map(|metrics| metrics.bytes).sum(),
            spilled_bytes: map_memory.chain(reduce_memory).map(|memory| memory.spilled_disk_bytes).sum(),
            digest: reduce_results
                .iter()
                .map(|&(digest, _)| digest)
                .fold(Digest::default(), Digest::merge_with),
        })
    }

    /// Runs map tasks that only generate and digest their rows.
    pub(super) fn run_generator(&self) -> Result<RunResult> {
        let initial_cpu_time = read_cpu_time();
        let (map_time, digests) =
            self.run_stage(self.args.maps, |map| self.job.digest_rows(self.get_row_ids(map)))?;
        let digest = digests.into_iter().fold(Digest::default(), Digest::merge_with);
        Ok(RunResult {
            map_time,
            cpu_time: read_cpu_time() - initial_cpu_time,
            digest,
            ..RunResult::default()
        })
    }

    fn get_row_ids(&self, map: u32) -> Range<u64> {
        let get_first_id =
            |map| (u128::from(self.args.row_count()) * map / u128::from(self.args.maps)) as u64;
        get_first_id(u128::from(map))..get_first_id(u128::from(map) + 1)
    }

    /// Calls `run_task` with each index below `task_count`. Returns the elapsed time, and the results in any order.
    fn run_stage<T: Send>(
        &self,
        task_count: u32,
        run_task: impl Fn(u32) -> Result<T> + Sync,
    ) -> Result<(Duration, Vec<T>)> {
        let start = Instant::now();
        let next_index = AtomicU32::new(0);
        let run_worker = || -> Result<Vec<T>> {
            let indexes = std::iter::repeat_with(|| next_index.fetch_add(1, Ordering::Relaxed));
            indexes.take_while(|&index| index < task_count).map(&run_task).collect()
        };
        let results = std::thread::scope(|scope| {
            let workers: Vec<_> = (0..self.args.threads).map(|_| scope.spawn(run_worker)).collect();
            workers
                .into_iter()
                .map(|worker| worker.join().expect("a task panicked"))
                .collect::<Result<Vec<_>>>()
        })?;
        Ok((start.elapsed(), results.into_iter().flatten().collect()))
    }
}

fn read_cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}
