//! Metrics, liveness, and the logs of failures.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use croupier::settings::Settings;
use croupier_blockstore::files::ChecksumAlgorithm;
use croupier_blockstore::{BlockServer, CorruptionCause, ExecutorId, Transfer};
use croupier_faults::BadDisk;
use croupier_tests::outputs::create_block_id;
use croupier_tests::service::{Service, wait_until};
use croupier_transport::disk::fault::Operation;
use croupier_transport::protocol::Message;
use croupier_transport::{LatencyHistogram, TransportContext};
use futures::StreamExt;
use proptest::prelude::*;
use serde_json::Value;

use crate::apps::{LARGE_BLOCK_LEN, open_stream, send_frame};
use crate::support::{App, BlockedDisk, Node, assert_contains, create_layout, open_with_roots};

/// It exists only with `--cluster-manager`.
const OPTIONAL_METRIC: &str = "croupier_cluster_manager_up";
const TIMEOUT: Duration = Duration::from_secs(60);

/// Returns the lines with `message` in the JSON log of `service`, which has stopped.
fn collect_lines(service: &Service, message: &str) -> Vec<Value> {
    let log = service.read_log();
    log.lines().map(|line| line.parse::<Value>().unwrap()).filter(|line| line["message"] == message).collect()
}

fn list_metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|character: char| !character.is_ascii_alphanumeric() && character != '_');
    words.filter(|word| word.starts_with("croupier_")).collect()
}

fn read_project_file(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)).unwrap()
}

#[test]
fn every_metric_is_documented_and_every_query_names_a_metric() {
    let node = Node::new();
    let (_, page) = node.launch().start().get_page("/metrics");
    assert!(page.ends_with("# EOF\n"));
    let pages = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs")).unwrap();
    let manual: String = pages.filter_map(|page| fs::read_to_string(page.unwrap().path()).ok()).collect();
    let documented_names = list_metric_names(&manual);
    for line in page.lines().filter_map(|line| line.strip_prefix("# TYPE ")) {
        assert!(documented_names.contains(line.split(' ').next().unwrap()), "{line} is not documented");
    }
    let mut names = list_metric_names(&page);
    names.insert(OPTIONAL_METRIC);
    for path in ["deploy/monitoring/alerts.yml", "deploy/monitoring/dashboard.json", "docs/monitoring.md"] {
        let text = read_project_file(path);
        let unknown_names: Vec<_> = list_metric_names(&text).difference(&names).copied().collect();
        assert!(unknown_names.is_empty(), "{path} names {unknown_names:?}");
    }
}

#[tokio::test]
async fn fetches_are_timed_and_disks_are_reported() {
    let node = Node::new();
    let service = node.launch().start();
    let app = App::new(&service, "app");
    app.register("1", &node.write_executor("a").dirs).await.unwrap();
    for _ in 0..3 {
        app.verify_blocks("1").await;
    }
    for (name, count) in [("open", 3.0), ("read", 3.0), ("registration", 1.0)] {
        assert_eq!(service.get_metric(&format!("croupier_{name}_duration_seconds_count")), count);
        assert_eq!(
            service.get_metric(&format!("croupier_{name}_duration_seconds_bucket{{le=\"+Inf\"}}")),
            count
        );
    }
    assert!(service.get_metric("croupier_send_duration_seconds_count") >= 1.0);
    let get_disk_metric =
        |name: &str| service.get_metric(&format!("croupier_disk_{name}{{disk={:?}}}", node.root));
    assert!(get_disk_metric("read_duration_seconds_count") >= 1.0);
    assert_eq!(get_disk_metric("healthy"), 1.0);
    assert!((1.0..=get_disk_metric("size_bytes")).contains(&get_disk_metric("free_bytes")));
    assert!(service.get_metric("croupier_resident_memory_bytes") > 1e6);
    assert_eq!(service.get_metric("croupier_memory_limit_bytes"), f64::from(256 << 20));
    assert_eq!(
        service.get_metric(concat!("croupier_build_info{version=\"", env!("CARGO_PKG_VERSION"), "\"}")),
        1.0
    );
}

