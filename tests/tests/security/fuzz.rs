//! Runs the fuzz targets on past failing inputs, and on seeded mutations of Spark's recorded bytes.

#[path = "../../../fuzz/src/lib.rs"]
#[expect(unreachable_pub, reason = "it is also a library")]
mod targets;

use std::path::Path;

use croupier_tests::vectors::{decode_hex, load_cases};

/// Runs `check` on the saved inputs of `target`, then on each of `samples`: intact, mutated and truncated.
fn replay_inputs(target: &str, check: fn(&[u8]), samples: Vec<Vec<u8>>) {
    read_saved_inputs(target).iter().for_each(|input| check(input));
    assert!(!samples.is_empty());
    let mut rng = fastrand::Rng::with_seed(6);
    for sample in samples.iter().filter(|sample| !sample.is_empty()) {
        check(sample);
        for _ in 0..10 {
            let mut mutated = sample.clone();
            mutated[rng.usize(..sample.len())] = rng.u8(..);
            check(&mutated);
            check(&sample[..rng.usize(..sample.len())]);
        }
    }
}

fn read_saved_inputs(target: &str) -> Vec<Vec<u8>> {
    let input_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fuzz/inputs").join(target);
    // A target without saved inputs has no directory.
    let entries = std::fs::read_dir(input_directory).into_iter().flatten();
    entries.map(|entry| std::fs::read(entry.unwrap().path()).unwrap()).collect()
}

fn load_messages(layer: &str) -> Vec<Vec<u8>> {
    load_cases("messages.json")
        .iter()
        .filter(|case| case["layer"] == layer)
        .map(|case| decode_hex(&case["hex"]))
        .collect()
}

#[test]
fn frames_target_passes_on_saved_inputs_and_mutated_vectors() {
    replay_inputs("frames", targets::frames::check, load_messages("transport"));
}

#[test]
fn extension_targets_pass_on_saved_and_mutated_inputs() {
    replay_inputs("extensions", targets::extensions::check, read_saved_inputs("extensions"));
    replay_inputs("connections", targets::connections::check, read_saved_inputs("extensions"));
}

#[test]
fn messages_target_passes_on_saved_inputs_and_mutated_vectors() {
    replay_inputs("messages", targets::messages::check, load_messages("block"));
}

#[test]
fn merges_target_passes_on_saved_inputs_and_mutated_requests() {
    let push_fields = [&[0xff; 4][..], &[0; 20]].concat();
    let samples =
        vec![push_fields[..12].to_vec(), push_fields, br#"{"mergeDir":"merge","attemptId":"1"}"#.to_vec()];
    replay_inputs("merges", targets::merges::check, samples);
}

#[test]
fn handshakes_target_passes_on_saved_inputs_and_mutated_vectors() {
    let mut samples = Vec::new();
    for case in load_cases("auth.json") {
        samples.extend(case.get("challenge").map(decode_hex));
        for round in case["rounds"].as_array().into_iter().flatten() {
            samples.extend([decode_hex(&round["reply"]), round["requestToken"].as_str().unwrap().into()]);
        }
    }
    replay_inputs("handshakes", targets::handshakes::check, samples);
}

#[test]
fn ciphers_target_passes_on_saved_inputs_and_random_scripts() {
    replay_inputs(
        "ciphers",
        targets::ciphers::check,
        (15..40).map(crate::support::generate_random_bytes).collect(),
    );
}

#[test]
fn files_target_passes_on_saved_inputs_and_mutated_vectors() {
    let read = |name: String| std::fs::read(croupier_tests::vectors::get_path(&name)).unwrap();
    let stem = load_cases("map-output.json")[0]["stem"].as_str().unwrap().to_owned();
    replay_inputs(
        "files",
        targets::files::check,
        [".index", ".checksum.ADLER32"].map(|suffix| read(stem.clone() + suffix)).into(),
    );
}

#[test]
fn codecs_target_passes_on_saved_inputs_and_mutated_streams() {
    let plaintext = [crate::support::generate_random_bytes(300), vec![7; 3000]].concat();
    let streams = croupier_shuffle::Codec::ALL.map(|codec| codec.compress(&plaintext).unwrap());
    replay_inputs("codecs", targets::codecs::check, streams.into());
}
