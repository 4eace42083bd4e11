//! Connections to `croupier serve` under Spark's security settings.

use croupier_transport::security::{AuthClient, Cipher, EngineVersion, Mechanism, Secret};
use tempfile::TempDir;

use crate::support::*;

const SASL_FALLBACK: &str = "spark.network.crypto.saslFallback=true";

#[tokio::test]
async fn the_secret_comes_from_the_environment_a_setting_or_a_file() {
    let root = TempDir::new().unwrap();
    let key_file = root.path().join("secret");
    let properties = root.path().join("spark-defaults.conf");
    std::fs::write(&key_file, "key\n").unwrap();
    std::fs::write(
        &properties,
        format!("\u{feff}spark.authenticate  TRUE \r\nspark.authenticate.secret {SECRET} \r\n"),
    )
    .unwrap();
    let from_file = format!("spark.authenticate.secret.file={}", key_file.display());
    let from_variable = "spark.authenticate.secret.file=${env:DIRECTORY}/secret";
    for (launch, secret) in [
        (configure_service(root.path(), &[]).env(SECRET_VARIABLE, format!("{SECRET}\n")), SECRET),
        (
            configure_service(root.path(), &[AUTHENTICATE, "spark.authenticate.secret=overridden"])
                .env(SECRET_VARIABLE, SECRET),
            SECRET,
        ),
        (configure_service(root.path(), &[AUTHENTICATE, INLINE_SECRET, &from_file]), SECRET),
        (configure_service(root.path(), &[]).option("--properties-file", &properties), SECRET),
        (configure_service(root.path(), &[AUTHENTICATE, &from_file]), "a2V5Cg=="),
        (
            configure_service(root.path(), &[AUTHENTICATE, from_variable]).env("DIRECTORY", root.path()),
            "a2V5Cg==",
        ),
        (
            configure_service(root.path(), &[AUTHENTICATE])
                .env(SECRET_VARIABLE, SECRET)
                .env("_SPARK_AUTH_SECRET", "overridden"),
            SECRET,
        ),
        // Spark neither trims its variable nor expands references in the secret.
        (
            configure_service(root.path(), &[AUTHENTICATE, "spark.authenticate.secret=overridden"])
                .env("_SPARK_AUTH_SECRET", " a "),
            " a ",
        ),
        (
            configure_service(root.path(), &[AUTHENTICATE, "spark.authenticate.secret=${env:A}"])
                .env("A", "overridden"),
            "${env:A}",
        ),
    ] {
        let service = launch.start();
        let create_client =
            |secret| create_factory(AuthClient::new("app", Secret::new(secret), Mechanism::Sasl));
        register_executor(create_client(secret), &service, &root).await.unwrap();
        assert_handshake_failure(
            register_executor(create_client("overridden"), &service, &root).await,
            "wrong secret",
        );
        assert_error_contains(
            register_executor(configure_client(&[]), &service, &root).await,
            "spark.authenticate",
        );
    }
}

#[tokio::test]
async fn a_service_with_encryption_enabled_allows_sasl_only_with_an_explicit_fallback() {
    let root = TempDir::new().unwrap();
    let service = configure_service(root.path(), &[ENCRYPT]).env(SECRET_VARIABLE, SECRET).start();
    register_executor(
        create_factory(create_auth_client(create_key_exchange(EngineVersion::V1, Cipher::Ctr))),
        &service,
        &root,
    )
    .await
    .unwrap();
    let result =
        register_executor(create_factory(create_auth_client(Mechanism::Sasl)), &service, &root).await;
    assert_handshake_failure(result, "spark.network.crypto.saslFallback");
    drop(service);

    let service =
        configure_service(root.path(), &[ENCRYPT, SASL_FALLBACK]).env(SECRET_VARIABLE, SECRET).start();
    register_executor(create_factory(create_auth_client(Mechanism::Sasl)), &service, &root).await.unwrap();
    service.wait_for_log("saslFallback=false");
}

#[tokio::test]
async fn a_client_with_encryption_enabled_uses_sasl_only_with_an_explicit_fallback() {
    let server = start_echo_server(create_auth_server(Mechanism::Sasl)).await;
    let result =
        get_identity(&configure_client(&[AUTHENTICATE, INLINE_SECRET, ENCRYPT]), &server.peer_addr()).await;
    assert_handshake_failure(result, "offers only SASL");
    let result = get_identity(
        &configure_client(&[AUTHENTICATE, INLINE_SECRET, ENCRYPT, SASL_FALLBACK]),
        &server.peer_addr(),
    )
    .await;
    assert_eq!(result.unwrap(), "app");
}

