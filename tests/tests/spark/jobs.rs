//! Complete Spark applications that use `croupier serve`.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use croupier_faults::{Direction, Fault, Harm, Proxy};
use croupier_tests::spark;
use serde_json::Value;

use crate::{JVM_LOCK, create_launch};

/// Panics unless every job passes, with no task or stage retried.
fn run_jobs(root: &Path, port: u16, options: &[&str]) -> Vec<Value> {
    let args = ["jobs", "--local-dir", root.to_str().unwrap(), "--port", &port.to_string()];
    let jobs = spark::run_peer(args.iter().chain(options));
    assert!(!jobs.is_empty() && jobs.iter().all(|job| job["ok"] == true), "{jobs:#?}");
    jobs
}

#[test]
fn every_job_passes() {
    let _guard = JVM_LOCK.blocking_lock();
    let root = tempfile::tempdir().unwrap();
    let service = create_launch(root.path()).start();
    run_jobs(root.path(), service.port(), &[]);
    assert!(service.get_metric("croupier_sendfile_bytes_total") > 0.0);
    assert_eq!(service.get_metric("croupier_failed_connections_total"), 0.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_with_default_retries_survives_a_kill_during_a_fetch_without_a_stage_retry() {
    let _guard = JVM_LOCK.lock().await;
    let root = tempfile::tempdir().unwrap();
    let mut service = create_launch(root.path()).start();
    // The job fetches about 32 MiB. The throttle extends the fetch so that the kill interrupts it.
    let proxy =
        Proxy::start(service.peer_addr(), |_| vec![Fault::to_client(1 << 20, Harm::Throttle(8 << 20))]).await;
    let path = root.path().to_owned();
    let port = proxy.peer_addr().port();
    let options = ["--only", "skew-to-disk", "--conf", "spark.shuffle.io.maxRetries=3"];
    let job = tokio::task::spawn_blocking(move || run_jobs(&path, port, &options));
    while proxy.passed(Direction::ToClient) < 2 << 20 && !job.is_finished() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    service.kill();
    tokio::time::sleep(Duration::from_secs(2)).await;
    service.restart();

    job.await.unwrap();
    assert!(service.get_metric("croupier_sendfile_bytes_total") > 0.0, "the fetch ended before the kill");
    assert_eq!(service.get_metric("croupier_registrations_total"), 0.0);
}

/// Spark does not retry `GetLocalDirsForExecutors`, so the connection must wait in the inherited listener's queue.
#[tokio::test(flavor = "multi_thread")]
async fn a_job_with_host_local_reads_survives_a_restart_with_an_inherited_listener() {
    let _guard = JVM_LOCK.lock().await;
    let root = tempfile::tempdir().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut service = create_launch(root.path()).listener(listener.try_clone().unwrap()).start();
    let pause_file = root.path().join("paused");
    let job = tokio::task::spawn_blocking({
        let path = root.path().to_owned();
        let port = service.port();
        let pause_file = pause_file.to_str().unwrap().to_owned();
        move || run_jobs(&path, port, &["--only", "host-local", "--pause-file", &pause_file])
    });
    while !pause_file.exists() && !job.is_finished() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    assert!(!job.is_finished(), "the job did not pause: {:?}", job.await);
    assert!(service.stop().success());

    // A listener is readable while a connection is queued. Only the stream type can wait for that without accepting.
    listener.set_nonblocking(true).unwrap();
    let listener = tokio::net::TcpStream::from_std(OwnedFd::from(listener).into()).unwrap();
    std::fs::remove_file(&pause_file).unwrap();
    let connection_pending = tokio::time::timeout(Duration::from_secs(60), listener.readable()).await;
    assert!(connection_pending.is_ok(), "no executor connected while the service was stopped");
    service.restart();

    job.await.unwrap();
    assert_eq!(service.get_metric("croupier_registrations_total"), 0.0);
    assert_eq!(service.get_metric("croupier_blocks_total"), 0.0, "the reads were not host-local");
}
