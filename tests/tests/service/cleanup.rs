//! The removal of blocks and of applications.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use croupier_blockstore::files::{ChecksumAlgorithm, FileName, LocalDirs};
use croupier_blockstore::{ExecutorId, RegistryConfig};
use croupier_faults::leaks::{descriptors, eventually, files_under};
use croupier_tests::outputs::create_block_id;
use croupier_tests::service::wait_until;

use crate::support::{
    App, BlockedDisk, MAP_COUNT, Node, assert_contains, assert_rejected, open_registry, open_with_roots,
    register_executor,
};

#[tokio::test]
async fn removed_blocks_are_deleted_and_their_descriptors_are_closed() {
    let node = Node::new();
    let service = node.launch().start();
    let outputs = node.write_executor("a");
    let app = App::new(&service, "app");
    app.register("1", &outputs.dirs).await.unwrap();
    app.verify_blocks("1").await;
    let names = [FileName::Index { shuffle: 0, map: 0 }, FileName::Data { shuffle: 0, map: 0 }];
    assert_eq!(app.client.remove_blocks(&app.peer, "1", &names).await.unwrap(), 2);
    assert!(names.iter().all(|name| !outputs.dirs.path(name).exists()));
    assert_rejected(app.fetch("1", create_block_id(0, 0)).await, "No such file");
    app.fetch("1", create_block_id(1, 0)).await.unwrap();
    let has_no_open_files =
        || descriptors(service.pid()).iter().all(|file| !file.starts_with(node.root.join("a")));
    wait_until("idle files to be closed", || has_no_open_files().then_some(()));
}

#[tokio::test]
async fn removing_a_map_output_deletes_its_checksum_files_and_counts_only_named_files() {
    let node = Node::new();
    let service = node.launch().start();
    let dirs = node.write_executor("a").dirs;
    for algorithm in ChecksumAlgorithm::ALL {
        create_file(&dirs.path(FileName::Checksum { shuffle: 0, map: 0, algorithm }));
    }
    let app = App::new(&service, "app");
    app.register("1", &dirs).await.unwrap();
    let names = [FileName::Index { shuffle: 0, map: 0 }, FileName::Data { shuffle: 0, map: 0 }];
    assert_eq!(app.client.remove_blocks(&app.peer, "1", &names).await.unwrap(), 2);
    assert_eq!(files_under(&node.root.join("a")).len() as u64, 3 * (MAP_COUNT - 1));
}

#[tokio::test]
async fn removing_an_application_deletes_its_executor_directories_with_any_contents() {
    let node = Node::new();
    let mut service = node.launch().start();
    let app = App::new(&service, "app");
    app.register("1", &node.write_executor("blockmgr-1").dirs).await.unwrap();
    let other_app = App::new(&service, "other");
    other_app.register("1", &node.write_executor("blockmgr-2").dirs).await.unwrap();
    let directory = node.root.join("blockmgr-1");
    let names = ["00/shuffle_0_5_0.data.5d1f", "3f/taskresult_7", "00/nested/notes.txt", "backup/a", "top"];
    for name in names {
        create_file(&directory.join(name));
    }
    create_file(&directory.join(OsStr::from_bytes(b"01/\xff")));
    let link_target = create_file(&node.root_parent.join("outside/file"));
    symlink(node.root_parent.join("outside"), directory.join("00/link")).unwrap();

    let file_count = 3 * MAP_COUNT + names.len() as u64 + 2;
    let expected_body = format!("{{\"executors\":1,\"files\":{file_count}}}\n");
    assert_eq!(service.send_http_request("DELETE", "/apps/app", &[]), (200, expected_body));
    assert!(!directory.exists());
    assert!(link_target.exists());
    service.restart();
    assert_rejected(app.fetch("1", create_block_id(0, 0)).await, "Executor is not registered");
    assert_eq!(service.send_http_request("DELETE", "/apps/app", &[]).0, 404);
    other_app.verify_blocks("1").await;
}

