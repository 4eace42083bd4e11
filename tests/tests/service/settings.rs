//! Parsing of Spark's settings, and their effect on start-up.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use croupier::settings::{Settings, SettingsArgs};
use croupier::units::{parse_duration, parse_size};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::support::{Node, assert_contains, create_launch};

fn load_settings(file: impl AsRef<[u8]>, conf: &[&str]) -> Result<Settings, String> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("spark-defaults.conf");
    fs::write(&path, file).unwrap();
    let args =
        SettingsArgs { properties_file: Some(path), conf: conf.iter().map(|&pair| pair.into()).collect() };
    args.load().map_err(|error| format!("{error:#}"))
}

#[test]
fn a_file_gives_the_same_value_however_it_was_typed_or_saved() {
    let variants: [&[u8]; _] = [
        b"spark.network.timeout 2min\n",
        b"spark.network.timeout=120",
        b"  spark.network.timeout \t:\t 120S  \r\n",
        b"\xef\xbb\xbfspark.network.timeout = 120000ms\r\n",
        b"# C:\\users\\me, caf\xe9 \\\rspark.network.timeout 2m\r! spark.network.timeout 1s",
        b"spark.network.timeout 1s\n\nSpark.Network.Timeout\xc2\xa02 min\n",
        b"spark.network.\\\r\n   timeout \\\n  12\\u0030s\\",
        b"spark.jars a.jar,\\\n spark.network.timeout\nspark.home C:\\\\\nspark.network.timeout 120s",
    ];
    for file in variants {
        let config = load_settings(file, &[]).unwrap().transport_config().unwrap();
        assert_eq!(config.connect_timeout, Duration::from_secs(120), "{}", file.escape_ascii());
        assert!(
            load_settings(file, &[]).unwrap().get("spark.network.timeout").is_some(),
            "{}",
            file.escape_ascii()
        );
    }
}

#[test]
fn values_are_unescaped_as_in_java() {
    let settings = load_settings("a = x=y # z\nb\\ c\\:d: \\ud83c\\udca1\\té\nempty\ne = = 1", &[]).unwrap();
    let values = ["a", "b c:d", "empty", "e"].map(|key| settings.get_text(key).unwrap());
    assert_eq!(values, ["x=y # z", "🂡\té", "", "= 1"]);
}

#[test]
fn an_unparsable_file_is_reported_with_the_cause() {
    let utf16: Vec<u8> =
        "\u{feff}spark.authenticate true".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_contains(
        &load_settings(utf16, &[]).unwrap_err(),
        "spark-defaults.conf: the file contains NUL bytes, as UTF-16",
    );
    assert_contains(&load_settings("\nspark.home C:\\users", &[]).unwrap_err(), "line 2 has \\u without");
    assert_contains(&load_settings(vec![b'#'; 5 << 20], &[]).unwrap_err(), "over the limit of 4 MiB");
}

#[test]
fn keys_fall_back_as_in_spark_and_conf_overrides_the_file() {
    let file = "spark.network.timeout 7\nspark.shuffle.io.maxRetries 1\nspark.shuffle.io.backLog -1\n\
                spark.shuffle.io.sendBuffer -1\nspark.shuffle.io.receiveBuffer 64k\nspark.shuffle.sasl.timeout 3";
    let settings =
        load_settings(file, &["spark.shuffle.io.maxRetries=9", "spark.shuffle.io.enableTcpKeepAlive = TRUE"]);
    let settings = settings.unwrap();
    let config = settings.transport_config().unwrap();
    let retry = settings.retry_policy().unwrap();
    let timeouts = [config.idle_timeout, config.connect_timeout, config.handshake_timeout, retry.wait];
    assert_eq!(timeouts.map(|time| time.as_secs()), [7, 7, 3, 5]);
    assert_eq!((config.backlog, config.send_buffer, config.receive_buffer), (None, None, Some(65_536)));
    assert_eq!((retry.max_retries, config.keep_alive), (9, true));

    let without_timeout =
        load_settings(file, &["spark.shuffle.io.connectionTimeout=0"]).unwrap().transport_config().unwrap();
    assert!(without_timeout.idle_timeout > Duration::from_hours(24 * 365));
}

#[test]
fn references_are_expanded_as_in_spark() {
    let key = "spark.ssl.rpc.keyStore";
    let file = "spark.base /etc\nspark.tls ${spark.base}/tls\nother value";
    let package = env!("CARGO_PKG_NAME");
    for (value, expected) in [
        ("${spark.tls}/a:${spark.tls}/b", "/etc/tls/a:/etc/tls/b"),
        ("${env:CARGO_PKG_NAME}", package),
        ("${system:spark.base}${system:file.separator}", "/etc/"),
        ("$${spark.base}}", "$/etc}"),
        ("${ ${}${spark.base}${spark.base", "${ ${}/etc${spark.base"),
    ] {
        let settings = load_settings(file, &[&format!("{key}={value}")]).unwrap();
        assert_eq!(settings.resolve(key).unwrap().unwrap().value(), expected);
    }
    for (key, value) in [
        (key, "${spark.undefined}${env:NOT_DEFINED_ANYWHERE}${env:a=b}${other}${unknown:spark.base}"),
        ("spark.authenticate.secret", "${spark.base}"),
        ("spark.local.dir", "${spark.base}"),
        ("spark.ssl.rpc.certChain", "${spark.base}"),
    ] {
        let settings = load_settings(file, &[&format!("{key}={value}")]).unwrap();
        assert_eq!(settings.resolve(key).unwrap().unwrap().value(), value);
    }
    let settings = load_settings("spark.shuffle.service.port 73${spark.node}\nspark.node 37", &[]).unwrap();
    assert_eq!(settings.parse_integer("spark.shuffle.service.port").unwrap(), Some(7337));
}

