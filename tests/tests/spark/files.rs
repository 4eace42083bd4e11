//! Shuffle files that Spark writes and croupier reads, and files that croupier writes and Spark or pyarrow reads.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use croupier_blockstore::files::Index;
use croupier_faults::leaks::files_under;
use croupier_shuffle::{ArrowEncoding, Codec, IoKey, ShuffleConfig, ShuffleSpec, SqlColumn, SqlPartitioner};
use croupier_tests::batches::{create_mixed_batch, generate_integer_batch};
use croupier_tests::shuffles::Executor;
use croupier_tests::spark;
use serde_json::{Value, json};

use crate::JVM_LOCK;

/// Runs `peer` with `args` and `path`, and returns its standard output.
fn run_peer(args: &[&str], path: &Path) -> Vec<u8> {
    let _guard = JVM_LOCK.blocking_lock();
    let output = spark::create_peer_command(args).arg(path).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn run_inspect(file: &Path, args: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_croupier-under-test"))
        .arg("inspect")
        .arg(file)
        .args(args)
        .output()
        .unwrap()
}

/// Returns the `UnsafeRow` of `id` and its decimal string.
fn encode_row(id: u64) -> Vec<u8> {
    let text = id.to_string();
    let mut row = [0, id, 24 << 32 | text.len() as u64].map(u64::to_le_bytes).concat();
    row.extend(text.bytes());
    row.resize(32, 0);
    row
}

#[test]
fn inspect_reads_spark_output_with_each_codec_and_detects_corruption() {
    let executor = Executor::new(ShuffleConfig::default().codec(Codec::None), 64 << 20);
    let partitioner = SqlPartitioner::new(4, 2, [SqlColumn::Long(0), SqlColumn::Bytes(1)]);
    let mut writer = executor.register(ShuffleSpec::rows(0, 1, partitioner)).writer(0).unwrap();
    (0..100_000).for_each(|id| writer.write(&encode_row(id)).unwrap());
    let status = writer.commit().unwrap().status;
    let expected_data = fs::read(executor.get_data_path(&status)).unwrap();

    let directory = tempfile::tempdir().unwrap();
    run_peer(&["files", "--write"], directory.path());
    for codec in Codec::ALL {
        let files = files_under(&directory.path().join(codec.name()));
        let find_file =
            |extension| files.iter().find(|file| file.extension() == Some(OsStr::new(extension))).unwrap();
        assert!(
            files.len() == 3 && files.iter().all(|file| run_inspect(file, &[]).status.success()),
            "{files:?}"
        );
        let options: &[&str] = if codec == Codec::None { &["--codec", "none"] } else { &[] };
        let dump_partition =
            |partition| run_inspect(find_file("index"), &[&["--partition", partition], options].concat());
        assert!(
            ["0", "1", "2", "3"].map(|partition| dump_partition(partition).stdout).concat() == expected_data,
            "{codec}"
        );

        let index = Index::parse(&fs::read(find_file("index")).unwrap()).unwrap();
        let mut data = fs::read(find_file("data")).unwrap();
        data[index.range(2, 3).unwrap().start as usize + 5000] ^= 4;
        fs::write(find_file("data"), data).unwrap();
        for output in [run_inspect(find_file("data"), &[]), dump_partition("2")] {
            let error = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.code() == Some(1) && error.contains("partition 2 "), "{error}");
        }
    }
}

