//! The jar in `integrations/yarn`, driven through Hadoop's `AuxiliaryService` API, with Spark's real client.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use croupier_tests::apps::{TestApp, list_app_ids};
use croupier_tests::service::{Launch, send_http_request, wait_until};
use croupier_tests::spark::{self, create_peer_command};
use tempfile::TempDir;

use crate::process::{Process, create_spark_command, find_free_ports, run_command};
use crate::{CROUPIER, JVM_LOCK, get_repository_path};

const APP_IDS: [&str; 3] =
    ["application_1700000000000_0001", "application_1700000000000_0002", "application_1700000000000_0003"];
const VOLATILE_DATA: &str = r#"{"secret":"three","spark.yarn.shuffle.server.recovery.disabled":true}"#;

/// The directories and the configuration of a NodeManager.
struct Node {
    directory: TempDir,
    settings: Vec<String>,
}

impl Node {
    fn new() -> Self {
        let mut node = Self { directory: TempDir::new().unwrap(), settings: Vec::new() };
        let jar = node.get_path("croupier-yarn.jar");
        let class_path = format!("{}/jars/*", run_command(&mut create_peer_command(["home"])));
        run_command(Command::new(get_repository_path("integrations/yarn/build")).arg(class_path).arg(&jar));
        for name in ["disk1", "disk2", "overlay", "recovery"] {
            fs::create_dir(node.get_path(name)).unwrap();
        }
        let base = node.directory.path().display().to_string();
        node.set("yarn.nodemanager.aux-services.spark_shuffle.class", "croupier.yarn.CroupierShuffleService");
        node.set(
            "yarn.nodemanager.aux-services.spark_shuffle.classpath",
            format!("{}:{base}/overlay/", jar.display()),
        );
        node.set("hadoop.tmp.dir", &base);
        node.set("yarn.nodemanager.local-dirs", format!("${{hadoop.tmp.dir}}/disk1, file://{base}/disk2"));
        node.set("spark.yarn.shuffle.stopOnFailure", true);
        node.set("croupier.yarn.program", CROUPIER);
        node.set("croupier.yarn.options", "--host 127.0.0.1");
        node
    }

    fn set(&mut self, key: &str, value: impl std::fmt::Display) {
        self.settings.push(format!("{key}={value}"));
    }

    fn get_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn get_app_directory(&self, disk: &str, app: &str) -> PathBuf {
        self.get_path(disk).join("usercache/user/appcache").join(app)
    }

    fn spawn_node_manager(&self) -> Process {
        let recovery_path = self.get_path("recovery");
        let args = ["node-manager", "--recovery-path", recovery_path.to_str().unwrap()];
        Process::spawn("the NodeManager", &mut create_spark_command(&args, &self.settings))
    }

    fn start_node_manager(&self) -> Process {
        let process = self.spawn_node_manager();
        assert_eq!(process.read_value("started:"), "true");
        process
    }
}

/// Returns once the service on `port` accepts the secret of `app` and serves its block.
fn wait_for_block(app: &TestApp, port: u16) {
    wait_until(&format!("a block of {}", app.id), || app.fetch_block(port).ok());
}

fn fetch_with_spark(
    directory: &Path,
    port: u16,
    app: &str,
    secret: &str,
    registers: bool,
) -> Result<(), String> {
    let options = ["--app", app, "--secret", secret, "--register", &registers.to_string()];
    // The first application uses the key exchange, and the others use SASL.
    let encryption = format!("spark.network.crypto.enabled={}", app == APP_IDS[0]);
    let settings = ["--conf", &encryption, "--conf", "spark.shuffle.io.maxRetries=0"];
    let report = spark::fetch_blocks(directory, port, &[&options[..], &settings].concat())?;
    assert_eq!(report["verified_blocks"], 8);
    Ok(())
}