#[test]
fn circular_and_oversized_references_are_errors() {
    let doubling: String =
        (0..64).map(|n| format!("spark.{n} ${{spark.{0}}}${{spark.{0}}}\n", n + 1)).collect();
    let large = format!("spark.0 ${{spark.1}}${{spark.1}}\nspark.1 {}", "x".repeat(600_000));
    for (file, expected) in [
        ("spark.0 ${spark.1}\nspark.1 ${spark.0}", "${spark.0} is a circular reference"),
        (&doubling, "more than 256 references"),
        (&large, "over the limit of 1 MiB"),
    ] {
        let settings = load_settings(file, &["spark.authenticate=${spark.0}"]).unwrap();
        let error = format!("{:#}", settings.parse_bool("spark.authenticate").unwrap_err());
        assert_contains(&error, "spark.authenticate (from --conf)");
        assert_contains(&error, expected);
    }
}

#[test]
fn a_bad_value_is_reported_with_its_key_and_origin() {
    let node = Node::new();
    let file = node.root_parent.join("spark-defaults.conf");
    fs::write(&file, "spark.executor.memory lots\nspark.shuffle.service.index.cache.size 1.5g\n").unwrap();
    let launch = node.launch().option("--properties-file", &file);
    let failure = launch.expect_startup_failure();
    assert_eq!(failure.code, Some(1));
    let origin = format!("line 2 of {}", file.display());
    assert_contains(
        &failure.log,
        &format!("spark.shuffle.service.index.cache.size (from {origin}) cannot be \"1.5g\""),
    );

    let launch = launch.option("--conf", "spark.shuffle.service.index.cache.size=1g");
    let failure = launch.clone().option("--conf", "spark.network.timeout=soon").expect_startup_failure();
    assert_contains(&failure.log, "spark.network.timeout (from --conf) cannot be \"soon\"");
    let failure = launch.clone().option("--conf", "hunter2").expect_startup_failure();
    assert_eq!((failure.code, failure.log.contains("hunter2")), (Some(2), false));
    // The harness passes `--port`, which overrides this setting.
    assert_eq!(
        launch.option("--conf", "spark.shuffle.service.port=none").start().get_page("/healthz").0,
        200
    );
}

#[test]
fn roots_come_from_the_flag_then_the_environment_then_the_settings() {
    let node = Node::new();
    let dir = |name| -> PathBuf { node.root_parent.join(name) };
    let mut launch = create_launch();
    let failure = launch.expect_startup_failure();
    assert_eq!(failure.code, Some(2));
    assert_contains(&failure.log, "pass --root DIR");

    launch =
        launch.option("--conf", format!("spark.local.dir={}, {},", dir("a").display(), dir("b").display()));
    drop(launch.start());
    assert!(dir("a/croupier-state").exists() && dir("b").exists());
    launch = launch.env("SPARK_LOCAL_DIRS", dir("c"));
    drop(launch.start());
    assert!(dir("c/croupier-state").exists());
    drop(launch.option("--root", &node.root).start());
    assert!(node.state_file().exists());
}

#[test]
fn a_security_setting_that_is_not_implemented_stops_start_up() {
    let node = Node::new();
    let keys = [
        "spark.authenticate.enableSaslEncryption",
        "spark.network.sasl.serverAlwaysEncrypt",
        "spark.network.crypto.somethingNew",
    ];
    for key in keys {
        let failure =
            node.launch().args(["--no-auth", "--conf", &format!("{key}=true")]).expect_startup_failure();
        assert_eq!(failure.code, Some(1));
        assert_contains(&failure.log, key);
    }
}

#[test]
fn listening_beyond_loopback_without_authentication_requires_no_auth() {
    let failure = Node::new().launch().option("--host", "0.0.0.0").expect_startup_failure();
    assert_eq!(failure.code, Some(2));
    assert_contains(&failure.log, "--no-auth");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_escaped_value_round_trips_and_no_text_panics(value in any::<String>(), malformed in r"[\\u0-9a=: \r\n#é]{0,20}") {
        let escaped: String = value.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect();
        let settings = load_settings(format!("key {escaped}"), &[]).unwrap();
        prop_assert_eq!(settings.get_text("key"), Some(value.trim()));
        let _ = (load_settings(&malformed, &[]), parse_size(&malformed), parse_duration(&value));
    }

    #[test]
    fn a_value_without_defined_references_is_unchanged(value in r"[${}:aé ]{0,20}") {
        let mut settings = Settings::default();
        settings.set("spark.ssl.keyStore", &value, "a test");
        let resolved = settings.resolve("spark.ssl.keyStore").unwrap().unwrap();
        prop_assert_eq!(resolved.value(), value);
    }
}
