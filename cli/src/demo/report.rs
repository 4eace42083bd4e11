//! The progress bar, and the summary that is printed at the end.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use croupier_shuffle::{MemoryMetrics, ReadMetrics, WriteMetrics};
use indicatif::{BinaryBytes, HumanCount, ProgressBar, ProgressStyle};
use parking_lot::{Mutex, MutexGuard};

use super::cluster::Cluster;

#[derive(Default)]
pub(super) struct Report(Mutex<Totals>);

#[derive(Default)]
pub(super) struct Totals {
    pub(super) word_count: u64,
    pub(super) distinct_word_count: u64,
    shuffled_record_count: u64,
    written_bytes: u64,
    spill_count: u64,
    spilled_bytes: u64,
    local_blocks: u64,
    remote_blocks: u64,
    blocks_to_disk: u64,
    bytes_to_disk: u64,
    phase_durations: Vec<(&'static str, Duration)>,
}

impl Report {
    /// Runs and times `phase`. It has a progress bar if `step_count` is not 0 and standard error is a terminal.
    pub(super) fn run_phase(
        &self,
        name: &'static str,
        step_count: u64,
        phase: impl FnOnce(&ProgressBar) -> Result<()>,
    ) -> Result<()> {
        let style = ProgressStyle::with_template("{prefix:>6} {wide_bar} {percent:>3}% {elapsed}")?;
        let progress = if step_count > 0 { ProgressBar::new(step_count) } else { ProgressBar::hidden() };
        let progress = progress.with_style(style).with_prefix(name);
        let start_time = Instant::now();
        let result = phase(&progress);
        progress.finish_and_clear();
        self.lock_totals().phase_durations.push((name, start_time.elapsed()));
        result
    }

    pub(super) fn lock_totals(&self) -> MutexGuard<'_, Totals> {
        self.0.lock()
    }

    pub(super) fn add_write_metrics(&self, metrics: &WriteMetrics) {
        let mut totals = self.lock_totals();
        totals.written_bytes += metrics.bytes;
        totals.add_spills(metrics.memory);
    }

    pub(super) fn add_read_metrics(&self, metrics: &ReadMetrics) {
        let mut totals = self.lock_totals();
        totals.shuffled_record_count += metrics.records;
        totals.local_blocks += metrics.fetch.local_blocks;
        totals.remote_blocks += metrics.fetch.remote_blocks;
        totals.blocks_to_disk += metrics.fetch.blocks_to_disk;
        totals.bytes_to_disk += metrics.fetch.bytes_to_disk;
        totals.add_spills(metrics.memory);
    }

    pub(super) fn write_summary(
        &self,
        cluster: &Cluster,
        map_count: u32,
        partition_count: u32,
        output: &mut impl Write,
    ) -> io::Result<()> {
        let totals = self.lock_totals();
        let transport_metrics = cluster.transport.metrics();
        let executor_count = cluster.executor_count();
        let [words, distinct, shuffled] =
            [totals.word_count, totals.distinct_word_count, totals.shuffled_record_count].map(HumanCount);
        let Totals { spill_count, local_blocks, remote_blocks, blocks_to_disk, .. } = *totals;
        let phases = totals
            .phase_durations
            .iter()
            .map(|(name, duration)| format!("{name} {:.2} s", duration.as_secs_f64()));
        let lines = [
            (
                "tasks",
                format!("{map_count} maps and {partition_count} reducers, on {executor_count} executors"),
            ),
            ("records", format!("{words} words, {distinct} distinct; {shuffled} shuffled after combining")),
            ("written", BinaryBytes(totals.written_bytes).to_string()),
            ("spilled", format!("{} in {spill_count} spills", BinaryBytes(totals.spilled_bytes))),
            ("blocks", format!("{remote_blocks} fetched, {local_blocks} read locally")),
            ("sent by sendfile", BinaryBytes(transport_metrics.bytes_sendfile).to_string()),
            ("sent gathered", BinaryBytes(transport_metrics.bytes_gathered).to_string()),
            ("fetched to disk", format!("{} in {blocks_to_disk} blocks", BinaryBytes(totals.bytes_to_disk))),
            ("time", phases.collect::<Vec<_>>().join(", ")),
        ];
        writeln!(output)?;
        lines.iter().try_for_each(|(label, value)| writeln!(output, "{label:<17} {value}"))
    }
}

impl Totals {
    fn add_spills(&mut self, memory: MemoryMetrics) {
        self.spill_count += memory.spills;
        self.spilled_bytes += memory.spilled_disk_bytes;
    }
}
