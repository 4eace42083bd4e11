//! `croupier demo`.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs;
use std::io::Write;
use std::process::Stdio;

use croupier_faults::leaks::{eventually, files_under};
use rustix::process::{Pid, Signal, kill_process};

use crate::{create_command, run_command};

/// Returns the lines that the demo must print for `texts`.
fn compute_expected_lines(texts: &[&[u8]]) -> Vec<Vec<u8>> {
    let mut counts = HashMap::<&[u8], u64>::new();
    let words = texts.iter().flat_map(|text| text.split(|byte| b" \t\n\x0b\x0c\r".contains(byte)));
    words.filter(|word| !word.is_empty()).for_each(|word| *counts.entry(word).or_default() += 1);
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_by_key(|&(word, count)| (Reverse(count), word));
    counts.into_iter().map(|(word, count)| [format!("{count}\t").as_bytes(), word, b"\n"].concat()).collect()
}

/// Runs the demo on `texts`, checks the counts and that no file remains, and returns the report.
#[track_caller]
fn assert_counts(texts: &[&[u8]], top: usize, options: &[&str]) -> String {
    let input_directory = tempfile::tempdir().unwrap();
    let work_directory = tempfile::tempdir().unwrap();
    let mut demo = create_command("demo");
    for (index, text) in texts.iter().enumerate() {
        let path = input_directory.path().join(index.to_string());
        fs::write(&path, text).unwrap();
        demo.arg(path);
    }
    let (stdout, report) = run_command(
        demo.args(["--top", &top.to_string()]).args(options).arg("--dir").arg(work_directory.path()),
        0,
    );
    let lines = compute_expected_lines(texts).into_iter().take(if top == 0 { usize::MAX } else { top });
    assert!(stdout == lines.flatten().collect::<Vec<_>>(), "{report}");
    assert_eq!(fs::read_dir(work_directory.path()).unwrap().count(), 0);
    report
}

/// Generates frequent and rare words of arbitrary bytes, separated by every kind of white space.
fn generate_text(seed: u64, len: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut text = Vec::new();
    while text.len() < len {
        text.extend((0..rng.usize(..6)).map(|_| rng.u8(..)));
        text.push(rng.choice(*b" \t\n\x0b\x0c\r").unwrap());
    }
    text
}

fn get_report_value<'a>(report: &'a str, label: &str) -> &'a str {
    report.lines().find_map(|line| line.strip_prefix(label)).unwrap().trim()
}

#[test]
fn counts_equal_an_independent_count() {
    let texts = [generate_text(0, 3 << 20), vec![], generate_text(1, 100), generate_text(2, 70_000)];
    for top in [0, 1, 1000] {
        let report = assert_counts(&texts.each_ref().map(Vec::as_slice), top, &[]);
        assert_ne!(get_report_value(&report, "sent by sendfile"), "0 B");
        assert_eq!(get_report_value(&report, "fetched to disk"), "0 B in 0 blocks");
    }
}

#[test]
fn edge_case_files_are_counted_exactly() {
    assert_counts(&[b""], 0, &[]);
    assert_counts(&[b" \r\n\t"], 0, &[]);
    assert_counts(&[b"no final newline", b"newline"], 0, &[]);
    assert_counts(&[b"caf\xe9 \xff\xfe\0 caf\xe9\r\n"], 0, &[]);
    // Every word starts on, just before or just after a boundary between maps and between buffers.
    for pattern in [&b"a "[..], b" a", b"ab ", b"abc "] {
        assert_counts(&[&pattern.repeat(300_000)], 0, &[]);
    }
}

#[test]
fn a_word_of_fifty_megabytes_is_counted_within_a_small_budget() {
    let word = b"0123456789".repeat(5_000_000);
    assert_counts(&[&[b"before ", &word[..], b" after"].concat()], 0, &["--memory", "8m"]);
}

