//! Faults between a query's map stage and its reduce stage.

use std::path::PathBuf;

use datafusion::error::Result;
use rustix::process::Signal;
use tpch::ExecutorProcess;

use crate::support::{ADAPTIVE, AGGREGATE, Fixture, Job, STATIC, Settings, list_files, run_test, wait_until};

const EXECUTOR: &[&str] = &["--croupier", "--vcores", "1", "--executor-heartbeat-interval-seconds", "1"];
/// The scheduler notices the loss of an executor that has a running task only by its missing heartbeats.
const SCHEDULER: &[&str] =
    &["--executor-timeout-seconds", "15", "--expire-dead-executor-interval-seconds", "1"];

/// Returns the data files of the map outputs that `executor` has committed.
fn list_committed_outputs(executor: &ExecutorProcess) -> Vec<PathBuf> {
    let files = list_files(&executor.work_directory);
    let indexes = files.iter().filter(|path| path.extension().is_some_and(|extension| extension == "index"));
    indexes.map(|path| path.with_extension("data")).collect()
}

/// Runs a query, and calls `inject_fault` with an executor that has committed three of its four map outputs.
/// The other executor is stopped until then, so the reduce stage cannot have started.
async fn run_with_fault(planner: Settings<'_>, inject_fault: fn(&ExecutorProcess)) -> (Fixture, Result<Job>) {
    let fixture = Fixture::start_with_scheduler(SCHEDULER, &[EXECUTOR, EXECUTOR]).await;
    let client = fixture.connect(&[planner]).await;
    let [victim, other] = &fixture.cluster.executors[..] else { unreachable!() };
    other.send_signal(Signal::STOP).unwrap();
    let inject_after_maps = async {
        wait_until("the maps have committed", || list_committed_outputs(victim).len() == 3).await;
        inject_fault(victim);
        other.send_signal(Signal::CONT).unwrap();
    };
    let (result, ()) = tokio::join!(client.run_query(AGGREGATE), inject_after_maps);
    (fixture, result)
}

/// Asserts that the static planner recovers, and that the adaptive planner returns no wrong rows. If there is an
/// `expected_message`, a reader must have reported it.
fn assert_recovery(inject_fault: fn(&ExecutorProcess), expected_message: Option<&'static str>) {
    run_test(async move || {
        for planner in [STATIC, ADAPTIVE] {
            let (fixture, result) = run_with_fault(planner, inject_fault).await;
            let logs = fixture.cluster.read_logs();
            match result {
                Ok(job) => assert_eq!(job.rows, fixture.compute_expected(AGGREGATE).await),
                Err(error) => assert_eq!(planner, ADAPTIVE, "{error}\n{logs}"),
            }
            assert!(expected_message.is_none_or(|message| logs.contains(message)), "{logs}");
        }
    });
}

#[test]
fn a_killed_executor_never_changes_the_result() {
    assert_recovery(|victim| victim.send_signal(Signal::KILL).unwrap(), None);
}

#[test]
fn a_flipped_byte_never_changes_the_result() {
    let flip_byte = |victim: &ExecutorProcess| {
        let path = &list_committed_outputs(victim)[0];
        let mut bytes = std::fs::read(path).unwrap();
        let offset = bytes.len() / 2;
        bytes[offset] ^= 1;
        std::fs::write(path, bytes).unwrap();
    };
    assert_recovery(flip_byte, Some("does not match its CRC32C checksum"));
}

#[test]
fn a_deleted_map_output_never_changes_the_result() {
    let delete_output =
        |victim: &ExecutorProcess| std::fs::remove_file(&list_committed_outputs(victim)[0]).unwrap();
    assert_recovery(delete_output, Some("cannot fetch shuffle_0_"));
}
