//! Spark's files, and the names of blocks.

use std::fs;
use std::io::Read;
use std::path::Path;

use croupier_blockstore::BlockId;
use croupier_blockstore::files::{
    ChecksumAlgorithm, Checksums, FileName, Index, IndexError, LocalDirs, MapOutputWriter,
};
use croupier_shuffle::{Codec, Partitioner, RowBatch, ShuffleConfig, ShuffleSpec, SqlColumn, SqlPartitioner};
use croupier_tests::shuffles::{Executor, read_batches};
use croupier_tests::vectors;
use serde_json::Value;

use crate::WRITERS;

fn parse_numbers(list: &Value) -> impl Iterator<Item = u64> {
    list.as_array().unwrap().iter().map(|number| number.as_u64().unwrap())
}

fn read_recorded_file(case: &Value, suffix: &str) -> Vec<u8> {
    vectors::read_file(&format!("{}.{suffix}", case["stem"].as_str().unwrap()).into())
}

/// Splits `data` into partitions of `lengths`, and decompresses each with `codec`.
fn decompress_partitions(codec: Codec, data: &[u8], lengths: impl Iterator<Item = u64>) -> Vec<Vec<u8>> {
    let mut data = data;
    let decode = |len| {
        let mut plain = Vec::new();
        codec.decoder(data.split_off(..len as usize).unwrap()).read_to_end(&mut plain).unwrap();
        plain
    };
    lengths.map(decode).collect()
}

#[test]
fn path_vectors_match_the_paths_that_spark_uses() {
    for case in vectors::load_cases("paths.json") {
        let dirs = case["localDirs"].as_array().unwrap().iter().map(|dir| dir.as_str().unwrap());
        let dirs = LocalDirs::new(dirs, case["subDirsPerLocalDir"].as_u64().unwrap() as u32).unwrap();
        assert_eq!(dirs.path(case["name"].as_str().unwrap()), Path::new(case["path"].as_str().unwrap()));
    }
}

#[test]
fn checksum_vectors_match_in_one_call_and_incrementally() {
    for case in vectors::load_cases("checksums.json") {
        let bytes = vectors::read_file(&case["file"]);
        for algorithm in ChecksumAlgorithm::ALL {
            let mut hasher = algorithm.hasher();
            hasher.update(b"discarded");
            hasher.reset();
            bytes.chunks(1000).for_each(|chunk| hasher.update(chunk));
            assert_eq!(
                [hasher.finish(), algorithm.checksum(&bytes), algorithm.checksum_reader(&bytes[..]).unwrap()],
                [case[algorithm.name()].as_u64().unwrap() as u32; 3]
            );
        }
    }
}

#[test]
fn map_output_vectors_are_written_byte_for_byte() {
    for case in vectors::load_cases("map-output.json") {
        let directory = tempfile::tempdir().unwrap();
        let dirs = LocalDirs::new([directory.path()], 64).unwrap();
        let algorithm = ChecksumAlgorithm::Adler32;
        let data = read_recorded_file(&case, "data");
        let index = Index::parse(&read_recorded_file(&case, "index")).unwrap();
        assert!(index.lengths().eq(parse_numbers(&case["lengths"])));
        let checksums = Checksums::parse(&read_recorded_file(&case, "checksum.ADLER32")).unwrap();
        assert!(checksums.0.into_iter().map(u64::from).eq(parse_numbers(&case["checksums"])));

        let mut writer =
            MapOutputWriter::create(&dirs, 1, 2, index.partitions() as u32, Some(algorithm)).unwrap();
        let mut rest = &data[..];
        for (partition, len) in (0..).zip(index.lengths()).filter(|&(_, len)| len > 0) {
            writer.write(partition, rest.split_off(..len as usize).unwrap()).unwrap();
        }
        assert!(writer.commit().unwrap().won);
        for suffix in ["data", "index", "checksum.ADLER32"] {
            assert_eq!(
                fs::read(dirs.path(format!("shuffle_1_2_0.{suffix}"))).unwrap(),
                read_recorded_file(&case, suffix)
            );
        }
    }
}