#[tokio::test]
async fn removal_from_a_directory_that_spark_did_not_create_deletes_only_hashed_subdirectories() {
    let node = Node::new();
    let registry = node.open_registry();
    register_executor(&registry, "1", &node.write_executor("a").dirs).await.unwrap();
    create_file(&node.root.join("a/00/any-name"));
    let expected =
        ["a/40/rdd_1_2", "a/backup/rdd_1_2", "a/rdd_1_2"].map(|name| create_file(&node.root.join(name)));
    registry.remove_app("app").await.unwrap();
    assert_eq!(files_under(&node.root.join("a")), expected);
}

#[tokio::test]
async fn removal_from_a_root_deletes_only_block_files() {
    let node = Node::new();
    let registry = node.open_registry();
    register_executor(&registry, "1", &node.write_executor("").dirs).await.unwrap();
    registry.register_executor(ExecutorId::new("other", "1"), &node.create_dirs("3e")).await.unwrap();
    for name in ["00/shuffle_0_5_0.data.5d1f", "00/taskresult_7", "01/input-0-1"] {
        create_file(&node.root.join(name));
    }
    let names = ["00/nested/rdd_1_2", "00/notes.txt", "3e/rdd_1_2", "blockmgr-1/00/rdd_1_2", "rdd_1_2"];
    let mut expected = Vec::from(names.map(|name| create_file(&node.root.join(name))));
    expected.push(node.state_file());
    // The first application may have written here too, but the directory is now the other's.
    expected.extend(files_under(&node.root.join("3e")));
    expected.sort();
    expected.dedup();
    registry.remove_app("app").await.unwrap();
    assert_eq!(files_under(&node.root), expected);
}

#[tokio::test]
async fn removal_keeps_a_state_directory_inside_an_executor_directory() {
    let node = Node::new();
    let dirs = node.write_executor("blockmgr-1").dirs;
    let state_directory = node.root.join("blockmgr-1/state");
    let config = RegistryConfig { state_dir: Some(state_directory.clone()), ..node.config() };
    let registry = open_registry(config).unwrap();
    register_executor(&registry, "1", &dirs).await.unwrap();
    assert_eq!(registry.remove_app("app").await.unwrap().files, 3 * MAP_COUNT);
    assert_eq!(files_under(&node.root), [state_directory.join("executors.log")]);
}

#[tokio::test]
async fn removal_with_a_missing_disk_cleans_the_others_and_completes_when_repeated() {
    let nodes = [Node::new(), Node::new()];
    let registry = open_with_roots(nodes.each_ref());
    let directories = nodes.each_ref().map(|node| node.write_executor("blockmgr-1").dirs.dirs()[0].clone());
    register_executor(&registry, "1", &LocalDirs::new(&directories, 64).unwrap()).await.unwrap();

    fs::rename(&nodes[0].root, nodes[0].root_parent.join("detached")).unwrap();
    assert_contains(&registry.remove_app("app").await.unwrap_err().to_string(), "its disk is unavailable");
    assert!(!directories[1].exists());
    fs::rename(nodes[0].root_parent.join("detached"), &nodes[0].root).unwrap();
    assert_eq!(registry.remove_app("app").await.unwrap().files, 3 * MAP_COUNT);
    assert!(!directories[0].exists());
}

#[tokio::test]
async fn a_blocked_removal_does_not_delay_that_of_another_application() {
    let node = Node::new();
    let registry = node.open_registry();
    for app in ["large", "small"] {
        registry.register_executor(ExecutorId::new(app, "1"), &node.write_executor(app).dirs).await.unwrap();
    }
    let blocked = BlockedDisk::new(&node.root.join("large"), |_, _| true);
    let task_registry = registry.clone();
    let large_removal = tokio::spawn(async move { task_registry.remove_app("large").await });
    eventually("the large removal starts", || blocked.get_blocked_count() == 1).await;
    assert_eq!(registry.remove_app("small").await.unwrap().files, 3 * MAP_COUNT);
    assert!(!large_removal.is_finished());
    drop(blocked);
    assert_eq!(large_removal.await.unwrap().unwrap().files, 3 * MAP_COUNT);
}

/// Creates an empty file and its parent directories, and returns `path`.
fn create_file(path: &Path) -> PathBuf {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, "").unwrap();
    path.to_owned()
}
