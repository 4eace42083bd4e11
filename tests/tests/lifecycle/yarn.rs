//! `--cluster-manager yarn`, without the auxiliary service.

use std::fs;

use croupier_blockstore::files::LocalDirs;
use croupier_tests::apps::{TestApp, wait_for_metric};
use tempfile::TempDir;

use crate::{create_authenticating_launch, put_secret};

#[test]
fn a_tenant_registers_only_beneath_its_own_directory() {
    let root = TempDir::new().unwrap();
    let service = create_authenticating_launch(root.path()).args(["--cluster-manager", "yarn"]).start();
    put_secret(&service, "app_1", "one");
    put_secret(&service, "app_2", "two");
    let victim = TestApp::create("app_2", &root.path().join("usercache/bob/appcache/app_2"), Some("two"));
    let own_directory = root.path().join("usercache/eve/appcache/app_1");
    let mut intruder = TestApp::create("app_1", &own_directory, Some("one"));
    intruder.register_executor(service.port()).unwrap();

    std::os::unix::fs::symlink(victim.directory(), own_directory.join("link")).unwrap();
    let nested = victim.directory().join("app_1/blockmgr-1");
    fs::create_dir_all(&nested).unwrap();
    let directories = [
        victim.directory().clone(),
        own_directory.join("link"),
        nested,
        root.path().join("usercache/bob"),
        root.path().to_owned(),
        own_directory,
    ];
    for directory in directories {
        intruder.outputs.dirs = LocalDirs::new([directory], 64).unwrap();
        let error = intruder.register_executor(service.port()).unwrap_err().to_string();
        assert!(error.contains("is not in the application's own directory"), "{error}");
    }
    victim.register_executor(service.port()).unwrap();
    victim.fetch_block(service.port()).unwrap();
}

#[test]
fn a_secret_without_executors_expires_unless_it_is_repeated() {
    let root = TempDir::new().unwrap();
    let launch = create_authenticating_launch(root.path());
    let service = launch.args(["--cluster-manager", "yarn", "--cleanup-grace", "2s"]).start();
    let [running, starting, ended] = ["running", "starting", "ended"].map(|id| {
        put_secret(&service, id, id);
        TestApp::create(id, &root.path().join("usercache/user/appcache").join(id), Some(id))
    });
    running.register_executor(service.port()).unwrap();

    croupier_tests::service::wait_until("the expiry", || {
        put_secret(&service, "starting", "starting");
        service.read_log().contains("cleaned up after an application").then_some(())
    });
    starting.register_executor(service.port()).unwrap();
    running.fetch_block(service.port()).unwrap();
    ended.register_executor(service.port()).unwrap_err();
    wait_for_metric(&service, r#"croupier_cleaned_apps_total{reason="ended"}"#, 1);
}