#[tokio::test]
async fn each_failure_is_counted_by_reason_and_logged_once_with_its_fields() {
    let node = Node::new();
    let mut service = node.launch().args(["--log-format", "json"]).start();
    let outputs = node.write_executor("a");
    outputs.open_data_file(1).set_len(10).unwrap();
    let app = App::new(&service, "app");
    app.register("1", &outputs.dirs).await.unwrap();
    app.fetch_rejected_block("1", create_block_id(99, 0)).await;
    app.fetch_rejected_block("1", create_block_id(1, 2)).await;
    app.fetch_rejected_block("2", create_block_id(0, 0)).await;
    app.register("3", &create_layout(&node.root_parent)).await.unwrap_err();

    let counts =
        [("block_unavailable", 2.0), ("unknown_executor", 1.0), ("registration", 1.0), ("unauthorized", 0.0)];
    for (reason, count) in counts {
        assert_eq!(service.get_metric(&format!("croupier_rejections_total{{reason=\"{reason}\"}}")), count);
    }
    for (kind, count) in [("missing_file", 1.0), ("invalid_file", 1.0), ("io", 0.0)] {
        let name = format!("croupier_disk_errors_total{{disk={:?},kind=\"{kind}\"}}", node.root);
        assert_eq!(service.get_metric(&name), count);
    }
    assert!(service.stop().success());
    let lines = collect_lines(&service, "rejected a request");
    let fields: Vec<_> = lines
        .iter()
        .map(|line| ["app", "executor", "block", "path", "cause"].map(|name| line[name].as_str()))
        .collect();
    let [missing_path, truncated_path] =
        [99, 1].map(|map| outputs.dirs.path(format!("shuffle_0_{map}_0.data")));
    let expected = [
        [Some("app"), Some("1"), Some("shuffle_0_99_0"), missing_path.to_str(), Some("block_unavailable")],
        [Some("app"), Some("1"), Some("shuffle_0_1_2"), truncated_path.to_str(), Some("block_unavailable")],
        [Some("app"), Some("2"), Some("shuffle_0_0_0"), None, Some("unknown_executor")],
        [Some("app"), Some("3"), None, None, Some("registration")],
    ];
    assert_eq!(fields, expected);
    assert_contains(lines[1]["reason"].as_str().unwrap(), "its index says");
}

#[tokio::test]
async fn a_failure_in_the_middle_of_a_block_is_logged_with_its_application_and_file() {
    let node = Node::new();
    let mut service = node.launch().args(["--log-format", "json"]).start();
    let outputs = node.write_executor("a");
    let data_file = outputs.write_sparse(0, &[LARGE_BLOCK_LEN]);
    App::new(&service, "app").register("1", &outputs.dirs).await.unwrap();
    let (mut stream, chunk) = open_stream(&service);
    send_frame(&mut stream, Message::ChunkFetchRequest { chunk }, &[]);
    stream.read_exact(&mut [0; 21]).unwrap();
    data_file.set_len(0).unwrap();
    assert!(io::copy(&mut stream, &mut io::sink()).unwrap_or(0) < LARGE_BLOCK_LEN);

    assert!(service.stop().success());
    let line = &collect_lines(&service, "closing the connection")[0];
    assert_eq!(line["app"], "app");
    assert_eq!(line["path"].as_str(), outputs.dirs.path("shuffle_0_0_0.data").to_str());
}

