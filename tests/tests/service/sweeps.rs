//! Registrations whose directories are deleted, disappear temporarily, or are on an unavailable disk.

use std::fs;
use std::path::Path;
use std::time::Duration;

use croupier_blockstore::files::{ChecksumAlgorithm, LocalDirs};
use croupier_blockstore::{BlockSource, ExecutorId, RegistryConfig};
use croupier_faults::BadDisk;
use croupier_faults::leaks::eventually;
use croupier_tests::outputs::create_block_id;
use croupier_transport::disk::fault::Operation;
use futures::future::try_join_all;

use crate::support::{
    App, BlockedDisk, Node, assert_contains, assert_rejected, get_health_error, list_executors,
    open_registry, open_with_roots, register_executor,
};

#[tokio::test]
async fn an_application_that_ended_during_downtime_is_unregistered_and_an_idle_one_is_kept() {
    let node = Node::new();
    let mut service = node.launch().start();
    for name in ["ended", "idle"] {
        App::new(&service, name).register("1", &node.write_executor(name).dirs).await.unwrap();
    }
    service.kill();
    fs::remove_dir_all(node.root.join("ended")).unwrap();
    service.restart();
    service.wait_for_log("unregistered executors");
    assert_rejected(
        App::new(&service, "ended").fetch("1", create_block_id(0, 0)).await,
        "Executor is not registered",
    );
    App::new(&service, "idle").verify_blocks("1").await;
    assert_eq!(service.get_metric("croupier_executors"), 1.0);
}

#[tokio::test]
async fn an_executor_is_restored_when_its_directory_returns_even_after_a_restart() {
    for restarts in [false, true] {
        let node = Node::new();
        let mut registry = node.open_registry();
        register_executor(&registry, "1", &node.write_executor("a").dirs).await.unwrap();
        fs::rename(node.root.join("a"), node.root_parent.join("detached")).unwrap();
        assert_eq!(registry.sweep().await.unwrap(), 1);
        if restarts {
            drop(registry);
            registry = node.open_registry();
        }
        registry.sweep().await.unwrap();
        assert!(registry.apps().is_empty());

        fs::rename(node.root_parent.join("detached"), node.root.join("a")).unwrap();
        assert_eq!(registry.sweep().await.unwrap(), 0);
        assert_eq!(list_executors(&registry), ["app/1"]);
        registry.executor(&ExecutorId::new("app", "1")).unwrap().block(create_block_id(0, 0)).await.unwrap();
    }
}

#[tokio::test]
async fn another_application_can_take_over_the_directory_of_an_inactive_executor() {
    let node = Node::new();
    let registry = node.open_registry();
    register_executor(&registry, "1", &node.create_dirs("a")).await.unwrap();
    fs::remove_dir(node.root.join("a")).unwrap();
    assert_eq!(registry.sweep().await.unwrap(), 1);
    registry.register_executor(ExecutorId::new("other", "1"), &node.create_dirs("a")).await.unwrap();
    registry.sweep().await.unwrap();
    assert!(registry.executor(&ExecutorId::new("app", "1")).is_none());
    drop(registry);
    assert_eq!(list_executors(&node.open_registry()), ["other/1"]);
}

#[tokio::test]
async fn an_executor_is_kept_while_any_directory_exists_or_its_root_is_missing() {
    let nodes = [Node::new(), Node::new()];
    let registry = open_with_roots(nodes.each_ref());
    let dirs =
        LocalDirs::new(nodes.each_ref().map(|node| node.create_dirs("a").dirs()[0].clone()), 64).unwrap();
    register_executor(&registry, "1", &dirs).await.unwrap();

    fs::remove_dir(nodes[0].root.join("a")).unwrap();
    assert_eq!(registry.sweep().await.unwrap(), 0);
    fs::remove_dir_all(&nodes[1].root).unwrap();
    assert_eq!(registry.sweep().await.unwrap(), 0);
    fs::create_dir(&nodes[1].root).unwrap();
    assert_eq!(registry.sweep().await.unwrap(), 1);
}

