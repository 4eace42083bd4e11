//! The state file with corruption, growth and a failing disk.

use std::collections::BTreeSet;
use std::time::Duration;
use std::{fs, io};

use croupier_blockstore::files::{ChecksumAlgorithm, LocalDirs};
use croupier_blockstore::{BlockSource, ExecutorId, ExecutorRegistry, RegistryConfig, RegistryError};
use croupier_faults::BadDisk;
use croupier_faults::leaks::eventually;
use croupier_transport::disk::fault::Operation;
use futures::future::try_join_all;

use crate::support::{
    BlockedDisk, Node, assert_contains, get_health_error, list_executors, open_registry, register_executor,
};

fn get_dirs(registry: &ExecutorRegistry, app: &str, executor: &str) -> LocalDirs {
    registry.executor(&ExecutorId::new(app, executor)).unwrap().shared_dirs().unwrap().clone()
}

/// Never regenerate this fixture: it represents the state files of deployed services.
#[test]
fn a_state_file_of_version_1_opens() {
    let node = Node::new();
    fs::write(node.root_parent.join("executors.log"), include_bytes!("state-v1.log")).unwrap();
    let config = RegistryConfig {
        roots: vec!["/".into()],
        state_dir: Some(node.root_parent.clone()),
        ..node.config()
    };
    let registry = open_registry(config).unwrap();
    assert_eq!(registry.metrics().unreadable_state_bytes, 0);
    assert_eq!(list_executors(&registry), ["app-1/0", "app-1/1", "größe/driver"]);
    assert_eq!(get_dirs(&registry, "app-1", "0"), LocalDirs::new(["/mnt/1/b", "/mnt/2/b"], 64).unwrap());
    assert_eq!(get_dirs(&registry, "app-1", "1"), LocalDirs::new(["/mnt/1/again"], 8).unwrap());
}

#[test]
fn a_state_file_of_a_later_version_is_rejected_and_kept() {
    let node = Node::new();
    drop(node.open_registry());
    let mut header = b"CROUPIER\0\0\0\x02".to_vec();
    header.extend(ChecksumAlgorithm::Crc32c.checksum(&header).to_be_bytes());
    fs::write(node.state_file(), &header).unwrap();
    assert!(matches!(open_registry(node.config()), Err(RegistryError::StateVersion { version: 2, .. })));
    assert_eq!(fs::read(node.state_file()).unwrap(), header);
}

/// Returns a state file of three executors, and the end offsets of its header and of each record.
async fn write_three_records(node: &Node) -> (Vec<u8>, Vec<usize>) {
    let registry = node.open_registry();
    let dirs = node.create_dirs("a");
    let get_len = || fs::metadata(node.state_file()).unwrap().len() as usize;
    let mut end_offsets = vec![get_len()];
    for executor in ["0", "1", "2"] {
        register_executor(&registry, executor, &dirs).await.unwrap();
        end_offsets.push(get_len());
    }
    (fs::read(node.state_file()).unwrap(), end_offsets)
}

/// Opens a registry with `bytes` as its state file. Writes fail, which avoids a sync in each case.
fn open_with_state(node: &Node, bytes: &[u8]) -> Result<ExecutorRegistry, RegistryError> {
    fs::write(node.state_file(), bytes).unwrap();
    let _full = BadDisk::full(&node.root, 0);
    open_registry(node.config())
}

#[tokio::test]
async fn any_corrupt_byte_is_detected_and_loses_at_most_its_own_record() {
    let node = Node::new();
    let (bytes, end_offsets) = write_three_records(&node).await;
    let mut random = fastrand::Rng::with_seed(1);
    for offset in 0..bytes.len() {
        let mut corrupt = bytes.clone();
        corrupt[offset] ^= random.u8(1..);
        let registry = open_with_state(&node, &corrupt).unwrap();
        let intact =
            (0..3).filter(|&record| !(end_offsets[record]..end_offsets[record + 1]).contains(&offset));
        assert_eq!(
            list_executors(&registry),
            intact.map(|record| format!("app/{record}")).collect::<Vec<_>>()
        );
        assert!(registry.metrics().unreadable_state_bytes > 0, "byte {offset}");
    }
}

