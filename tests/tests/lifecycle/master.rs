//! Responses of a standalone Master that are hard to get from a real one.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;

use croupier_tests::apps::{TestApp, wait_for_metric};
use croupier_tests::service::{Launch, wait_until};
use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;

use crate::create_launch;

const UP_METRIC: &str = "croupier_cluster_manager_up";

struct MockMaster {
    url: String,
    /// The response, and the number of requests since it was set.
    state: Arc<Mutex<(String, usize)>>,
}

impl MockMaster {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let master =
            Self { url: format!("http://{}", listener.local_addr().unwrap()), state: Arc::default() };
        let state = master.state.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
                let mut state = state.lock();
                state.1 += 1;
                let _ = stream.write_all(state.0.as_bytes());
            }
        });
        master
    }

    fn set_response(&self, status: &str, body: &str) {
        *self.state.lock() =
            (format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}", body.len()), 0);
    }

    fn set_apps(&self, status: &str, active: &[&str], completed: &[&str]) {
        let encode = |ids: &[&str]| ids.iter().map(|id| json!({"id": id})).collect::<Vec<_>>();
        let page =
            json!({"status": status, "activeapps": encode(active), "completedapps": encode(completed)});
        self.set_response("200 OK", &page.to_string());
    }

    /// Waits until the service has acted on the current response several times.
    fn wait_for_checks(&self) {
        self.state.lock().1 = 0;
        wait_until("requests to the Master", || (self.state.lock().1 >= 4).then_some(()));
    }

    fn create_launch(&self, root: &Path, grace: &str) -> Launch {
        create_launch(root).args([
            "--cluster-manager",
            "standalone",
            "--master-url",
            &self.url,
            "--cleanup-grace",
            grace,
        ])
    }
}

#[test]
fn absence_ends_only_an_application_that_the_master_has_listed() {
    let root = TempDir::new().unwrap();
    let master = MockMaster::start();
    master.set_apps("ALIVE", &["running", "forgotten"], &["completed"]);
    let mut service = master.create_launch(root.path(), "0").start();
    let [running, forgotten, foreign] =
        ["running", "forgotten", "foreign"].map(|id| TestApp::start(id, root.path(), &service, None));
    TestApp::start("completed", root.path(), &service, None).wait_for_removal(&service);
    let record_path = root.path().join("croupier-state/observed-apps.jsonl");
    wait_until("the record", || {
        std::fs::read_to_string(&record_path).ok().filter(|text| text.contains("forgotten"))
    });
    service.kill();

    let other_cluster = MockMaster::start();
    other_cluster.set_apps("ALIVE", &[], &[]);
    let mut misdirected = other_cluster.create_launch(root.path(), "0").start();
    other_cluster.wait_for_checks();
    [&running, &forgotten].iter().for_each(|app| app.assert_kept(&misdirected));
    misdirected.kill();

    master.set_apps("ALIVE", &["running"], &[]);
    service.restart();
    forgotten.wait_for_removal(&service);
    master.wait_for_checks();
    [&running, &foreign].iter().for_each(|app| app.assert_kept(&service));
    wait_for_metric(&service, "croupier_unknown_apps", 1);
    service.wait_for_log("the cluster manager does not know an application");
}

#[test]
fn an_error_or_a_master_that_is_not_the_leader_keeps_every_application() {
    let root = TempDir::new().unwrap();
    let [master, standby] = [(); 2].map(|()| MockMaster::start());
    master.set_apps("ALIVE", &["app"], &[]);
    standby.set_apps("STANDBY", &[], &[]);
    let launch =
        master.create_launch(root.path(), "0").option("--master-url", format!("{}/json", standby.url));
    let service = launch.args(["--app-idle-timeout", "1ms"]).start();
    let app = TestApp::start("app", root.path(), &service, None);
    master.wait_for_checks();
    wait_for_metric(&service, UP_METRIC, 1);

    let redirect_target = MockMaster::start();
    let redirect = format!("302 Found\r\nLocation: {}/json/", redirect_target.url);
    let responses = [
        ("200 OK", r#"{"status": "RECOVERING", "activeapps": [], "completedapps": []}"#),
        ("200 OK", r#"{"status": "ALIVE", "activeapps": ["#),
        ("200 OK", r#"{"status": "ALIVE"}"#),
        ("200 OK", "<html>"),
        ("500 Server Error", r#"{"status": "ALIVE", "activeapps": [], "completedapps": []}"#),
        (&redirect, ""),
    ];
    for (status, body) in responses {
        master.set_response(status, body);
        master.wait_for_checks();
        app.assert_kept(&service);
        assert_eq!(service.get_metric(UP_METRIC), 0.0);
    }
    assert_eq!(redirect_target.state.lock().1, 0);

    standby.set_apps("ALIVE", &[], &["app"]);
    app.wait_for_removal(&service);
}

#[test]
fn an_ended_application_is_kept_while_it_is_accessed() {
    let root = TempDir::new().unwrap();
    let master = MockMaster::start();
    master.set_apps("ALIVE", &["accessed", "quiet"], &[]);
    let service = master.create_launch(root.path(), "3s").start();
    let [accessed, quiet] = ["accessed", "quiet"].map(|id| TestApp::start(id, root.path(), &service, None));
    master.wait_for_checks();

    let end_time = std::time::Instant::now();
    master.set_apps("ALIVE", &[], &["accessed", "quiet"]);
    wait_until("the removal", || {
        accessed.fetch_block(service.port()).unwrap();
        (!quiet.directory().exists()).then_some(())
    });
    assert!(end_time.elapsed().as_secs() >= 3, "the grace period starts at the end, not at the last access");
    accessed.assert_kept(&service);
    accessed.wait_for_removal(&service);
    wait_for_metric(&service, r#"croupier_cleaned_apps_total{reason="ended"}"#, 2);
}
