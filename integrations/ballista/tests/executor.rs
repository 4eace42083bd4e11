//! The executor binary's handling of its options. The `tpch` package has the tests that need a cluster.

use std::net::TcpListener;
use std::process::Command;

/// Runs the executor, which must exit with a usage error before it listens. Returns its standard error.
fn get_usage_error(args: &[&str]) -> String {
    // With a port that is in use, an executor that wrongly accepted `args` would fail to listen.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port().to_string();
    let output = Command::new(env!("CARGO_BIN_EXE_croupier-ballista-executor"))
        .args(["--shuffle-port", &port, "--scheduler-host", "127.0.0.1", "--scheduler-port", &port])
        .args(args)
        .output()
        .unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(2), "{message}");
    message
}

#[test]
fn the_default_bind_host_requires_a_secret_or_an_opt_out() {
    let message = get_usage_error(&[]);
    assert!(message.contains("without authentication"), "{message}");
    assert!(message.contains("--shuffle-secret-file, --allow-unauthenticated"), "{message}");
}

#[test]
fn invalid_shuffle_options_are_rejected() {
    let blank_file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&blank_file, "\u{feff} \r\n").unwrap();
    let blank_path = blank_file.path().to_str().unwrap();
    let missing_path = format!("{blank_path}.missing");
    let cases = [
        (["--shuffle-secret-file", blank_path], "the file is empty"),
        (["--shuffle-secret-file", &missing_path], "No such file"),
        (["--shuffle-codec", "gzip"], "is not a codec"),
    ];
    for ([option, value], expected_message) in cases {
        let message = get_usage_error(&["--bind-host", "127.0.0.1", option, value]);
        assert!(message.contains(expected_message), "{message}");
    }
}
