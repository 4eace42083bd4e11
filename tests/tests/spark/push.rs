//! Spark applications with push-based shuffle, on two hosts that each have a merging `croupier serve`.

use std::path::Path;
use std::thread::ScopedJoinHandle;
use std::time::Duration;

use croupier_tests::service::{MERGING_SETTING, Service, wait_until};
use croupier_tests::spark;
use serde_json::Value;

use crate::{JVM_LOCK, create_launch};

const MERGED_BLOCKS: &str = "croupier_merge_blocks_total";
const OPEN_PARTITIONS: &str = "croupier_merge_open_partitions";

/// Starts a service with `settings` at each of the hosts that `peer push-jobs` uses, on one port.
fn start_services(root: &Path, settings: &[&str]) -> [Service; 2] {
    let create_host_launch = |host: &str| {
        let launch = create_launch(root).option("--host", host).option("--state-dir", root.join(host));
        let merge_settings =
            [MERGING_SETTING, "spark.shuffle.push.server.minChunkSizeInMergedShuffleFile=32k"];
        merge_settings.iter().chain(settings).fold(launch, |launch, setting| launch.option("--conf", setting))
    };
    let first = create_host_launch("127.0.0.2").start();
    let second = create_host_launch("127.0.0.3").option("--port", first.port().to_string()).start();
    [first, second]
}

/// Panics unless every job gives the right result from merged chunks, with no task or stage retried.
fn run_jobs(root: &Path, port: u16, options: &[&str]) -> Vec<Value> {
    let args = ["push-jobs", "--local-dir", root.to_str().unwrap(), "--port", &port.to_string()];
    spark::run_peer(args.iter().chain(options))
}

/// Returns false if `jobs` has ended instead.
fn wait_for_pause<T>(pause_file: &Path, jobs: &ScopedJoinHandle<'_, T>) -> bool {
    while !pause_file.exists() && !jobs.is_finished() {
        std::thread::sleep(Duration::from_millis(10));
    }
    pause_file.exists()
}

#[test]
fn jobs_read_merged_chunks_although_the_mergers_are_killed_during_pushes_and_after_finalizing() {
    let _guard = JVM_LOCK.blocking_lock();
    let root = tempfile::tempdir().unwrap();
    let mut services = start_services(root.path(), &[]);
    let port = services[0].port();
    let pause_file = root.path().join("paused");
    let options = [
        "--only",
        "pause-during-pushes,pause-after-finalizing,fallback",
        "--pause-file",
        pause_file.to_str().unwrap(),
    ];
    let jobs = std::thread::scope(|scope| {
        let jobs = scope.spawn(|| run_jobs(root.path(), port, &options));
        if wait_for_pause(&pause_file, &jobs) {
            wait_until("pushed blocks to be written", || {
                (services[0].get_metric(MERGED_BLOCKS) > 0.0).then_some(())
            });
            assert!(services[0].get_metric(OPEN_PARTITIONS) > 0.0);
            services[0].restart();
            std::fs::remove_file(&pause_file).unwrap();
        }
        if wait_for_pause(&pause_file, &jobs) {
            services.iter_mut().for_each(Service::restart);
            std::fs::remove_file(&pause_file).unwrap();
        }
        jobs.join().unwrap()
    });

    let count_merged_blocks = |job: &Value| {
        ["Local", "Remote"]
            .map(|kind| job[format!("Merged {kind} Blocks Fetched")].as_u64().unwrap())
            .iter()
            .sum::<u64>()
    };
    assert!(
        count_merged_blocks(&jobs[0]) < count_merged_blocks(&jobs[1]),
        "the kill lost no block: {jobs:#?}"
    );
}

#[test]
fn a_sql_job_reads_merged_chunks_with_authentication() {
    let _guard = JVM_LOCK.blocking_lock();
    let root = tempfile::tempdir().unwrap();
    let services =
        start_services(root.path(), &["spark.authenticate=true", "spark.authenticate.secret=secret"]);
    assert_eq!(run_jobs(root.path(), services[0].port(), &["--only", "sql", "--secret", "secret"]).len(), 1);
    for service in services {
        assert!(service.get_metric(MERGED_BLOCKS) > 0.0);
        assert_eq!(service.get_metric("croupier_merge_write_errors_total"), 0.0);
    }
}