#[test]
fn map_output_vectors_rows_are_partitioned_and_framed_as_spark_sql_does() {
    for (case, kind) in
        vectors::load_cases("map-output.json").iter().flat_map(|case| WRITERS.map(|kind| (case, kind)))
    {
        let codec = case["codec"].as_str().unwrap().parse().unwrap();
        let spark_partitions =
            decompress_partitions(codec, &read_recorded_file(case, "data"), parse_numbers(&case["lengths"]));
        let partitioner =
            SqlPartitioner::new(spark_partitions.len() as u32, 3, [SqlColumn::Long(0), SqlColumn::Bytes(1)]);
        let executor = Executor::new(ShuffleConfig::default().codec(codec), 64 << 20);
        let shuffle = executor.register(ShuffleSpec::rows(0, 1, partitioner.clone()).writer(kind));
        let mut writer = shuffle.writer(0).unwrap();
        let mut expected = vec![vec![]; spark_partitions.len()];
        for row in case["rows"].as_array().unwrap() {
            let bytes = vectors::decode_hex(&row["row"]);
            assert_eq!(partitioner.partition(&bytes).unwrap(), row["partition"].as_u64().unwrap() as u32);
            writer.write(&bytes).unwrap();
            expected[row["partition"].as_u64().unwrap() as usize].push(bytes);
        }
        let status = executor.commit_and_register(writer).status;
        let lengths = (0..shuffle.partitions()).map(|partition| status.size(partition));
        assert_eq!(
            decompress_partitions(codec, &fs::read(executor.get_data_path(&status)).unwrap(), lengths),
            spark_partitions
        );
        let read = read_batches(&mut shuffle.reader(..).unwrap()).unwrap();
        assert!(read.iter().flat_map(RowBatch::iter).eq(expected.iter().flatten()));
    }
}

#[test]
fn only_canonical_names_parse() {
    for text in ["shuffle_0_0_0", "shuffle_2147483647_9223372036854775807_3_3", "rdd_1_20"] {
        assert_eq!(text.parse::<BlockId>().unwrap().to_string(), text);
    }
    let numbers =
        ["shuffle_01_0_0", "shuffle_+1_0_0", "shuffle_-1_0_0", "shuffle_2147483648_0_0", "shuffle_0_0_5_4"];
    for text in
        numbers.into_iter().chain(["", "shuffle_0_0", "shuffle_0_0_0_", "shuffle_0_0_0_1_2", "rdd_1_2_3"])
    {
        assert!(text.parse::<BlockId>().is_err(), "{text}");
    }
    for text in ["shuffle_1_2_0.data", "shuffle_1_2_0.index", "shuffle_1_2_0.checksum.CRC32C", "rdd_3_4"] {
        assert_eq!(text.parse::<FileName>().unwrap().to_string(), text);
    }
    for text in [
        "shuffle_1_2_0",
        "shuffle_1_2_3.data",
        "shuffle_1_2_0.data/..",
        "shuffle_1_2_0.checksum.MD5",
        "rdd_3_4.data",
    ] {
        assert!(text.parse::<FileName>().is_err(), "{text}");
    }
}

#[test]
fn a_corrupt_index_is_rejected_with_the_reason() {
    let parse = |offsets: &[i64]| {
        Index::parse(&offsets.iter().flat_map(|offset| offset.to_be_bytes()).collect::<Vec<_>>())
    };
    assert_eq!(parse(&[]), Err(IndexError::Length(0)));
    assert_eq!(Index::parse(&[0; 12]), Err(IndexError::Length(12)));
    assert_eq!(parse(&[3, 4]), Err(IndexError::Start(3)));
    assert_eq!(parse(&[0, 9, 8]), Err(IndexError::NegativeLength(1)));
    assert_eq!(parse(&[0, -1]), Err(IndexError::NegativeLength(0)));
}
