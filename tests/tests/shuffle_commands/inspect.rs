//! `croupier inspect`.

use std::path::{Path, PathBuf};
use std::{fs, io};

use croupier_blockstore::files::{Checksums, Index};
use croupier_shuffle::{ChecksumAlgorithm, Codec, LocalDirs, ShuffleConfig, ShuffleManager, ShuffleSpec};
use croupier_tests::shuffles::RUNTIME;
use croupier_tests::vectors;
use serde_json::{Value, json};

use crate::{create_command, run_command};

const SIZES: [usize; 4] = [1000, 0, 80_000, 2000];

/// Writes partitions of [`SIZES`], and returns the paths of the data, index and checksum files.
fn write_output(dirs: &[&Path], codec: Codec) -> [PathBuf; 3] {
    let dirs = LocalDirs::new(dirs, 64).unwrap();
    let builder =
        ShuffleManager::builder_with_dirs(dirs.clone()).config(ShuffleConfig::default().codec(codec));
    let manager = builder.runtime(RUNTIME.handle().clone()).build().unwrap();
    let mut writer = manager.register(ShuffleSpec::opaque(3, 1, 4)).unwrap().writer_with_id(0, 9).unwrap();
    (0..)
        .zip(SIZES)
        .for_each(|(partition, len)| writer.write_to(partition, &vec![partition as u8; len]).unwrap());
    assert!(writer.commit().unwrap().won);
    ["data", "index", "checksum.ADLER32"].map(|suffix| dirs.path(format!("shuffle_3_9_0.{suffix}")))
}

fn read_json_report(file: &Path, code: i32) -> Value {
    serde_json::from_slice(&run_command(create_command("inspect").arg(file).arg("--json"), code).0).unwrap()
}

fn get_column(report: &Value, name: &str) -> Value {
    report["partitions"].as_array().unwrap().iter().map(|partition| partition[name].clone()).collect()
}

#[test]
fn any_file_of_an_output_gives_the_same_report() {
    let directory = tempfile::tempdir().unwrap();
    let files = write_output(&[directory.path()], Codec::None);
    let first_report = read_json_report(&files[0], 0);
    assert_eq!(
        (get_column(&first_report, "bytes"), &first_report["skew"], &first_report["empty_partitions"]),
        (json!(SIZES), &json!(40.0), &json!(1))
    );
    assert!(files.iter().all(|file| read_json_report(file, 0) == first_report));
    let text = String::from_utf8(run_command(create_command("inspect").arg(&files[1]), 0).0).unwrap();
    assert!(
        ["a skew of 40.0", "ADLER32: all match", "64.00 KiB+        1 █"]
            .iter()
            .all(|part| text.contains(part)),
        "{text}"
    );
}

#[test]
fn map_output_vectors_are_reported_and_decompressed() {
    for case in vectors::load_cases("map-output.json") {
        let file = vectors::get_path(&format!("{}.data", case["stem"].as_str().unwrap()));
        assert_eq!(get_column(&read_json_report(&file, 0), "bytes"), case["lengths"]);
        for partition in 0..case["lengths"].as_array().unwrap().len() {
            let rows = case["rows"].as_array().unwrap().iter().filter(|row| row["partition"] == partition);
            let framed = rows
                .map(|row| vectors::decode_hex(&row["row"]))
                .map(|row| [&(row.len() as u32).to_be_bytes(), &row[..]].concat());
            let dumped = run_command(
                create_command("inspect").arg(&file).args(["--partition", &partition.to_string()]),
                0,
            )
            .0;
            assert_eq!(dumped, framed.flatten().collect::<Vec<_>>());
        }
    }
}

#[test]
fn each_codec_is_detected_and_a_wrong_one_is_an_error() {
    for codec in Codec::ALL {
        let directory = tempfile::tempdir().unwrap();
        let [data, ..] = write_output(&[directory.path()], codec);
        let dump_partition = |options: &[&str], code| {
            run_command(create_command("inspect").arg(&data).args(["--partition", "2"]).args(options), code)
        };
        assert_eq!(dump_partition(&["--codec", codec.name()], 0).0, [2; 80_000]);
        match codec {
            Codec::None => assert!(dump_partition(&[], 1).1.contains("--codec none")),
            _ => assert_eq!(dump_partition(&[], 0).0, [2; 80_000]),
        }
        let other = if codec == Codec::Lz4 { "zstd" } else { "lz4" };
        assert!(dump_partition(&["--codec", other], 1).1.contains("cannot decompress partition 2"));
    }
}

#[test]
fn corruption_is_reported_by_partition() {
    let directory = tempfile::tempdir().unwrap();
    let [data, index, checksums] = write_output(&[directory.path()], Codec::None);
    let mut bytes = fs::read(&data).unwrap();
    bytes[5000] ^= 1;
    bytes.pop();
    fs::write(&data, bytes).unwrap();
    assert_eq!(
        get_column(&read_json_report(&index, 1), "verdict"),
        json!(["ok", "ok", "corrupt", "truncated"])
    );
    assert!(
        run_command(create_command("inspect").arg(&data), 1)
            .1
            .contains("partition 2 is corrupt; partition 3 is truncated")
    );
    assert_eq!(
        run_command(create_command("inspect").arg(&data).args(["--partition", "2", "--codec", "none"]), 1).0,
        b""
    );
    fs::remove_file(checksums).unwrap();
    assert_eq!(
        get_column(&read_json_report(&data, 1), "verdict"),
        json!(["unchecked", "unchecked", "unchecked", "truncated"])
    );
    fs::write(&index, b"short").unwrap();
    assert!(
        run_command(create_command("inspect").arg(&data), 1).1.contains("shuffle_3_9_0.index\" is corrupt")
    );
}

