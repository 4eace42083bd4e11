//! `GET /metrics`: the service's metrics, read from its components at each scrape.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use croupier_blockstore::DiskStatus;
use croupier_transport::ServerMonitor;
use hyper::header::ACCEPT;
use hyper::{HeaderMap, StatusCode};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text, text};
use prometheus_client::registry::Registry;

use super::http::{Response, build_response};
use super::merge::encode_merge_metrics;
use super::metric_writer::MetricWriter;
use super::service::Service;

const OPENMETRICS_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const PROMETHEUS_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
/// How long a scrape waits for a disk. Scrapes do not wait for one that has exceeded it already.
const DISK_TIMEOUT: Duration = Duration::from_secs(2);

/// The service, with the values that had to be awaited.
#[derive(Debug)]
struct Scrape {
    service: Arc<Service>,
    disks: Vec<DiskStatus>,
    may_have_blocks: bool,
}

/// Responds in the OpenMetrics format if `headers` accept it, and otherwise in Prometheus's text format.
pub(super) async fn render_metrics(service: Arc<Service>, headers: &HeaderMap) -> Response {
    let (disks, may_have_blocks) = tokio::join!(
        service.storage.check_disks(DISK_TIMEOUT),
        service.storage.may_have_blocks(DISK_TIMEOUT)
    );
    let mut registry = Registry::with_prefix("croupier");
    registry.register_collector(Box::new(Scrape { service, disks, may_have_blocks }));

    let mut accepted_types = headers.get_all(ACCEPT).into_iter().filter_map(|value| value.to_str().ok());
    let mut body = String::new();
    let (content_type, result) = if accepted_types.any(|types| types.contains("application/openmetrics-text"))
    {
        (OPENMETRICS_TYPE, text::encode(&mut body, &registry))
    } else {
        // The last line is a comment in this format. It shows a script that the page is complete.
        let result = prometheus_text::encode(&mut body, &registry).and_then(|()| text::encode_eof(&mut body));
        (PROMETHEUS_TYPE, result)
    };
    result.expect("writing to a string cannot fail");
    build_response(StatusCode::OK, content_type, body)
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let writer = &mut MetricWriter(encoder);
        let version = [("version", env!("CARGO_PKG_VERSION"))];
        writer.write_gauges("build_info", "Always 1. The label gives the version.", [(version, 1)])?;
        writer.write_gauge(
            "has_live_data",
            "1 if a registered application has blocks on this node, or a disk could not be searched.",
            u64::from(self.may_have_blocks),
        )?;
        encode_registry_metrics(&self.service, writer)?;
        self.service.cleanup_metrics.lock().encode(writer)?;
        encode_request_metrics(&self.service, writer)?;
        encode_transport_metrics(&self.service, writer)?;
        encode_memory_metrics(&self.service, writer)?;
        self.service.merger.iter().try_for_each(|merger| encode_merge_metrics(merger, writer))?;
        encode_disk_metrics(&self.disks, writer)
    }
}

fn encode_registry_metrics(service: &Service, writer: &mut MetricWriter<'_>) -> fmt::Result {
    let registry = service.registry.metrics();
    let gauges = [
        ("apps", "Applications that have an executor registered.", registry.apps),
        ("executors", "Executors registered.", registry.executors),
        (
            "state_damaged_bytes",
            "Corrupt bytes in the state files that were loaded.",
            registry.unreadable_state_bytes,
        ),
    ];
    gauges.into_iter().try_for_each(|(name, help, value)| writer.write_gauge(name, help, value))
}

fn encode_request_metrics(service: &Service, writer: &mut MetricWriter<'_>) -> fmt::Result {
    let blocks = service.blocks.metrics();
    let counters = [
        ("open_requests", "Requests that opened a stream of blocks.", blocks.opens.count),
        ("registrations", "Registrations of executors.", blocks.registrations.count),
        ("blocks", "Blocks requested; a range counts as its partitions.", blocks.blocks),
        ("chunks", "Chunks requested; a range counts as one.", blocks.chunks),
    ];
    counters.into_iter().try_for_each(|(name, help, count)| writer.write_counter(name, help, count))?;
    let durations = [
        ("open_request_seconds", "Time spent opening streams.", blocks.opens.total),
        ("registration_seconds", "Time spent registering executors.", blocks.registrations.total),
    ];
    durations
        .into_iter()
        .try_for_each(|(name, help, total)| writer.write_counter(name, help, total.as_secs_f64()))?;
    let histograms = [
        ("open_duration_seconds", "Time to open a stream.", &blocks.open_latency),
        ("registration_duration_seconds", "Time to register an executor.", &blocks.registration_latency),
        (
            "read_duration_seconds",
            "Time until a block is ready to send, for one of each stream.",
            &blocks.read_latency,
        ),
    ];
    histograms.into_iter().try_for_each(|(name, help, value)| writer.write_histogram(name, help, value))?;
    writer.write_gauge("streams", "Streams that have unrequested blocks.", blocks.open_streams)?;
    let rejections = blocks.iter_rejections().map(|(reason, count)| ([("reason", reason)], count));
    writer.write_counters("rejections", "Requests that failed, by reason.", rejections)?;
    let diagnoses = blocks.iter_diagnoses().map(|(cause, count)| ([("cause", cause)], count));
    writer.write_counters("corrupt_blocks", "Blocks that readers reported corrupt, by diagnosis.", diagnoses)
}