#[test]
fn a_small_budget_spills_and_a_low_threshold_fetches_to_disk() {
    let report =
        assert_counts(&[&generate_text(3, 6 << 20)], 0, &["--memory", "2m", "--fetch-to-disk-over", "1k"]);
    assert!(
        !get_report_value(&report, "spilled").starts_with("0 B")
            && !get_report_value(&report, "fetched to disk").starts_with("0 B"),
        "{report}"
    );
}

#[test]
fn text_is_generated_if_there_is_no_file() {
    let (stdout, report) = run_command(&mut create_command("demo"), 0);
    let counts: Vec<u64> = String::from_utf8(stdout)
        .unwrap()
        .lines()
        .map(|line| line.split_once('\t').unwrap().0.parse().unwrap())
        .collect();
    assert!(counts.len() == 20 && counts.is_sorted_by(|a, b| a >= b), "{report}");
}

#[test]
fn a_missing_file_or_a_directory_is_reported_and_an_invalid_size_is_a_usage_error() {
    let directory = tempfile::tempdir().unwrap();
    for path in [directory.path(), &directory.path().join("missing")] {
        assert!(run_command(create_command("demo").arg(path), 1).1.contains(path.to_str().unwrap()));
    }
    run_command(create_command("demo").args(["--memory", "lots"]), 2);
}

#[tokio::test]
async fn a_pipe_is_read_to_its_end_and_an_interrupt_leaves_no_files() {
    let work_directory = tempfile::tempdir().unwrap();
    let mut demo = create_command("demo");
    demo.args(["/dev/stdin", "--memory", "1m", "--dir"]).arg(work_directory.path());
    demo.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = demo.spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"b a b").unwrap();
    assert_eq!(child.wait_with_output().unwrap().stdout, b"2\tb\n1\ta\n");

    let mut child = demo.spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let text = generate_text(4, 1 << 20);
    stdin.write_all(&text).unwrap();
    eventually("the demo spills", || !files_under(work_directory.path()).is_empty()).await;
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    while stdin.write_all(&text).is_ok() {}
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert_eq!(fs::read_dir(work_directory.path()).unwrap().count(), 0);
}

#[test]
fn a_hyphen_reads_standard_input_once_together_with_files() {
    let directory = tempfile::tempdir().unwrap();
    let file_text = generate_text(5, 200_000);
    let stdin_text = generate_text(6, 200_000);
    fs::write(directory.path().join("file"), &file_text).unwrap();
    fs::write(directory.path().join("stdin"), &stdin_text).unwrap();
    let mut demo = create_command("demo");
    demo.current_dir(&directory).args(["--top", "0", "-", "file", "-"]);
    demo.stdin(fs::File::open(directory.path().join("stdin")).unwrap());
    assert!(run_command(&mut demo, 0).0 == compute_expected_lines(&[&file_text, &stdin_text]).concat());
}

#[test]
fn a_byte_order_mark_changes_no_word() {
    // Longer than one map's share. Repeating three code units puts a surrogate pair across a chunk boundary.
    let text = "café 𝄞𝄞𝄞 x\r\n".repeat(30_000) + "end " + &"𝄞 ".repeat(70_000);
    let expected = compute_expected_lines(&[text.as_bytes()]).concat();
    let marked_text = format!("\u{feff}{text}");
    let utf16_le = marked_text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let utf16_be = marked_text.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    for bytes in [marked_text.into_bytes(), utf16_le, utf16_be] {
        fs::write(&file, bytes).unwrap();
        assert_eq!(run_command(create_command("demo").arg(file.path()), 0).0, expected);
        assert_eq!(run_command(create_command("demo").arg("-").stdin(file.reopen().unwrap()), 0).0, expected);
    }
    fs::write(&file, b"\xff\xfea\0b").unwrap();
    assert!(run_command(create_command("demo").arg(file.path()), 1).1.contains("an odd number of bytes"));
}