#[test]
fn files_on_other_disks_need_their_directories_and_invalid_arguments_are_explained() {
    let directories = [(); 5].map(|()| tempfile::tempdir().unwrap());
    let dirs = directories.each_ref().map(|directory| directory.path());
    let [data, ..] = write_output(&dirs, Codec::Lz4);
    assert!(
        run_command(create_command("inspect").arg(&data), 1).1.contains("cannot find shuffle_3_9_0.index")
    );
    let mut inspect = create_command("inspect");
    inspect.arg(&data).args(dirs.iter().flat_map(|dir| [Path::new("--dir"), dir]));
    run_command(&mut inspect, 0);
    assert!(run_command(inspect.args(["--partition", "4"]), 1).1.contains("there is no partition 4"));
    run_command(create_command("inspect").arg(dirs[0]).args(["--partition", "0"]), 2);
    run_command(create_command("inspect").arg(&data).args(["--codec", "lz4"]), 2);
}

/// Writes `partitions` as they are, with no checksum file, and returns the path of the index.
fn write_raw_output(directory: &Path, partitions: &[&[u8]]) -> PathBuf {
    let index = Index::from_lengths(partitions.iter().map(|bytes| bytes.len() as u64));
    let index_path = directory.join("shuffle_0_0_0.index");
    fs::write(&index_path, index.to_bytes()).unwrap();
    fs::write(index_path.with_extension("data"), partitions.concat()).unwrap();
    index_path
}

#[test]
fn a_map_that_wrote_nothing_needs_only_its_index() {
    let all_checksums = Checksums(vec![ChecksumAlgorithm::Adler32.checksum(&[]); 3]).to_bytes();
    for has_data_file in [true, false] {
        for checksums in [None, Some(&[][..]), Some(&all_checksums[..])] {
            let directory = tempfile::tempdir().unwrap();
            let index = write_raw_output(directory.path(), &[b"", b"", b""]);
            if !has_data_file {
                fs::remove_file(index.with_extension("data")).unwrap();
            }
            if let Some(checksums) = checksums {
                fs::write(index.with_extension("checksum.ADLER32"), checksums).unwrap();
            }
            let report = read_json_report(&index, 0);
            assert_eq!(get_column(&report, "verdict"), json!(["ok", "ok", "ok"]));
            assert_eq!(report["data_file"].is_string(), has_data_file);
            let (stdout, stderr) = run_command(create_command("inspect").arg(&index), 0);
            assert!(String::from_utf8(stdout).unwrap().contains("the map wrote no data"));
            assert_eq!(stderr, "");
            assert_eq!(
                run_command(create_command("inspect").arg(&index).args(["--partition", "2"]), 0).0,
                b""
            );
        }
    }
}

#[test]
fn a_map_that_wrote_data_needs_its_data_file_and_all_checksum_entries() {
    let directory = tempfile::tempdir().unwrap();
    let [data, index, checksums] = write_output(&[directory.path()], Codec::Lz4);
    fs::write(checksums, b"").unwrap();
    assert!(run_command(create_command("inspect").arg(&index), 1).1.contains("has 0 checksums"));
    fs::remove_file(data).unwrap();
    assert!(
        run_command(create_command("inspect").arg(&index), 1).1.contains("cannot find shuffle_3_9_0.data")
    );
}

#[test]
fn a_missing_checksum_file_is_a_warning_in_every_mode() {
    let directory = tempfile::tempdir().unwrap();
    let [data, _, checksums] = write_output(&[directory.path()], Codec::Lz4);
    let assert_checked = |is_checked: bool| {
        for options in [&[][..], &["--json"], &["--partition", "0"]] {
            let (_, stderr) = run_command(create_command("inspect").arg(&data).args(options), 0);
            assert_eq!(stderr.contains("is not verified"), !is_checked, "{options:?}: {stderr}");
        }
        assert_eq!(read_json_report(&data, 0)["checked"], is_checked);
    };
    assert_checked(true);
    fs::remove_file(checksums).unwrap();
    assert_checked(false);
}

#[test]
fn a_closed_pipe_does_not_change_the_exit_status() {
    let directory = tempfile::tempdir().unwrap();
    let compressed = Codec::Lz4.compress(&vec![7; 1 << 20]).unwrap();
    let index = write_raw_output(directory.path(), &[&compressed]);
    for expected_code in [0, 1] {
        for options in [&[][..], &["--json"], &["--partition", "0"]] {
            let (reader, writer) = io::pipe().unwrap();
            drop(reader);
            let mut inspect = create_command("inspect");
            inspect.arg(&index).args(options).stdout(writer.try_clone().unwrap()).stderr(writer);
            run_command(&mut inspect, expected_code);
        }
        fs::write(index.with_extension("data"), &compressed[1..]).unwrap();
    }

    // With no checksum file, only the codec detects that the end mark is missing.
    let index = write_raw_output(directory.path(), &[&compressed[..compressed.len() - 1]]);
    let (_, writer) = io::pipe().unwrap();
    let (_, stderr) =
        run_command(create_command("inspect").arg(index).args(["--partition", "0"]).stdout(writer), 1);
    assert!(stderr.contains("cannot decompress partition 0"), "{stderr}");
}

#[test]
fn a_zstd_frame_of_level_22_is_decompressed() {
    let directory = tempfile::tempdir().unwrap();
    // The byte 0x88 declares a window of 128 MiB.
    let index = write_raw_output(directory.path(), &[b"\x28\xb5\x2f\xfd\x00\x88\x29\0\0hello"]);
    assert_eq!(run_command(create_command("inspect").arg(index).args(["--partition", "0"]), 0).0, b"hello");
}
