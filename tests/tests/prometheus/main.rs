//! The metrics, alert rules and dashboard, with the real `promtool` and `prometheus`, which must be on `PATH`.

use std::fs;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use croupier_tests::outputs::{Outputs, create_block_id, create_client};
use croupier_tests::service::{Launch, Service, wait_until};
use croupier_transport::TransportContext;
use futures::StreamExt;
use serde_json::{Value, json};

const MONITORING_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/monitoring");

/// A Prometheus server that scrapes one service. It is killed on drop.
struct Prometheus {
    process: Child,
    url: String,
    _directory: tempfile::TempDir,
}

impl Prometheus {
    fn start(service: &Service) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let targets = json!([{"targets": [format!("127.0.0.1:{}", service.admin_port())]}]);
        let config = json!({"scrape_configs": [{"job_name": "croupier", "scrape_interval": "1s", "static_configs": targets}]});
        fs::write(directory.path().join("prometheus.yml"), config.to_string()).unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut command = Command::new("prometheus");
        command.current_dir(&directory).args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--log.level=warn",
        ]);
        let process =
            command.arg(format!("--web.listen-address={address}")).spawn().expect("prometheus is on PATH");
        Self { process, url: format!("http://{address}"), _directory: directory }
    }

    /// Returns the series of `query`, or the error.
    fn run_query(&self, query: &str) -> Result<Vec<Value>, String> {
        let output = run_promtool(&["query", "instant", "--format=json", &self.url, query], Stdio::null())?;
        Ok(serde_json::from_str(&output).unwrap())
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn run_promtool(args: &[&str], stdin: Stdio) -> Result<String, String> {
    let mut command = Command::new("promtool");
    let output = command
        .args(args)
        .current_dir(MONITORING_DIRECTORY)
        .stdin(stdin)
        .output()
        .expect("promtool is on PATH");
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    if output.status.success() { Ok(stdout) } else { Err(stdout + &stderr) }
}

/// Starts a service that has served a block and rejected another.
async fn start_service(outputs: &Outputs) -> Service {
    // A label's value must be escaped.
    let unusual_root = outputs.path().join("quote\" backslash\\ newline\n");
    fs::create_dir(&unusual_root).unwrap();
    let launch = Launch::new(env!("CARGO_BIN_EXE_croupier-under-test")).option("--root", outputs.path());
    let service = launch.option("--root", unusual_root).start();
    let client = create_client(&TransportContext::default());
    client.register_executor(&service.peer_addr(), "1", &outputs.dirs).await.unwrap();
    let fetch = client.fetch(&service.peer_addr(), "1", vec![create_block_id(0, 0), create_block_id(9, 0)]);
    assert_eq!(fetch.count().await, 2);
    service
}

#[tokio::test]
async fn promtool_accepts_the_metrics() {
    let outputs = Outputs::new(1, &[1000]);
    let service = start_service(&outputs).await;
    let page_path = outputs.path().join("metrics.txt");
    fs::write(&page_path, service.get_page("/metrics").1).unwrap();
    run_promtool(&["check", "metrics"], fs::File::open(page_path).unwrap().into()).unwrap();
}

#[test]
fn every_alert_rule_is_tested_and_passes() {
    run_promtool(&["check", "rules", "alerts.yml"], Stdio::null()).unwrap();
    run_promtool(&["test", "rules", "alerts-test.yml"], Stdio::null()).unwrap();
    let [rules, tests] = ["alerts.yml", "alerts-test.yml"]
        .map(|name| fs::read_to_string(format!("{MONITORING_DIRECTORY}/{name}")).unwrap());
    for name in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(tests.contains(&format!("alertname: {name}\n")), "{name} has no test");
    }
}

#[tokio::test]
async fn every_dashboard_query_has_a_result_in_prometheus() {
    let outputs = Outputs::new(1, &[1000]);
    let service = start_service(&outputs).await;
    let prometheus = Prometheus::start(&service);
    wait_until("two scrapes", || {
        std::thread::sleep(std::time::Duration::from_millis(500));
        prometheus.run_query("sum_over_time(up[1m]) >= 2").ok().filter(|series| !series.is_empty())
    });
    let dashboard: Value =
        fs::read_to_string(format!("{MONITORING_DIRECTORY}/dashboard.json")).unwrap().parse().unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter().filter(|panel| panel["type"] != "row");
    for target in panels.flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let query =
            target["expr"].as_str().unwrap().replace("$instance", ".+").replace("$__rate_interval", "1m");
        let series = prometheus.run_query(&query).unwrap();
        assert!(!series.is_empty(), "{query} has no result");
        let legend = target["legendFormat"].as_str().unwrap();
        for (label, _) in legend.split("{{").filter_map(|part| part.split_once("}}")) {
            assert!(series[0]["metric"][label].is_string(), "{query} has no label {label}");
        }
    }
}
