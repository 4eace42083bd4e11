//! Map statuses, and local and remote trackers.

use std::sync::mpsc;

use bytes::Bytes;
use croupier_blockstore::files::{FileName, Index};
use croupier_shuffle::{
    Codec, MapOutputTracker, MapStatus, ShuffleConfig, ShuffleSpec, TrackerError, TrackerHandler,
};
use croupier_tests::shuffles::{Executor, RUNTIME, generate_random_records, read_sorted_records};
use croupier_transport::{Reply, RpcHandler, TransportConfig};

use crate::support::{build_executor, create_spec, create_tracker_handler, serve_handler, serve_tracker};

const PARTITION_COUNT: u32 = 100_000;

fn build_named_executor(executor_id: &str) -> Executor {
    build_executor(|builder| builder.executor(executor_id))
}

/// Commits a map that writes one byte to each of `partitions`, and returns its status.
fn commit_map(
    executor: &Executor,
    shuffle_id: u32,
    map_index: u32,
    partitions: impl IntoIterator<Item = u32>,
) -> MapStatus {
    let shuffle = executor.register(ShuffleSpec::opaque(shuffle_id, 100, PARTITION_COUNT));
    let mut writer = shuffle.writer(map_index).unwrap();
    partitions.into_iter().for_each(|partition| writer.write_to(partition, b"x").unwrap());
    writer.commit().unwrap().status
}

#[test]
fn a_status_has_exact_sizes_and_omits_empty_blocks() {
    let executor = Executor::default();
    let mut random = fastrand::Rng::with_seed(7);
    let mut writer = executor.register(ShuffleSpec::opaque(0, 1, PARTITION_COUNT)).writer(0).unwrap();
    for len in std::iter::repeat_n(1, 999).chain([3 << 20]) {
        let mut bytes = vec![0; len];
        random.fill(&mut bytes);
        writer.write_to(random.u32(..PARTITION_COUNT), &bytes).unwrap();
    }
    let status = writer.commit().unwrap().status;
    let index_path =
        executor.manager.blocks().dirs().path(FileName::Index { shuffle: 0, map: status.map_id() });
    let index = Index::parse(&std::fs::read(index_path).unwrap()).unwrap();
    assert!((0..PARTITION_COUNT).map(|partition| status.size(partition)).eq(index.lengths()));

    let json = serde_json::to_value(&status).unwrap();
    assert!(json["blocks"].as_array().unwrap().len() < 7 * 1000);
    assert_eq!(serde_json::from_value::<MapStatus>(json).unwrap(), status);
}

#[test]
fn removing_executors_and_outputs_returns_the_maps_to_rerun() {
    let (remote_tracker, _server) = serve_tracker();
    let lost = build_named_executor("lost");
    let healthy = build_named_executor("healthy");
    for tracker in [MapOutputTracker::new(), remote_tracker] {
        RUNTIME.block_on(async {
            for (executor, shuffle_id, map_index) in
                [(&lost, 0, 0), (&healthy, 0, 1), (&lost, 0, 2), (&lost, 1, 0)]
            {
                assert!(tracker.register(commit_map(executor, shuffle_id, map_index, [5])).await.unwrap());
            }
            assert!(
                !tracker.register(commit_map(&healthy, 0, 0, [5])).await.unwrap(),
                "the first attempt stays"
            );
            let old_epoch = tracker.epoch().await.unwrap();
            assert_eq!(tracker.remove_executor("lost").await.unwrap(), [(0, 0), (0, 2), (1, 0)]);
            let new_epoch = tracker.epoch().await.unwrap();
            assert!(new_epoch > old_epoch);
            assert_eq!(tracker.missing_maps(0, 4).await.unwrap(), [0, 2, 3]);
            let error = tracker.statuses(0, 1..3, 0..9).await.unwrap_err();
            assert!(matches!(error, TrackerError::MissingOutput { shuffle: 0, map: 2 }), "{error}");

            assert!(!tracker.register_started_at(commit_map(&lost, 0, 2, [5]), old_epoch).await.unwrap());
            let rerun = commit_map(&lost, 0, 2, [5]);
            assert!(tracker.register_started_at(rerun.clone(), new_epoch).await.unwrap());
            assert_eq!(tracker.statuses(0, 2..3, 0..9).await.unwrap(), std::slice::from_ref(&rerun));
            assert_eq!(tracker.remove_output(0, rerun.map_id()).await.unwrap(), Some(2));
            assert!(tracker.register(commit_map(&healthy, 0, 2, [5])).await.unwrap());
            assert_eq!(tracker.remove_output(0, rerun.map_id()).await.unwrap(), None, "a late report");

            tracker.remove_shuffle(0).await.unwrap();
            assert_eq!(tracker.missing_maps(0, 3).await.unwrap(), [0, 1, 2]);
        });
    }
}

