//! Writer selection, and the inputs that managers and writers reject.

use croupier_shuffle::WriterKind::{Bypass, Serialized, Sort};
use croupier_shuffle::{
    ByteOrder, Codec, HashPartitioner, ShuffleConfig, ShuffleManager, ShuffleSpec, SqlColumn, SqlPartitioner,
};
use croupier_tests::shuffles::{
    Executor, RUNTIME, format_error_chain, generate_random_records, read_batches, read_sorted_records,
};
use croupier_transport::PeerAddr;

use crate::support::{POOL_SIZE, build_executor, create_spec, serve_executor, serve_tracker};

#[test]
fn the_writer_is_selected_by_sparks_rules() {
    let executor = Executor::default();
    let cases = [
        (create_spec(2, 200), Bypass),
        (create_spec(2, 200).order(ByteOrder), Bypass),
        (create_spec(2, 200).reduce(|_, _| {}).map_side_combine(false), Bypass),
        (create_spec(2, 201), Serialized),
        (create_spec(2, 1 << 24), Serialized),
        (create_spec(2, 1).reduce(|_, _| {}), Sort),
        (create_spec(2, 1).writer(Serialized), Serialized),
    ];
    for (spec, expected_kind) in cases {
        assert_eq!(executor.register(spec.clone()).writer_choice().kind, expected_kind, "{spec:?}");
    }
    let executor = Executor::new(ShuffleConfig::default().bypass_threshold(5), 0);
    assert_eq!(
        executor.register(create_spec(2, 6)).writer_choice().to_string(),
        "serialized writer: no map-side combine, and more partitions than the bypass threshold"
    );
}

#[test]
fn an_invalid_spec_is_rejected_with_the_reason() {
    let executor = Executor::default();
    let cases = [
        (create_spec(2, 0), "the number of partitions must be from 1 to 16777216"),
        (create_spec(2, (1 << 24) + 1), "the number of partitions must be from 1 to 16777216"),
        (create_spec(2, 1 << 26).writer(Sort), "the number of partitions must be from 1 to 16777216"),
        (create_spec((1 << 22) + 1, 1), "the number of maps must be from 0 to 4194304"),
        (create_spec(2, 2).reduce(|_, _| {}).writer(Bypass), "only the sort writer combines"),
        (ShuffleSpec::pairs(1 << 31, 1, HashPartitioner::new(1)), "the shuffle id must be"),
    ];
    for (spec, expected_message) in cases {
        let message = executor.manager.register(spec).unwrap_err().to_string();
        assert!(message.contains(expected_message), "{message}");
    }
}

#[test]
fn arguments_out_of_range_are_rejected() {
    let executor = Executor::default();
    let shuffle = executor.register(create_spec(2, 4));
    assert_eq!(shuffle.writer(2).unwrap_err().to_string(), "map 2 is out of range: the shuffle has 2 maps");
    assert!(shuffle.writer_with_id(0, 1 << 63).unwrap_err().to_string().starts_with("the map id must be"));
    assert_eq!(shuffle.reader(3..5).unwrap_err().to_string(), "cannot read partitions 3..5 of 4");
}

#[test]
fn an_invalid_manager_is_rejected_with_the_reason() {
    let directory = tempfile::tempdir().unwrap();
    let create_builder = || ShuffleManager::builder(directory.path()).runtime(RUNTIME.handle().clone());
    let cases = [
        (ShuffleManager::builder(directory.path()), "tokio runtime"),
        (create_builder().executor(&"x".repeat(1025)), "the executor id has 1025 bytes, maximum 1024"),
        (create_builder().served_at(PeerAddr::new(&"x".repeat(256), 1)), "host has 256 bytes, maximum 255"),
    ];
    for (builder, expected_message) in cases {
        let message = builder.build().unwrap_err().to_string();
        assert!(message.contains(expected_message), "{message}");
    }
}

#[test]
fn an_output_with_the_largest_ids_is_readable_remotely() {
    let executor_id = "x".repeat(1024);
    let (tracker, _tracker_server) = serve_tracker();
    let (mapper, _server) = serve_executor(|builder| builder.executor(&executor_id).tracker(tracker.clone()));
    let reducer = build_executor(|builder| builder.tracker(tracker.clone()));
    let spec = ShuffleSpec::pairs(i32::MAX as u32, 1, HashPartitioner::new(2));
    let mut writer = mapper.register(spec.clone()).writer_with_id(0, i64::MAX as u64).unwrap();
    writer.write(b"key", b"value").unwrap();
    let _ = mapper.commit_and_register(writer);
    assert_eq!(read_sorted_records(&reducer.register(spec)).unwrap(), [(b"key".to_vec(), b"value".to_vec())]);
    assert_eq!(RUNTIME.block_on(tracker.remove_executor(&executor_id)).unwrap().len(), 1);
}

