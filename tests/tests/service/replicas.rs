//! State files that appear, disappear or change beneath a registry are merged and never overwritten.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use croupier_blockstore::{BlockSource, ExecutorId, RegistryConfig};
use croupier_faults::BadDisk;
use croupier_transport::disk::fault::Operation;

use crate::support::{
    Node, assert_contains, get_health_error, list_executors, open_registry, open_with_roots,
    register_executor,
};

/// Each entry moves a path out of a root and later back, as an unmount and a late mount would.
const DETACHED_PATHS: [&str; 3] = ["root", "root/croupier-state", "root/croupier-state/executors.log"];

/// Renames `source` to `target`, replacing a file or a directory tree.
fn replace_path(source: &Path, target: &Path) {
    if target.is_dir() {
        fs::remove_dir_all(target).unwrap();
    }
    fs::rename(source, target).unwrap();
}

#[tokio::test]
async fn state_that_appears_after_startup_is_merged() {
    for name in DETACHED_PATHS {
        let node = Node::new();
        register_executor(&node.open_registry(), "old", &node.create_dirs("a")).await.unwrap();
        let path = node.root_parent.join(name);
        fs::rename(&path, node.root_parent.join("detached")).unwrap();
        let dirs = node.create_dirs("a");
        let registry = node.open_registry();
        register_executor(&registry, "new", &dirs).await.unwrap();
        assert_eq!(list_executors(&registry), ["app/new"], "{name}");

        replace_path(&node.root_parent.join("detached"), &path);
        registry.sweep().await.unwrap();
        assert_eq!(list_executors(&registry), ["app/new", "app/old"], "{name}");
        drop(registry);
        assert_eq!(list_executors(&node.open_registry()), ["app/new", "app/old"], "{name}");
    }
}

#[tokio::test]
async fn a_state_file_that_is_overwritten_in_place_is_merged_without_removed_executors() {
    let node = Node::new();
    let registry = node.open_registry();
    register_executor(&registry, "old", &node.create_dirs("a")).await.unwrap();
    registry.register_executor(ExecutorId::new("removed", "1"), &node.create_dirs("b")).await.unwrap();
    drop(registry);
    let backup = fs::read(node.state_file()).unwrap();
    fs::remove_file(node.state_file()).unwrap();

    let registry = node.open_registry();
    registry.register_executor(ExecutorId::new("removed", "1"), &node.create_dirs("b")).await.unwrap();
    registry.remove_app("removed").await.unwrap();
    fs::write(node.state_file(), backup).unwrap();
    register_executor(&registry, "new", &node.create_dirs("a")).await.unwrap();
    drop(registry);
    assert_eq!(list_executors(&node.open_registry()), ["app/new", "app/old"]);
}

#[tokio::test]
async fn a_state_file_that_appears_and_cannot_be_parsed_is_left_unchanged() {
    let nodes = [Node::new(), Node::new()];
    let registry = open_with_roots(nodes.each_ref());
    fs::write(nodes[0].state_file(), "not a state file").unwrap();
    register_executor(&registry, "1", &nodes[0].create_dirs("a")).await.unwrap();
    assert_contains(&get_health_error(&registry).await, "has no valid record");
    drop(registry);

    let registry = open_with_roots(nodes.each_ref());
    assert_eq!(list_executors(&registry), ["app/1"]);
    assert_eq!(fs::read(nodes[0].state_file()).unwrap(), b"not a state file");
    fs::remove_file(nodes[0].state_file()).unwrap();
    registry.check_health().await.unwrap();
}

#[tokio::test]
async fn a_state_file_that_cannot_be_read_at_startup_is_merged_when_it_can() {
    let node = Node::new();
    register_executor(&node.open_registry(), "old", &node.create_dirs("a")).await.unwrap();
    let is_read = |operation, _: &_| operation == Operation::Read;
    let failure = BadDisk::failing(&node.state_file(), io::ErrorKind::Other, is_read);
    let registry = node.open_registry();
    register_executor(&registry, "new", &node.create_dirs("a")).await.unwrap();
    assert_contains(&get_health_error(&registry).await, "cannot read the state file");
    drop(failure);
    registry.check_health().await.unwrap();
    drop(registry);
    assert_eq!(list_executors(&node.open_registry()), ["app/new", "app/old"]);
}