#[test]
fn a_map_id_that_belongs_to_another_map_is_rejected() {
    let (remote_tracker, _server) = serve_tracker();
    let executor = Executor::default();
    let shuffle = executor.register(create_spec(2, 1));
    let [first, second] =
        [0, 1].map(|map_index| shuffle.writer_with_id(map_index, 7).unwrap().commit().unwrap().status);
    for tracker in [MapOutputTracker::new(), remote_tracker] {
        RUNTIME.block_on(async {
            assert!(tracker.register(first.clone()).await.unwrap());
            let error = tracker.register(second.clone()).await.unwrap_err();
            assert!(error.to_string().contains("has the same map id as map 0"), "{error}");
            assert_eq!(tracker.remove_output(0, 7).await.unwrap(), Some(0));
            assert!(tracker.register(second.clone()).await.unwrap());
        });
    }
}

#[test]
fn a_remote_tracker_returns_only_the_requested_partitions_in_pages() {
    let (tracker, _server) = serve_tracker();
    let executor = Executor::default();
    let statuses: Vec<_> =
        (0..5).map(|map_index| commit_map(&executor, 0, map_index, 0..PARTITION_COUNT)).collect();
    RUNTIME.block_on(async {
        for status in &statuses {
            tracker.register(status.clone()).await.unwrap();
        }
        assert!(tracker.statuses(0, 0..5, 0..PARTITION_COUNT).await.unwrap() == statuses);
        let slice = &tracker.statuses(0, 3..4, 700..703).await.unwrap()[0];
        assert!(slice.blocks(0..PARTITION_COUNT).eq(statuses[3].blocks(700..703)));
    });
}

#[test]
fn a_status_larger_than_the_maximum_message_is_registered_and_returned() {
    // Each block has 5 bytes in the status, so the status has 4 MB.
    const BLOCK_COUNT: u32 = 800_000;
    let config = TransportConfig { max_message_len: 3 << 20, ..TransportConfig::default() };
    let (tracker, _server) = serve_handler(create_tracker_handler(), config);
    let executor = Executor::new(ShuffleConfig::default().codec(Codec::None), 512 << 20);
    let shuffle = executor.register(ShuffleSpec::opaque(0, 2, BLOCK_COUNT));
    let statuses = [(0, 1), (1, 1000)].map(|(map_index, step)| {
        let mut writer = shuffle.writer(map_index).unwrap();
        (0..BLOCK_COUNT).step_by(step).for_each(|partition| writer.write_to(partition, b"x").unwrap());
        writer.commit().unwrap().status
    });
    RUNTIME.block_on(async {
        for status in &statuses {
            assert!(tracker.register(status.clone()).await.unwrap());
        }
        assert!(tracker.statuses(0, 0..2, 0..u32::MAX).await.unwrap() == statuses);
        let slice = &tracker.statuses(0, 0..1, 7..600_000).await.unwrap()[0];
        assert!(slice.blocks(0..BLOCK_COUNT).eq(statuses[0].blocks(7..600_000)));
    });
}

#[test]
fn a_reader_outside_the_runtime_can_use_a_remote_tracker() {
    let (tracker, _server) = serve_tracker();
    let executor = build_executor(|builder| builder.tracker(tracker));
    let shuffle = executor.register(create_spec(1, 4));
    let input = generate_random_records(0, 99, 9);
    let _ = executor.write_map(&shuffle, 0, &input);
    assert_eq!(read_sorted_records(&shuffle).unwrap(), input);
}

#[test]
fn a_full_tracker_rejects_statuses_until_a_shuffle_is_removed() {
    let tracker = MapOutputTracker::with_capacity(8000);
    let executor = Executor::default();
    RUNTIME.block_on(async {
        tracker.register(commit_map(&executor, 0, 0, 0..1000)).await.unwrap();
        let second_status = commit_map(&executor, 1, 0, 0..1000);
        assert!(matches!(tracker.register(second_status.clone()).await, Err(TrackerError::Refused(_))));
        tracker.remove_shuffle(0).await.unwrap();
        assert!(tracker.register(second_status).await.unwrap());
    });
}

/// Records each request, and responds with `Ok(false)`, which also decodes as an empty list.
#[derive(Clone)]
struct RecordingHandler(mpsc::Sender<Bytes>);

impl RpcHandler for RecordingHandler {
    fn receive(&mut self, request: Bytes) -> Reply<Bytes> {
        self.0.send(request).unwrap();
        Reply::ok(vec![0, 0])
    }
}

#[test]
fn an_incomplete_response_is_an_error_and_corrupt_requests_cause_no_panic() {
    let (sender, requests) = mpsc::channel();
    let (tracker, _server) = serve_handler(RecordingHandler(sender), TransportConfig::default());
    RUNTIME.block_on(tracker.register(commit_map(&Executor::default(), 0, 0, [1, 2, 900]))).unwrap();
    assert!(matches!(RUNTIME.block_on(tracker.statuses(0, 0..1, 0..9)), Err(TrackerError::BadReply(_))));

    let mut handler = create_tracker_handler();
    for request in requests.try_iter() {
        assert_eq!(request[0], TrackerHandler::TAG);
        assert!(matches!(handler.receive(request.clone()), Reply::Now(Ok(_))));
        for offset in 0..request.len() {
            assert!(matches!(handler.receive(request.slice(..offset)), Reply::Now(Err(_))));
            for byte in [0, 1, 7, 8, 0x7f, 0xff] {
                let mut corrupted = request.to_vec();
                corrupted[offset] = byte;
                let _ = handler.receive(corrupted.into());
            }
        }
    }
}