#[test]
fn outputs_are_readable_at_extreme_zstd_levels() {
    let input = generate_random_records(0, 1000, 100);
    for level in [i32::MIN, -7, 0, 19, 22, i32::MAX] {
        let executor =
            Executor::new(ShuffleConfig::default().codec(Codec::Zstd).zstd_level(level), POOL_SIZE);
        let shuffle = executor.register(create_spec(1, 1));
        let _ = executor.write_map(&shuffle, 0, &input);
        assert!(read_sorted_records(&shuffle).unwrap() == input, "level {level}");
    }
}

#[test]
fn a_combiner_over_the_record_limit_fails_the_map() {
    let executor = Executor::default();
    // The zeroed pages are never accessed, so they use no physical memory.
    let spec = create_spec(1, 1).reduce(|combiner, _| *combiner = vec![0; i32::MAX as usize]);
    let mut writer = executor.register(spec).writer(0).unwrap();
    writer.write(b"key", b"first").unwrap();
    let error = writer.write(b"key", b"second").and_then(|()| writer.commit()).unwrap_err();
    assert!(error.to_string().contains("have 2147483650 bytes, maximum 2147483647"), "{error}");
    executor.assert_no_leaks();
}

#[test]
fn a_rejected_record_does_not_affect_other_records() {
    let executor = Executor::default();
    let shuffle = executor.register(ShuffleSpec::rows(0, 1, SqlPartitioner::new(4, 1, [SqlColumn::Long(0)])));
    let mut writer = shuffle.writer(0).unwrap();
    writer.write(&[0; 16]).unwrap();
    assert!(
        format_error_chain(&writer.write(b"short").unwrap_err())
            .contains("a row of 5 bytes is not a valid UnsafeRow")
    );
    assert_eq!(
        writer.write_to(4, &[0; 16]).unwrap_err().to_string(),
        "partition 4 is out of range: the shuffle has 4 partitions"
    );
    writer.write_to(3, &[1; 16]).unwrap();
    assert_eq!(executor.commit_and_register(writer).metrics.records, 2);
    let output_batches = read_batches(&mut shuffle.reader(..).unwrap()).unwrap();
    assert_eq!(output_batches.iter().map(|batch| batch.len()).sum::<usize>(), 2);
}

#[test]
fn an_empty_map_has_no_blocks_and_metrics_match_the_files() {
    let executor = Executor::default();
    let shuffle = executor.register(create_spec(2, 4));
    let input = generate_random_records(0, 1000, 100);
    assert_eq!(executor.write_map(&shuffle, 0, &vec![]).status.blocks(0..4).count(), 0);
    let output = executor.write_map(&shuffle, 1, &input);
    assert_eq!(
        output.metrics.bytes,
        std::fs::metadata(executor.get_data_path(&output.status)).unwrap().len()
    );
    assert_eq!(output.status.blocks(0..4).map(|block| block.size).sum::<u64>(), output.metrics.bytes);
    assert!(output.metrics.memory.peak > 100_000);
    assert!(!output.metrics.write_time.is_zero());
    assert_eq!(read_sorted_records(&shuffle).unwrap(), input);
}

#[test]
fn a_reservation_doubles_and_is_limited_when_a_second_task_starts() {
    let executor = Executor::new(ShuffleConfig::default(), 32 << 20);
    let shuffle = executor.register(create_spec(2, 1).writer(Serialized));
    let mut first_writer = shuffle.writer(0).unwrap();
    let overhead_bytes = executor.pool.reserved();
    // Returns the bytes that are reserved for records afterwards.
    let mut write_megabytes = |megabyte_count| {
        (0..megabyte_count * 1024).for_each(|_| first_writer.write(b"", &[0; 1000]).unwrap());
        executor.pool.reserved() - overhead_bytes
    };
    assert_eq!([1, 5, 5].map(&mut write_megabytes), [5 << 20, 10 << 20, 20 << 20]);
    let _second_writer = shuffle.writer(1).unwrap();
    assert!(write_megabytes(22) <= 16 << 20);
}
