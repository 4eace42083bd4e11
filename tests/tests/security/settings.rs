//! Which security settings start `croupier serve`, and which stop it.

use croupier_tests::service::Launch;
use tempfile::TempDir;

use crate::support::*;

const KEY_STORE: [&str; 3] =
    [TLS, "spark.ssl.rpc.keyStore=TLS/node.p12", "spark.ssl.rpc.keyStorePassword=changeit"];

#[test]
fn a_stores_password_may_come_from_the_environment() {
    let root = TempDir::new().unwrap();
    let store = [TLS, "spark.ssl.rpc.keyStore=TLS/node.p12"];
    assert!(configure_service(root.path(), &store).expect_startup_failure().log.contains("wrong password"));
    configure_service(root.path(), &store).env("_SPARK_SSL_RPC_KEY_STORE_PASSWORD", "changeit").start();
    let reference = "spark.ssl.rpc.keyStorePassword=change${env:REST}";
    configure_service(root.path(), &store).option("--conf", reference).env("REST", "it").start();
    let log = configure_service(root.path(), &store).option("--conf", reference).expect_startup_failure().log;
    assert!(
        log.contains("keyStorePassword (from --conf, with a ${...} reference that is not defined)"),
        "{log}"
    );
}

#[test]
fn retired_and_inactive_settings_do_not_stop_start_up() {
    let root = TempDir::new().unwrap();
    let encrypted = [AUTHENTICATE, INLINE_SECRET, ENCRYPT];
    let tls_with_secret = [&KEY_STORE[..], &encrypted].concat();
    let sasl_encryption =
        ["spark.authenticate.enableSaslEncryption=true", "spark.network.sasl.serverAlwaysEncrypt=true"];
    let retired = [
        "spark.network.crypto.ivLength=16",
        "spark.network.crypto.keyAlgorithm=AES",
        "spark.network.crypto.keyFactoryAlgorithm=PBKDF2WithHmacSHA256",
        "spark.network.crypto.keyFactoryIterations=1024",
        "spark.network.crypto.keyLength=256",
    ];
    let cases: &[(&[&str], &[&str])] = &[
        (&encrypted, &retired),
        (&encrypted, &sasl_encryption),
        (&tls_with_secret, &sasl_encryption),
        (&["spark.authenticate=false"], &sasl_encryption),
        (
            &["spark.authenticate=false"],
            &["spark.authenticate.secret.file=${spark.authenticate.secret.file}"],
        ),
        (&tls_with_secret, &["spark.network.crypto.cipher=AES/CBC/PKCS5Padding"]),
        (&[], &["spark.network.crypto.authEngineVersion=3"]),
        (&["spark.network.crypto.enabled=false"], &["spark.network.crypto.unknown=1"]),
        (&["spark.ssl.rpc.enabled=false"], &["spark.ssl.rpc.unknown=1", "spark.ssl.rpc.keyStore=absent"]),
        (&KEY_STORE, &["spark.ssl.rpc.trustStoreReloadingEnabled=true", "spark.ssl.rpc.keyStoreType=JCEKS"]),
    ];
    for &(active, ignored) in cases {
        let service = configure_service(root.path(), &[active, ignored].concat()).start();
        assert_eq!(service.get_page("/healthz").0, 200, "{ignored:?}");
    }
}

#[test]
fn a_setting_that_is_unsafe_to_ignore_stops_start_up() {
    let root = TempDir::new().unwrap();
    let with_fallback = [AUTHENTICATE, INLINE_SECRET, ENCRYPT, "spark.network.crypto.saslFallback=true"];
    let with_client_auth = [&KEY_STORE[..], &["spark.ssl.rpc.needClientAuth=true"]].concat();
    let cases: &[(&[&str], &str, &str)] = &[
        (
            &[AUTHENTICATE, INLINE_SECRET],
            "spark.authenticate.enableSaslEncryption=true",
            "use spark.network.crypto.enabled",
        ),
        (
            &[AUTHENTICATE, INLINE_SECRET],
            "spark.network.sasl.serverAlwaysEncrypt=True",
            "use spark.network.crypto.enabled",
        ),
        (
            &[AUTHENTICATE, INLINE_SECRET],
            "spark.network.crypto.cipher=AES/CBC/PKCS5Padding",
            "AES/GCM/NoPadding",
        ),
        (&[AUTHENTICATE, INLINE_SECRET], "spark.network.crypto.authEngineVersion=3", "1 or 2"),
        (&[AUTHENTICATE, INLINE_SECRET], "spark.network.crypto.enable=true", "does not implement"),
        (&with_fallback, "spark.network.sasl.serverAlwaysEncrypt=true", "not supported"),
        (&with_fallback, "spark.authenticate.enableSaslEncryption=true", "not supported"),
        (
            &[AUTHENTICATE],
            "spark.authenticate.secret.file=${spark.authenticate.secret.file}",
            "circular reference",
        ),
        (&[AUTHENTICATE], "spark.authenticate.secrets=SECRET", "does not implement"),
        (&[AUTHENTICATE], "spark.authenticate.secret=", "is empty"),
        (&[AUTHENTICATE], "spark.authenticate.secret.file=TLS/absent", "No such file"),
        (&[], "spark.authenticate=yes", "true or false"),
        (&[], "spark.ssl.rpc.enable=true", "does not implement"),
        (&[], AUTHENTICATE, "needs a secret"),
        (&[], INLINE_SECRET, "without spark.authenticate"),
        (&[], ENCRYPT, "encrypts nothing"),
        (&[TLS], "spark.ssl.rpc.keyStore=TLS/trust.jks", "JKS is not supported"),
        (&KEY_STORE, "spark.ssl.rpc.protocol=TLSv1.1", "TLSv1.3"),
        (&with_client_auth, "spark.ssl.rpc.trustStoreReloadingEnabled=true", "not supported"),
        (&KEY_STORE, "spark.ssl.rpc.needClientAuth=true", "needs spark.ssl.rpc.trustStore"),
    ];
    for &(others, invalid_setting, reason) in cases {
        let failure =
            configure_service(root.path(), &[others, &[invalid_setting]].concat()).expect_startup_failure();
        let key_and_origin = format!("{} (from --conf)", invalid_setting.split('=').next().unwrap());
        assert_eq!(failure.code, Some(1));
        assert!(
            failure.log.contains(&key_and_origin) && failure.log.contains(reason),
            "{invalid_setting}: {}",
            failure.log
        );
        assert!(!failure.log.contains(SECRET) && !failure.log.contains("changeit"), "{}", failure.log);
    }
    let start_error = |launch: Launch| Err::<(), _>(launch.expect_startup_failure().log);
    assert_error_contains(
        start_error(configure_service(root.path(), &[]).env(SECRET_VARIABLE, "")),
        "SPARK_AUTHENTICATE_SECRET is set, but empty",
    );
    assert_error_contains(
        start_error(configure_service(root.path(), &[TLS, "spark.ssl.keyStore=TLS/node.p12"])),
        "spark.ssl.enabled=true",
    );
    assert_error_contains(
        start_error(
            configure_service(root.path(), &KEY_STORE).option("--conf", "spark.ssl.rpc.keyPassword=x"),
        ),
        "keyPassword",
    );
}
