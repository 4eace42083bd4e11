//! After a map is run again, the tracker and readers converge on its new output.

use std::fs;

use croupier_shuffle::fetch::Remedy;
use croupier_shuffle::{IoKey, MapOutput, MapOutputTracker, Shuffle, ShuffleConfig, ShuffleError};
use croupier_tests::shuffles::{Executor, RUNTIME, Records, generate_random_records, read_sorted_records};
use croupier_transport::TransportServer;

use crate::support::{build_executor, create_spec, serve_executor, serve_tracker};

const MAP_ID: u64 = 7;

/// One map that always has `MAP_ID`, with a local and a remote reader.
struct Cluster {
    tracker: MapOutputTracker,
    mapper: Executor,
    local_shuffle: Shuffle,
    remote_shuffle: Shuffle,
    _reducer: Executor,
    _server: TransportServer,
}

impl Cluster {
    fn new(tracker: MapOutputTracker, config: &ShuffleConfig) -> Self {
        let (mapper, server) =
            serve_executor(|builder| builder.tracker(tracker.clone()).config(config.clone()));
        let reducer = build_executor(|builder| builder.tracker(tracker.clone()).config(config.clone()));
        let local_shuffle = mapper.register(create_spec(1, 3));
        let remote_shuffle = reducer.register(create_spec(1, 3));
        Self { tracker, mapper, local_shuffle, remote_shuffle, _reducer: reducer, _server: server }
    }

    fn commit_map(&self, input: &Records) -> MapOutput {
        let mut writer = self.local_shuffle.writer_with_id(0, MAP_ID).unwrap();
        input.iter().for_each(|(key, value)| writer.write(key, value).unwrap());
        writer.commit().unwrap()
    }

    fn run_map(&self, input: &Records) -> MapOutput {
        let output = self.commit_map(input);
        assert!(RUNTIME.block_on(self.tracker.register(output.status.clone())).unwrap());
        output
    }

    /// Runs the map, reads its output so that it is cached, and then corrupts it.
    fn create_corrupt_output(&self) {
        let input = generate_random_records(0, 100, 10);
        let path = self.mapper.get_data_path(&self.run_map(&input).status);
        self.assert_readers_get(&input);
        let mut bytes = fs::read(&path).unwrap();
        bytes[200] ^= 1;
        fs::write(path, bytes).unwrap();
        self.assert_readers_request_rerun();
    }

    fn remove_output(&self) {
        assert_eq!(RUNTIME.block_on(self.tracker.remove_output(0, MAP_ID)).unwrap(), Some(0));
    }

    #[track_caller]
    fn assert_readers_get(&self, expected: &Records) {
        for shuffle in [&self.local_shuffle, &self.remote_shuffle] {
            assert!(read_sorted_records(shuffle).unwrap() == *expected);
        }
    }

    #[track_caller]
    fn assert_readers_request_rerun(&self) {
        for shuffle in [&self.local_shuffle, &self.remote_shuffle] {
            let error = read_sorted_records(shuffle).unwrap_err();
            assert!(
                matches!(&error, ShuffleError::Fetch(error) if error.remedy() == Remedy::RunMapAgain),
                "{error}"
            );
        }
    }
}

/// Calls `run_scenario` for each combination of a local or remote tracker and a storage configuration.
fn for_each_cluster(run_scenario: impl Fn(&Cluster)) {
    let encrypted = ShuffleConfig::default().encryption(IoKey::new(&[3; 16]).unwrap());
    for config in [ShuffleConfig::default(), ShuffleConfig::default().checksum(None), encrypted] {
        let (remote_tracker, _server) = serve_tracker();
        for tracker in [MapOutputTracker::new(), remote_tracker] {
            run_scenario(&Cluster::new(tracker, &config));
        }
    }
}

#[test]
fn a_rerun_after_remove_output_repairs_a_corrupt_output() {
    for_each_cluster(|cluster| {
        cluster.create_corrupt_output();
        cluster.remove_output();
        let input = generate_random_records(0, 100, 10);
        assert!(cluster.run_map(&input).won);
        cluster.assert_readers_get(&input);
    });
}

#[test]
fn a_rerun_that_replaces_the_files_replaces_the_registered_status() {
    for_each_cluster(|cluster| {
        cluster.create_corrupt_output();
        let initial_epoch = RUNTIME.block_on(cluster.tracker.epoch()).unwrap();
        // A nondeterministic map writes different bytes in each attempt.
        let input = generate_random_records(1, 150, 10);
        assert!(cluster.run_map(&input).won);
        assert!(RUNTIME.block_on(cluster.tracker.epoch()).unwrap() > initial_epoch);
        cluster.assert_readers_get(&input);
    });
}

#[test]
fn a_status_that_is_stale_after_an_unregistered_rerun_is_repaired_by_one_more_rerun() {
    for_each_cluster(|cluster| {
        cluster.create_corrupt_output();
        let input = generate_random_records(1, 150, 10);
        assert!(cluster.commit_map(&input).won);
        cluster.assert_readers_request_rerun();
        cluster.remove_output();
        let _ = cluster.run_map(&input);
        cluster.assert_readers_get(&input);
    });
}

#[test]
fn a_rerun_restores_a_deleted_data_file() {
    for_each_cluster(|cluster| {
        let input = generate_random_records(0, 100, 10);
        fs::remove_file(cluster.mapper.get_data_path(&cluster.run_map(&input).status)).unwrap();
        cluster.assert_readers_request_rerun();
        cluster.remove_output();
        assert!(cluster.run_map(&input).won);
        cluster.assert_readers_get(&input);
    });
}
