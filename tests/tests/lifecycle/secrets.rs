//! `PUT /apps/ID`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use croupier_tests::apps::TestApp;
use croupier_tests::service::{Service, send_http_request, wait_until};
use croupier_transport::Cause;
use tempfile::TempDir;

use crate::{AUTHORIZATION, SERVICE_SECRET, create_authenticating_launch, create_launch, put_secret};

const SECRETS_PATH: &str = "croupier-state/secrets.jsonl";
const SERVICE_DATA: &str = "Content-Type: application/octet-stream";

fn is_accepted(service: &Service, app: &mut TestApp, secret: &str) -> bool {
    app.secret = Some(secret.to_owned());
    match app.register_executor(service.port()) {
        Ok(()) => true,
        Err(error) if matches!(error.cause, Cause::Handshake(_)) => false,
        Err(error) => panic!("{error}"),
    }
}

/// The model: an application has only its own secret if one is set, and otherwise only the service's.
#[test]
fn random_updates_removals_and_restarts_match_a_model() {
    const SECRETS: [&str; 4] = [SERVICE_SECRET, "first", "{\"quoted\"}\n", " pässword "];
    let root = TempDir::new().unwrap();
    let mut service = create_authenticating_launch(root.path()).start();
    let mut apps = ["a", "b", "c"].map(|id| (TestApp::create(id, root.path(), None), SERVICE_SECRET));
    let mut random = fastrand::Rng::with_seed(18);
    for step in 0..40 {
        let (app, expected) = &mut apps[random.usize(..3)];
        match random.u8(..5) {
            0 => service.restart(),
            1 => {
                let path = format!("/apps/{}?keep_files=true", app.id);
                service.send_http_request("DELETE", &path, &[AUTHORIZATION]);
                *expected = SERVICE_SECRET;
            }
            _ => {
                *expected = SECRETS[random.usize(1..4)];
                put_secret(&service, &app.id, expected);
            }
        }
        for (app, expected) in &mut apps {
            for secret in SECRETS {
                assert_eq!(
                    is_accepted(&service, app, secret),
                    secret == *expected,
                    "step {step}, {}",
                    app.id
                );
            }
        }
    }
}

#[test]
fn a_secret_is_stored_in_a_private_file_and_nowhere_else() {
    let root = TempDir::new().unwrap();
    let service = create_authenticating_launch(root.path()).args(["--log-level", "debug"]).start();
    put_secret(&service, "app", "tenant-secret");
    TestApp::start("app", root.path(), &service, Some("tenant-secret"));
    let path = root.path().join(SECRETS_PATH);
    wait_until("the file", || fs::read_to_string(&path).ok().filter(|text| text.contains("tenant-secret")));
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let log = service.wait_for_log("registered an executor");
    for text in [log, service.get_page("/apps").1, service.get_page("/metrics").1] {
        assert!(!text.contains("tenant-secret"), "{text}");
    }

    put_secret(&service, "no-executors", "other");
    for app in ["app", "no-executors"] {
        let path = format!("/apps/{app}");
        assert_eq!(
            service.send_http_request("DELETE", &path, &["Authorization: Bearer tenant-secret"]).0,
            401
        );
        assert_eq!(service.send_http_request("DELETE", &path, &[AUTHORIZATION]).0, 200);
        assert_eq!(service.send_http_request("DELETE", &path, &[AUTHORIZATION]).0, 404);
    }
    wait_until("an empty file", || fs::read(&path).ok().filter(Vec::is_empty));
}

