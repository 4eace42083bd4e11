//! Spilling under memory pressure and disk failures.

use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fs, io};

use croupier_faults::BadDisk;
use croupier_shuffle::{
    ByteOrder, Codec, HashPartitioner, IoKey, MapOutput, MemoryPool, Pairs, Shuffle, ShuffleConfig,
    ShuffleError, ShuffleSpec, ShuffleWriter, WriterKind,
};
use croupier_tests::shuffles::{
    Executor, Records, format_error_chain, generate_random_records, read_records, read_sorted_records,
};

use crate::WRITERS;

/// Returns a spec for each writer, and one with a key order, whose spills must be decoded to be merged.
fn create_specs() -> impl Iterator<Item = ShuffleSpec> {
    let spec = ShuffleSpec::pairs(0, 1, HashPartitioner::new(3));
    WRITERS
        .map(|kind| spec.clone().writer(kind))
        .into_iter()
        .chain([spec.writer(WriterKind::Sort).order(ByteOrder)])
}

fn write_records(shuffle: &Shuffle, records: &Records) -> Result<ShuffleWriter<Pairs>, ShuffleError> {
    let mut writer = shuffle.writer(0)?;
    records.iter().try_for_each(|(key, value)| writer.write(key, value))?;
    Ok(writer)
}

fn write_and_commit(shuffle: &Shuffle, records: &Records) -> Result<MapOutput, ShuffleError> {
    write_records(shuffle, records)?.commit()
}

fn build_spilling_executor(codec: Codec) -> Executor {
    Executor::new(ShuffleConfig::default().codec(codec).spill_after_records(100), 64 << 20)
}

#[test]
fn spills_keep_a_minimum_size_when_another_consumer_holds_the_pool() {
    let input = generate_random_records(0, 60_000, 200);
    for spec in create_specs() {
        let executor = Executor::new(ShuffleConfig::default(), 64 << 20);
        executor.pool.grow((64 << 20) - 1000);
        let shuffle = executor.register(spec);
        let memory = executor.write_map(&shuffle, 0, &input).metrics.memory;
        assert!((8..=16).contains(&memory.spills), "{memory:?}");
        assert!(memory.spilled_memory_bytes / memory.spills >= 1 << 20, "{memory:?}");
        assert!(read_sorted_records(&shuffle).unwrap() == input);
    }
}

#[test]
fn a_record_four_times_the_budget_is_written_and_read() {
    let input = [
        generate_random_records(0, 50, 10),
        generate_random_records(1, 2, 8 << 20),
        generate_random_records(2, 50, 10),
    ]
    .concat();
    let combining =
        ShuffleSpec::pairs(0, 1, HashPartitioner::new(3)).reduce(|_, _| unreachable!("keys are distinct"));
    for spec in create_specs().chain([combining]) {
        let executor = Executor::new(ShuffleConfig::default(), 2 << 20);
        let shuffle = executor.register(spec);
        assert_eq!(executor.write_map(&shuffle, 0, &input).metrics.memory.spills, 2);
        assert!(read_sorted_records(&shuffle).unwrap() == input);
        assert_eq!(executor.pool.reserved(), 0);
    }
}

#[test]
fn a_block_four_times_the_budget_is_sorted_externally() {
    let input = generate_random_records(0, 80_000, 200);
    let executor = Executor::new(ShuffleConfig::default(), 4 << 20);
    let shuffle = executor.register(ShuffleSpec::pairs(0, 1, HashPartitioner::new(1)).order(ByteOrder));
    let _ = executor.write_map(&shuffle, 0, &input.iter().rev().cloned().collect());
    let mut reader = shuffle.reader(..).unwrap();
    assert!(read_records(&mut reader).unwrap() == input);
    let memory = reader.metrics().memory;
    assert!(memory.spills >= 4 && memory.peak <= 4 << 20, "{memory:?}");
}

#[test]
fn a_truncated_or_modified_spill_fails_the_commit() {
    let corruptions: [fn(&fs::File, u64); 3] = [
        |file, len| file.set_len(len - 1).unwrap(),
        |file, _| file.set_len(0).unwrap(),
        |file, len| file.write_all_at(b"oops", len / 2).unwrap(),
    ];
    for (spec, corrupt_file) in
        create_specs().flat_map(|spec| corruptions.map(|corrupt_file| (spec.clone(), corrupt_file)))
    {
        // The last record either ends a spill, or leaves one more to be appended after the corruption.
        for record_count in [500, 550] {
            let executor = build_spilling_executor(Codec::None);
            let writer = write_records(
                &executor.register(spec.clone()),
                &generate_random_records(0, record_count, 50),
            )
            .unwrap();
            let [spill_path] = &executor.list_files()[..] else { panic!("expected one file for all runs") };
            corrupt_file(
                &fs::File::options().write(true).open(spill_path).unwrap(),
                fs::metadata(spill_path).unwrap().len(),
            );
            let error = writer.commit().unwrap_err();
            assert!(
                matches!(&error, ShuffleError::Disk(disk) if disk.path().ends_with(spill_path.file_name().unwrap())),
                "{}",
                format_error_chain(&error)
            );
            executor.assert_no_leaks();
        }
    }
}

