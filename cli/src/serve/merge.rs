//! The settings and the metrics of push-based merge.

use std::fmt;

use anyhow::{Result, bail};
use croupier_blockstore::{MergeConfig, Merger};

use super::metric_writer::MetricWriter;
use crate::settings::Settings;

const MERGING_CLASS: &str = "org.apache.spark.network.shuffle.RemoteBlockPushResolver";
const NON_MERGING_CLASS: &str = "org.apache.spark.network.shuffle.NoOpMergedShuffleFileManager";

/// Returns `None` if merging is off. `server_memory_limit` is the budget of the whole server.
pub(super) fn build_merge_config(
    settings: &Settings,
    server_memory_limit: usize,
) -> Result<Option<MergeConfig>> {
    let is_enabled =
        settings.parse("spark.shuffle.push.server.mergedShuffleFileManagerImpl", parse_manager_class)?;
    if is_enabled != Some(true) {
        return Ok(None);
    }
    let defaults = MergeConfig::default();
    let min_chunk_len =
        settings.parse_size("spark.shuffle.push.server.minChunkSizeInMergedShuffleFile", 1)?;
    let max_write_errors =
        settings.parse_integer("spark.shuffle.push.server.ioExceptionsThresholdDuringMerge")?;
    let results_timeout = settings.parse_duration("spark.shuffle.push.results.timeout")?;
    Ok(Some(MergeConfig {
        min_chunk_len: min_chunk_len.unwrap_or(defaults.min_chunk_len),
        max_write_errors: max_write_errors.unwrap_or(defaults.max_write_errors),
        memory_limit: server_memory_limit / 2,
        // The rest of the driver's timeout is for storing the state and sending the response.
        finalize_timeout: results_timeout.map_or(defaults.finalize_timeout, |timeout| timeout / 4 * 3),
        ..defaults
    }))
}

/// Returns whether the class `name` merges.
fn parse_manager_class(name: &str) -> Result<bool> {
    if name.eq_ignore_ascii_case(MERGING_CLASS) {
        Ok(true)
    } else if name.eq_ignore_ascii_case(NON_MERGING_CLASS) {
        Ok(false)
    } else {
        bail!("expected {MERGING_CLASS} or {NON_MERGING_CLASS}")
    }
}

pub(super) fn encode_merge_metrics(merger: &Merger, writer: &mut MetricWriter<'_>) -> fmt::Result {
    let metrics = merger.metrics();
    let counters = [
        ("merge_blocks", "Pushed blocks written to merged files.", metrics.merged_blocks),
        ("merge_bytes", "Bytes of pushed blocks written to merged files.", metrics.merged_bytes),
        ("merge_appends", "Writes that appended blocks to merged files.", metrics.appends),
        ("merge_ignored_bytes", "Bytes of pushed blocks that were not merged.", metrics.ignored_bytes),
        ("merge_write_errors", "Writes to merged files that failed.", metrics.write_errors),
        ("merge_finalizations", "Merges finalized.", metrics.finalizations.count),
        (
            "merge_meta_requests",
            "Requests for the bitmaps of a merged partition.",
            metrics.meta_requests.count,
        ),
    ];
    counters.into_iter().try_for_each(|(name, help, count)| writer.write_counter(name, help, count))?;
    let ignored_blocks = [
        ("duplicate", metrics.duplicate_blocks),
        ("late", metrics.late_blocks),
        ("stale", metrics.stale_blocks),
        ("skipped", metrics.skipped_blocks),
    ];
    let series = ignored_blocks.map(|(reason, count)| ([("reason", reason)], count));
    writer.write_counters(
        "merge_ignored_blocks",
        "Pushed blocks that were not merged, by reason.",
        series,
    )?;
    let durations = [
        ("merge_finalization_seconds", "Time spent finalizing merges.", metrics.finalizations.total),
        ("merge_meta_request_seconds", "Time spent reading bitmaps.", metrics.meta_requests.total),
    ];
    durations
        .into_iter()
        .try_for_each(|(name, help, total)| writer.write_counter(name, help, total.as_secs_f64()))?;
    let gauges = [
        ("merge_apps", "Applications that can push.", metrics.apps),
        ("merge_open_partitions", "Merged partitions that are not finalized.", metrics.open_partitions),
        ("merge_queued_blocks", "Pushed blocks that wait to be written.", metrics.queued_blocks),
        ("merge_queued_bytes", "Memory of the pushed blocks that wait to be written.", metrics.queued_bytes),
    ];
    gauges.into_iter().try_for_each(|(name, help, value)| writer.write_gauge(name, help, value))
}