#[tokio::test]
async fn truncation_at_any_byte_loses_no_earlier_or_later_record() {
    let node = Node::new();
    let (bytes, end_offsets) = write_three_records(&node).await;
    for len in end_offsets[1]..bytes.len() {
        let complete_count = end_offsets[1..].iter().filter(|&&end| end <= len).count();
        assert_eq!(list_executors(&open_with_state(&node, &bytes[..len]).unwrap()).len(), complete_count);
    }
    fs::write(node.state_file(), &bytes[..end_offsets[1] - 1]).unwrap();
    register_executor(&node.open_registry(), "later", &node.create_dirs("a")).await.unwrap();
    let registry = node.open_registry();
    assert_eq!(list_executors(&registry), ["app/later"]);
    assert_eq!(registry.metrics().unreadable_state_bytes, 0);
}

#[tokio::test]
async fn random_changes_and_restarts_match_a_model() {
    let node = Node::new();
    let config = RegistryConfig { restore_period: Duration::ZERO, ..node.config() };
    let mut registry = open_registry(config.clone()).unwrap();
    let mut model = BTreeSet::new();
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..200 {
        let app = random.u8(..3).to_string();
        let executor = random.u8(..4).to_string();
        let key = format!("{app}/{executor}");
        let name = format!("{app}-{executor}");
        match random.u8(..8) {
            0 => {
                let count_before = model.len();
                model.retain(|key: &String| !key.starts_with(&app));
                let removed = registry.remove_app(&app).await.map_or(0, |removed| removed.executors);
                assert_eq!(removed, count_before - model.len());
            }
            1 => {
                let _ = fs::remove_dir(node.root.join(name));
                assert_eq!(registry.sweep().await.unwrap(), usize::from(model.remove(&key)));
            }
            2 => {
                drop(registry);
                registry = open_registry(config.clone()).unwrap();
            }
            _ => {
                registry
                    .register_executor(ExecutorId::new(app, executor), &node.create_dirs(&name))
                    .await
                    .unwrap();
                model.insert(key);
            }
        }
        assert_eq!(list_executors(&registry), Vec::from_iter(model.clone()));
    }
}

#[tokio::test]
async fn repeated_registrations_are_compacted() {
    let node = Node::new();
    let registry = node.open_registry();
    let dirs = node.create_dirs(&"a".repeat(200));
    let names: Vec<_> = (0..100).map(|number| number.to_string()).collect();
    for _ in 0..50 {
        try_join_all(names.iter().map(|name| register_executor(&registry, name, &dirs))).await.unwrap();
    }
    registry.check_health().await.unwrap();
    assert!(fs::metadata(node.state_file()).unwrap().len() < 400 << 10);
    drop(registry);
    assert_eq!(list_executors(&node.open_registry()).len(), 100);
}

#[tokio::test]
async fn registrations_on_a_full_or_read_only_disk_are_accepted_and_stored_after_recovery() {
    for kind in [io::ErrorKind::StorageFull, io::ErrorKind::ReadOnlyFilesystem] {
        for is_failed_at_startup in [true, false] {
            let node = Node::new();
            let dirs = node.create_dirs("a");
            let is_write = |operation| !matches!(operation, Operation::Read | Operation::TryRead);
            let fail_writes = || BadDisk::failing(&node.root, kind, move |operation, _| is_write(operation));
            let early_failure = is_failed_at_startup.then(fail_writes);
            let registry = node.open_registry();
            register_executor(&registry, "1", &dirs).await.unwrap();

            let failure = early_failure.unwrap_or_else(fail_writes);
            register_executor(&registry, "2", &dirs).await.unwrap();
            assert_eq!(list_executors(&registry), ["app/1", "app/2"]);
            assert_contains(&get_health_error(&registry).await, &kind.to_string());

            drop(failure);
            registry.check_health().await.unwrap();
            drop(registry);
            assert_eq!(list_executors(&node.open_registry()), ["app/1", "app/2"]);
        }
    }
}

#[test]
fn startup_fails_if_no_state_directory_is_writable_by_this_user() {
    let node = Node::new();
    let is_create = |operation, _: &_| operation == Operation::Create;
    let _denied = BadDisk::failing(&node.root, io::ErrorKind::PermissionDenied, is_create);
    assert_contains(&open_registry(node.config()).unwrap_err().to_string(), "cannot use the state directory");
}