#[tokio::test]
async fn a_wrong_secret_is_counted_and_logged_with_its_application() {
    let node = Node::new();
    let mut service =
        node.launch().env("SPARK_AUTHENTICATE_SECRET", "right").args(["--log-format", "json"]).start();
    let mut settings = Settings::default();
    settings.set("spark.authenticate", true, "the test");
    settings.set("spark.authenticate.secret", "wrong", "the test");
    let client = settings.create_block_client(&TransportContext::default(), "app").unwrap();
    client.register_executor(&service.peer_addr(), "1", &node.create_dirs("a")).await.unwrap_err();
    wait_until("the failure to be counted", || {
        (service.get_metric("croupier_failed_handshakes_total") == 1.0).then_some(())
    });
    assert!(service.stop().success());
    assert_eq!(collect_lines(&service, "authentication failed")[0]["app"], "app");
}

#[tokio::test]
async fn diagnosed_corruption_is_counted_and_logged() {
    let node = Node::new();
    let mut service = node.launch().args(["--log-format", "json"]).start();
    let outputs = node.write_executor("a");
    outputs.open_data_file(1).write_all_at(b"corrupt", 0).unwrap();
    let app = App::new(&service, "app");
    app.register("1", &outputs.dirs).await.unwrap();
    for (map, cause, label) in [(1, CorruptionCause::Disk, "disk"), (2, CorruptionCause::Network, "network")]
    {
        let diagnosis =
            app.client.diagnose(&app.peer, "1", create_block_id(map, 0), ChecksumAlgorithm::Adler32, 1);
        assert_eq!(diagnosis.await.unwrap(), cause);
        assert_eq!(service.get_metric(&format!("croupier_corrupt_blocks_total{{cause=\"{label}\"}}")), 1.0);
    }
    assert!(service.stop().success());
    let lines = collect_lines(&service, "a reader reported a corrupt block");
    let path = outputs.dirs.path("shuffle_0_1_0.data");
    let fields = ["app", "executor", "block", "path", "cause"].map(|name| lines[0][name].as_str().unwrap());
    assert_eq!(fields, ["app", "1", "shuffle_0_1_0", path.to_str().unwrap(), "disk"]);
}

#[tokio::test]
async fn a_noisy_application_hides_no_line_of_another() {
    let node = Node::new();
    let mut service = node.launch().args(["--log-format", "json"]).start();
    let noisy = App::new(&service, "noisy");
    let ids = (0..3000).map(|map| create_block_id(map, 0)).collect();
    assert_eq!(noisy.client.fetch(&noisy.peer, "1", ids).transfer(Transfer::Streams).count().await, 3000);
    App::new(&service, "quiet").fetch_rejected_block("1", create_block_id(0, 0)).await;

    assert!(service.stop().success());
    let lines = collect_lines(&service, "rejected a request");
    let count_lines = |app: &str| lines.iter().filter(|line| line["app"] == app).count() as u64;
    assert_eq!(count_lines("quiet"), 1);
    assert!(count_lines("noisy") <= 140);
    let summaries = collect_lines(&service, "suppressed repeated log lines");
    assert!(summaries.iter().all(|line| line["app"] == "noisy"), "{summaries:?}");
    let suppressed_count: u64 = summaries.iter().map(|line| line["lines"].as_u64().unwrap()).sum();
    assert_eq!(suppressed_count + count_lines("noisy"), 3000);
}

#[test]
fn a_missing_disk_fails_health_but_not_liveness() {
    let (node, second) = (Node::new(), Node::new());
    let service = node.launch().option("--root", &second.root).start();
    fs::rename(&second.root, second.root_parent.join("detached")).unwrap();
    assert_eq!(service.get_page("/healthz").0, 503);
    assert_eq!(service.get_page("/livez"), (200, "ok\n".into()));
    for (root, is_healthy) in [(&node.root, true), (&second.root, false)] {
        assert_eq!(
            service.get_metric(&format!("croupier_disk_healthy{{disk={root:?}}}")),
            f64::from(is_healthy)
        );
        let has_space =
            service.get_page("/metrics").1.contains(&format!("croupier_disk_free_bytes{{disk={root:?}}}"));
        assert_eq!(has_space, is_healthy);
    }
}