#[test]
fn a_writer_dropped_at_any_point_leaks_nothing() {
    for (spec, record_count) in
        create_specs().flat_map(|spec| [0, 1, 100, 350].map(|count| (spec.clone(), count)))
    {
        let executor = build_spilling_executor(Codec::Lz4);
        let writer =
            write_records(&executor.register(spec), &generate_random_records(0, record_count, 50)).unwrap();
        assert!(executor.pool.reserved() > 0);
        assert_eq!(executor.list_files().len(), usize::from(record_count >= 100));
        drop(writer);
        executor.assert_no_leaks();
    }
}

#[test]
fn a_failure_of_any_disk_operation_leaks_nothing() {
    let input = generate_random_records(0, 350, 50);
    for spec in create_specs() {
        // With so little memory the merge takes several passes, and those can fail too.
        let executor = Executor::new(ShuffleConfig::default().initial_memory(8 << 10), 0);
        let shuffle = executor.register(spec);
        for failing_index in 0.. {
            let operation_count = AtomicU32::new(0);
            let should_fail =
                move |_, _: &_| operation_count.fetch_add(1, Ordering::Relaxed) == failing_index;
            let disk = BadDisk::failing(executor.directory.path(), io::ErrorKind::Other, should_fail);
            let result = write_and_commit(&shuffle, &input);
            if disk.hits() == 0 {
                assert!(result.unwrap().metrics.memory.spills > 2);
                break;
            }
            assert!(matches!(result, Err(ShuffleError::Disk(_))), "operation {failing_index}: {result:?}");
            executor.assert_no_leaks();
        }
    }
}

#[test]
fn a_full_disk_fails_writers_but_not_readers_and_then_recovers() {
    let input = generate_random_records(0, 1000, 100);
    // The first size is too small for the spills. The second fits the spills, but not the output as well.
    for (spec, free_bytes) in
        create_specs().flat_map(|spec| [50_000, 150_000].map(|free_bytes| (spec.clone(), free_bytes)))
    {
        let executor = build_spilling_executor(Codec::Lz4);
        let earlier_shuffle = executor.register(ShuffleSpec::pairs(1, 1, HashPartitioner::new(3)));
        let _ = executor.write_map(&earlier_shuffle, 0, &input);
        let shuffle = executor.register(spec);
        let full_disk = BadDisk::full(executor.directory.path(), free_bytes);
        let error = write_and_commit(&shuffle, &input).unwrap_err();
        assert!(
            matches!(&error, ShuffleError::Disk(disk) if disk.kind() == io::ErrorKind::StorageFull),
            "{error:?}"
        );
        assert_eq!(executor.list_files().len(), 3);
        assert_eq!(executor.pool.reserved(), 0);
        assert!(read_sorted_records(&earlier_shuffle).unwrap() == input);
        drop(full_disk);
        let _ = executor.write_map(&shuffle, 0, &input);
        assert!(read_sorted_records(&shuffle).unwrap() == input);
    }
}

#[test]
fn a_writer_that_has_lost_records_cannot_commit() {
    let executor = build_spilling_executor(Codec::Lz4);
    let mut writer = write_records(
        &executor.register(create_specs().next().unwrap()),
        &generate_random_records(0, 99, 10),
    )
    .unwrap();
    let full_disk = BadDisk::full(executor.directory.path(), 0);
    writer.write(b"the hundredth", b"").unwrap_err();
    drop(full_disk);
    executor.assert_no_leaks();
    assert!(matches!(writer.write(b"more", b""), Err(ShuffleError::Poisoned)));
    assert!(matches!(writer.commit(), Err(ShuffleError::Poisoned)));
}

#[test]
fn with_encryption_no_file_contains_plaintext() {
    let config = ShuffleConfig::default().codec(Codec::None).spill_after_records(10);
    let executor = Executor::new(config.encryption(IoKey::new(&[9; 16]).unwrap()), 64 << 20);
    let shuffle = executor.register(create_specs().next().unwrap());
    let input = vec![(b"key".to_vec(), b"confidential".to_vec()); 50];
    let check_files = |expected_file_count: usize| {
        let contains_plaintext =
            |path| fs::read(path).unwrap().array_windows().any(|window| window == b"confidential");
        assert_eq!(
            executor.list_files().into_iter().map(contains_plaintext).collect::<Vec<_>>(),
            vec![false; expected_file_count]
        );
    };
    let writer = write_records(&shuffle, &input).unwrap();
    check_files(1);
    let _ = executor.commit_and_register(writer);
    check_files(3);
    assert_eq!(read_sorted_records(&shuffle).unwrap(), input);
}