#[tokio::test]
async fn a_service_without_encryption_enabled_accepts_both_mechanisms() {
    let root = TempDir::new().unwrap();
    let service = configure_service(root.path(), &[AUTHENTICATE, INLINE_SECRET]).start();
    register_executor(configure_client(&[AUTHENTICATE, INLINE_SECRET]), &service, &root).await.unwrap();
    register_executor(configure_client(&[AUTHENTICATE, INLINE_SECRET, ENCRYPT]), &service, &root)
        .await
        .unwrap();
}

#[tokio::test]
async fn a_service_that_requires_gcm_rejects_weaker_mechanisms() {
    let root = TempDir::new().unwrap();
    let settings = [
        AUTHENTICATE,
        ENCRYPT,
        INLINE_SECRET,
        "spark.network.crypto.cipher=aes/gcm/nopadding",
        "spark.network.crypto.authEngineVersion=2",
        "spark.network.crypto.saslFallback=false",
        "spark.network.crypto.config.cipher.classes=ignored",
        "spark.authenticate.enableSaslEncryption=false",
    ];
    let service = configure_service(root.path(), &settings).start();
    register_executor(create_factory(create_auth_client(GCM)), &service, &root).await.unwrap();
    register_executor(configure_client(&settings), &service, &root).await.unwrap();
    assert_error_contains(
        register_executor(create_factory(create_auth_client(Mechanism::Sasl)), &service, &root).await,
        "requires encryption",
    );
    assert_error_contains(
        register_executor(create_factory(create_auth_client(CTR)), &service, &root).await,
        "spark.network.crypto.cipher",
    );
}

#[tokio::test]
async fn tls_settings_serve_both_sides_and_inherit_as_in_spark() {
    let root = TempDir::new().unwrap();
    let pem = [
        TLS,
        "spark.ssl.rpc.certChain=TLS/node.pem",
        "spark.ssl.rpc.privateKey=TLS/node-encrypted.key",
        "spark.ssl.rpc.privateKeyPassword=changeit",
    ];
    let inherited = [
        TLS,
        "spark.ssl.enabled=true",
        "spark.ssl.keyStore=TLS/absent.p12",
        "spark.ssl.rpc.keyStore=TLS/keytool.p12",
        "spark.ssl.keyStorePassword=changeit",
        "spark.ssl.trustStore=TLS/trust.p12",
        "spark.ssl.trustStorePassword=changeit",
        "spark.ssl.needClientAuth=true",
        "spark.ssl.protocol=TLSv1.2",
    ];
    let with_secret = [&pem[..], &[AUTHENTICATE, ENCRYPT, INLINE_SECRET]].concat();
    let without_fallback = [&with_secret[..], &["spark.network.crypto.saslFallback=false"]].concat();
    for settings in [&pem[..], &inherited, &with_secret, &without_fallback] {
        let service = configure_service(root.path(), settings).start();
        register_executor(configure_client(settings), &service, &root).await.unwrap();
        register_executor(configure_client(&[]), &service, &root).await.unwrap_err();
        service.wait_for_log("this side speaks TLS");
    }
    let service = configure_service(root.path(), &inherited).start();
    let no_certificate =
        [TLS, "spark.ssl.rpc.trustStore=TLS/trust.p12", "spark.ssl.rpc.trustStorePassword=changeit"];
    assert_handshake_failure(
        register_executor(configure_client(&no_certificate), &service, &root).await,
        "requires a client certificate",
    );
}

#[tokio::test]
async fn removal_needs_the_secret_and_no_output_contains_it() {
    let root = TempDir::new().unwrap();
    let mut service = configure_service(root.path(), &[AUTHENTICATE, INLINE_SECRET]).start();
    register_executor(create_factory(create_auth_client(Mechanism::Sasl)), &service, &root).await.unwrap();
    let delete = |token: &str| {
        service.send_http_request("DELETE", "/apps/app", &[&format!("Authorization: Bearer {token}")]).0
    };
    assert_eq!(service.send_http_request("DELETE", "/apps/app", &[]).0, 401);
    assert_eq!([delete(""), delete(&format!("{SECRET}!"))], [401; 2]);

    let mut output = ["/apps", "/metrics", "/healthz"].map(|path| service.get_page(path).1).concat();
    for file in std::fs::read_dir(root.path().join("croupier-state")).unwrap() {
        output += &String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap());
    }
    assert_eq!(delete(SECRET), 200);
    service.stop();
    output += &service.read_log();
    assert!(output.contains("removed an application") && !output.contains(SECRET), "{output}");
}