#[test]
fn sparks_service_data_is_parsed_and_can_forbid_storage() {
    let root = TempDir::new().unwrap();
    let mut service = create_authenticating_launch(root.path()).start();
    let cases = [
        ("bare", "0123abcd", "0123abcd", true),
        ("number", "1234", "1234", true),
        ("json", r#"{"secret": "json"}"#, "json", true),
        ("volatile", r#"{"spark.yarn.shuffle.server.recovery.disabled":true,"secret":"v"}"#, "v", false),
    ];
    for (id, body, secret, _) in cases {
        let headers = [AUTHORIZATION, SERVICE_DATA];
        assert_eq!(
            send_http_request(service.admin_port(), "PUT", &format!("/apps/{id}"), &headers, body).0,
            204
        );
        TestApp::start(id, root.path(), &service, Some(secret));
    }
    service.restart();
    for (id, _, secret, is_stored) in cases {
        assert_eq!(
            is_accepted(&service, &mut TestApp::create(id, root.path(), None), secret),
            is_stored,
            "{id}"
        );
    }
}

#[test]
fn invalid_requests_are_rejected_and_change_nothing() {
    let root = TempDir::new().unwrap();
    let service = create_authenticating_launch(root.path()).start();
    put_secret(&service, "app", "original");
    let valid_body = r#"{"secret": "intruder"}"#;
    let long_path = format!("/apps/{}", "a".repeat(1025));
    let cases: [(&str, &[&str], &str, u16); 10] = [
        ("/apps/app", &[], valid_body, 401),
        ("/apps/app", &["Authorization: Bearer original"], valid_body, 401),
        ("/apps/app", &[AUTHORIZATION], "intruder", 400),
        ("/apps/app", &[AUTHORIZATION], r#"{"secret": ""}"#, 400),
        ("/apps/app", &[AUTHORIZATION], r#"{"secret": ["intruder"]}"#, 400),
        ("/apps/app", &[AUTHORIZATION, SERVICE_DATA], "", 400),
        (
            "/apps/app",
            &[AUTHORIZATION],
            r#"{"secret":"a","spark.yarn.shuffle.server.recovery.disabled":1}"#,
            400,
        ),
        ("/apps/app", &[AUTHORIZATION, SERVICE_DATA], &"a".repeat(4097), 413),
        ("/apps/%ff", &[AUTHORIZATION], valid_body, 400),
        (&long_path, &[AUTHORIZATION], valid_body, 400),
    ];
    for (path, headers, body, expected) in cases {
        let (status, text) = send_http_request(service.admin_port(), "PUT", path, headers, body);
        assert_eq!(status, expected, "{headers:?} {body}: {text}");
        assert!(!text.contains("intruder"), "{text}");
    }
    TestApp::start("app", root.path(), &service, Some("original"));

    let open_root = TempDir::new().unwrap();
    let open_service = create_launch(open_root.path()).start();
    assert_eq!(send_http_request(open_service.admin_port(), "PUT", "/apps/app", &[], valid_body).0, 409);
}

#[test]
fn secrets_survive_a_lost_replica_a_stale_one_and_a_corrupt_line() {
    let roots = [(); 3].map(|()| TempDir::new().unwrap());
    let [stale, lost, corrupt] = roots.each_ref().map(|root| root.path().join(SECRETS_PATH));
    let launch = create_authenticating_launch(roots[0].path());
    let mut service = launch.option("--root", roots[1].path()).option("--root", roots[2].path()).start();
    put_secret(&service, "app", "old");
    let stale_contents = fs::read(&stale).unwrap();
    put_secret(&service, "app", "new");
    service.kill();
    fs::write(&stale, stale_contents).unwrap();
    fs::remove_file(&lost).unwrap();
    fs::write(&corrupt, [b"\xff{\"app\": 1\n", &*fs::read(&corrupt).unwrap()].concat()).unwrap();

    service.restart();
    let mut app = TestApp::create("app", roots[0].path(), None);
    assert!(is_accepted(&service, &mut app, "new"));
    assert!(!is_accepted(&service, &mut app, "old"));
    service.wait_for_log("dropped a corrupt line");
    wait_until("equal replicas", || {
        let contents = [&stale, &lost, &corrupt].map(|path| fs::read(path).ok());
        (contents[0] == contents[1] && contents[1] == contents[2]).then_some(())
    });
}

#[test]
fn a_file_that_appears_late_is_merged_and_not_overwritten() {
    let root = TempDir::new().unwrap();
    let path = root.path().join(SECRETS_PATH);
    let mut service = create_authenticating_launch(root.path()).start();
    put_secret(&service, "earlier", "earlier");
    service.kill();
    let hidden_path = root.path().join("hidden");
    fs::rename(&path, &hidden_path).unwrap();
    service.restart();
    fs::rename(&hidden_path, &path).unwrap();
    put_secret(&service, "later", "later");

    service.restart();
    for id in ["earlier", "later"] {
        TestApp::start(id, root.path(), &service, Some(id));
    }
}