#[test]
fn two_tenants_are_kept_apart_across_restarts_of_both_processes() {
    let _guard = JVM_LOCK.lock();
    let mut node = Node::new();
    let [port, admin_port] = find_free_ports();
    node.set("spark.authenticate", true);
    node.set("spark.authenticate.secret", "world-readable");
    node.set("spark.network.crypto.enabled", true);
    node.set("spark.network.crypto.saslFallback", true);
    node.set(
        "spark.shuffle.push.server.mergedShuffleFileManagerImpl",
        "org.apache.spark.network.shuffle.RemoteBlockPushResolver",
    );
    node.set("spark.shuffle.service.port", "overridden");
    node.set("croupier.yarn.options", format!("--host 127.0.0.1 --admin-port {admin_port}"));
    let property =
        format!("<property><name>spark.shuffle.service.port</name><value>{port}</value></property>");
    fs::write(
        node.get_path("overlay/spark-shuffle-site.xml"),
        format!("<configuration>{property}</configuration>"),
    )
    .unwrap();
    let [first, second, third] = APP_IDS;
    let [first_directory, second_directory] = [("disk1", first), ("disk2", second)].map(|(disk, app)| {
        let directory = node.get_app_directory(disk, app).join("blockmgr-1");
        spark::write_outputs(&directory, "2,4,10000");
        directory
    });
    let fetch_both = |registers| {
        fetch_with_spark(&first_directory, port, first, "one", registers).unwrap();
        fetch_with_spark(&second_directory, port, second, "two", registers).unwrap();
    };

    let mut node_manager = node.start_node_manager();
    assert!(send_http_request(admin_port, "GET", "/metrics", &[], "").1.contains("croupier_merge"));
    let unauthenticated = "application_1700000000000_0009";
    for (app, data) in
        [(unauthenticated, ""), (first, "one"), (first, "one"), (second, "two"), (third, VOLATILE_DATA)]
    {
        node_manager.send_command(&format!("initialize {app} {data}"));
    }
    let error = fetch_with_spark(&second_directory, port, first, "one", true).unwrap_err();
    assert!(error.contains("is not in the application's own directory"), "{error}");
    fetch_both(true);
    let error = fetch_with_spark(&second_directory, port, second, "one", false).unwrap_err();
    assert!(error.contains("wrong secret"), "{error}");
    let volatile = TestApp::create(third, &node.get_app_directory("disk1", third), Some("three"));
    volatile.register_executor(port).unwrap();
    let path = format!("/apps/{first}");
    assert_eq!(
        send_http_request(admin_port, "DELETE", &path, &["Authorization: Bearer world-readable"], "").0,
        401
    );
    assert!(!fs::read_to_string(node.get_path("recovery/secrets.jsonl")).unwrap().contains("three"));

    // Only the auxiliary service still has the secret that must not be stored.
    assert_eq!(node_manager.send_command("kill-children"), "1");
    wait_for_block(&volatile, port);
    fetch_both(false);

    // A restarted NodeManager does not initialize an application whose containers have exited.
    node_manager.kill_leader();
    wait_until("croupier to exit", || TcpStream::connect(("127.0.0.1", admin_port)).err());
    let node_manager = node.start_node_manager();
    fetch_both(false);
    volatile.fetch_block(port).unwrap_err();

    node_manager.send_command("stop-application application_1700000000000_0008");
    node_manager.send_command(&format!("stop-application {first}"));
    let list_apps = || send_http_request(admin_port, "GET", "/apps", &[], "").1;
    wait_until("the end of the application", || (!list_apps().contains(first)).then_some(()));
    assert!(list_apps().contains(second));
    assert!(first_directory.exists(), "the NodeManager deletes the files");
    let ended = TestApp::create(first, &node.get_app_directory("disk2", first), Some("one"));
    ended.register_executor(port).unwrap_err();

    node_manager.send_command("stop");
    TcpStream::connect(("127.0.0.1", port)).unwrap_err();
    let log = node_manager.read_log();
    assert!(!log.contains("ERROR"), "{log}");
}

#[test]
fn an_attached_service_receives_the_reports_that_it_missed() {
    let _guard = JVM_LOCK.lock();
    let mut node = Node::new();
    let [admin_port] = find_free_ports();
    let secret_path = node.get_path("secret");
    fs::write(&secret_path, b"\xff\x00 service secret\n").unwrap();
    let secret_setting = format!("spark.authenticate.secret.file={}", secret_path.display());
    let mut service = Launch::new(CROUPIER)
        .option("--root", node.get_path("disk1"))
        .args(["--cluster-manager", "yarn", "--admin-port", &admin_port.to_string()])
        .args(["--conf", "spark.authenticate=true", "--conf", &secret_setting])
        .start();
    node.settings.push(secret_setting);
    node.set("spark.authenticate", true);
    node.set("croupier.yarn.attach", format!("127.0.0.1:{admin_port}"));
    let node_manager = node.start_node_manager();
    let [ending, starting, volatile] = [(APP_IDS[0], "one"), (APP_IDS[1], "two"), (APP_IDS[2], "three")]
        .map(|(app, secret)| TestApp::create(app, &node.get_app_directory("disk1", app), Some(secret)));
    for (app, data) in [(&ending, "one"), (&volatile, VOLATILE_DATA)] {
        node_manager.send_command(&format!("initialize {} {data}", app.id));
        wait_until("the secret", || app.register_executor(service.port()).ok());
    }

    service.kill();
    node_manager.send_command(&format!("stop-application {}", ending.id));
    node_manager.send_command(&format!("initialize {} two", starting.id));
    service.restart();
    wait_until("the secret", || starting.register_executor(service.port()).ok());
    wait_for_block(&volatile, service.port());
    wait_until("the end", || (!list_app_ids(&service).contains(&ending.id)).then_some(()));

    assert_eq!(node_manager.send_command("kill-children"), "0");
    node_manager.send_command("stop");
    starting.fetch_block(service.port()).unwrap();
}

#[test]
fn a_failure_to_start_stops_the_node_manager_or_is_retried() {
    let _guard = JVM_LOCK.lock();
    let mut node = Node::new();
    let occupied = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = occupied.local_addr().unwrap().port();
    node.set("spark.shuffle.service.port", port);
    let node_manager = node.spawn_node_manager();
    assert_eq!(node_manager.read_value("started:"), "false");
    wait_until("the reason", || node_manager.read_log().contains("Address already in use").then_some(()));
    drop(node_manager);

    node.set("spark.yarn.shuffle.stopOnFailure", false);
    let node_manager = node.start_node_manager();
    drop(occupied);
    let app = TestApp::create(APP_IDS[0], &node.get_app_directory("disk2", APP_IDS[0]), None);
    node_manager.send_command(&format!("initialize {} ", app.id));
    wait_until("the service", || app.register_executor(port).ok());
    app.fetch_block(port).unwrap();
    node_manager.send_command(&format!("stop-application {}", app.id));
    wait_until("the end", || app.fetch_block(port).err());
}
