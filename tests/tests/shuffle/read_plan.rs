//! Reading from a plan that the caller builds, without a tracker.

use croupier_blockstore::BlockId;
use croupier_shuffle::fetch::Location;
use croupier_shuffle::{ChecksumAlgorithm, MapStatus, ReadPlan, Shuffle};
use croupier_tests::shuffles::{
    Executor, Records, format_error_chain, generate_random_records, into_sorted, read_records,
};

use crate::support::{create_spec, serve_executor};

/// Commits a map without registering its status.
fn commit_map(shuffle: &Shuffle, map_index: u32, input: &Records) -> MapStatus {
    let mut writer = shuffle.writer(map_index).unwrap();
    for (partition, (key, value)) in (0..shuffle.partitions()).cycle().zip(input) {
        writer.write_to(partition, key, value).unwrap();
    }
    writer.commit().unwrap().status
}

fn create_block_id(status: &MapStatus, partition: u32) -> BlockId {
    BlockId::Shuffle { shuffle: status.shuffle(), map: status.map_id(), reduce: partition }
}

#[test]
fn a_plan_from_statuses_reads_remote_outputs() {
    let (mapper, _server) = serve_executor(|builder| builder);
    let shuffle = mapper.register(create_spec(2, 4));
    let inputs = [generate_random_records(0, 100, 10), generate_random_records(1, 100, 10)];
    let statuses = [commit_map(&shuffle, 0, &inputs[0]), commit_map(&shuffle, 1, &inputs[1])];
    let reducer = Executor::default();
    let plan = ReadPlan::from_statuses(&statuses, 0..4).unwrap();
    let mut reader = reducer.register(create_spec(2, 4)).reader_of_plan(plan);
    assert_eq!(into_sorted(read_records(&mut reader).unwrap()), inputs.concat());
    assert_eq!(reader.metrics().fetch.remote_blocks, 2);
}

#[test]
fn a_plan_of_single_blocks_reads_exactly_those_blocks() {
    let executor = Executor::default();
    let shuffle = executor.register(create_spec(1, 5));
    let input = generate_random_records(0, 5, 10);
    let status = commit_map(&shuffle, 0, &input);
    let blocks: Vec<_> = status.blocks(0..5).collect();
    let mut plan = ReadPlan::new();
    // Unordered, with a gap, and with a checksum for only the second block of a merged range.
    for (partition, has_checksum) in [(4, false), (1, true), (0, false)] {
        let block = blocks[partition];
        let checksum =
            block.checksum.filter(|_| has_checksum).map(|value| (ChecksumAlgorithm::Adler32, value));
        plan.add_block(create_block_id(&status, block.partition), status.location(), block.size, checksum)
            .unwrap();
    }
    let expected = [0, 1, 4].map(|index| input[index].clone());
    assert_eq!(into_sorted(read_records(&mut shuffle.reader_of_plan(plan)).unwrap()), expected);
}

#[test]
fn a_plan_that_does_not_match_the_files_or_the_shuffle_fails_the_read() {
    let executor = Executor::default();
    let shuffle = executor.register(create_spec(1, 2));
    let status = commit_map(&shuffle, 0, &generate_random_records(0, 2, 10));
    let id = create_block_id(&status, 0);
    let size = status.size(0);
    let cases = [
        (id, size + 1, None, "but its map wrote"),
        (id, size, Some((ChecksumAlgorithm::Crc32c, 0)), "does not match its CRC32C checksum"),
        (create_block_id(&status, u32::MAX), size, None, "shuffle 0 has 2 partitions"),
        (BlockId::Shuffle { shuffle: 9, map: 0, reduce: 0 }, size, None, "has blocks of shuffle 9"),
    ];
    for (id, size, checksum, expected_message) in cases {
        let mut plan = ReadPlan::new();
        plan.add_block(id, status.location(), size, checksum).unwrap();
        let message = format_error_chain(&shuffle.reader_of_plan(plan).next_batch_blocking().unwrap_err());
        assert!(message.contains(expected_message), "{message}");
    }
}

#[test]
fn a_plan_rejects_duplicate_and_ambiguous_blocks() {
    let executor = Executor::default();
    let status = commit_map(&executor.register(create_spec(1, 2)), 0, &generate_random_records(0, 2, 10));
    let error = ReadPlan::from_statuses([&status, &status], 0..2).unwrap_err();
    assert!(error.to_string().contains("has the same map id"), "{error}");

    let mut plan = ReadPlan::new();
    plan.add_block(create_block_id(&status, 0), status.location(), 1, None).unwrap();
    let expected_plan = plan.clone();
    let other_location = Location::new("other", None);
    let cases = [
        (create_block_id(&status, 0), status.location(), "already in the plan"),
        (create_block_id(&status, 1), &other_location, "at another location"),
        ("shuffle_0_1_0_2".parse().unwrap(), status.location(), "a single partition"),
    ];
    for (id, location, expected_message) in cases {
        let error = plan.add_block(id, location, 1, None).unwrap_err();
        assert!(error.to_string().contains(expected_message), "{error}");
    }
    assert_eq!(plan, expected_plan);
}
