//! `--app-idle-timeout`.

use std::time::Duration;

use croupier_tests::apps::{TestApp, list_app_ids, wait_for_metric};
use croupier_tests::outputs::create_client;
use croupier_tests::service::wait_until;
use croupier_transport::TransportContext;
use tempfile::TempDir;

use crate::create_launch;

#[test]
fn only_an_application_without_requests_writes_or_connections_is_removed() {
    let root = TempDir::new().unwrap();
    let launch = create_launch(root.path()).args(["--app-idle-timeout", "3s", "--cleanup-grace", "100ms"]);
    let service = launch.start();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let context = TransportContext::default();
    let client = create_client(&context);
    let connected = TestApp::create("app", root.path(), None);
    runtime.block_on(client.register_executor(&service.peer_addr(), "1", &connected.outputs.dirs)).unwrap();
    // The idle application starts last, so the others have been checked when it is removed.
    let [reading, writing, idle] =
        ["reading", "writing", "idle"].map(|id| TestApp::start(id, root.path(), &service, None));

    wait_until("the removal of the idle application", || {
        reading.fetch_block(service.port()).unwrap();
        writing.outputs.write_map(1, &[10]);
        std::thread::sleep(Duration::from_millis(50));
        (!list_app_ids(&service).contains(&idle.id)).then_some(())
    });
    assert!(!idle.directory().exists());
    [&connected, &reading, &writing].iter().for_each(|app| app.assert_kept(&service));

    drop((client, context, runtime));
    [&connected, &reading, &writing].iter().for_each(|app| app.wait_for_removal(&service));
    wait_for_metric(&service, r#"croupier_cleaned_apps_total{reason="idle"}"#, 4);
}

#[test]
fn the_timeout_is_off_by_default() {
    let root = TempDir::new().unwrap();
    let service = create_launch(root.path()).args(["--cleanup-grace", "0"]).start();
    let app = TestApp::start("app", root.path(), &service, None);
    // Five checks, if there were any.
    std::thread::sleep(Duration::from_millis(500));
    app.assert_kept(&service);
}