fn encode_transport_metrics(service: &Service, writer: &mut MetricWriter<'_>) -> fmt::Result {
    let transport = service.context.metrics();
    let sent_bytes = transport.bytes_sendfile + transport.bytes_gathered + transport.bytes_copied;
    let counters = [
        ("sent_bytes", "Bytes of response bodies.", sent_bytes),
        ("sendfile_bytes", "Bytes of response bodies sent with sendfile.", transport.bytes_sendfile),
        ("refused_requests", "Requests that received a failure response.", transport.requests_refused),
        ("memory_waits", "Times that a connection waited for the memory budget.", transport.memory_waits),
        ("opened_connections", "Connections accepted.", transport.connections_opened),
        ("failed_connections", "Connections that ended in an error.", transport.connections_failed),
        (
            "failed_handshakes",
            "Connections that failed in authentication or TLS.",
            transport.handshakes_failed,
        ),
    ];
    counters.into_iter().try_for_each(|(name, help, count)| writer.write_counter(name, help, count))?;
    writer.write_gauge("connections", "Connections that are open.", transport.connections_active)?;
    let max_connections = service.context.config().max_connections as u64;
    writer.write_gauge("max_connections", "The maximum number of open connections.", max_connections)?;
    let help = "Time from queueing responses until the socket has accepted them, for a sample.";
    writer.write_histogram("send_duration_seconds", help, &transport.send_latency)
}

fn encode_memory_metrics(service: &Service, writer: &mut MetricWriter<'_>) -> fmt::Result {
    let used_bytes = service.monitor.get().map_or(0, ServerMonitor::memory_used);
    let gauges = [
        ("memory_bytes", "Memory charged to the budget.", used_bytes as u64),
        (
            "memory_limit_bytes",
            "The size of the budget.",
            service.context.config().server_memory_limit as u64,
        ),
        ("index_cache_bytes", "Memory used by cached indexes.", service.cache.index_bytes()),
        ("cached_files", "Data files kept open.", service.cache.open_files() as u64),
    ];
    gauges.into_iter().try_for_each(|(name, help, value)| writer.write_gauge(name, help, value))?;
    let Some(resident_bytes) = read_resident_bytes() else { return Ok(()) };
    writer.write_gauge("resident_memory_bytes", "The resident set size of the process.", resident_bytes)
}

fn encode_disk_metrics(disks: &[DiskStatus], writer: &mut MetricWriter<'_>) -> fmt::Result {
    let disks: Vec<_> =
        disks.iter().map(|disk| ([("disk", disk.path.to_string_lossy().into_owned())], disk)).collect();
    let list_series = |get_value: fn(&DiskStatus) -> Option<u64>| {
        disks.iter().filter_map(move |(labels, disk)| Some((labels.clone(), get_value(disk)?)))
    };
    let help = "0 if the disk is missing, unmounted, hung, read-only or full.";
    writer.write_gauges("disk_healthy", help, list_series(|disk| Some(disk.is_healthy.into())))?;
    let help = "The capacity of the file system.";
    writer.write_gauges("disk_size_bytes", help, list_series(|disk| Some(disk.space?.total_bytes)))?;
    let help = "The space that is available to unprivileged users.";
    writer.write_gauges("disk_free_bytes", help, list_series(|disk| Some(disk.space?.free_bytes)))?;
    let help = "Reads that are waiting or running.";
    writer.write_gauges("disk_queue_depth", help, list_series(|disk| Some(disk.metrics.queue_depth)))?;

    let errors = disks.iter().flat_map(|([label], DiskStatus { metrics, .. })| {
        let counts = [
            ("missing_file", metrics.missing_file_errors),
            ("invalid_file", metrics.invalid_file_errors),
            ("permission", metrics.permission_errors),
            ("io", metrics.io_errors),
        ];
        counts.map(|(kind, count)| ([label.clone(), ("kind", kind.to_owned())], count))
    });
    writer.write_counters("disk_errors", "Reads that failed, by kind.", errors)?;
    let latencies = disks.iter().map(|(labels, disk)| (labels.clone(), disk.metrics.read_latency));
    writer.write_histograms(
        "disk_read_duration_seconds",
        "Time of a read that missed the page cache.",
        latencies,
    )
}

/// Returns `None` on a system without Linux's `/proc`.
fn read_resident_bytes() -> Option<u64> {
    let statistics = std::fs::read_to_string("/proc/self/statm").ok()?;
    let page_count: u64 = statistics.split(' ').nth(1)?.parse().ok()?;
    Some(page_count * rustix::param::page_size() as u64)
}
