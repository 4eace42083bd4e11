//! A real standalone Master, Worker and driver.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};

use croupier_tests::apps::{TestApp, list_app_ids, wait_for_metric};
use croupier_tests::service::wait_until;
use tempfile::TempDir;

use crate::process::{Process, create_spark_command, find_free_ports};
use crate::{JVM_LOCK, create_launch};

const UP_METRIC: &str = "croupier_cluster_manager_up";

fn list_shuffle_files(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_shuffle_file =
        |path: &PathBuf| path.file_name().unwrap().to_string_lossy().starts_with("shuffle_");
    paths
        .flat_map(|path| if is_shuffle_file(&path) { vec![path] } else { list_shuffle_files(&path) })
        .collect()
}

#[test]
fn the_files_that_a_crashed_worker_leaves_are_removed_when_the_application_ends() {
    let _guard = JVM_LOCK.lock();
    let [root, work_directory] = [(); 2].map(|()| TempDir::new().unwrap());
    let [port, ui_port] = find_free_ports().map(|port| port.to_string());
    let master_url = format!("spark://127.0.0.1:{port}");
    let launch =
        create_launch(root.path()).args(["--cluster-manager", "standalone", "--cleanup-grace", "1s"]);
    let service = launch.option("--master-url", format!("http://127.0.0.1:{ui_port}")).start();
    wait_for_metric(&service, UP_METRIC, 0);

    let mut command = create_spark_command(&["class", "org.apache.spark.deploy.master.Master"], &[]);
    command.args(["--host", "127.0.0.1", "--port", &port, "--webui-port", &ui_port]);
    let master =
        Process::spawn("the Master", command.env("SPARK_MASTER_OPTS", "-Dspark.master.rest.enabled=false"));
    wait_until("the Master", || TcpStream::connect(format!("127.0.0.1:{ui_port}")).ok());
    let mut command = create_spark_command(&["class", "org.apache.spark.deploy.worker.Worker"], &[]);
    command.args([
        "--host",
        "127.0.0.1",
        "--webui-port",
        "0",
        "--cores",
        "1",
        "--memory",
        "1g",
        "--work-dir",
    ]);
    command.arg(work_directory.path()).arg(&master_url).env("SPARK_LOCAL_DIRS", root.path());
    let worker = Process::spawn("the Worker", &mut command);
    let settings =
        [format!("spark.master={master_url}"), format!("spark.shuffle.service.port={}", service.port())];
    let mut command = create_spark_command(&["driver"], &settings);
    let driver = Process::spawn("the driver", command.env("SPARK_LOCAL_DIRS", work_directory.path()));
    let app_id = driver.read_value("application");
    assert_eq!(driver.send_command("shuffle"), "4950");
    let files = list_shuffle_files(root.path());
    assert!(!files.is_empty());
    drop(worker);

    // The warning follows a full grace period of checks.
    let foreign = TestApp::start("app-20200101000000-0000", root.path(), &service, None);
    service.wait_for_log("the cluster manager does not know an application");
    assert!(list_app_ids(&service).contains(&app_id));
    assert!(files.iter().all(|file| file.exists()));

    driver.send_command("stop");
    wait_for_metric(&service, r#"croupier_cleaned_apps_total{reason="ended"}"#, 1);
    assert!(!files.iter().any(|file| file.exists()));
    assert_eq!(list_app_ids(&service), [&*foreign.id]);
    drop(master);
    wait_for_metric(&service, UP_METRIC, 0);
    foreign.assert_kept(&service);
}