/// More removals than the change log holds, in a sweep that is cancelled before its end.
#[tokio::test]
async fn a_large_sweep_keeps_its_progress_when_it_is_cancelled() {
    const EXECUTOR_COUNT: u64 = 20_000;
    let node = Node::new();
    let registry = open_registry(RegistryConfig { restore_period: Duration::ZERO, ..node.config() }).unwrap();
    let dirs = node.create_dirs("a");
    let names: Vec<_> = (0..EXECUTOR_COUNT).map(|index| index.to_string()).collect();
    for batch in names.chunks(500) {
        try_join_all(batch.iter().map(|name| register_executor(&registry, name, &dirs))).await.unwrap();
    }
    fs::remove_dir(node.root.join("a")).unwrap();

    let mut remaining_count = EXECUTOR_COUNT;
    while remaining_count > 0 {
        tokio::select! {
            result = registry.sweep() => assert!(result.is_ok()),
            () = eventually("the sweep progresses", || registry.metrics().executors < remaining_count) => {}
        }
        assert!(registry.metrics().executors < remaining_count);
        remaining_count = registry.metrics().executors;
    }
    registry.check_health().await.unwrap();
    drop(registry);
    assert!(node.open_registry().apps().is_empty());
}

#[tokio::test]
async fn a_failed_or_hung_root_does_not_stop_the_sweep_of_another() {
    let nodes = [Node::new(), Node::new()];
    let registry = open_with_roots(nodes.each_ref());
    for (node, executor) in nodes.iter().zip(["0", "1"]) {
        register_executor(&registry, executor, &node.create_dirs("a")).await.unwrap();
        fs::remove_dir(node.root.join("a")).unwrap();
    }
    let hung = BlockedDisk::new(&nodes[0].root, |operation, _| operation == Operation::Read);
    assert_eq!(registry.sweep().await.unwrap(), 1);
    let failed = BadDisk::failing(&nodes[0].root, std::io::ErrorKind::Other, |_, _| true);
    drop(hung);
    assert_eq!(registry.sweep().await.unwrap(), 0);
    assert_eq!(list_executors(&registry), ["app/0"]);
    drop(failed);
    assert_eq!(registry.sweep().await.unwrap(), 1);
}

/// Unmounting needs privileges, so the record is edited to say that `disk` was a mount point.
#[tokio::test]
async fn an_executor_on_an_unmounted_disk_beneath_a_root_stays_registered() {
    let node = Node::new();
    register_executor(&node.open_registry(), "1", &node.create_dirs("disk/a")).await.unwrap();
    let disk = node.root.join("disk");
    set_mount_point(&node.state_file(), &disk);
    fs::remove_dir(disk.join("a")).unwrap();

    let registry = node.open_registry();
    assert_eq!(registry.sweep().await.unwrap(), 0);
    assert_eq!(list_executors(&registry), ["app/1"]);
    fs::remove_dir(&disk).unwrap();
    assert_eq!(registry.sweep().await.unwrap(), 1);
}

#[tokio::test]
async fn an_unmounted_root_fails_the_health_check_and_keeps_its_executors() {
    let node = Node::new();
    register_executor(&node.open_registry(), "1", &node.create_dirs("a")).await.unwrap();
    set_mount_point(&node.state_file(), &node.root);
    fs::remove_dir(node.root.join("a")).unwrap();

    let registry = node.open_registry();
    assert_eq!(registry.sweep().await.unwrap(), 0);
    assert_contains(&get_health_error(&registry).await, "is not mounted");
}

/// Edits a state file that has one record with one directory.
fn set_mount_point(state_file: &Path, mount_point: &Path) {
    let mut bytes = fs::read(state_file).unwrap();
    *bytes.last_mut().unwrap() = mount_point.components().count() as u8;
    let checksum = ChecksumAlgorithm::Crc32c.checksum(&bytes[24..]);
    bytes[20..24].copy_from_slice(&checksum.to_be_bytes());
    fs::write(state_file, bytes).unwrap();
}
