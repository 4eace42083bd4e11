//! `croupier admin` and `croupier serve --check`.

use std::fs;
use std::net::TcpListener;
use std::process::{Command, Output};

use croupier_tests::service::Service;
use serde_json::{Value, json};

use crate::apps::open_stream;
use crate::support::{App, Node, assert_contains, create_launch};

/// Runs `croupier` with `args`, checks its exit status, and returns its standard output and error.
#[track_caller]
fn run_croupier(args: &[&str], expected_code: i32) -> (String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_croupier-under-test"));
    command.args(args).env_remove("SPARK_LOCAL_DIRS").env_remove("SPARK_AUTHENTICATE_SECRET");
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(status.code(), Some(expected_code), "{stdout}{stderr}");
    (stdout, stderr)
}

#[track_caller]
fn run_admin(service: &Service, args: &[&str], expected_code: i32) -> (String, String) {
    let address = format!("127.0.0.1:{}", service.admin_port());
    run_croupier(&[&["admin"], args, &["--admin", &address]].concat(), expected_code)
}

#[tokio::test]
async fn admin_lists_and_removes_applications() {
    let node = Node::new();
    let service = node.launch().start();
    let unusual_id = "a/b?c ü\x1b[2J";
    App::new(&service, unusual_id).register("1", &node.create_dirs("a")).await.unwrap();
    App::new(&service, "app").register("1", &node.write_executor("b").dirs).await.unwrap();

    let (table, _) = run_admin(&service, &["apps"], 0);
    let rows: Vec<Vec<_>> = table.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(rows[1][..5], ["app", "394.75", "KiB", "1", "1"], "{table}");
    assert!(rows.len() == 3 && !table.contains('\x1b'), "{table}");
    let apps: Value = run_admin(&service, &["apps", "--json"], 0).0.parse().unwrap();
    assert_eq!(apps[0]["id"], unusual_id);

    let (removal, _) = run_admin(&service, &["remove", unusual_id, "--json"], 0);
    assert_eq!(removal.parse::<Value>().unwrap(), json!({"executors": 1, "files": 0}));
    assert_contains(&run_admin(&service, &["remove", "unknown"], 1).1, "is not registered");
    let _open_stream = open_stream(&service);
    assert_contains(&run_admin(&service, &["remove", "app"], 1).1, "--force");
    assert_eq!(
        run_admin(&service, &["remove", "app", "--force"], 0).0,
        "removed app: 1 executors, 12 files\n"
    );
}

#[tokio::test]
async fn admin_sends_the_secret_of_the_settings() {
    let node = Node::new();
    let mut service = node.launch().start();
    App::new(&service, "app").register("1", &node.create_dirs("a")).await.unwrap();
    service.stop();
    let secret_file = node.root_parent.join("secret");
    fs::write(&secret_file, [0, 255, 10]).unwrap();
    let file_setting = format!("spark.authenticate.secret.file={}", secret_file.display());
    let settings = ["--conf", "spark.authenticate=true", "--conf", &file_setting];
    let service = node.launch().args(settings).start();

    assert_contains(&run_admin(&service, &["remove", "app"], 1).1, "requires its secret");
    let wrong_args =
        ["remove", "app", "--conf", "spark.authenticate=true", "--conf", "spark.authenticate.secret=x"];
    assert_contains(&run_admin(&service, &wrong_args, 1).1, "rejected the secret");
    run_admin(&service, &[&["remove", "app"][..], &settings].concat(), 0);
}

#[test]
fn admin_health_exits_with_the_state_of_the_service() {
    let (node, second) = (Node::new(), Node::new());
    let service = node.launch().option("--root", &second.root).start();
    assert_eq!(run_admin(&service, &["health"], 0).0, "ok\n");
    fs::rename(&second.root, second.root_parent.join("detached")).unwrap();
    assert_contains(&run_admin(&service, &["health"], 1).1, second.root.to_str().unwrap());
    assert_eq!(run_admin(&service, &["health", "--json"], 1).0.parse::<Value>().unwrap()["healthy"], false);

    let block_address = format!("127.0.0.1:{}", service.port());
    assert_contains(
        &run_croupier(&["admin", "health", "--admin", &block_address], 1).1,
        "pass the admin port",
    );
    let silent_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let silent_address = silent_listener.local_addr().unwrap().to_string();
    let (_, error) = run_croupier(&["admin", "apps", "--admin", &silent_address, "--timeout", "100ms"], 1);
    assert_contains(&error, "did not respond");
}

#[test]
fn check_validates_beside_a_running_service_and_changes_nothing() {
    let node = Node::new();
    let service = node.launch().start();
    let port = service.port().to_string();
    let (stdout, _) =
        run_croupier(&["serve", "--check", "--root", node.root.to_str().unwrap(), "--port", &port], 0);
    assert_contains(&stdout, "the settings are valid");

    let new_root = node.root_parent.join("new");
    run_croupier(&["serve", "--check", "--conf", &format!("spark.local.dir={}", new_root.display())], 0);
    assert!(!new_root.exists());
}

#[test]
fn check_rejects_what_start_up_rejects() {
    let node = Node::new();
    let root = node.root.to_str().unwrap();
    let missing_root = node.root_parent.join("missing");
    let cases: [(&[&str], i32, &str); 7] = [
        (&[], 2, "no roots"),
        (&["--root", missing_root.to_str().unwrap()], 1, "cannot use the root"),
        (&["--root", root, "--host", "0.0.0.0"], 2, "--no-auth"),
        (&["--root", root, "--conf", "spark.network.timeout=soon"], 1, "spark.network.timeout"),
        (&["--root", root, "--conf", "spark.shuffle.service.index.cache.size=big"], 1, "cache.size"),
        (&["--root", root, "--conf", "spark.authenticate=true"], 1, "needs a secret"),
        (&["--root", root, "--conf", "spark.ssl.rpc.enabled=true"], 1, "spark.ssl"),
    ];
    for (args, code, expected) in cases {
        assert_contains(&run_croupier(&[&["serve", "--check"], args].concat(), code).1, expected);
        assert_eq!(create_launch().args(args).expect_startup_failure().code, Some(code));
    }
}

#[test]
fn misspelt_service_keys_are_reported_and_other_keys_are_not() {
    let node = Node::new();
    let file = node.root_parent.join("spark-defaults.conf");
    let lines = [
        "spark.shuffle.service.prot 7447",
        "spark.shufle.io.serverThreads 4",
        "spark.local.dirs /mnt",
        "spark.shuffle.service.somethingElseEntirely hunter2",
        "spark.executor.memory 4g",
        "spark.shuffle.service.enabled true",
        "spark.shuffle.io.MAXRETRIES 5",
        "spark.network.timeoutInterval 60s",
        "spark.ssl.ui.enabled false",
    ];
    fs::write(&file, lines.join("\n")).unwrap();
    let args = [
        "serve",
        "--check",
        "--root",
        node.root.to_str().unwrap(),
        "--properties-file",
        file.to_str().unwrap(),
    ];
    let (_, log) = run_croupier(&args, 0);
    assert_eq!(log.matches("is not a known key").count(), 4, "{log}");
    for expected in
        ["spark.shuffle.service.port?", "spark.shuffle.io.serverThreads?", "spark.local.dir?", "line 4 of"]
    {
        assert_contains(&log, expected);
    }
    assert!(!log.contains("hunter2"), "a value may be a secret");
    node.launch()
        .option("--properties-file", &file)
        .start()
        .wait_for_log("did you mean spark.shuffle.service.port?");
}