#[tokio::test]
async fn a_hung_disk_takes_one_thread_for_each_query_and_hides_no_other_disk() {
    let (healthy, hung) = (Node::new(), Node::new());
    let registry = open_with_roots([&healthy, &hung]);
    for (app, node) in [("healthy", &healthy), ("hung", &hung)] {
        registry.register_executor(ExecutorId::new(app, "1"), &node.write_executor("a").dirs).await.unwrap();
    }
    let storage = registry.create_storage_monitor();
    let blocked_disk = BlockedDisk::new(&hung.root, |operation, _| operation == Operation::Read);
    let timeout = Duration::from_secs(1);
    for _ in 0..5 {
        let (apps, disks, may_have_blocks) = tokio::join!(
            storage.measure_apps(timeout),
            storage.check_disks(timeout),
            storage.may_have_blocks(timeout)
        );
        assert!(may_have_blocks);
        assert!(disks.iter().any(|disk| disk.path == hung.root && !disk.is_healthy && disk.space.is_none()));
        assert!(apps.get("hung").is_none_or(|usage| usage.files == 0 && usage.measured_at.is_none()));
    }
    wait_until("one blocked thread for each query", || (blocked_disk.get_blocked_count() == 3).then_some(()));
    assert_eq!(storage.measure_apps(timeout).await["healthy"].files, 12);

    drop(blocked_disk);
    let apps = storage.measure_apps(TIMEOUT).await;
    assert_eq!(apps["hung"].files, 12);
    assert!(apps["hung"].measured_at.is_some());
}

#[tokio::test(flavor = "multi_thread")]
async fn device_errors_and_waiting_reads_are_attributed_to_their_disk() {
    let node = Node::new();
    let registry = node.open_registry();
    let storage = registry.create_storage_monitor();
    let blocks = BlockServer::new(registry);
    let server = blocks.bind(TransportContext::default().server(), "127.0.0.1:0").await.unwrap();
    let app = App::with_peer(server.peer_addr(), "app");
    app.register("1", &node.write_executor("a").dirs).await.unwrap();
    let get_metrics = async || storage.check_disks(TIMEOUT).await[0].metrics;

    let failing_disk = BadDisk::failing(&node.root.join("a"), ErrorKind::Other, |_, _| true);
    app.fetch_rejected_block("1", create_block_id(0, 0)).await;
    assert_eq!(get_metrics().await.io_errors, 1);
    let blocked_disk = BlockedDisk::new(&node.root.join("a"), |operation, _| operation == Operation::Read);
    drop(failing_disk);

    let _uncached_disk = BadDisk::failing(&node.root.join("a"), ErrorKind::WouldBlock, |operation, _| {
        operation == Operation::TryRead
    });
    let fetch = tokio::spawn(async move { app.fetch("1", create_block_id(1, 0)).await });
    wait_until("the read to block", || (blocked_disk.get_blocked_count() == 1).then_some(()));
    assert_eq!(get_metrics().await.queue_depth, 1);
    drop(blocked_disk);
    fetch.await.unwrap().unwrap();
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(18), ..ProptestConfig::default() })]

    #[test]
    fn histogram_buckets_count_the_durations_up_to_their_bounds(
        samples in prop::collection::vec((0..60_u64, 0..10_u32), 0..50),
    ) {
        let durations: Vec<_> = samples.iter().map(|&(digits, exponent)| Duration::from_nanos(digits * 10_u64.pow(exponent))).collect();
        let mut histogram = LatencyHistogram::default();
        durations.iter().for_each(|&duration| histogram.record(duration));
        let mut cumulative_count = 0;
        for (bound, count) in histogram.iter_buckets() {
            cumulative_count += count as usize;
            let expected = durations.iter().filter(|&&duration| bound.is_none_or(|bound| duration <= bound)).count();
            prop_assert_eq!(cumulative_count, expected);
        }
        prop_assert_eq!(histogram.sum(), durations.iter().sum::<Duration>());
    }
}