#[tokio::test]
async fn a_configured_state_directory_is_merged_when_its_disk_returns() {
    let node = Node::new();
    let disk = node.root_parent.join("disk");
    let config = RegistryConfig { state_dir: Some(disk.join("state")), ..node.config() };
    register_executor(&open_registry(config.clone()).unwrap(), "old", &node.create_dirs("a")).await.unwrap();
    fs::rename(&disk, node.root_parent.join("detached")).unwrap();
    fs::write(&disk, "").unwrap();

    let registry = open_registry(config.clone()).unwrap();
    register_executor(&registry, "new", &node.create_dirs("a")).await.unwrap();
    assert_contains(&get_health_error(&registry).await, "cannot use the state directory");
    let flags = rustix::fs::RenameFlags::EXCHANGE;
    rustix::fs::renameat_with(
        rustix::fs::CWD,
        node.root_parent.join("detached"),
        rustix::fs::CWD,
        &disk,
        flags,
    )
    .unwrap();
    registry.check_health().await.unwrap();
    drop(registry);
    assert_eq!(list_executors(&open_registry(config).unwrap()), ["app/new", "app/old"]);
}

#[tokio::test]
async fn the_newer_state_file_decides_between_two_locations_of_an_executor() {
    for newer_index in [0, 1] {
        let nodes = [Node::new(), Node::new()];
        for (index, node) in nodes.iter().enumerate() {
            register_executor(&node.open_registry(), "1", &node.create_dirs("a")).await.unwrap();
            let age = Duration::from_hours(if index == newer_index { 1 } else { 2 });
            fs::File::open(node.state_file()).unwrap().set_modified(SystemTime::now() - age).unwrap();
        }
        let blocks = open_with_roots(nodes.each_ref()).executor(&ExecutorId::new("app", "1")).unwrap();
        assert_eq!(blocks.shared_dirs().unwrap(), &nodes[newer_index].create_dirs("a"));
    }
}

#[tokio::test]
async fn a_root_without_write_permission_is_healthy_if_another_stores_the_state() {
    let nodes = [Node::new(), Node::new()];
    let is_create = |operation, _: &_| operation == Operation::Create;
    let _denied = BadDisk::failing(&nodes[1].root, io::ErrorKind::PermissionDenied, is_create);
    open_with_roots(nodes.each_ref()).check_health().await.unwrap();
}

#[tokio::test]
async fn a_root_that_is_listed_twice_has_one_replica() {
    let node = Node::new();
    open_with_roots([&node, &node]).check_health().await.unwrap();
}

/// One of three disks is missing at any time. Registrations on the others must be served throughout.
#[tokio::test]
async fn random_disk_outages_and_restarts_lose_no_registration() {
    let nodes = [Node::new(), Node::new(), Node::new()];
    let mut random = fastrand::Rng::with_seed(3);
    let mut model = BTreeSet::new();
    let mut registry = open_with_roots(nodes.each_ref());
    for round in 0..30 {
        let missing_index = random.usize(..nodes.len());
        let missing = &nodes[missing_index];
        fs::rename(&missing.root, missing.root_parent.join("detached")).unwrap();
        for step in 0..2 {
            if random.bool() {
                drop(registry);
                registry = open_with_roots(nodes.each_ref());
            }
            let executor = format!("{round}-{step}");
            let dirs = nodes[(missing_index + 1) % nodes.len()].create_dirs("a");
            register_executor(&registry, &executor, &dirs).await.unwrap();
            model.insert(format!("app/{executor}"));
            assert_eq!(registry.sweep().await.unwrap(), 0);
            assert_eq!(list_executors(&registry), Vec::from_iter(model.clone()));
        }
        fs::rename(missing.root_parent.join("detached"), &missing.root).unwrap();
    }
}
