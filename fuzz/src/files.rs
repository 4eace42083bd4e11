//! Index and checksum files, and the service's state file.

use std::fs;

use croupier_blockstore::files::{ChecksumAlgorithm, Checksums, Index};
use croupier_blockstore::{ExecutorRegistry, OutputCache, RegistryConfig};
use croupier_transport::protocol::PutFields;

use super::scripted_peer::RUNTIME;

/// Checks that a parsed file is serialized unchanged, and that reopening a state file gives the same executors.
pub fn check(input: &[u8]) {
    if let Ok(index) = Index::parse(input) {
        assert_eq!(index.to_bytes(), input);
        assert_eq!(index.lengths().sum::<u64>(), index.data_len());
        assert_eq!(index.range(0, index.partitions() as u32), Some(0..index.data_len()));
    }
    if let Ok(checksums) = Checksums::parse(input) {
        assert_eq!(checksums.to_bytes(), input);
    }

    // A fuzzer cannot guess a checksum, so the input is also used as the payload of a valid record.
    let checksum = |bytes: &[u8]| ChecksumAlgorithm::Crc32c.checksum(bytes).to_be_bytes();
    let header = b"CROUPIER\0\0\0\x01";
    let mut record = Vec::new();
    record.put_counted(input);
    match input.len() % 4 {
        0 => open_state_twice(input),
        _ => open_state_twice(
            &[&header[..], &checksum(header), b"\xffREC", &checksum(&record), &record, input].concat(),
        ),
    }
}

fn open_state_twice(state: &[u8]) {
    let _runtime = RUNTIME.enter();
    let root = tempfile::tempdir().unwrap();
    fs::write(root.path().join("executors.log"), state).unwrap();
    let config = RegistryConfig {
        roots: vec![root.path().into()],
        state_dir: Some(root.path().into()),
        ..Default::default()
    };
    let load_apps =
        || ExecutorRegistry::open(config.clone(), &OutputCache::default()).map(|registry| registry.apps());
    if let Ok(first) = load_apps() {
        assert_eq!(load_apps().unwrap(), first);
    }
}
