//! The admin endpoint.

use std::fs;
use std::io::Write;
use std::net::TcpStream;

use croupier_tests::service::wait_until;
use serde_json::{Map, Value, json};

use crate::support::{App, MAP_COUNT, Node, PARTITION_LENGTHS, assert_contains};

#[tokio::test]
async fn apps_and_metrics_count_what_was_served() {
    let node = Node::new();
    let service = node.launch().start();
    let outputs = node.write_executor("a");
    assert_eq!(service.get_page("/apps"), (200, "[]\n".into()));
    let app = App::new(&service, "app");
    for executor in ["1", "2"] {
        app.register(executor, &outputs.dirs).await.unwrap();
        app.verify_blocks(executor).await;
    }
    App::new(&service, "idle").register("1", &node.create_dirs("b")).await.unwrap();

    let bytes = 2 * MAP_COUNT * PARTITION_LENGTHS.iter().sum::<usize>() as u64;
    let expected = json!([
        {"id": "app", "executors": ["1", "2"], "bytes_served": bytes},
        {"id": "idle", "executors": ["1"], "bytes_served": 0},
    ]);
    let mut apps: Vec<Map<String, Value>> = serde_json::from_str(&service.get_page("/apps").1).unwrap();
    apps.iter_mut().for_each(|app| app.retain(|key, _| expected[0].get(key).is_some()));
    assert_eq!(json!(apps), expected);
    let counts =
        [("apps", 2), ("executors", 3), ("registrations_total", 3), ("blocks_total", 24), ("streams", 0)];
    for (name, count) in counts {
        assert_eq!(service.get_metric(&format!("croupier_{name}")), f64::from(count), "{name}");
    }
    wait_until("the bytes to be counted", || {
        (service.get_metric("croupier_sent_bytes_total") >= bytes as f64).then_some(())
    });
}

#[test]
fn health_reports_a_missing_root_until_it_returns() {
    let node = Node::new();
    let second = Node::new();
    let service = node.launch().option("--root", &second.root).start();
    assert_eq!(service.get_page("/healthz"), (200, "ok\n".into()));
    fs::rename(&second.root, second.root_parent.join("detached")).unwrap();
    let (status, reason) = service.get_page("/healthz");
    assert_eq!(status, 503);
    assert_contains(&reason, second.root.to_str().unwrap());
    fs::create_dir(&second.root).unwrap();
    assert_eq!(service.get_page("/healthz?verbose").0, 200);
}

#[tokio::test]
async fn an_id_with_control_characters_is_escaped_and_can_be_removed() {
    let node = Node::new();
    let service = node.launch().start();
    let id = "a/b \"ü\"\nFORGED\x1b[2J";
    App::new(&service, id).register(id, &node.create_dirs("a")).await.unwrap();
    assert_eq!(service.get_page("/apps").1.parse::<Value>().unwrap()[0]["id"], id);
    let escaped: String = id.bytes().map(|byte| format!("%{byte:02x}")).collect();
    assert_eq!(service.send_http_request("DELETE", &format!("/apps/{escaped}"), &[]).0, 200);
    let log = service.wait_for_log("removed an application");
    assert!(!log.contains("\nFORGED") && !log.contains('\x1b'), "{log}");
}

#[tokio::test]
async fn invalid_requests_change_nothing() {
    let node = Node::new();
    let service = node.launch().start();
    let app = App::new(&service, "app");
    app.register("1", &node.write_executor("a").dirs).await.unwrap();
    let _idle_connection = TcpStream::connect(("127.0.0.1", service.admin_port())).unwrap();
    TcpStream::connect(("127.0.0.1", service.admin_port())).unwrap().write_all(&[0xff; 100]).unwrap();
    let cases = [
        ("GET", "/", 404),
        ("GET", "/apps/app", 405),
        ("POST", "/apps/app", 405),
        ("DELETE", "/apps", 405),
        ("DELETE", "/apps/", 405),
        ("DELETE", "/apps/ap", 404),
        ("DELETE", "/apps/%ff", 400),
    ];
    for (method, path, status) in cases {
        assert_eq!(service.send_http_request(method, path, &[]).0, status, "{method} {path}");
    }
    app.verify_blocks("1").await;
}