/// Loads a copy of the state file, as a restart after `kill -9` at this moment would.
fn list_stored_executors(node: &Node) -> Vec<String> {
    let copy = Node::new();
    fs::create_dir(copy.state_file().parent().unwrap()).unwrap();
    fs::copy(node.state_file(), copy.state_file()).unwrap();
    list_executors(&copy.open_registry())
}

/// Fault injection reports a sync as a write of zero bytes to the state file.
fn block_syncs(node: &Node) -> BlockedDisk {
    let state_file = node.state_file();
    BlockedDisk::new(&node.root, move |operation, path| {
        operation == Operation::Write(0) && path == state_file
    })
}

#[tokio::test]
async fn registrations_are_written_and_acknowledged_while_a_sync_is_blocked() {
    let node = Node::new();
    let dirs = node.create_dirs("a");
    let blocked = block_syncs(&node);
    let registry = node.open_registry();
    for executor in ["1", "2"] {
        register_executor(&registry, executor, &dirs).await.unwrap();
    }
    assert_eq!(list_stored_executors(&node), ["app/1", "app/2"]);
    assert_contains(&get_health_error(&registry).await, "did not respond");
    drop(blocked);
    registry.check_health().await.unwrap();
}

#[tokio::test]
async fn registrations_during_a_blocked_compaction_are_in_the_old_and_the_new_file() {
    let node = Node::new();
    let (bytes, _) = write_three_records(&node).await;
    fs::write(node.state_file(), [&bytes[..], b"corrupt"].concat()).unwrap();
    let blocked = block_syncs(&node);
    let registry = node.open_registry();
    eventually("the compaction syncs", || blocked.get_blocked_count() == 1).await;
    register_executor(&registry, "3", &node.create_dirs("a")).await.unwrap();
    assert_eq!(list_stored_executors(&node).len(), 4);

    drop(blocked);
    registry.check_health().await.unwrap();
    drop(registry);
    let registry = node.open_registry();
    assert_eq!(list_executors(&registry).len(), 4);
    assert_eq!(registry.metrics().unreadable_state_bytes, 0);
}

#[tokio::test]
async fn registrations_are_acknowledged_while_every_write_is_blocked() {
    let node = Node::new();
    let registry = node.open_registry();
    let blocked = BlockedDisk::new(&node.root, |operation, _| matches!(operation, Operation::Write(_)));
    register_executor(&registry, "1", &node.create_dirs("a")).await.unwrap();
    drop(blocked);
    registry.check_health().await.unwrap();
    assert_eq!(list_stored_executors(&node), ["app/1"]);
}

#[tokio::test]
async fn deleted_state_is_written_again() {
    let node = Node::new();
    let registry = node.open_registry();
    let dirs = node.create_dirs("a");
    register_executor(&registry, "1", &dirs).await.unwrap();
    fs::remove_dir_all(registry.state_dir()).unwrap();
    register_executor(&registry, "2", &dirs).await.unwrap();
    fs::remove_file(node.state_file()).unwrap();
    registry.sweep().await.unwrap();
    drop(registry);
    assert_eq!(list_executors(&node.open_registry()), ["app/1", "app/2"]);
}

#[tokio::test]
async fn the_executor_limit_rejects_only_new_executors() {
    let node = Node::new();
    let registry = open_registry(RegistryConfig { max_executors: 1, ..node.config() }).unwrap();
    let dirs = node.create_dirs("a");
    register_executor(&registry, "1", &dirs).await.unwrap();
    assert!(matches!(
        register_executor(&registry, "2", &dirs).await,
        Err(RegistryError::Limit { limit: 1, .. })
    ));
    register_executor(&registry, "1", &dirs).await.unwrap();
}

#[tokio::test]
async fn inactive_executors_do_not_count_against_the_executor_limit() {
    let node = Node::new();
    let registry = open_registry(RegistryConfig { max_executors: 1, ..node.config() }).unwrap();
    register_executor(&registry, "1", &node.create_dirs("a")).await.unwrap();
    fs::remove_dir(node.root.join("a")).unwrap();
    assert_eq!(registry.sweep().await.unwrap(), 1);
    register_executor(&registry, "2", &node.create_dirs("b")).await.unwrap();
    assert_eq!(list_executors(&registry), ["app/2"]);
}