#[test]
fn spark_decodes_croupier_output_with_each_codec_and_with_encryption() {
    let directory = tempfile::tempdir().unwrap();
    let key = [5; 16];
    let mut random_bytes = vec![0; 100_000];
    fastrand::Rng::with_seed(8).fill(&mut random_bytes);
    let inputs =
        [vec![7], [(0..80_000).flat_map(encode_row).collect(), random_bytes, vec![0; 100_000]].concat()];
    let mut expected = Vec::new();
    for (codec, is_encrypted) in Codec::ALL.into_iter().flat_map(|codec| [(codec, false), (codec, true)]) {
        let config = ShuffleConfig::default().codec(codec).initial_memory(100_000);
        let executor = Executor::new(
            if is_encrypted { config.encryption(IoKey::new(&key).unwrap()) } else { config },
            0,
        );
        let mut writer = executor.register(ShuffleSpec::opaque(0, 1, 2)).writer(0).unwrap();
        (0..).zip(&inputs).for_each(|(partition, input)| writer.write_to(partition, input).unwrap());
        let output = writer.commit().unwrap();
        assert!(output.metrics.memory.spills > 1);
        let data = fs::read(executor.get_data_path(&output.status)).unwrap();
        let (first_block, second_block) = data.split_at(output.status.size(0) as usize);
        let mut streams = vec![(first_block, inputs[0].clone()), (second_block, inputs[1].clone())];
        streams.extend((!is_encrypted).then(|| (&data[..], inputs.concat())));
        for (encoded, decoded) in streams {
            let path = directory.path().join(format!("{}.{codec}", expected.len()));
            fs::write(&path, encoded).unwrap();
            if is_encrypted {
                fs::write(path.with_added_extension("key"), key).unwrap();
            }
            expected.push((path.with_added_extension("plain"), decoded));
        }
    }
    run_peer(&["files", "--read"], directory.path());
    for (path, decoded) in expected {
        assert!(fs::read(&path).unwrap() == decoded, "{path:?}");
    }
}

#[test]
fn lz4_java_reads_compressed_and_stored_blocks_of_columns() {
    let executor = Executor::default();
    let batch = generate_integer_batch(&mut fastrand::Rng::with_seed(1), 100_001);
    let shuffle = executor.register(ShuffleSpec::arrow(0, 1, 7, batch.schema(), &["random"]).unwrap());
    let mut writer = shuffle.writer(0).unwrap();
    writer.write(&batch).unwrap();
    let encoded = fs::read(executor.get_data_path(&writer.commit().unwrap().status)).unwrap();
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("columns.lz4"), &encoded).unwrap();
    run_peer(&["files", "--read"], directory.path());

    let mut decoded = Vec::new();
    std::io::copy(&mut Codec::Lz4.decoder(&encoded[..]), &mut decoded).unwrap();
    assert!(decoded.len() > encoded.len());
    assert!(fs::read(directory.path().join("columns.lz4.plain")).unwrap() == decoded);
}

#[test]
fn pyarrow_reads_a_block_merged_from_spills() {
    let executor = Executor::new(ShuffleConfig::default().initial_memory(50_000), 0);
    let shuffle = executor.register(
        ShuffleSpec::arrow(0, 1, 2, create_mixed_batch(0..1).schema(), &[])
            .unwrap()
            .encoding(ArrowEncoding::Ipc),
    );
    let mut writer = shuffle.writer(0).unwrap();
    let partitions: Vec<_> = (0..100).map(|row| u32::from(row % 4 != 0)).collect();
    (0..3000)
        .step_by(100)
        .for_each(|start| writer.write_to(&partitions, &create_mixed_batch(start..start + 100)).unwrap());
    let output = writer.commit().unwrap();
    assert!(output.metrics.memory.spills > 1);

    let stream = executor.directory.path().join("block.arrows");
    fs::write(&stream, run_inspect(&executor.get_data_path(&output.status), &["--partition", "1"]).stdout)
        .unwrap();
    let rows: Vec<Value> = serde_json::from_slice(&run_peer(&["read-arrow"], &stream)).unwrap();
    let expected = (0..3000).filter(|id| id % 4 != 0).map(|id| {
        let format_text =
            |null_interval: i64, prefix: &str| (id % null_interval != 0).then(|| format!("{prefix}{id}"));
        let items: Vec<_> = (0..id % 3).map(|item| format!("item {item} of the list of row {id}")).collect();
        json!({
            "id": id,
            "name": format_text(3, "näme "),
            "view": format_text(5, "too long to be inline in a view: "),
            "word": format_text(7, "word "),
            "list": (id % 11 != 0).then_some(items),
            "pair": { "even": id % 2 == 0, "tag": format_text(2, "tag ") },
        })
    });
    assert!(rows.into_iter().eq(expected));
}
