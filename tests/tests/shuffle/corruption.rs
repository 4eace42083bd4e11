//! The reader detects every corruption of a block.

use std::fs;

use croupier_blockstore::CorruptionCause;
use croupier_blockstore::files::{FileName, Index};
use croupier_faults::{Fault, Harm, Proxy};
use croupier_shuffle::fetch::{FetchErrorKind, Remedy};
use croupier_shuffle::{Codec, HashPartitioner, IoKey, ShuffleConfig, ShuffleError, ShuffleSpec};
use croupier_tests::shuffles::{
    Executor, RUNTIME, format_error_chain, generate_random_records, into_sorted, read_records,
    read_sorted_records,
};

use crate::support::{POOL_SIZE, build_executor, create_spec, serve_executor};

/// Builds an executor that shares the tracker of `mapper`.
fn build_reducer(mapper: &Executor, config: ShuffleConfig) -> Executor {
    build_executor(|builder| builder.config(config).tracker(mapper.manager.tracker().clone()))
}

#[track_caller]
fn assert_disk_corruption(error: ShuffleError) {
    let ShuffleError::Fetch(error) = error else { panic!("{error:?}") };
    assert!(matches!(error.kind, FetchErrorKind::Corrupt { cause: CorruptionCause::Disk, .. }), "{error}");
    assert_eq!(error.remedy(), Remedy::RunMapAgain);
}

#[test]
fn every_modified_byte_is_detected_before_delivery_with_every_codec() {
    let encrypted = ShuffleConfig::default().codec(Codec::None).encryption(IoKey::new(&[1; 16]).unwrap());
    let unencrypted = Codec::ALL.map(|codec| ShuffleConfig::default().codec(codec));
    for config in unencrypted.into_iter().chain([encrypted]) {
        let executor = Executor::new(config, POOL_SIZE);
        let shuffle = executor.register(create_spec(1, 1));
        let path = executor
            .get_data_path(&executor.write_map(&shuffle, 0, &generate_random_records(0, 4, 10)).status);
        let original = fs::read(&path).unwrap();
        for offset in 0..original.len() {
            let mut corrupted = original.clone();
            corrupted[offset] ^= 1 << (offset % 8);
            fs::write(&path, corrupted).unwrap();
            assert_disk_corruption(shuffle.reader(..).unwrap().next_batch_blocking().unwrap_err());
        }
    }
}

#[test]
fn corruption_at_the_end_of_a_large_block_is_detected_before_its_start_is_delivered() {
    let config = ShuffleConfig::default().codec(Codec::None);
    let (mapper, _server) = serve_executor(|builder| builder.config(config.clone()));
    let reducer = build_reducer(&mapper, config);
    let output =
        mapper.write_map(&mapper.register(create_spec(1, 3)), 0, &generate_random_records(0, 5000, 1000));
    let path = mapper.get_data_path(&output.status);
    let mut bytes = fs::read(&path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&path, bytes).unwrap();
    for (executor, expected_refetches) in [(&mapper, 0), (&reducer, 1)] {
        let mut reader = executor.register(create_spec(1, 3)).reader(..).unwrap();
        let error = reader.next_batch_blocking().unwrap_err();
        assert!(
            format_error_chain(&error).contains("partition 2 does not match its ADLER32 checksum"),
            "{error}"
        );
        assert_disk_corruption(error);
        assert_eq!(reader.metrics().fetch.refetches, expected_refetches);
        assert!(reader.next_batch_blocking().unwrap().is_none());
    }
}

#[test]
fn truncation_at_a_record_boundary_is_detected_without_checksums() {
    let executor = Executor::new(ShuffleConfig::default().codec(Codec::None).checksum(None), POOL_SIZE);
    let shuffle = executor.register(create_spec(1, 1));
    let status = executor.write_map(&shuffle, 0, &generate_random_records(0, 2, 10)).status;
    let data_path = executor.get_data_path(&status);
    let truncated_len = status.size(0) / 2;
    fs::write(&data_path, &fs::read(&data_path).unwrap()[..truncated_len as usize]).unwrap();
    let index_path =
        executor.manager.blocks().dirs().path(FileName::Index { shuffle: 0, map: status.map_id() });
    fs::write(index_path, Index::from_lengths([truncated_len]).to_bytes()).unwrap();
    assert!(
        format_error_chain(&read_sorted_records(&shuffle).unwrap_err())
            .contains("it has 25 bytes, but its map wrote 50")
    );
}

#[test]
fn corruption_without_checksums_causes_no_panic_or_missing_record() {
    for codec in Codec::ALL {
        let executor = Executor::new(ShuffleConfig::default().codec(codec).checksum(None), POOL_SIZE);
        let shuffle =
            executor.register(ShuffleSpec::typed::<String, u64>(0, 1, HashPartitioner::new(1)).sorted());
        let mut writer = shuffle.writer(0).unwrap();
        (0..8).for_each(|index| writer.write(&format!("key {index}"), &(1 << (8 * index))).unwrap());
        let path = executor.get_data_path(&executor.commit_and_register(writer).status);
        let original = fs::read(&path).unwrap();
        for offset in 0..original.len() {
            let mut corrupted = original.clone();
            corrupted[offset] ^= 0xff;
            fs::write(&path, corrupted).unwrap();
            if let Ok(batch) = shuffle.reader(..).unwrap().next_batch_blocking() {
                assert_eq!(batch.unwrap().len(), 8, "{codec}, offset {offset}");
            }
        }
    }
}

#[test]
fn corruption_in_transit_causes_one_refetch_and_no_duplicate_record() {
    for codec in Codec::ALL {
        let config = ShuffleConfig::default().codec(codec);
        // The server needs the proxy's address first, so the proxy starts with a placeholder target.
        let placeholder = RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let fault = Fault::to_client(400_000, Harm::Corrupt(1));
        let proxy = RUNTIME.block_on(Proxy::once(placeholder.local_addr().unwrap().into(), fault));
        let (mapper, server) =
            serve_executor(|builder| builder.config(config.clone()).served_at(proxy.peer_addr()));
        proxy.redirect(server.peer_addr());
        let input = generate_random_records(0, 5000, 100);
        let _ = mapper.write_map(&mapper.register(create_spec(1, 3)), 0, &input);
        let reducer = build_reducer(&mapper, config);
        let mut reader = reducer.register(create_spec(1, 3)).reader(..).unwrap();
        assert!(into_sorted(read_records(&mut reader).unwrap()) == input);
        assert_eq!(proxy.strikes(), 1);
        assert_eq!(reader.metrics().fetch.refetches, 1);
    }
}

#[test]
fn a_reader_with_a_different_codec_or_key_fails() {
    let uncompressed = ShuffleConfig::default().codec(Codec::None);
    let encrypt_with = |byte| uncompressed.clone().encryption(IoKey::new(&[byte; 16]).unwrap());
    let cases = [(ShuffleConfig::default(), uncompressed.clone()), (encrypt_with(1), encrypt_with(2))];
    for (mapper_config, reducer_config) in cases {
        let mapper = Executor::new(mapper_config, POOL_SIZE);
        let _ = mapper.write_map(&mapper.register(create_spec(1, 1)), 0, &generate_random_records(0, 4, 10));
        let reducer = build_reducer(&mapper, reducer_config);
        let error = read_sorted_records(&reducer.register(create_spec(1, 1))).unwrap_err().to_string();
        assert!(error.starts_with("map 0 of shuffle 0 was written with"), "{error}");
    }
}
